"""The force that steers Hamiltonian trajectories.

Any force that depends on position alone leaves the target exact, because acceptance uses the true
density. So terms are replaced by one quadratic where that is close enough. The others give their
gradient, or are differenced if they have none.
"""

import numpy as np

from melding.arrays import Array, affine_fit, central_differences
from melding.kernels.target import Population, Term

QUADRATIC_TOLERANCE = 0.2  # error in the gradient, per posterior sd
MOST_ABSORBED = 12  # coordinates of a term that has a gradient


class Force:
    def __init__(self, population: Population, coordinates: Array, recent: Array) -> None:
        """``recent`` holds states near which the force should be accurate."""
        self.coordinates = coordinates
        size = recent.shape[1]
        self.scale = np.zeros(size)
        self.scale[coordinates] = np.maximum(recent[:, coordinates].std(axis=0), 1e-12)
        self.exact: dict[int, Term] = {}
        self.differenced: list[Term] = []
        self.absorbed: list[int] = []
        self.offset, self.curvature = np.zeros(size), np.zeros((size, size))
        for number in population.touching(coordinates):
            term = population.terms[number]
            small = term.gradient is None or len(term.coordinates) <= MOST_ABSORBED
            if small and self._absorb(term, recent):
                self.absorbed.append(number)
            elif term.gradient is not None:
                self.exact[number] = term
            else:
                self.differenced.append(term)
        self.curved = np.flatnonzero(self.curvature.any(axis=1))
        self.curvature = self.curvature[self.curved]

    def _difference(self, term: Term, states: Array) -> Array:
        own = term.coordinates
        steps = (1e-2 if term.costly else 1e-4) * self.scale[own]
        return central_differences(term.log_density, states[:, own], steps)

    def _absorb(self, term: Term, recent: Array) -> bool:
        own = term.coordinates
        states = recent[:: max(1, len(recent) // (64 + 4 * len(own)))]
        points = states[:, own]
        gradient = term.gradient(points)[1] if term.gradient else self._difference(term, states)
        offset, curvature = affine_fit(points, gradient)
        error = (gradient - offset - points @ curvature) * self.scale[own]
        dear = term.costly and term.gradient is None
        if not dear and not (error**2).sum(axis=1).mean() <= QUADRATIC_TOLERANCE**2:
            return False
        self.offset[own] += offset
        self.curvature[np.ix_(own, own)] += curvature
        return True

    def _quadratic(self, states: Array) -> Array:
        return self.offset + states[:, self.curved] @ self.curvature

    def quadratic_change(self, start: Array, end: Array) -> Array:
        """How much the absorbed terms would change, were they the quadratic."""
        return (self._quadratic((start + end) / 2) * (end - start)).sum(axis=1)

    def __call__(self, states: Array) -> tuple[Array, dict[int, Array]]:
        """The force on the moving coordinates, and the terms' values that came with it."""
        force = self._quadratic(states)
        values = {}
        for number, term in self.exact.items():
            assert term.gradient is not None
            values[number], gradient = term.gradient(states[:, term.coordinates])
            force[:, term.coordinates] += gradient
        for term in self.differenced:
            force[:, term.coordinates] += self._difference(term, states)
        force = force[:, self.coordinates]
        return np.where(np.isfinite(force), force, 0.0), values
