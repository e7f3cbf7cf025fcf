"""Moves between modes, which gradients cannot make."""

import numpy as np

from melding.arrays import Array, standardised_moment
from melding.densities.normals import NormalMixture
from melding.kernels.carry import Carry
from melding.kernels.target import Population


def split_coordinates(states: Array, most: int = 4) -> Array:
    """The coordinates along which the states most plainly fall into separate groups."""
    score = _bimodality(states)
    order = np.argsort(-score)[:most]
    return order[score[order] > 0.75]


def _bimodality(values: Array) -> Array:
    """Sarle's coefficient, by column: 1/3 for a normal, 5/9 for a uniform and 1 for two points."""
    with np.errstate(all="ignore"):
        skew, kurtosis = standardised_moment(values, 3), standardised_moment(values, 4)
        return np.where(kurtosis >= 0.99, (skew**2 + 1) / kurtosis, 0.0)


def parting_direction(white: Array) -> Array:
    """Where whitened points are likeliest to have two modes: along an axis of extreme kurtosis."""
    axes = np.linalg.eigh((white.T * (white**2).sum(axis=1)) @ white)[1]
    axes = np.hstack([axes, np.eye(len(axes))])
    return axes[:, _bimodality(white @ axes).argmax()]


class Jump:
    """Independent proposals near where any chain has been. It rests if they are never taken."""

    def __init__(self, coordinates: Array, movable: Array, share: float = 1.0) -> None:
        """It is tried in ``share`` of the sweeps."""
        self.coordinates, self.movable, self.share = coordinates, movable, share
        self.acceptance = 1.0

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        points = recent[:, self.coordinates]
        movable = np.setdiff1d(self.movable, self.coordinates)
        self.carry = Carry(population, self.coordinates, movable, recent, points)
        overall = NormalMixture.fit_normal(points)
        white = overall.whiten(points)[0]
        direction = parting_direction(white)
        # Kernels that are narrow only along that direction.
        along, axis = rng.choice(white @ direction, 48), overall.roots[0] @ direction
        kernels = NormalMixture.around(
            overall.means[0] + np.outer(along, axis),
            overall.covariances[0] - 0.97 * np.outer(axis, axis),
        )
        wide = overall.widened(1 + 3 / len(self.coordinates))
        self.proposal = NormalMixture.blend([kernels, wide], [0.7, 0.3])

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        if (not tuning and self.acceptance < 0.03) or rng.random() > self.share:
            return
        current = population.states[:, self.coordinates]
        offered, log_ratio = self.proposal.propose(current, rng)
        accepted = self.carry.propose(population, offered, offered - current, log_ratio, rng)
        if tuning:
            self.acceptance += 0.2 * (accepted.mean() - self.acceptance)


class Leap:
    """Proposals at modes known beforehand, which stay on offer when no chain is in them."""

    def __init__(self, coordinates: Array, modes: NormalMixture) -> None:
        self.coordinates = coordinates
        self.proposal = NormalMixture.blend([modes, modes.widened(4)], [0.75, 0.25])

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        self.terms = population.touching(self.coordinates)

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        offered, log_ratio = self.proposal.propose(population.states[:, self.coordinates], rng)
        population.metropolis(self.coordinates, offered, self.terms, log_ratio, rng)


class ModeJumps:
    """Jumps along whichever single coordinates the chains turn out to be split by."""

    def __init__(self, coordinates: Array, movable: Array) -> None:
        self.coordinates, self.movable = coordinates, movable
        self.jumps: list[Jump] = []

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        split = self.coordinates[split_coordinates(recent[:, self.coordinates])]
        self.jumps = [Jump(block, self.movable) for block in split[:, None]]
        for jump in self.jumps:
            jump.adapt(population, recent, rng)

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        for jump in self.jumps:
            jump.step(population, rng, tuning)
