"""One owner's prior for each shared quantity."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from melding.errors import SpecificationError
from melding.pooling.rule import Factor, PoolingRule, Power, Priors
from melding.quantities import unknown_name


@dataclass(frozen=True)
class Dictatorial:
    """``owner`` is a sub-model's name, or a mapping from shared names to their owners.

    Quantities with the same owner keep their joint prior. ``rest`` pools any that have none.
    """

    owner: str | Mapping[str, str]
    rest: PoolingRule | None = None

    def factors(self, priors: Priors) -> list[Factor]:
        owned = self._owned(priors)
        factors: list[Factor] = [Power(priors.of(name, own)) for name, own in owned.items() if own]
        left = np.array(sorted(priors.columns.difference(*owned.values())))
        if not len(left):
            return factors
        if self.rest is None:
            raise SpecificationError(
                f"Dictatorial pooling leaves {priors.graph.label(left)!r} with no owner. Map every "
                "shared name to an owner, or pool the others with rest=pooling.Logarithmic()."
            )
        return [*factors, *self.rest.factors(Priors(priors.graph, left))]

    def _owned(self, priors: Priors) -> dict[str, set[int]]:
        graph = priors.graph
        owners = self.owner.values() if isinstance(self.owner, Mapping) else [self.owner]
        for name in owners:
            if not isinstance(name, str) or name not in graph.members:
                raise unknown_name(
                    "Dictatorial pooling: there is no sub-model", name, graph.members
                )
        if isinstance(self.owner, str):
            return {name: set(priors.of(name).columns) for name in graph.members[self.owner]}
        named = {name: [column] for column, name in enumerate(graph.column_names)}
        named |= {name: columns.tolist() for name, columns in graph.quantities.items()}
        owner_of: dict[int, str] = {}
        for quantity, name in self.owner.items():
            if quantity not in named:
                raise unknown_name(
                    "Dictatorial pooling: nothing shares", quantity, graph.quantities
                )
            held = {int(c): member for member in graph.members[name] for c in graph.columns[member]}
            if not set(named[quantity]) <= held.keys():
                raise SpecificationError(
                    f"Dictatorial pooling: sub-model {name!r} does not share {quantity!r}, so it "
                    "has no prior for it. Name an owner that shares it."
                )
            owner_of |= {c: held[c] for c in priors.columns.intersection(named[quantity])}
        members = [member for name in owners for member in graph.members[name]]
        return {name: {c for c, owner in owner_of.items() if owner == name} for name in members}

    def __repr__(self) -> str:
        return f"Dictatorial({self.owner!r}" + (f", rest={self.rest!r})" if self.rest else ")")
