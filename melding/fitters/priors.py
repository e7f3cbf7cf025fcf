"""SciPy priors as maps from standard normal coordinates.

With theta = F^-1(Phi(z)) every prior is N(0, I) in z. Samplers then meet no bounds, and the
Kalman methods, which need a normal prior, accept any.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special, stats

from ..errors import SpecificationError

_MULTIVARIATE_NORMAL = type(stats.multivariate_normal())


def is_distribution(value: object) -> bool:
    return hasattr(value, "rvs")


class _Independent:
    """A continuous SciPy distribution, whose arguments may be arrays."""

    def __init__(self, distribution: Any) -> None:
        self.distribution = distribution
        self.family = distribution.dist.name
        with np.errstate(all="ignore"):
            self.median = np.asarray(distribution.median(), float)
            self.shape = self.median.shape
            self.lower, self.upper = (
                np.broadcast_to(bound, self.shape) for bound in distribution.support()
            )
            self.one_sd_up = distribution.ppf(special.ndtr(1.0))

    def from_normal(self, z: np.ndarray) -> np.ndarray:
        # The closed forms skip SciPy's 100 microseconds a call, and hold far into the tails.
        if self.family == "norm":
            value = (self.one_sd_up - self.median) * z
            value += self.median
            return value
        if self.family == "uniform":
            return self.lower + (self.upper - self.lower) * special.ndtr(z)
        if self.family == "lognorm":
            scale = self.median - self.lower
            return self.lower + scale * ((self.one_sd_up - self.lower) / scale) ** z
        tail = special.ndtr(-np.abs(z))
        return np.where(z < 0, self.distribution.ppf(tail), self.distribution.isf(tail))

    def to_normal(self, value: np.ndarray) -> np.ndarray:
        below, above = self.distribution.logcdf(value), self.distribution.logsf(value)
        return np.where(below < above, special.ndtri_exp(below), -special.ndtri_exp(above))

    def log_density(self, value: np.ndarray) -> np.ndarray:
        return self.distribution.logpdf(value).reshape(len(value), -1).sum(axis=1)


class _Correlated:
    """A multivariate normal distribution."""

    family = "norm"

    def __init__(self, distribution: Any) -> None:
        self.distribution = distribution
        self.median = distribution.mean
        self.shape = self.median.shape
        self.lower, self.upper = np.full(self.shape, -np.inf), np.full(self.shape, np.inf)
        self.factor = np.linalg.cholesky(distribution.cov)

    def from_normal(self, z: np.ndarray) -> np.ndarray:
        return self.median + z @ self.factor.T

    def to_normal(self, value: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.factor, (value - self.median).T).T

    def log_density(self, value: np.ndarray) -> np.ndarray:
        return np.atleast_1d(self.distribution.logpdf(value))


def _read(name: str, distribution: Any) -> _Independent | _Correlated:
    if isinstance(distribution, _MULTIVARIATE_NORMAL):
        if distribution.cov_object.rank < distribution.dim:
            raise SpecificationError(
                f"The prior of {name!r} has a singular covariance. Drop the redundant elements."
            )
        return _Correlated(distribution)
    if not isinstance(getattr(distribution, "dist", None), stats.rv_continuous):
        raise SpecificationError(
            f"The prior of {name!r} must be a frozen continuous SciPy distribution, such as "
            "scipy.stats.norm(0, 1), or a multivariate_normal; "
            f"got {type(distribution).__name__}. Keep fixed values inside the forward function."
        )
    prior = _Independent(distribution)
    if not np.all(np.isfinite(prior.median) & (prior.one_sd_up > prior.median)):
        raise SpecificationError(
            f"The prior of {name!r} has invalid arguments. Its scale must be positive and finite."
        )
    return prior


class Priors:
    """Independent named priors, laid end to end in one vector."""

    def __init__(self, distributions: Mapping[str, Any]) -> None:
        self.each = {name: _read(name, prior) for name, prior in distributions.items()}
        self.columns: dict[str, slice] = {}
        self.size = 0
        for name, prior in self.each.items():
            self.columns[name] = slice(self.size, self.size + prior.median.size)
            self.size += prior.median.size

    def from_normal(self, points: np.ndarray) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):
            return {
                name: prior.from_normal(
                    points[:, self.columns[name]].reshape(len(points), *prior.shape)
                )
                for name, prior in self.each.items()
            }

    def inside(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """False where rounding has carried a value far in a tail onto its bound."""
        inside = [
            ((values[name] > prior.lower) & (values[name] < prior.upper)).reshape(
                -1, prior.median.size
            )
            for name, prior in self.each.items()
        ]
        return np.hstack(inside).all(axis=1)

    def to_normal(self, values: Mapping[str, Any]) -> np.ndarray:
        blocks: list[np.ndarray] = []
        for name, prior in self.each.items():
            value = np.asarray(values.get(name, np.nan), float)
            fits = value.ndim > 0 and value.shape[1:] == prior.shape
            if not (fits and len(value) == len([*blocks, value][0])) or not np.all(
                np.isfinite(block := prior.to_normal(value))
            ):
                raise SpecificationError(
                    f"Give one value of {name!r} for each member, inside its prior's support."
                )
            blocks.append(block.reshape(len(value), -1))
        return np.hstack(blocks)

    def log_density(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The log density on the user's scale."""
        return np.sum([prior.log_density(values[name]) for name, prior in self.each.items()], 0)
