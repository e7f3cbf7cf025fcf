"""Estimators with few parameters, and the one that estimates nothing."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np

from melding.arrays import Array, LogDensity, resample
from melding.densities.normals import NormalMixture
from melding.densities.sample import Sample
from melding.support import Support


@dataclass(frozen=True)
class Exact:
    """A density that you know: ``function`` maps (point, column), on your scale, to its log."""

    function: LogDensity

    def fit(self, sample: Sample, rng: np.random.Generator) -> _OnRealLine:
        return _OnRealLine(self.function, sample.scale)


@dataclass(frozen=True)
class _OnRealLine:
    function: LogDensity
    scale: Support

    def log_density(self, points: Array) -> Array:
        values = np.ravel(self.function(self.scale.from_real(points)))
        return values + self.scale.log_jacobian(points)


@dataclass(frozen=True)
class Normal:
    def fit(self, sample: Sample, rng: np.random.Generator) -> NormalMixture:
        return NormalMixture.fit_normal(sample.points, sample.weights)


@dataclass(frozen=True)
class SkewNormal:
    """Normal after each dimension's skew is removed by a Yeo-Johnson power transform."""

    def fit(self, sample: Sample, rng: np.random.Generator) -> PowerNormal:
        sample = sample.thinned(200_000, rng)
        weights = sample.weights
        mean = weights @ sample.points
        # Shrinking the points keeps the transform's kink at zero from showing.
        unit = 2 * np.sqrt(weights @ (sample.points - mean) ** 2) + 1e-300
        points = (sample.points - mean) / unit
        powers = np.ones(sample.dimensions)
        for _ in range(4):
            warped = _yeo_johnson(points, powers)[0]
            warped -= weights @ warped
            squares = warped * warped
            skew = (weights @ (squares * warped)) / ((weights @ squares) ** 1.5 + 1e-300)
            powers = np.clip(powers - skew / 1.1, 0.05, 1.95)
        normal = NormalMixture.fit_normal(_yeo_johnson(points, powers)[0], weights)
        return PowerNormal(mean, unit, powers, normal)


@dataclass(frozen=True, eq=False)
class PowerNormal:
    mean: Array
    unit: Array
    powers: Array
    normal: NormalMixture

    def log_density(self, points: Array) -> Array:
        warped, log_slopes = _yeo_johnson((points - self.mean) / self.unit, self.powers)
        return self.normal.log_density(warped) + log_slopes.sum(axis=1) - np.log(self.unit).sum()


def _yeo_johnson(points: Array, powers: Array) -> tuple[Array, Array]:
    """The transform and its log slope. SciPy's takes only one power, and no weights."""
    powers = np.where(points >= 0, powers, 2 - powers)
    log_size = np.log1p(np.abs(points))
    return np.copysign(np.expm1(powers * log_size) / powers, points), (powers - 1) * log_size


@dataclass(frozen=True)
class Mixture:
    """A mixture of normals, by scikit-learn's EM. ``start`` is a fit to carry on from."""

    components: int = 4
    start: NormalMixture | None = None

    def fit(self, sample: Sample, rng: np.random.Generator) -> NormalMixture:
        # Slow to import, and many melds fit no mixture.
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        overall = NormalMixture.fit_normal(sample.points, sample.weights)
        # scikit-learn takes no weights. Twice the effective size loses little to resampling.
        size = int(np.clip(2 * sample.effective, 200, 20_000))
        even = np.ptp(sample.weights) < 1e-15 and len(sample.points) <= 2 * size
        chosen = sample.points if even else sample.points[resample(sample.weights, size, rng)]
        root, whitener = overall.roots[0], overall.whiteners[0]
        model = GaussianMixture(
            min(self.components, len(chosen)),
            tol=3e-5,
            reg_covar=1e-5,
            max_iter=60,
            init_params="k-means++",
            random_state=int(rng.integers(2**31)),
        )
        if self.start is not None:
            model.set_params(
                max_iter=12,
                init_params="random_from_data",
                weights_init=self.start.weights,
                means_init=overall.whiten(self.start.means)[0],
                precisions_init=np.linalg.inv(whitener.T @ self.start.covariances @ whitener),
            )
        with warnings.catch_warnings():
            # EM creeps on long after the density has stopped changing.
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.fit(overall.whiten(chosen)[0])
        means = overall.means[0] + model.means_ @ root.T
        return NormalMixture(model.weights_, means, root @ model.covariances_ @ root.T)

    def __repr__(self) -> str:
        return f"Mixture({self.components})"
