"""The checks that go beside a run's fits: conflict, a sweep of weights, and shortcuts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from melding.assess.shortcuts import SHORTCUTS, plan_shortcuts
from melding.assess.sweep import plan_sweep
from melding.cli.specification import Specification
from melding.errors import UnreliableResult
from melding.meld import Meld
from melding.results import summary


@dataclass
class Assessments:
    found: dict[str, Any] = field(default_factory=dict)  # named as the report's arguments are
    failures: dict[str, str] = field(default_factory=dict)

    def tables(self) -> dict[str, pd.DataFrame]:
        as_table = {
            "conflict": lambda table: table,
            "sweep": lambda sweep: sweep.table,
            "shortcuts": lambda fits: summary(fits).rename_axis(["shortcut", "variable"]),
        }
        return {name: as_table[name](result) for name, result in self.found.items()}


def plan_assessments(spec: Specification, meld: Meld) -> dict[str, Callable[..., Any]]:
    """Check what is asked for now, and return the work."""
    work: dict[str, Callable[..., Any]] = {"conflict": meld.conflict} if spec.conflict else {}
    if entry := spec.root["sweep"]:
        name = entry.choice(meld.structure.sources)
        with entry.blamed():
            plan_sweep(meld.structure, name, 2, None, meld.pooling)
        work["sweep"] = partial(meld.sweep, name)
    if entry := spec.root["shortcuts"]:
        name = entry.choice(meld.structure.sources)
        with entry.blamed():
            plan_shortcuts(meld.structure, meld.pooling, name, SHORTCUTS)
        work["shortcuts"] = partial(meld.shortcuts, name)
    return work


def assess(work: dict[str, Callable[..., Any]], seed: int, bar: bool) -> Assessments:
    done = Assessments()
    for name, method in work.items():
        try:
            done.found[name] = method(random_seed=seed, progressbar=bar)
        except Exception as error:  # Whatever goes wrong here, the fits must still be saved.
            kind = "" if isinstance(error, UnreliableResult) else f"{type(error).__name__}: "
            done.failures[name] = f"No result for {name}. {kind}{error}"
    return done
