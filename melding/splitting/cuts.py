"""Which terms of a model's density fall on which side of a cut."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
from pytensor.compile.ops import ViewOp
from pytensor.graph.traversal import ancestors

from melding.errors import SpecificationError
from melding.quantities import split_index, unknown_name


@dataclass
class Side:
    """The terms that stay together, and the cut nodes that they define or use."""

    terms: set[str]
    cuts: set[str]

    @property
    def inherited(self) -> set[str]:
        return self.cuts - self.terms


class Dependence:
    """The model's named variables, each with those that it uses directly.

    Every random variable and Potential is a *term* of the density. So is a Deterministic at which
    the model is cut; other Deterministics only pass their inputs on.
    """

    def __init__(self, model: Any) -> None:
        kinds = model.free_RVs, model.observed_RVs, model.potentials, model.deterministics
        self.free, self.observed, self.potentials, self.derived = (
            {variable.name: variable for variable in kind} for kind in kinds
        )
        self.named = self.free | self.observed | self.potentials | self.derived
        self.order = {name: place for place, name in enumerate(model.named_vars)}
        self.evidence = self.observed.keys() | self.potentials.keys()
        names = {v: name for name, v in (self.free | self.observed | self.derived).items()}
        # pm.Deterministic names a view, and models often go on to use the expression itself.
        self.aliases = {}
        for name, variable in self.derived.items():
            viewed = variable.owner.inputs[0] if _is_view(variable) else variable
            if viewed not in names:
                self.aliases[name], names[viewed] = viewed, name
        self.parents = {}
        for name, variable in self.named.items():
            start = self.aliases.get(name, variable)
            inputs = [start] if name in self.potentials else start.owner.inputs
            used = {names[v] for v in ancestors(inputs, names) if v in names}
            self.parents[name] = used - self.observed.keys()
        # Imputation splits one distribution into an observed and a free variable.
        self.siblings = {
            name: {names[v] for v in rv.owner.outputs if v in names} - {name}
            for name, rv in (self.free | self.observed).items()
        }

    def sorted(self, names: Collection[str]) -> list[str]:
        return sorted(names, key=self.order.__getitem__)

    def inputs(self, name: str, cuts: Collection[str]) -> set[str]:
        """The free variables and cut nodes that it uses, through any other Deterministics."""
        seen, frontier = set(), list(self.parents[name])
        while frontier:
            if (parent := frontier.pop()) not in seen:
                seen.add(parent)
                if parent in self.derived and parent not in cuts:
                    frontier += self.parents[parent]
        return {parent for parent in seen if parent in self.free or parent in cuts}

    def is_root(self, name: str) -> bool:
        return name in self.free and not self.inputs(name, ()) and not self.siblings[name]

    @property
    def candidates(self) -> list[str]:
        return self.sorted([*self.free, *(d for d in self.derived if self.inputs(d, ()))])

    def check_names(self, cuts: Sequence[str]) -> None:
        for name in set(cuts).difference(self.candidates):
            array = split_index(name)[0]
            if name in self.named:
                raise SpecificationError(
                    f"Cannot cut at {name!r}, which is data, a constant or a Potential. Cut at a "
                    "free variable or a Deterministic: melding.split_points(model) lists them."
                )
            if array in self.named:
                raise SpecificationError(
                    f"Cannot cut at the element {name!r}. Cut at the whole of {array!r}, or name "
                    "the element with pm.Deterministic and cut there."
                )
            raise unknown_name("The model has no variable", name, self.candidates)


def _is_view(variable: Any) -> bool:
    op = variable.owner.op
    is_identity = isinstance(op, ViewOp) or str(getattr(op, "scalar_op", "")) == "identity"
    return is_identity and variable.owner.inputs[0].owner is not None


class Cut:
    def __init__(self, dependence: Dependence, nodes: Sequence[str]) -> None:
        self.dependence, self.nodes = dependence, set(nodes)
        terms = dependence.sorted({*dependence.free, *dependence.evidence, *nodes})
        self.inputs = {term: dependence.inputs(term, nodes) for term in terms}
        self.ties = nx.Graph()
        self.ties.add_nodes_from(terms)
        for term in terms:
            tied = (self.inputs[term] - self.nodes) | dependence.siblings.get(term, set())
            self.ties.add_edges_from((term, other) for other in dependence.sorted(tied))
        self.sides = [
            Side(own, self.nodes & own.union(*(self.inputs[term] for term in own)))
            for own in nx.connected_components(self.ties)
        ]
        self._absorb_trivial_sides()

    def holders(self, node: str) -> list[Side]:
        return [side for side in self.sides if node in side.cuts]

    @property
    def idle(self) -> list[str]:
        """The cut nodes that separate nothing."""
        return self.dependence.sorted([node for node in self.nodes if len(self.holders(node)) < 2])

    def _merge(self, side: Side, into: Side) -> None:
        into.terms |= side.terms
        into.cuts |= side.cuts
        self.sides.remove(side)

    def _absorb_trivial_sides(self) -> None:
        """A root's bare prior is no sub-model, and nor is a prediction unless it was cut off."""
        for side in list(self.sides):
            if (
                len(side.terms) == 1
                and side.cuts
                and self.dependence.is_root(node := min(side.terms))
            ):
                users = [other for other in self.holders(node) if other is not side]
                if users:
                    self._merge(side, max(users, key=self._has_evidence))
        for side in list(self.sides):
            if side.cuts and not self._has_evidence(side) and side.inherited == side.cuts:
                hosts = [s for s in self.sides if s is not side and side.cuts <= s.cuts]
                if hosts and all(len(self.holders(node)) > 2 for node in side.cuts):
                    self._merge(side, hosts[0])
        # Pieces of the model that were never connected ride along with the first side that is cut.
        links = nx.Graph((n, node) for n, side in enumerate(self.sides) for node in side.cuts)
        firsts = [min(piece - self.nodes) for piece in nx.connected_components(links)]
        first, *others = [self.sides[n] for n in firsts] + [s for s in self.sides if not s.cuts]
        for side in others:
            self._merge(side, first)

    def _has_evidence(self, side: Side) -> bool:
        return not side.terms.isdisjoint(self.dependence.evidence)

    def check(self) -> None:
        for node in self.idle:
            raise SpecificationError(
                f"Cannot cut at {node!r}: {self._why_idle(node)} melding.split_points(model) lists "
                "the valid cuts."
            )

    def _why_idle(self, node: str) -> str:
        children = [term for term, inputs in self.inputs.items() if node in inputs]
        parents = self.dependence.sorted(self.inputs[node] - self.nodes)
        ties = self.ties.subgraph(set(self.ties) - {node})
        pairs = [*itertools.product(parents, children), *itertools.combinations(children, 2)]
        for start, end in pairs:
            if nx.has_path(ties, start, end):
                path = nx.shortest_path(ties, start, end)
                return (
                    f"its sides stay dependent through {self._describe(path)}. Cut at a free "
                    "variable on that path as well, or cut elsewhere."
                )
        if len(parents) > 1:
            path = [parents[0], node, parents[1]]
            return f"its sides stay dependent through {self._describe(path)}. Cut elsewhere."
        if children:
            return f"only {children[0]!r} depends on it, which leaves nothing for a second part."
        return "nothing depends on it, which leaves nothing for a second part."

    def _describe(self, path: list[str]) -> str:
        text, colliders = path[0], []
        for before, after in itertools.pairwise(path):
            text += f" {'->' if before in self.inputs[after] else '<-'} {after}"
        for before, middle, after in zip(path, path[1:], path[2:], strict=False):
            if {before, after} <= self.inputs[middle]:
                colliders.append(middle)
        kind = f"the collider {colliders[0]!r}" if colliders else "a second path"
        return f"{kind}, {text}"
