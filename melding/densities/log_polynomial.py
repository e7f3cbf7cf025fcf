"""A normal density, bent by a polynomial in its logarithm and fitted by maximum likelihood."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from melding.arrays import Array, normalised
from melding.densities.normals import NormalMixture
from melding.densities.polynomial import Polynomial, monomials
from melding.densities.sample import Sample

NODES = {1: 400, 2: 70, 3: 26}  # along each axis of the grid that normalises it
SPAN = 8.0  # sds
RIDGE = 0.5  # effective draws' worth of pull towards the normal


@dataclass(frozen=True)
class LogPolynomial:
    """For one to three dimensions. Past its outermost draws it falls as the normal does."""

    degree: int = 4

    def fit(self, sample: Sample, rng: np.random.Generator) -> BentNormal:
        sample = sample.thinned(200_000, rng)
        dimensions = sample.dimensions
        normal = NormalMixture.fit_normal(sample.points, sample.weights)
        level = 1 - min(1 / sample.effective, 0.01)
        distances = normal.distance(sample.points)
        extent = np.quantile(distances, level, weights=sample.weights, method="inverted_cdf")
        terms = monomials(dimensions, self.degree)[1:]
        bend = Polynomial(normal, min(float(extent), SPAN - 2), terms, np.zeros(len(terms)))
        axis = np.linspace(-SPAN, SPAN, NODES[dimensions])
        white = np.stack(np.meshgrid(*[axis] * dimensions), axis=-1).reshape(-1, dimensions)
        white = white[np.linalg.norm(white, axis=1) <= SPAN]
        nodes = normal.means[0] + white @ normal.roots[0].T
        log_mass = np.log(normalised(-(white**2).sum(axis=1) / 2))
        design = bend.design(nodes)
        observed = sample.weights @ bend.design(sample.points)
        coefficients = _maximise(design, log_mass, observed, RIDGE / sample.effective)
        log_total = float(logsumexp(log_mass + design @ coefficients))
        return BentNormal(normal, replace(bend, coefficients=coefficients), log_total)

    def __repr__(self) -> str:
        return f"LogPolynomial({self.degree})"


def _maximise(design: Array, log_mass: Array, observed: Array, ridge: float) -> Array:
    """Newton's method on the log likelihood, which is concave in the coefficients."""
    penalty = ridge * (np.exp(log_mass) @ design**2)

    def objective(trial: Array) -> float:
        return observed @ trial - logsumexp(log_mass + design @ trial) - penalty @ trial**2 / 2

    coefficients = np.zeros(design.shape[1])
    for _ in range(40):
        mass = normalised(log_mass + design @ coefficients)
        expected = mass @ design
        centred = design - expected
        gradient = observed - expected - penalty * coefficients
        step = np.linalg.solve((centred.T * mass) @ centred + np.diag(penalty), gradient)
        if gradient @ step < 1e-9:
            break
        current = objective(coefficients)
        while objective(coefficients + step) < current and np.abs(step).max() > 1e-12:
            step /= 2
        coefficients = coefficients + step
    return coefficients


@dataclass(frozen=True, eq=False)
class BentNormal:
    normal: NormalMixture
    bend: Polynomial
    log_total: float

    def log_density(self, points: Array) -> Array:
        return self.normal.log_density(points) + self.bend(points) - self.log_total
