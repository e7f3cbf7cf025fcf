"""A results folder that appears whole or not at all, and never replaces anything."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from melding.errors import SpecificationError


def check_free(folder: Path) -> None:
    """Find out now, and not after the run, whether the results could be written."""
    try:
        if os.path.lexists(folder):
            if folder.is_symlink() or not folder.is_dir() or any(folder.iterdir()):
                raise SpecificationError(
                    f"{folder} already exists, and results are never overwritten. Move it, or "
                    "name a new folder with --output."
                )
            if folder.samefile(Path.cwd()) or folder.is_mount():
                raise SpecificationError(f"{folder} is in use. Name a new folder inside it.")
        ancestor = next(parent for parent in folder.parents if os.path.lexists(parent))
        with tempfile.TemporaryDirectory(prefix=".melding-", dir=ancestor) as trial:
            (trial / folder.relative_to(ancestor)).mkdir(parents=True)
    except OSError as error:
        raise SpecificationError(
            f"{folder} cannot be created ({error.strerror}). Name another folder with --output."
        ) from error


@contextmanager
def all_or_nothing(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill, which then takes the final name in one step."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    token = secrets.token_hex(4)
    staging = folder.with_name(f".melding-{token}")
    staging.mkdir()
    try:
        yield staging
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    try:
        if folder.is_dir():
            folder.rmdir()  # Like the renaming, this fails unless the folder is empty.
        staging.rename(folder)
    except OSError as error:
        kept = staging.rename(folder.with_name(f"results-{token}"))
        raise SpecificationError(
            f"{folder} was taken during the run, and is left as it is. The results are in {kept}."
        ) from error
