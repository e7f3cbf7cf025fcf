"""One proposal for the whole state. In few dimensions it does the work of all the other moves."""

from collections.abc import Sequence

import numpy as np

from melding.arrays import Array, slopes
from melding.densities.normals import NormalMixture
from melding.kernels.population import Move, divergent
from melding.kernels.swap import Swap
from melding.kernels.target import Population

MOST_REFRESHED = 10  # coordinates
AMPLE, USELESS = 0.45, 0.1  # shares of the proposals accepted
OTHERS_SHARE = 0.15  # of sweeps, in which the other moves still look after the tails


class Refresh:
    """A new draw from every supply, and the rest from a regression on those draws."""

    def __init__(self, others: Sequence[Move], continuous: Array) -> None:
        self.others, self.continuous = others, continuous
        self.swaps = [move for move in others if isinstance(move, Swap)]
        supplied = [swap.supply.coordinates for swap in self.swaps]
        self.coordinates = np.concatenate([*supplied, continuous])
        self.acceptance = AMPLE

    @property
    def divergent(self) -> float:
        return divergent(self.others)

    def _features(self, held: Array) -> Array:
        real = [swap.supply.real[held[:, swap.number]] for swap in self.swaps]
        return np.hstack([np.empty((len(held), 0)), *real])

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        for move in self.others:
            move.adapt(population, recent, rng)
        self.terms = population.touching(self.coordinates)
        features = self._features(recent[:, population.states.shape[1] :].astype(int))
        free = recent[:, self.continuous]
        if free.size:
            self.shear = _Shear(features, free)
            normal = NormalMixture.fit_normal(self.shear.residuals(features, free))
            self.residuals = NormalMixture.blend([normal, normal.widened(2)], [0.9, 0.1])

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        if tuning or self.acceptance > USELESS:
            accepted = self._propose(population, rng)
            self.acceptance += tuning * 0.3 * (accepted.mean() - self.acceptance)
        if self.acceptance <= AMPLE or rng.random() < OTHERS_SHARE * (1 + tuning):
            for move in self.others:
                move.step(population, rng, tuning)

    def _propose(self, population: Population, rng: np.random.Generator) -> Array:
        held, offered = population.held, population.held.copy()
        values, log_ratio = [], np.zeros(len(population))
        for swap in self.swaps:
            offered[:, swap.number], gain = swap.offer(held[:, swap.number], rng)
            values.append(swap.supply.values[offered[:, swap.number]])
            log_ratio += gain
        if len(self.continuous):
            old = self.shear.residuals(self._features(held), population.states[:, self.continuous])
            new, gain = self.residuals.propose(old, rng)
            values.append(self.shear.values(self._features(offered), new))
            log_ratio += gain
        proposal = np.hstack(values)
        accepted = population.metropolis(self.coordinates, proposal, self.terms, log_ratio, rng)[0]
        held[accepted] = offered[accepted]
        return accepted


class _Shear:
    """Takes from each coordinate a quadratic in the features and the coordinates before it.

    That straightens a curved ridge, and preserves volume.
    """

    def __init__(self, features: Array, values: Array) -> None:
        points = np.hstack([features, values])
        self.mean, self.sd = points.mean(axis=0), points.std(axis=0) + 1e-300
        self.first, self.pairs = features.shape[1], np.tril_indices(points.shape[1])
        design = self._design(points)
        needs = np.concatenate([np.arange(points.shape[1]), self.pairs[0]])
        self.slopes = np.zeros((design.shape[1], values.shape[1]))
        for column, outcome in enumerate(values.T):
            if (earlier := needs < self.first + column).any():
                self.slopes[earlier, column] = slopes(design[:, earlier], outcome[:, None])[:, 0]

    def _design(self, points: Array) -> Array:
        standard = (points - self.mean) / self.sd
        near = standard.clip(-3.5, 3.5)
        return np.hstack([standard, near[:, self.pairs[0]] * near[:, self.pairs[1]]])

    def residuals(self, features: Array, values: Array) -> Array:
        return values - self._design(np.hstack([features, values])) @ self.slopes

    def values(self, features: Array, residuals: Array) -> Array:
        points = np.hstack([features, residuals])
        for column, own in enumerate(self.slopes.T):
            points[:, self.first + column] += self._design(points) @ own
        return points[:, self.first :]
