"""Noise models: how observations scatter about a simulator's prediction.

Each setting is a number, an array that broadcasts against the observations, or a frozen SciPy
distribution. A distribution makes it an unknown, named ``noise_<setting>`` in the fit.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from scipy.special import betaln, gammaln, xlog1py, xlogy

from ..errors import SpecificationError

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)

type Array = np.ndarray


@runtime_checkable
class Noise(Protocol):
    """A dataclass whose fields are positive settings, passed back to its methods by name.

    ``predicted`` and the settings have a leading axis of members. ABC also needs
    ``draw(rng, predicted, **settings)``. An optional ``check(observed)`` may refuse data.
    """

    def log_density(self, observed: Array, predicted: Array, *args: Any, **settings: Any) -> Array:
        """The log density of each observation; NaN where the prediction is not allowed."""


@dataclass(frozen=True)
class Normal:
    sd: Any

    def log_density(self, observed: Array, predicted: Array, sd: Array) -> Array:
        return (predicted - observed) ** 2 * (-0.5 / sd**2) - (np.log(sd) + _LOG_ROOT_TWO_PI)

    def draw(self, rng: np.random.Generator, predicted: Array, sd: Array) -> Array:
        return predicted + sd * rng.standard_normal(predicted.shape)


@dataclass(frozen=True)
class LogNormal:
    """The prediction is the median, and ``sd`` is on the log scale."""

    sd: Any

    def check(self, observed: Array) -> None:
        if np.any(observed <= 0):
            raise SpecificationError(
                f"Lognormal noise needs positive observations, but one is {observed.min():g}. "
                "Use Poisson or NegativeBinomial noise for counts with zeros."
            )

    def log_density(self, observed: Array, predicted: Array, sd: Array) -> Array:
        logged = np.log(observed)
        return Normal(sd).log_density(logged, np.log(predicted), sd) - logged

    def draw(self, rng: np.random.Generator, predicted: Array, sd: Array) -> Array:
        return np.exp(Normal(sd).draw(rng, np.log(predicted), sd))


@dataclass(frozen=True)
class StudentT:
    scale: Any
    df: Any = 4.0

    def log_density(self, observed: Array, predicted: Array, scale: Array, df: Array) -> Array:
        constant = betaln(df / 2, 0.5) + np.log(scale * np.sqrt(df))
        return -(df + 1) / 2 * np.log1p(((observed - predicted) / scale) ** 2 / df) - constant

    def draw(self, rng: np.random.Generator, predicted: Array, scale: Array, df: Array) -> Array:
        return predicted + scale * rng.standard_t(df, predicted.shape)


class _Counts:
    def check(self, observed: Array) -> None:
        if (bad := observed[(observed < 0) | (observed != np.round(observed))]).size:
            raise SpecificationError(
                f"{type(self).__name__} noise needs counts, but one observation is {bad[0]:g}. "
                "Give whole numbers from zero up, or use LogNormal noise."
            )


def _as_mean(predicted: Array) -> Array:
    return np.where(predicted < 0, np.nan, predicted)


def _draw_poisson(rng: np.random.Generator, mean: Array) -> Array:
    allowed = (mean >= 0) & (mean < 1e18)  # NumPy's limit
    return np.where(allowed, rng.poisson(np.where(allowed, mean, 0)), np.nan)


@dataclass(frozen=True)
class Poisson(_Counts):
    def log_density(self, observed: Array, predicted: Array) -> Array:
        mean = _as_mean(predicted)
        return xlogy(observed, mean) - mean - gammaln(observed + 1)

    def draw(self, rng: np.random.Generator, predicted: Array) -> Array:
        return _draw_poisson(rng, predicted)


@dataclass(frozen=True)
class NegativeBinomial(_Counts):
    """Counts with variance mean + mean^2 / dispersion."""

    dispersion: Any

    def log_density(self, observed: Array, predicted: Array, dispersion: Array) -> Array:
        odds = _as_mean(predicted) / dispersion
        ways = -betaln(dispersion, observed + 1) - np.log(dispersion + observed)
        return ways + xlogy(observed, odds) - xlog1py(observed + dispersion, odds)

    def draw(self, rng: np.random.Generator, predicted: Array, dispersion: Array) -> Array:
        frailty = rng.gamma(dispersion, 1 / dispersion, predicted.shape)
        return _draw_poisson(rng, _as_mean(predicted) * frailty)
