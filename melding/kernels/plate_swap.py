"""Swap the draws of many members at once, accepting or rejecting each by itself.

Each member takes Metropolis steps under a guide that is a sum over members, so that one evaluation
serves them all. Those steps are reversible under the guide. One more Metropolis test, of the
target over the guide, then makes the move exact whatever the guide leaves out.
"""

from collections.abc import Callable, Mapping

import numpy as np

from melding.arrays import Array, normalised, row_groups
from melding.kernels.swap import Supply
from melding.kernels.target import Population

STEPS = 3  # under the guide, for each test against the target


class PlateSwap:
    def __init__(self, supplies: Mapping[int, Supply], guide: Callable[[Array], Array]) -> None:
        """``guide`` maps states to a log density for each supply, shaped (chain, supply)."""
        self.numbers, self.supplies, self.guide = list(supplies), list(supplies.values()), guide
        self.coordinates = np.concatenate([supply.coordinates for supply in self.supplies])
        self.cumulative, excess = [], []
        for supply in self.supplies:
            usable = np.isfinite(supply.log_weight)
            with np.errstate(all="ignore"):
                # Each value of an indicator is offered alike, lest a rare one trap the chains.
                groups = row_groups(supply.values[:, ~(supply.values % 1).any(axis=0)])
                even = usable / np.bincount(groups, usable)[groups].clip(1)
                chances = np.nan_to_num(even / even.sum() + normalised(supply.log_weight)) / 2
                excess.append(np.where(usable, supply.log_weight - np.log(chances), -np.inf))
            self.cumulative.append(np.cumsum(chances))
        # The supplies' draws end to end.
        self.starts = np.cumsum([0, *map(len, excess)])[:-1]
        self.log_excess = np.concatenate(excess)
        self.values = np.concatenate([supply.values for supply in self.supplies])
        self.share = 1.0  # of the members, that try to move
        self.power = 1.0  # of the guide; pooling often takes part of it back out
        self.products = np.zeros(2)

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        self.terms = population.touching(self.coordinates)
        if self.products[1] > 0:
            self.power = float(np.clip(self.products[0] / self.products[1], 0, 1.5))
        self.products[:] = 0

    def _values(self, held: Array) -> Array:
        return self.values[held + self.starts].reshape(len(held), -1)

    def _guide(self, states: Array, held: Array) -> Array:
        states[:, self.coordinates] = self._values(held)
        return self.guide(states)

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        states, before = population.states.copy(), population.held[:, self.numbers]
        held, trying = before, rng.random(before.shape) < self.share
        first = current = self._guide(states, held)
        for _ in range(STEPS):
            offered = np.column_stack(
                [np.searchsorted(c, rng.random(len(held)) * c[-1]) for c in self.cumulative]
            )
            guide = self._guide(states, offered)
            gain = self.log_excess[offered + self.starts] - self.log_excess[held + self.starts]
            gain += self.power * (guide - current)
            taken = trying & (-rng.standard_exponential(held.shape) < gain)
            held, current = np.where(taken, offered, held), np.where(taken, guide, current)
        change = (current - first).sum(axis=1)
        accepted, log_ratio = population.metropolis(
            self.coordinates, self._values(held), self.terms, -self.power * change, rng
        )
        population.held[:, self.numbers] = np.where(accepted[:, None], held, before)
        if tuning:
            finite = np.isfinite(log_ratio)
            actual = (log_ratio + self.power * change)[finite]
            self.products += actual @ change[finite], change[finite] @ change[finite]
            share = self.share * np.exp(accepted.mean() - 0.4)
            self.share = float(np.clip(share, 1 / len(self.numbers), 1))
