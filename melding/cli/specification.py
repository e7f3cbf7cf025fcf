"""The TOML file, and the settings at its top. Nothing heavy is imported to check them."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from melding.cli.entries import Entry

MAX_LENGTH = 1_000_000
TOP_LEVEL = [
    *("title", "seed", "output", "chains", "draws_per_chain"),
    *("conflict", "sweep", "shortcuts", "submodels", "poolings"),
]


@dataclass(frozen=True)
class Specification:
    root: Entry
    folder: Path  # where its paths start from
    title: str
    seed: int | None
    output: Path
    chains: int
    draws: int | None
    conflict: bool


def read_specification(path: Path) -> Specification:
    root = Entry(_parse(path), str(path))
    root.only(TOP_LEVEL)
    wanted = "a [submodels.NAME] table for each of two or more sub-models"
    if len(root["submodels"].table(wanted)) < 2:
        raise root["submodels"].expected(wanted)
    folder = path.absolute().parent
    output = root["output"].text("a folder's name") if root["output"] else f"{path.stem}-results"
    return Specification(
        root,
        folder,
        title=root["title"].text() if root["title"] else path.stem,
        seed=root["seed"].whole(0, 2**63 - 1) if root["seed"] else None,
        output=folder / os.path.expanduser(output),
        chains=root["chains"].whole(1, 1000) if root["chains"] else 4,
        draws=root["draws_per_chain"].whole(100, 10**6) if root["draws_per_chain"] else None,
        conflict=root["conflict"].flag(default=True),
    )


def _parse(path: Path) -> dict[str, object]:
    whole = Entry(None, str(path))
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LENGTH + 1)
    except OSError as error:
        raise whole.mistake(f"cannot be opened ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise whole.mistake("this is not UTF-8 text. Give a TOML file saved as UTF-8.") from error
    if len(text) > MAX_LENGTH:
        raise whole.mistake(f"past the limit of {MAX_LENGTH:,} characters. Give the TOML file.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Its repr shows the characters that an editor hides, such as no-break spaces.
        place = re.search(r"\(at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text[-60:]
        raise whole.mistake(
            f"this is not valid TOML: {error}, in {line!r:.120}. Text needs straight quotes, each "
            "key may appear once, and paths take / in place of \\."
        ) from error
    except (RecursionError, ValueError) as error:
        raise whole.mistake("a value is nested too deeply, or is too long. Shorten it.") from error
