"""Moves for members that share a location and a scale, and so form a funnel as the scale shrinks.

Given its parents, each member is close to a normal that combines its prior with its likelihood.
Measured against that normal it hardly depends on them, whether the data are weak or strong. So the
parents move with those measures held still, and the members move in steps of that normal's sd.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from melding.arrays import Array
from melding.densities.normals import NormalMixture
from melding.kernels.carry import Carry
from melding.kernels.target import Population

MOST_PARENTS = 30
# Each member's likelihood is tried with these precisions, over that of its draws.
_PRECISIONS = np.geomspace(0.02, 2, 21)


@dataclass(frozen=True, eq=False)
class Hierarchy:
    members: Array
    parents: Array  # they include all that the scale depends on and that other moves could change
    inputs: Array  # all that the location or the scale depends on; no member is among them
    prior: Callable[[Array], tuple[Array, Array]]  # from states, each member's location and scale

    def within(self, places: Array, local: Callable[[Array], Array]) -> Hierarchy:
        """As part of larger states, which hold its coordinates at ``places``."""
        moved = places[self.members], places[self.parents], places[self.inputs]
        return Hierarchy(*moved, lambda states: self.prior(local(states)))


class ParentMove:
    """Proposes new parents, and takes the members along."""

    def __init__(self, hierarchy: Hierarchy, movable: Array) -> None:
        self.members, self.parents = hierarchy.members, hierarchy.parents
        self.prior, self.stride = hierarchy.prior, 2 / len(self.parents) ** 0.5
        self.block = np.concatenate([self.parents, self.members])
        # Were an input carried along, the way back would place the members differently.
        self.movable = np.setdiff1d(movable, hierarchy.inputs)

    def conditional(self, states: Array) -> tuple[Array, Array]:
        """Each member's approximate mean and sd, given the parents."""
        location, scale = self.prior(states)
        variance = 1 / (scale**-2.0 + self.precision)
        return variance * (location / scale**2 + self.pull), np.sqrt(variance)

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        self.carry = Carry(
            population, self.block, self.movable, recent, recent[:, self.block], by_term=True
        )
        states = recent[:: max(1, len(recent) // 1000), : population.states.shape[1]]
        self.precision, self.pull = _likelihoods(states[:, self.members], *self.prior(states))
        self.normal = NormalMixture.fit_normal(recent[:, self.parents])
        self.proposal = NormalMixture.blend([self.normal, self.normal.widened(5)], [0.75, 0.25])

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        chains = len(population)
        offered, log_ratio = self.proposal.propose(population.states[:, self.parents], rng)
        self._offer(population, offered, log_ratio, rng)
        for _ in range(1 + len(self.parents) // 3):
            noise = self.normal.sample(chains, rng) - self.normal.means
            step = noise * self.stride * np.exp(rng.uniform(-1, 0.7, (chains, 1)))
            accepted = self._offer(population, population.states[:, self.parents] + step, 0.0, rng)
            self.stride *= np.exp(tuning * 0.3 * (accepted.mean() - 0.35))

    def _offer(
        self,
        population: Population,
        parents: Array,
        log_ratio: Array | float,
        rng: np.random.Generator,
    ) -> Array:
        old, new = population.states, population.states.copy()
        new[:, self.parents] = parents
        (mean, new_mean), (sd, new_sd) = (
            np.split(part, 2) for part in self.conditional(np.vstack([old, new]))
        )
        new[:, self.members] = new_mean + (old[:, self.members] - mean) * new_sd / sd
        values, log_jacobian = new[:, self.block], np.log(new_sd / sd).sum(axis=1)
        step = values - old[:, self.block]
        return self.carry.propose(population, values, step, log_ratio + log_jacobian, rng)


def _likelihoods(values: Array, location: Array, scale: Array) -> tuple[Array, Array]:
    """The precision and pull of the normal likelihood that best explains each member's draws."""
    fits = []
    for precision in _PRECISIONS[:, None] / np.maximum(values.var(axis=0), 1e-200):
        variance = 1 / (scale**-2.0 + precision)
        gaps = values - variance * location / scale**2
        pull = np.nansum(gaps, axis=0) / np.nansum(variance, axis=0)
        misfit = np.nansum((gaps - variance * pull) ** 2 / variance + np.log(variance), axis=0)
        fits.append((misfit, precision, pull))
    misfits, precisions, pulls = np.array(fits).swapaxes(0, 1)
    best = misfits.argmin(axis=0), np.arange(values.shape[1])
    return precisions[best], pulls[best]
