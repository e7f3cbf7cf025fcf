"""What a pooling rule is: it names the marginals it needs, and says how they combine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.graph import Graph, Link
from melding.quantities import unknown_name

type Weights = Mapping[str, float] | float


class Key(NamedTuple):
    """One sub-model's marginal over some columns: its prior, or else its posterior."""

    submodel: str
    columns: tuple[int, ...]
    posterior: bool = False


@dataclass(frozen=True)
class Power:
    """A marginal raised to a power. Powers that cancel are never estimated."""

    key: Key
    exponent: float = 1.0
    needs_normalised = False

    @property
    def keys(self) -> tuple[Key, ...]:
        return (self.key,)

    @property
    def is_density(self) -> bool:
        return self.exponent == 1

    def combine(self, log_marginals: Array) -> Array:
        return self.exponent * log_marginals[0]


@dataclass(frozen=True)
class Combination:
    """Any function from log marginals, shaped (key, point), to a log density."""

    keys: tuple[Key, ...]
    combine: Callable[[Array], Array]
    needs_normalised: bool = True
    is_density: bool = False  # it integrates to 1 if the marginals do


type Factor = Power | Combination


def factor_columns(factor: Factor) -> Array:
    return np.unique(np.concatenate([key.columns for key in factor.keys]))


def merged(factors: Iterable[Factor]) -> list[Factor]:
    """The same product, with each marginal's powers added and zero powers dropped."""
    exponents: dict[Key, float] = {}
    rest: list[Factor] = []
    for factor in factors:
        if isinstance(factor, Power):
            exponents[factor.key] = exponents.get(factor.key, 0.0) + factor.exponent
        else:
            rest.append(factor)
    return [Power(key, power) for key, power in exponents.items() if abs(power) > 1e-12] + rest


class Priors:
    """The priors that a rule is to pool: those of every column, or of the ones left to it."""

    def __init__(self, graph: Graph, columns: Array | None = None) -> None:
        self.graph = graph
        self.links = graph.links if columns is None else graph.links_among(columns)
        self.columns = {column for link in self.links for column in link.columns}
        self.submodels = list(dict.fromkeys(m for link in self.links for m in link.submodels))

    def of(self, submodel: str, columns: Iterable[int] | None = None) -> Key:
        """A sub-model's joint prior of the given columns; by default, of all that it has here."""
        chosen = self.columns if columns is None else set(columns)
        return Key(submodel, tuple(int(c) for c in self.graph.columns[submodel] if c in chosen))

    def by_link(self) -> list[dict[str, tuple[Key, ...]]]:
        """Each link's priors, by sub-model. A plate has one for each member, to be multiplied.

        Its members' links count as one, as they would without ``plate=``.
        """
        groups: dict[frozenset[str], list[Link]] = {}
        for link in self.links:
            parents = frozenset(map(self.graph.parent_name, link.submodels))
            groups.setdefault(parents, []).append(link)
        found = []
        for links in groups.values():
            columns = {column for link in links for column in link.columns}
            keys: dict[str, tuple[Key, ...]] = {}
            for name in dict.fromkeys(name for link in links for name in link.submodels):
                parent = self.graph.parent_name(name)
                keys[parent] = *keys.get(parent, ()), self.of(name, columns)
            found.append(keys)
        return found

    def is_flat(self, key: Key) -> bool:
        return self.graph.sources[key.submodel].is_flat(self.graph.local(*key[:2]))

    def weights(self, rule: str, weights: Weights) -> dict[str, float]:
        """A weight for each sub-model, with some weight on every link."""
        if not isinstance(weights, Mapping):
            weights = dict.fromkeys(self.submodels, weights)
        graph, weights = self.graph, self.graph.by_member(weights)
        for name in weights.keys() - graph.sources.keys():
            raise unknown_name(f"{rule} pooling: there is no sub-model", name, graph.members)
        if missing := [*{graph.parent_name(m): 0 for m in self.submodels if m not in weights}]:
            raise SpecificationError(
                f"{rule} pooling has no weight for {missing}. Give every sub-model one, even if 0."
            )
        for link in self.links:
            if not any(weights[name] for name in link.submodels):
                raise SpecificationError(
                    f"{rule} pooling gives {link.label!r} no prior: the weights of "
                    f"{list(link.submodels)} are all 0. Make one of them positive."
                )
        return dict(weights)


@runtime_checkable
class PoolingRule(Protocol):
    def factors(self, priors: Priors) -> Sequence[Factor]:
        """Factors whose product is the pooled prior, up to a constant."""


def check_weights(rule: str, weights: Weights | None) -> None:
    if weights is None:
        return
    named = weights if isinstance(weights, Mapping) else {"every sub-model": weights}
    for name, weight in named.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise SpecificationError(
                f"{rule} pooling: the weight of {name!r} is {weight!r}. Give a mapping from "
                "sub-model names to finite weights, none negative."
            )
