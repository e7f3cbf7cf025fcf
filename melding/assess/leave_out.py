"""The meld again, without each sub-model's data in turn."""

from collections.abc import Sequence

import xarray as xr

from melding.assess.stand_ins import WithoutData, fit_with
from melding.errors import SpecificationError
from melding.graph import Graph
from melding.plan import Plan
from melding.quantities import unknown_name
from melding.staged.stage_one import StageOne


def names_to_leave_out(graph: Graph, names: str | Sequence[str] | None) -> list[str]:
    with_data = [name for name, source in graph.sources.items() if source.has_data]
    chosen = with_data if names is None else [names] if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in graph.sources:
            raise unknown_name("leave_one_out: there is no sub-model", name, graph.sources)
        if name not in with_data:
            raise SpecificationError(
                f"Sub-model {name!r} has no data to leave out. To see what its prior does, use "
                f"meld.sweep({name!r})."
            )
    return chosen


def leave_one_out(plan: Plan, one: StageOne, names: list[str]) -> dict[str, xr.DataTree]:
    """The pooled prior stays as it is, so this has a meaning for every rule and graph."""
    fits = {}
    for name in names:
        stand_in = WithoutData(plan.graph.sources[name], one.first[name])
        fits[name] = fit_with(stand_in, one, plan.rule, f"no data from {name}")
        fits[name].attrs["left_out"] = name
    return fits
