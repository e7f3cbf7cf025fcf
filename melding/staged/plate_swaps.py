"""Which members' swaps can be made together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from melding.arrays import Array
from melding.graph import Graph
from melding.kernels import Move
from melding.kernels.plate_swap import PlateSwap
from melding.staged.terms import Evaluated


def plate_swaps(
    graph: Graph, swaps: Mapping[str, Any], evaluated: Mapping[str, Evaluated]
) -> list[Move]:
    """One move for the suppliers of each plate that an evaluated plate can guide."""
    groups: dict[str, dict[str, Any]] = {}
    for name, swap in swaps.items():
        groups.setdefault(graph.parent_name(name), {})[name] = swap
    moves: list[Move] = []
    for group in groups.values():
        guides = [
            (graph.sources[name].common, model, members)
            for name, model in evaluated.items()
            if len(group) > 1 and (members := _members_in(graph, name, list(group)))
        ]
        if guides:
            supplies = {swap.number: swap.supply for swap in group.values()}
            moves.append(PlateSwap(supplies, partial(_guide, guides)))
        else:
            moves += group.values()
    return moves


def _members_in(graph: Graph, name: str, suppliers: Sequence[str]) -> list[int] | None:
    """The evaluated plate's member that each supplier feeds, if each feeds one of its own."""
    common = graph.sources[name].common
    # A member's own parameters have to be carried along, which only a single swap does.
    if common is None or common.has_own:
        return None
    columns = graph.columns[name][common.columns]
    fed = [np.flatnonzero(np.isin(columns, graph.columns[s]).any(axis=1)) for s in suppliers]
    members = [int(own[0]) for own in fed if len(own) == 1]
    return members if len(set(members)) == len(suppliers) else None


def _guide(guides: list[tuple[Any, Evaluated, list[int]]], states: Array) -> Array:
    return np.sum(
        [
            common.terms(model.local(states[:, model.coordinates]))[:, members]
            for common, model, members in guides
        ],
        axis=0,
    )
