"""Hamiltonian Monte Carlo, tuned across the population instead of along each chain."""

import numpy as np

from melding.arrays import Array, moments, slopes
from melding.kernels.force import Force
from melding.kernels.target import Population

MAX_STEPS = 256
MAX_DENSE = 600  # coordinates; beyond this the metric is diagonal


class Hamiltonian:
    """Moves the continuous ``coordinates``, and holds the others still."""

    def __init__(self, coordinates: Array) -> None:
        self.coordinates = coordinates
        self.step_size = 0.5 / len(coordinates) ** 0.25
        self.duration = 1.5
        self.transitions = self.divergences = 0

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        self.terms = population.touching(self.coordinates)
        self.force = Force(population, self.coordinates, recent)
        sample = recent[:: max(1, len(recent) // (256 + 8 * len(self.coordinates)))]
        positions = sample[:, self.coordinates]
        still = sample[:, population.neighbours(self.coordinates)]
        if 0 < still.shape[1] < len(sample) / 4:
            positions = positions - still @ slopes(still, positions)
        self.root = _metric_root(positions, self.force(sample)[0])
        self.transitions = self.divergences = 0

    def _apply(self, vectors: Array, transpose: bool = False) -> Array:
        if self.root.ndim == 1:
            return vectors * self.root
        return vectors @ (self.root.T if transpose else self.root)

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        chains = len(population)
        # An occasional short step lets a chain enter, and leave, a tight corner.
        shrink = np.where(rng.random(chains) < 0.1, 10 ** rng.uniform(-2, 0, chains), 1.0)
        step = (self.step_size * shrink * rng.uniform(0.7, 1.3, chains))[:, None]
        count = min(MAX_STEPS, 1 + int(self.duration * rng.uniform(0.4, 1.4) / self.step_size))
        states = population.states.copy()
        start = momentum = rng.standard_normal((chains, len(self.coordinates)))
        travelled = np.zeros_like(start)
        force = self._apply(self.force(states)[0])
        for taken in range(count):
            momentum = momentum + step / 2 * force
            travelled += step * momentum
            states[:, self.coordinates] += self._apply(step * momentum, transpose=True)
            force, known = self.force(states)
            force = self._apply(force)
            momentum = momentum + step / 2 * force
            kinetic = ((start**2).sum(axis=1) - (momentum**2).sum(axis=1)) / 2
            if tuning and taken == 0:
                first_ratio = kinetic + sum(
                    (known[n] if n in known else population.terms[n].at(states))
                    - population.values[n]
                    for n in self.terms
                )
        _, log_ratio = population.metropolis(
            self.coordinates, states[:, self.coordinates], self.terms, kinetic, rng, known
        )
        self.transitions += chains
        self.divergences += int(np.count_nonzero((log_ratio < -1000) & np.isfinite(log_ratio)))
        if tuning:
            onward = np.mean((travelled * momentum).sum(axis=1) > 0)
            self._tune(_acceptance(first_ratio), _acceptance(log_ratio), onward)

    def _tune(self, first_acceptance: float, acceptance: float, onward: float) -> None:
        """The first step's error sets the step size. Walls and U-turns set the duration."""
        self.step_size *= np.exp(np.clip(min(first_acceptance - 0.87, acceptance - 0.6), -0.5, 0.2))
        self.duration *= np.exp(0.4 * min(onward - 0.8, acceptance - 0.7))
        self.duration = float(np.clip(self.duration, self.step_size, self.step_size * MAX_STEPS))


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
