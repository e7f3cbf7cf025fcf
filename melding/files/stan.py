"""Read the CSV files of CmdStan and RStan, whose comments say which rows are draws."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import xarray as xr

from ..errors import SpecificationError
from .assemble import assemble
from .delimited import TextFile, read_table, survey
from .tables import draw_grid

_SETTING = re.compile(r'"?#\s*(\w+)\s*=\s*([^\s,;"]+)')
_APPROXIMATE = {"variational", "pathfinder", "laplace"}
# RStan names an algorithm but no method.
_METHOD_OF_ALGORITHM = {
    **dict.fromkeys(["lbfgs", "bfgs", "newton"], "optimize"),
    **dict.fromkeys(["meanfield", "fullrank"], "variational"),
}


def read_stan(paths: Sequence[Path]) -> xr.DataTree:
    files = [survey(path) for path in paths]
    runs = [_settings(file) for file in files]
    for file, run in zip(files, runs, strict=True):
        _check_holds_draws(file, run["method"])
        for key in ("model", "method"):
            if run.get(key) != runs[0].get(key):
                raise SpecificationError(
                    f"{paths[0]} and {file.path} are not chains of one fit: the {key} is "
                    f"{runs[0].get(key)} in one and {run.get(key)} in the other. "
                    "Give the files of one fit only."
                )
    files = [replace(f, skip=_leading_rows(f, run)) for f, run in zip(files, runs, strict=True)]
    method = runs[0]["method"]
    attrs = {"method": "variational" if method in _APPROXIMATE else method}
    table = read_table(files)
    if table.labels:
        raise SpecificationError(
            f"{table.source}: column {table.names[min(table.labels)]!r} holds text, which Stan "
            "never writes. Give the files as Stan wrote them."
        )
    columns = {name: column for column, name in enumerate(table.names) if name}
    rows = draw_grid(table.source, table.file_of_row, None)
    return assemble(table, rows, columns, dots=True, attrs=attrs)


def _settings(file: TextFile) -> dict[str, str]:
    settings: dict[str, str] = {}
    for _, comment in file.comments:
        if match := _SETTING.match(comment):
            settings.setdefault(match[1], match[2])
    algorithm = settings.get("algorithm", "").lower()
    settings.setdefault("method", _METHOD_OF_ALGORITHM.get(algorithm, "sample"))
    return settings


def _check_holds_draws(file: TextFile, method: str) -> None:
    if method not in {"sample", "generate_quantities", *_APPROXIMATE}:
        what = "an optimiser's output" if method == "optimize" else f"the output of {method!r}"
        raise SpecificationError(
            f"{file.path}: this is {what}, not a sample of draws. Run Stan with method=sample."
        )
    own = [name for name in file.names if not name.endswith("__")]
    third = len(own) // 3
    if own and own[third:] == [prefix + name for prefix in ("p_", "g_") for name in own[:third]]:
        raise SpecificationError(
            f"{file.path}: this is Stan's diagnostic file, whose values are on the unconstrained "
            "scale. Give the output files only."
        )


def _leading_rows(file: TextFile, settings: dict[str, str]) -> int:
    """Count the rows that precede the draws, and check that no draw is missing."""

    def count(key: str) -> int | None:
        return int(settings[key]) if re.fullmatch(r"[0-9]{1,15}", settings.get(key, "")) else None

    skip, n_draws = 0, None
    if settings["method"] == "variational":
        skip, n_draws = 1, count("output_samples")  # the approximation's mean comes first
    elif settings["method"] == "laplace":
        n_draws = count("draws")
    elif settings["method"] == "sample":
        n_warmup, n_samples = count("num_warmup") or count("warmup") or 0, count("num_samples")
        if n_samples is None and (n_iterations := count("iter")):
            n_samples = n_iterations - n_warmup
        thin = count("thin") or 1
        saved = settings.get("save_warmup", "1").lower() in ("1", "true")
        # The fixed-parameter sampler has no warm-up, whatever the settings say.
        is_fixed = "fixed_param" in (
            settings.get(k, "").lower() for k in ("algorithm", "sampler_t")
        )
        if n_samples is None:
            ends = [row for row, text in file.comments if "Adaptation terminated" in text]
            skip = max(ends, default=0)
        else:
            n_draws = -(-n_samples // thin)
            is_fixed |= "stepsize__" not in file.names and file.n_rows == n_draws
            skip = -(-n_warmup // thin) if saved and not is_fixed else 0
    if n_draws is not None and file.n_rows != skip + n_draws:
        raise SpecificationError(
            f"{file.path}: the settings promise {skip + n_draws} rows but the file has "
            f"{file.n_rows}, so it is cut short, still being written, or edited. Let the run "
            "finish, or leave this chain out."
        )
    if file.last_row_is_open or file.n_rows <= skip:
        raise SpecificationError(
            f"{file.path}: the file stops before its last draw or line end, so it seems cut short. "
            "Copy it again as Stan wrote it, or run the chain again."
        )
    return skip
