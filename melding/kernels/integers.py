"""Moves along integer coordinates."""

import numpy as np

from melding.arrays import Array, moments
from melding.kernels.carry import Carry
from melding.kernels.target import Population
from melding.support import Support

JUMP_SHARE = 0.3  # of a coordinate's proposals; the rest are steps of a walk
BLIND_SHARE = 0.5  # of its jumps, which are uniform; the rest go where chains have been
MOST_LISTED = 1000  # values between known bounds, for a jump to try them all
MOST_CLASSES = 6  # values, for each to carry the neighbours to a place of its own


class IntegerMoves:
    """Each coordinate alone, by a walk or a jump, and then a walk of them all together."""

    def __init__(self, coordinates: Array, bounds: Support, movable: Array) -> None:
        self.coordinates, self.bounds, self.movable = coordinates, bounds, movable
        self.joint_scale = 2.0 / len(self.coordinates) ** 0.5

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        block, values = self.coordinates, recent[:, self.coordinates]
        covariance = moments(values)[1] + 0.05 * np.eye(len(block))
        strides = 2.4 / np.sqrt(np.diag(np.linalg.inv(covariance)))
        each = zip(block, strides, self.bounds.lower, self.bounds.upper, strict=True)
        self.sites = [_Site(population, self.movable, recent, *own) for own in each]
        self.carry = Carry(population, block, self.movable, recent, values)
        self.root = np.linalg.cholesky(covariance)

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        for site in self.sites:
            site.step(population, rng, tuning)
        for _ in range(min(len(self.sites) - 1, 4)):
            noise = rng.standard_normal((len(population), len(self.sites)))
            step = np.rint(self.joint_scale * noise @ self.root.T)
            values = population.states[:, self.coordinates] + step
            accepted = self.carry.propose(population, values, step, 0.0, rng)
            self.joint_scale *= np.exp(tuning * 0.3 * (accepted.mean() - 0.25))


class _Site:
    """One coordinate. A walk alone would never reach a distant class or change point."""

    def __init__(
        self,
        population: Population,
        movable: Array,
        recent: Array,
        coordinate: int,
        stride: float,
        lower: float,
        upper: float,
    ) -> None:
        self.coordinate, self.stride, self.visited = coordinate, stride, recent[:, coordinate]
        self.seen, counts = np.unique(self.visited, return_counts=True)
        self.shares = counts / len(recent)
        reach = np.inf if upper - lower < MOST_LISTED else 10 + np.ptp(self.seen)
        self.low, self.high = max(lower, self.seen[0] - reach), min(upper, self.seen[-1] + reach)
        block = np.array([coordinate])
        self.carry = Carry(population, block, movable, recent, self._features(self.visited))

    def _features(self, values: Array) -> Array:
        few = len(self.seen) <= MOST_CLASSES
        return (values[:, None] == self.seen) * 1.0 if few else values[:, None]

    def _log_chance(self, values: Array) -> Array:
        """Of a jump to these values."""
        place = np.searchsorted(self.seen[:-1], values)
        known = self.shares[place] * (self.seen[place] == values)
        blind = ((self.low <= values) & (values <= self.high)) / (self.high - self.low + 1)
        return np.log(BLIND_SHARE * blind + (1 - BLIND_SHARE) * known)

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        current = population.states[:, self.coordinate]
        (kind, level), noise = rng.random((2, len(current))), rng.standard_normal(len(current))
        jumps = kind < JUMP_SHARE
        landing = np.where(
            kind < JUMP_SHARE * BLIND_SHARE,
            self.low + np.floor(level * (self.high - self.low + 1)),
            self.visited[(level * len(self.visited)).astype(int)],
        )
        walked = current + np.sign(noise) * np.ceil(np.abs(noise) * self.stride)
        offered = np.where(jumps, landing, walked)
        log_ratio = np.where(jumps, self._log_chance(current) - self._log_chance(offered), 0.0)
        step = self._features(offered) - self._features(current)
        accepted = self.carry.propose(population, offered[:, None], step, log_ratio, rng)
        if tuning and not jumps.all():
            self.stride *= np.exp(accepted[~jumps].mean() - 0.35)
