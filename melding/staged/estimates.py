"""The densities estimated from stage one's draws, each for the region where the meld lies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from melding.arrays import Array, standardised_moment
from melding.densities import Automatic, Estimator
from melding.densities.estimate import Weighed
from melding.densities.strata import Fitted, estimate_density
from melding.errors import UnreliableResult
from melding.graph import Graph
from melding.pooling.rule import Key
from melding.sources.base import Draws, Marginal
from melding.staged.tasks import Runner

type Estimators = Estimator | Mapping[str, Estimator] | None


class Estimates:
    def __init__(
        self, graph: Graph, runner: Runner, estimators: Estimators, fits: Mapping[str, Draws]
    ) -> None:
        """``fits`` holds each sub-model's first fit by the time that anything is estimated."""
        self.graph, self.runner, self.estimators, self.fits = graph, runner, estimators, fits
        self.fitted: dict[Key, Fitted] = {}

    def serves(self, key: Key, region: Array) -> bool:
        """Whether the density at hand, if any, was fitted for a region like this one."""
        return key not in self.fitted or self.fitted[key].serves(region[:, key.columns])

    def marginals(self, draws: Mapping[Key, Draws], region: Array) -> dict[Key, Marginal]:
        automatic, chosen = {}, self.estimators
        for key, own in draws.items():
            if key in self.fitted and self.serves(key, region):
                continue
            estimator = chosen.get(key.submodel) if isinstance(chosen, Mapping) else chosen
            if estimator is None:
                skewed = key.posterior and bool(self._skewed[list(key.columns)].any())
                automatic[key] = self._work(key, own, region, Automatic(skewed))
            else:
                # A user's estimator need not survive pickling, so it stays in this process.
                self.fitted[key] = self._work(key, own, region, estimator)()
        self.fitted.update(self.runner.finishing(automatic))
        return {key: _as_marginal(self.fitted[key]) for key in draws}

    def _work(
        self, key: Key, draws: Draws, region: Array, estimator: Estimator
    ) -> Callable[[], Fitted]:
        support = self.graph.sources[key.submodel].support[self.graph.local(*key[:2])]
        # Pickling would pack a view's values, and so change how sums of them round.
        values, efficiency = np.ascontiguousarray(draws.shared), draws.ess / len(draws)
        weighed = Weighed(values, draws.log_weight, draws.blocks, efficiency, support, draws.base)
        rng = self.runner.rng("estimate", key.submodel, key.posterior, draws.shared[:9])
        inputs = weighed, region[:, key.columns], estimator, key.posterior, rng
        return partial(_estimate_or_refuse, describe(self.graph, key), *inputs)

    @cached_property
    def _skewed(self) -> Array:
        """The columns in which several fits lean the same way.

        Each fit may hide its skew in its noise, but to ignore them all would add up to a bias.
        """
        total, count = np.zeros((2, len(self.graph.column_names)))
        for name, columns in self.graph.columns.items():
            draws = self.fits[name]
            real = self.graph.support[columns].smoothed().to_real(draws.shared).clip(-1e50, 1e50)
            total[columns] += standardised_moment(real, 3) * (draws.ess / 6) ** 0.5
            count[columns] += 1
        return (count > 2) & (np.abs(total) > 4 * count**0.5)


def describe(graph: Graph, key: Key) -> str:
    kind = "posterior" if key.posterior else "prior"
    return f"the {kind} of {graph.label(key.columns)!r} in {key.submodel!r}"


def _estimate_or_refuse(what: str, *inputs: Any) -> Fitted:
    try:
        return estimate_density(*inputs)
    except UnreliableResult as error:
        raise UnreliableResult(f"Cannot estimate {what}: {error}.") from None


def _as_marginal(estimate: Fitted) -> Marginal:
    return Marginal(
        estimate.log_density, method=estimate.method, covers=estimate.covers, errors=estimate.errors
    )
