"""Hamiltonian Monte Carlo, tuned across the population instead of along each chain."""

import numpy as np

from melding.arrays import Array, moments, slopes
from melding.kernels.force import Force
from melding.kernels.hierarchy import ParentMove
from melding.kernels.target import Population

MAX_STEPS = 256
MAX_DENSE = 600  # coordinates; beyond this the metric is diagonal


class Hamiltonian:
    """Moves the continuous ``coordinates``, and holds the others still."""

    def __init__(
        self, coordinates: Array, max_steps: int = MAX_STEPS, parents: ParentMove | None = None
    ) -> None:
        """With ``parents``, which must be held still, their members are measured given them."""
        self.coordinates, self.max_steps, self.parents = coordinates, max_steps, parents
        self.step_size = 0.5 / len(coordinates) ** 0.25
        self.duration = 1.5
        self.blown = 0.0
        self.transitions = self.divergences = 0

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        recent = recent[:, : population.states.shape[1]]
        self.terms = population.touching(self.coordinates)
        self.force = Force(population, self.coordinates, recent)
        sample = recent[:: max(1, len(recent) // (256 + 8 * len(self.coordinates)))]
        centre, stretch = self._frame(sample)
        positions = (sample[:, self.coordinates] - centre) / stretch
        still = sample[:, population.neighbours(self.coordinates)]
        if 0 < still.shape[1] < len(sample) / 4:
            positions = positions - still @ slopes(still, positions)
        self.root = _metric_root(positions, self.force(sample)[0] * stretch)
        white = (
            positions / self.root
            if self.root.ndim == 1
            else np.linalg.solve(self.root, positions.T).T
        )
        # A quarter turn along the widest direction, less what sampling noise adds to its width.
        noise = 1 + np.sqrt(white.shape[1] / len(white))
        self.longest = max(1.6, 1.8 * np.sqrt(np.linalg.eigvalsh(moments(white)[1])[-1]) / noise)
        self.transitions = self.divergences = 0
        self._left_at = self._left_force = np.empty(0)

    @property
    def divergent(self) -> float:
        return self.divergences / max(self.transitions, 1)

    def _frame(self, states: Array) -> tuple[Array | float, Array | float]:
        if self.parents is None:
            return 0.0, 1.0
        centre, stretch = np.zeros(states.shape), np.ones(states.shape)
        members = self.parents.members
        centre[:, members], stretch[:, members] = self.parents.conditional(states)
        return centre[:, self.coordinates], stretch[:, self.coordinates]

    def _apply(self, vectors: Array, transpose: bool = False) -> Array:
        if self.root.ndim == 1:
            return vectors * self.root
        return vectors @ (self.root.T if transpose else self.root)

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        chains = len(population)
        # Where some trajectories blow up there is a tight corner, and occasional finer steps let
        # chains enter and leave it.
        finer = (
            rng.choice([1, 4, 16], p=[0.83, 0.15, 0.02]) if self.blown > 0.002 and not tuning else 1
        )
        shrink = np.where(rng.random(chains) < 0.05, 10 ** rng.uniform(-2, 0, chains), 1.0)
        step = (self.step_size / finer * shrink * rng.uniform(0.7, 1.3, chains))[:, None]
        duration = self.duration * rng.uniform(0.4, 1.4)
        count = min(self.max_steps, 1 + int(duration * finer / self.step_size))
        origin, states = population.states.copy(), population.states.copy()
        start = momentum = rng.standard_normal((chains, len(self.coordinates)))
        stretch = self._frame(states)[1]
        unmoved = np.array_equal(origin, self._left_at)
        force = first = (
            self._left_force if unmoved else self._apply(stretch * self.force(states)[0])
        )
        for _ in range(count):
            momentum = momentum + step / 2 * force
            states[:, self.coordinates] += stretch * self._apply(step * momentum, transpose=True)
            force, known = self.force(states)
            force = self._apply(stretch * force)
            momentum = momentum + step / 2 * force
        kinetic = ((start**2).sum(axis=1) - (momentum**2).sum(axis=1)) / 2
        if tuning:
            known |= {n: population.terms[n].at(states) for n in self.force.absorbed}
            actual = sum(known[n] - population.values[n] for n in self.force.absorbed)
            misfit = actual - self.force.quadratic_change(origin, states)
        accepted, log_ratio = population.metropolis(
            self.coordinates, states[:, self.coordinates], self.terms, kinetic, rng, known
        )
        self._left_at = population.states.copy()
        self._left_force = np.where(accepted[:, None], force, first)
        self.transitions += chains
        self.divergences += int(np.count_nonzero((log_ratio < -1000) & np.isfinite(log_ratio)))
        if tuning:
            self._tune(log_ratio, misfit)

    def _tune(self, log_ratio: Array, misfit: Array) -> None:
        """Integration error sets the step size.

        Walls and a misfitted force, which smaller steps cannot mend, shorten the duration.
        """
        finite = np.isfinite(log_ratio)
        accuracy = _acceptance((log_ratio - misfit)[finite]) if finite.any() else 0.0
        self.blown += 0.03 * (np.mean(~(log_ratio - misfit > -10)) - self.blown)
        passage = _acceptance(np.where(finite, misfit, -np.inf))
        self.step_size *= np.exp(0.7 * min(accuracy - 0.88, passage - 0.6))
        self.duration *= np.exp(0.5 * (passage - 0.65))
        self.step_size = min(self.step_size, self.longest)
        limit = min(self.longest, self.step_size * self.max_steps)
        self.duration = float(np.clip(self.duration, self.step_size, limit))


def _acceptance(log_ratio: Array) -> float:
    return float(np.nan_to_num(np.exp(np.minimum(log_ratio, 0))).mean())


def _metric_root(positions: Array, forces: Array) -> Array:
    """A root of the geometric mean of the draws' covariance and the gradients' precision.

    For a normal target that is its covariance, even before the chains have settled.
    """
    spread = np.maximum(positions.std(axis=0), 1e-12)
    limit = 5 * np.quantile(np.abs(forces), 0.9, axis=0)
    forces = np.clip(forces, -limit, limit)
    # The floor is for flat directions, which the gradients say nothing about.
    scale = np.sqrt(spread / np.maximum(forces.std(axis=0), 1e-2 / spread))
    if len(scale) > MAX_DENSE:
        return scale
    ridge = 1e-5 + 0.01 * (len(scale) / len(positions)) ** 2
    covariance = moments(positions / scale)[1] + ridge * np.eye(len(scale))
    precision = moments(forces * scale)[1] + ridge * np.eye(len(scale))
    half = _power(covariance, 0.5)
    return scale[:, None] * (half @ _power(half @ precision @ half, -0.25))


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-14 * values[-1]) ** exponent) @ vectors.T
