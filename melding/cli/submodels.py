"""Each [submodels.NAME] table as a Submodel. Paths are relative to the working folder."""

import importlib
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr

from melding.cli.entries import Entry
from melding.cli.priors import parse_priors
from melding.cli.specification import TOP_LEVEL
from melding.files import read_draws
from melding.quantities import split_index
from melding.sources.published import SCALES
from melding.submodel import Submodel

_COMMON = ["shared", "prior", "prior_draws"]
_KEYS = {
    "model": ["model", "arguments", "draws", *_COMMON, "support", "prior_potentials", "plate"],
    "draws": ["draws", *_COMMON, "support", "count_from"],
    "estimate": ["estimate", "interval", "level", "scale", *_COMMON],
}
_FILES = "a file, a folder or a pattern in quotes, or a list of them"
_SHARED = 'a list of names, or a table such as { effect = "beta" } from shared names to local ones'


def prepare(table: Entry) -> Callable[[], Submodel]:
    """Check the table now, and return the slower work of reading files and building models."""
    given = table.table()
    kind = next((kind for kind in _KEYS if kind in given), None)
    table.only(_KEYS[kind] if kind else dict.fromkeys(sum(_KEYS.values(), [])), TOP_LEVEL)
    if kind is None:
        raise table.mistake("no source. Give draws (files), model (Python) or estimate (a paper).")
    if table["prior"] and table["prior_draws"]:
        raise table["prior_draws"].mistake("prior is given too. Keep one of them.")
    options: dict[str, Any] = {}
    for key, read in _OPTIONS.items():
        if table[key]:
            options[key] = read(table[key])
    if kind != "model" or table["shared"]:
        options["shared"] = _shared(table["shared"])
    build = {"model": _from_model, "draws": _from_draws, "estimate": _from_summary}[kind]
    return partial(_built, build, table, options)


def _built(build: Callable[..., Submodel], table: Entry, options: dict[str, Any]) -> Submodel:
    for key, option in (("draws", "posterior"), ("prior_draws", "prior")):
        if table[key]:
            with table[key].blamed():
                options[option] = read_draws(table[key].texts(_FILES))
    with table.blamed():
        return build(table, table.path[-1], options)


def _shared(entry: Entry) -> dict[str, str]:
    if isinstance(entry.value, dict) and entry.value:
        return {name: own.text("the local name in quotes") for name, own in entry.table().items()}
    return {name: name for name in entry.texts(_SHARED)}


def _support(entry: Entry) -> Any:
    bounds = "[lower, upper], with inf or -inf for an open end"
    if isinstance(entry.value, dict):
        return {name: own.pair(bounds) for name, own in entry.table().items()}
    return entry.pair(bounds)


def _level(entry: Entry) -> float:
    if not 0 < entry.number() < 1:
        raise entry.expected("the interval's probability, such as 0.95")
    return entry.value


_OPTIONS: dict[str, Callable[[Entry], Any]] = {
    "prior": parse_priors,
    "support": _support,
    "estimate": Entry.numbers,
    "level": _level,
    "scale": lambda entry: entry.choice(SCALES),
    "plate": Entry.text,
    "prior_potentials": lambda entry: [] if entry.value == [] else entry.texts("a list of names"),
}


def _from_summary(table: Entry, name: str, options: dict[str, Any]) -> Submodel:
    if "prior" not in options:
        raise table["prior"].expected('the prior behind it, or "flat" for a confidence interval')
    interval = table["interval"].pair("[lower, upper], as published")
    return Submodel.from_summary(name, interval=interval, **options)


def _from_draws(table: Entry, name: str, options: dict[str, Any]) -> Submodel:
    fit = options["posterior"]
    if "prior" not in options and not {"prior", "pooled_prior"} & set(fit.children):
        raise table["prior"].expected(
            'the prior that this fit gave its shared quantities, such as "normal(0, 2)" or "flat", '
            "or give prior_draws. Melding must divide it out, and the files do not hold it"
        )
    options["shared"] = _from_zero(table, options["shared"], fit)
    return Submodel.from_draws(name, **options)


def _from_zero(table: Entry, shared: dict[str, str], fit: xr.DataTree) -> dict[str, str]:
    """R counts from 1 and Python from 0, and a guess would share the wrong element."""
    numbered = [name for name in (*shared.values(), *shared) if _has_position(name)]
    if numbered and not table["count_from"]:
        raise table["count_from"].expected(
            f"1 if {numbered[0]!r} counts as R, Stan and JAGS do, or 0 if it counts as Python does"
        )
    if not table["count_from"] or table["count_from"].whole(0, 1) == 0:
        return shared
    for name in filter(_has_position, shared):
        raise table["shared"].mistake(
            f"results count from 0, so {name!r} would mislead as a shared name. Give it a plain "
            f'one: shared = {{ my_name = "{name}" }}.'
        )
    posterior = fit["posterior"].to_dataset()
    return {name: _less_one(table["shared"][name], own, posterior) for name, own in shared.items()}


def _has_position(name: str) -> bool:
    return any(part.isdecimal() for part in split_index(name)[1])


def _less_one(entry: Entry, local: str, posterior: xr.Dataset) -> str:
    variable, index = split_index(local)
    if local in posterior or variable not in posterior:
        return local
    sizes = posterior[variable].transpose("chain", "draw", ...).shape[2:]
    for axis, (part, size) in enumerate(zip(index, sizes, strict=False)):
        if part.isdecimal():
            if not 1 <= int(part) <= size:
                raise entry.expected(f"a position from 1 to {size}, or a label in single quotes")
            index[axis] = str(int(part) - 1)
    return f"{variable}[{', '.join(index)}]"


def _from_model(table: Entry, name: str, options: dict[str, Any]) -> Submodel:
    model = _call_model(table)
    if isinstance(model, Submodel):
        for key in table.table().keys() - {"model", "arguments"}:
            raise table[key].mistake(
                "the function returns a Submodel, which fixes this. Remove it."
            )
        if model.name != name:
            raise table.mistake(f"its Submodel is named {model.name!r}. Name the table the same.")
        return model
    if "pymc" not in sys.modules or not isinstance(model, sys.modules["pymc"].Model):
        raise table["model"].mistake(
            f"the function returned a {type(model).__name__}. Return a PyMC model or a Submodel."
        )
    if "shared" not in options:
        raise table["shared"].expected(_SHARED)
    return Submodel.from_pymc(name, model, **options)


def _call_model(table: Entry) -> Any:
    entry, wanted = table["model"], '"module:function", or "folder/file.py:function"'
    where, _, function = entry.text(wanted).rpartition(":")
    if not where or not function.isidentifier():
        raise entry.expected(wanted)
    if table["arguments"]:
        table["arguments"].table("a table of the function's arguments")
    file = Path(where).absolute() if where.endswith(".py") else None
    if file and not file.is_file():
        raise entry.mistake(f"there is no file {file}. Paths start from the TOML file's folder.")
    sys.path.insert(0, str(file.parent if file else Path.cwd()))
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(file.stem if file else where)
        if file and not file.samefile(module.__file__ or file.parent):
            raise ImportError(f"another module is already called {file.stem}. Rename the file")
        return getattr(module, function)(**table["arguments"].value or {})
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(sys.path[0])]
        place = "".join(
            f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in own[-1:]
        )
        raise entry.mistake(
            f"{entry.value} failed{place}: {type(error).__name__}: {error}"
        ) from error
