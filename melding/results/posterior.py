"""The draws of a run, and their errors, as labelled datasets."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from melding.arrays import Array
from melding.graph import Graph
from melding.plates.members import Member, stacked
from melding.quantities import Layout
from melding.sources.base import Variables
from melding.staged.error import Budget, Use
from melding.staged.outcome import Outcome
from melding.staged.run import Settings

ATTACHED = "attached from nearby stage-one draws"
SLAB = 256  # columns whose errors are found at once


def shared_variables(graph: Graph, points: Array) -> Variables:
    variables = {}
    for name, columns in graph.quantities.items():
        values = points[:, columns].reshape(-1, *graph.layouts[name].shape)
        whole = graph.support.integer[columns].all()
        variables[name] = graph.layouts[name], values.astype(int) if whole else values
    return variables


def own_name(submodel: str, variable: str) -> str:
    return f"{submodel}::{variable}".replace("/", "_")


def posterior_and_error(outcome: Outcome, settings: Settings) -> tuple[xr.Dataset, xr.Dataset]:
    stage = outcome.stage
    named = [("", n, v) for n, v in shared_variables(stage.graph, stage.points).items()]
    for owner, variables in _own_variables(outcome).items():
        named += [(owner, own_name(owner, n), v) for n, v in variables.items()]
    rows = returned_rows(len(stage.points), settings)
    uses = {
        owner: outcome.errors.use(owner, attached.index)
        for owner, attached in outcome.attached.items()
        if attached.index is not None
    }
    axes = Axes({name for _, name, _ in named})
    posterior: dict[str, tuple[Any, ...]] = {}
    errors = {}
    scalars = _scalar_budgets(outcome, {name: values for _, name, (_, values) in named})
    for owner, name, (layout, values) in named:
        dims = axes.add(owner, name, layout)
        posterior[name] = ("chain", "draw", *dims), values[rows]
        if _is_numeric(values):
            inherited = stage.stage_one.fit(owner).inherited if owner in stage.graph.sources else 0
            error = _error(
                outcome, values, uses.get(owner), rows.size, inherited, scalars.get(name)
            )
            for member in _members(stage.graph, owner):
                if member.name in uses:
                    own = np.moveaxis(error, axis := layout.dims.index(member.plate), 0)
                    part = values.take(member.number, 1 + axis)
                    own[member.number] = _error(outcome, part, uses[member.name], rows.size)
                    posterior[name] = (*posterior[name][:2], {"approximate": ATTACHED})
            errors[name] = dims, error
    sampled = {"chain": np.arange(rows.shape[0]), "draw": np.arange(rows.shape[1])}
    return xr.Dataset(posterior, axes.coords | sampled), xr.Dataset(errors, axes.coords)


def _members(graph: Graph, owner: str) -> list[Member]:
    sources = [graph.sources[name] for name in graph.members.get(owner, ())]
    return [source for source in sources if isinstance(source, Member)]


def _own_variables(outcome: Outcome) -> dict[str, Variables]:
    """By sub-model, with a plate's members stacked again unless a shortcut took some out."""
    graph = outcome.stage.graph
    found: dict[str, Variables] = {}
    for owner, names in graph.members.items():
        parts = {name: outcome.attached[name].variables for name in names}
        members = _members(graph, owner)
        whole = members and all(parts.values())
        found |= {owner: stacked(members, list(parts.values()))} if whole else parts
    return found


def _scalar_budgets(outcome: Outcome, variables: dict[str, Array]) -> dict[str, Budget]:
    """All in one pass over the errors, which in a long graph are large."""
    names = [n for n, values in variables.items() if values.ndim == 1 and _is_numeric(values)]
    budgets: dict[str, Budget] = {}
    for part in batched(names, SLAB):
        budget = outcome.errors.budget(np.column_stack([variables[n] for n in part]).astype(float))
        budgets |= {name: budget[column : column + 1] for column, name in enumerate(part)}
    return budgets


def _is_numeric(values: Array) -> bool:
    return values.dtype.kind in "fiub"


def _error(
    outcome: Outcome,
    values: Array,
    use: Use | None,
    returned: int,
    inherited: float = 0,
    known: Budget | None = None,
) -> Array:
    budgets = ((known or outcome.errors.budget(p)).attaching(use, p) for p in _slabs(values))
    variances = [
        # Returning fewer draws than were stored adds the noise of choosing them.
        budget.total + budget.variance * (1 / returned - 1 / len(values) + inherited)
        for budget in budgets
    ]
    return np.sqrt(np.concatenate(variances)).reshape(values.shape[1:])


def returned_rows(stored: int, settings: Settings) -> Array:
    """Which stored draws are returned, shaped (chain, draw). No two chains share a walker."""
    rows = np.arange(stored).reshape(settings.chains, -1)
    return rows[:, np.arange(settings.returned) * rows.shape[1] // settings.returned]


def _slabs(values: Array) -> Iterator[Array]:
    flat = values.reshape(len(values), -1)
    for start in range(0, max(flat.shape[1], 1), SLAB):
        yield flat[:, start : start + SLAB].astype(float)


class Axes:
    """Dimensions for one dataset. A name that sub-models use differently gains a prefix."""

    def __init__(self, taken: set[str]) -> None:
        self.taken = taken | {"chain", "draw"}
        self.coords: dict[str, Array] = {}

    def add(self, owner: str, name: str, layout: Layout) -> tuple[str, ...]:
        dims: list[str] = []
        for axis, size in enumerate(layout.shape):
            labels = _storable(layout.labels(axis) or range(size))
            fallback = f"{name}_dim_{axis}"
            dim = (layout.dim(axis) or fallback).replace("/", "_")
            for choice in (dim, own_name(owner or name, dim), fallback):
                free = choice not in self.taken and choice not in dims
                if free and np.array_equal(self.coords.setdefault(choice, labels), labels):
                    break
            dims.append(choice)
        return tuple(dims)


def _storable(labels: object) -> Array:
    index = pd.Index(list(labels), tupleize_cols=False)  # type: ignore[call-overload]
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM":
        return index.to_numpy()
    return np.array([str(label) for label in index])
