"""Curves over days since infection: generation intervals, delays and test positivity."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import integrate, special, stats

from melding import SpecificationError

from .checks import require_positive

LONGEST = 365
_TAIL = 1e-4


@runtime_checkable
class Curve(Protocol):
    """Values at 0, 1, 2, ... days since infection."""

    @property
    def typical(self) -> np.ndarray:
        """The curve at central values of its parameters. It fixes the length."""

    def build(self, name: str) -> TensorVariable:
        """Add any parameters to the current PyMC model, and return the curve."""


def discretise(distribution: Any) -> np.ndarray:
    r"""Probabilities that a continuous delay spans 0, 1, 2, ... calendar days.

    The first event falls uniformly within its day, so :math:`p_k = E[(1 - |X - k|)_+]`. This keeps
    the mean, which differences of the CDF shorten by half a day. The last 1e-4 of the tail is cut.
    """
    if not distribution.cdf(0) <= _TAIL:
        raise SpecificationError(
            f"A delay cannot be negative, but this one is with probability {distribution.cdf(0):g}."
        )
    days = np.arange(_last_day(distribution) + 1)
    within = integrate.quad_vec(lambda hour: distribution.cdf(days + hour), 0, 1, epsabs=1e-10)[0]
    return np.diff(within, prepend=0).clip(0) / within[-1]


def _last_day(distribution: Any) -> int:
    if not (longest := distribution.isf(_TAIL)) <= LONGEST:
        raise SpecificationError(
            f"The delay's tail reaches {longest:.0f} days, and the limit is {LONGEST}. "
            "Check that it is in days, or truncate it."
        )
    return int(np.ceil(longest))


@dataclass(frozen=True)
class KnownCurve:
    typical: np.ndarray

    def build(self, name: str) -> TensorVariable:
        return pt.as_tensor(self.typical)


@dataclass(frozen=True)
class UncertainDelay:
    """A log-normal delay whose mean and sd, in days, are known to within standard errors."""

    mean: float
    sd: float
    mean_error: float
    sd_error: float

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    @property
    def typical(self) -> np.ndarray:
        probabilities = discretise(_lognormal(self.mean, self.sd))
        longest = _last_day(_lognormal(self.mean + self.mean_error, self.sd + self.sd_error))
        return np.pad(probabilities, (0, max(0, longest + 1 - len(probabilities))))

    def build(self, name: str) -> TensorVariable:
        mean = pm.LogNormal(f"{name}_mean", np.log(self.mean), self.mean_error / self.mean)
        sd = pm.LogNormal(f"{name}_sd", np.log(self.sd), self.sd_error / self.sd)
        sigma = pt.sqrt(pt.log1p((sd / mean) ** 2))
        days = np.arange(1.0, len(self.typical) + 1)
        score = (np.log(days) - pt.log(mean)) / sigma + sigma / 2
        # As in `discretise`: second differences of the integral of the CDF.
        area = days * pm.math.invprobit(score) - mean * pm.math.invprobit(score - sigma)
        probabilities = pt.maximum(pt.diff(pt.concatenate([np.zeros(2), area]), n=2), 0)
        return probabilities / probabilities.sum()


def _lognormal(mean: float, sd: float) -> Any:
    variance = np.log1p((sd / mean) ** 2)
    return stats.lognorm(np.sqrt(variance), scale=mean * np.exp(-variance / 2))


class PcrPositivity:
    """The chance of a positive PCR test, in the form of Hellewell et al. (2021).

    With x = days since infection - cutpoint, logit p = beta1 + beta2 x + beta2 beta3 max(x, 0).
    ``draws`` holds draws of those four. The model's parameters are the peak logit and the logs of
    the rising slope, the falling slope and the cutpoint, so that the curve always dies away. They
    have a normal prior fitted to the draws.
    """

    columns = ("beta1", "beta2", "beta3", "cutpoint")
    parameters = ("peak", "log_rise", "log_fall", "log_cutpoint")

    def __init__(self, draws: pd.DataFrame | Mapping[str, np.ndarray], longest: int = 60) -> None:
        if missing := [name for name in self.columns if name not in draws]:
            raise SpecificationError(f"The PCR positivity draws lack {missing}.")
        beta1, beta2, beta3, cutpoint = (np.ravel(draws[name]) for name in self.columns)
        positive = np.column_stack([beta2, -beta2 * (1 + beta3), cutpoint])
        if len(beta1) < 100:
            raise SpecificationError(f"PCR positivity needs 100 draws or more, not {len(beta1)}.")
        if not (valid := (positive > 0).all(axis=1) & np.isfinite(beta1)).all():
            raise SpecificationError(
                f"Row {np.argmin(valid)} of the PCR positivity draws does not rise and then fall. "
                "It needs beta2 > 0, beta3 < -1 and cutpoint > 0."
            )
        self.draws = np.column_stack([beta1, np.log(positive)])
        self.days = np.arange(longest + 1.0)

    def _logit(self, peak: Any, rise: Any, fall: Any, cutpoint: Any) -> Any:
        since_peak = -cutpoint + self.days
        return peak + since_peak * (rise - (rise + fall) * (since_peak > 0))

    @property
    def typical(self) -> np.ndarray:
        centre = self.draws.mean(axis=0)
        return special.expit(self._logit(centre[0], *np.exp(centre[1:])))

    def build(self, name: str) -> TensorVariable:
        pm.modelcontext(None).add_coord("pcr_parameter", self.parameters)
        root = np.linalg.cholesky(np.cov(self.draws.T))
        values = pm.MvNormal(name, self.draws.mean(axis=0), chol=root, dims="pcr_parameter")
        return pt.sigmoid(self._logit(values[0], *(pt.exp(values[i]) for i in (1, 2, 3))))


def as_positivity(given: Any, what: str) -> Curve:
    """From a curve, chances by day, or the distribution of the time spent positive."""
    if isinstance(given, Curve):
        return given
    if hasattr(given, "cdf"):
        # Infected at a uniform time of day and still positive at that day's end, k days on.
        return KnownCurve((1 - as_delay(given, what).typical.cumsum()).clip(0))
    return KnownCurve(_by_lag(given, what))


def as_delay(given: Any, what: str) -> Curve:
    """From a curve, probabilities by day, or a frozen SciPy distribution."""
    if isinstance(given, Curve):
        return given
    if hasattr(given, "pdf"):
        return KnownCurve(discretise(given))
    if hasattr(given, "pmf"):
        given = given.pmf(np.arange(_last_day(given) + 1))
    probabilities = _by_lag(given, what)
    if abs((total := probabilities.sum()) - 1) > 0.002:
        raise SpecificationError(
            f"{what} sums to {total:.6g}, not 1. Add the missing days, or divide it by its sum."
        )
    return KnownCurve(probabilities / total)


def as_generation(given: Any) -> Curve:
    curve = as_delay(given, "The generation interval")
    listed = not isinstance(given, Curve) and not hasattr(given, "cdf")
    if listed and curve.typical[0] > 0:
        raise SpecificationError(
            f"The generation interval starts with {curve.typical[0]:g}, but its first entry is for "
            "a lag of 0 days and must be 0. If it starts at 1 day, put a 0 in front."
        )
    return curve


def _by_lag(given: Any, what: str) -> np.ndarray:
    try:
        values = np.array(given, dtype=float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not 0 < len(values) <= LONGEST + 1:
        raise SpecificationError(
            f"{what} must be a frozen SciPy distribution, or one number for each lag from 0 to at "
            f"most {LONGEST} days."
        )
    if isinstance(given, pd.Series):
        if not (given.index.is_unique and given.index.isin(range(LONGEST + 1)).all()):
            raise SpecificationError(f"{what} must be indexed by distinct lags, in whole days.")
        values = np.bincount(given.index.astype(int), values)
    if not (valid := (values >= 0) & (values <= 1)).all():
        lag = np.argmin(valid)
        raise SpecificationError(f"{what} is {values[lag]:g} at lag {lag}: not a probability.")
    if not values.any():
        raise SpecificationError(f"{what} is 0 at every lag.")
    return values


def mean_lag(curve: Curve) -> float:
    return float(np.average(np.arange(len(curve.typical)), weights=curve.typical))
