"""Which sub-models enter the joint model with their own density."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np

from melding.arrays import Array
from melding.plan import Plan, Role
from melding.pymc.source import PyMCSource
from melding.pymc.transplant import is_elementwise


def free_positions(source: PyMCSource, tied_too: bool = False) -> Array:
    """Where each column stands among the model's values, or -1 if the model computes it.

    Elements that a transform ties together, as in a simplex, count as computed unless ``tied_too``.
    """
    snapshot = source.snapshot
    tied = np.zeros(len(snapshot.initial_values), bool)
    for rv, places in snapshot.value_places.items():
        tied[places] = not (tied_too or is_elementwise(snapshot.transforms[rv]))
    each, taken = [], set[int]()
    for found in source.found:
        own = found.positions
        if own is None or tied[own].any() or len(set(own) - taken) < len(own):
            each.append(np.full(found.quantity.layout.size, -1))
        else:
            each.append(own)
            taken.update(own)
    return np.concatenate(each)


def entrants(plan: Plan) -> dict[str, PyMCSource]:
    """Each comes after those that compute the columns it takes as given.

    Only one can compute a column, and no two can wait on each other. The rest send messages.
    """
    graph = plan.graph
    sources = {n: s for n, s in graph.sources.items() if isinstance(s, PyMCSource)}
    computed = {n: set(graph.columns[n][free_positions(s) < 0]) for n, s in sources.items()}

    def priority(name: str) -> tuple[Any, ...]:
        # A message loses more the more columns it has, and costs more if it needs a fit.
        size = len(sources[name].snapshot.initial_values)
        return bool(computed[name]), -len(computed[name]), not sources[name].has_data, -size, name

    waits = nx.DiGraph()
    for name in sorted(sources, key=priority):
        others = list(waits)
        if any(computed[name] & computed[other] for other in others):
            continue
        waits.add_node(name)
        for other in others:
            for first, second in ((name, other), (other, name)):
                if not computed[first].isdisjoint(graph.columns[second]):
                    waits.add_edge(first, second)
        if computed[name] and not nx.is_directed_acyclic_graph(waits):
            waits.remove_node(name)
    order = nx.lexicographical_topological_sort(waits, key=list(sources).index)
    return {name: sources[name] for name in order}


def joint_plan(plan: Plan) -> Plan:
    entered = entrants(plan)
    roles = {n: Role.EVALUATED if n in entered else Role.MESSAGE for n in plan.graph.sources}
    return replace(plan, roles=roles)
