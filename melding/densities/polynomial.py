"""A smooth stand-in for a log density that is known at some points."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from melding.arrays import Array
from melding.densities.normals import NormalMixture

MOST_MIXED_TERMS = 300


@dataclass(frozen=True, eq=False)
class Polynomial:
    """Least squares in standardised coordinates. It is held constant beyond ``radius``."""

    frame: NormalMixture
    radius: float
    terms: Array  # (term, degree): the coordinates multiplied, where 0 stands for the constant 1
    coefficients: Array  # (term, ...)

    @classmethod
    def fit(cls, points: Array, values: Array, degree: int) -> Polynomial:
        frame = NormalMixture.fit_normal(points)
        radius = float(np.quantile(frame.distance(points), 0.999))
        blank = cls(frame, radius, monomials(points.shape[1], degree), np.empty(0))
        design = blank.design(points)
        norms = np.linalg.norm(design, axis=0)
        design /= norms
        gram = design.T @ design + 1e-12 * np.eye(len(norms))
        solution = linalg.cho_solve(linalg.cho_factor(gram), design.T @ values)
        return cls(frame, radius, blank.terms, (solution.T / norms).T)

    @classmethod
    def from_draws(cls, points: Array, tilt_slopes: Array, degree: int) -> Polynomial:
        """The log density f, up to a constant, of points that were drawn from f times tilts.

        It is fitted by score matching, which needs only the slope of the log tilt at each point.
        """
        frame = NormalMixture.fit_normal(points)
        blank = cls(frame, 1e100, monomials(points.shape[1], degree)[1:], np.empty(0))
        centre = blank.design(points)
        gram, pull = 1e-9 * np.eye(len(blank.terms)), np.zeros(len(blank.terms))
        for axis, offset in enumerate(np.diag(0.01 * np.sqrt(np.diag(frame.covariances[0])))):
            above, below = blank.design(points + offset), blank.design(points - offset)
            slope = (above - below) / 2
            gram += slope.T @ slope
            pull += (above - 2 * centre + below).sum(axis=0)
            pull += offset[axis] * tilt_slopes[:, axis] @ slope
        radius = float(np.quantile(frame.distance(points), 0.98))
        return cls(frame, radius, blank.terms, np.linalg.solve(gram, -pull))

    def design(self, points: Array) -> Array:
        sd = np.sqrt(np.diag(self.frame.covariances[0]))
        standard = (self.frame.clamp(points, self.radius)[0] - self.frame.means[0]) / sd
        padded = np.vstack([np.ones(len(points)), standard.T])
        design = padded[self.terms[:, 0]]
        for factors in self.terms.T[1:]:
            used = factors > 0
            design[used] *= padded[factors[used]]
        return design.T

    def __call__(self, points: Array) -> Array:
        chunks = np.array_split(points, 1 + len(points) * len(self.terms) // 4_000_000)
        return np.concatenate([self.design(chunk) @ self.coefficients for chunk in chunks])

    def covers(self, points: Array) -> Array:
        return self.frame.distance(points) <= self.radius


def monomials(dimensions: int, degree: int) -> Array:
    """Every monomial up to the degree; if they are too many, only squares mix coordinates."""
    mixed = degree if math.comb(dimensions + degree, degree) <= MOST_MIXED_TERMS else 2
    terms = list(itertools.combinations_with_replacement(range(dimensions + 1), mixed))
    terms += [(c + 1,) * power for c in range(dimensions) for power in range(mixed + 1, degree + 1)]
    return np.array([term + (0,) * (degree - len(term)) for term in terms])
