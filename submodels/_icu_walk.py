"""The ICU model's random walk of log admission rates, and coordinates in which NUTS finds it easy.

The data see the walk only through each week's *intake*: those admitted that week who are still in
the ICU at its census. So the coordinates are 11 intakes, which the data constrain, and 67 *bridges*
that shape the walk within weeks, which they hardly do. The bridges are non-centred. The intakes are
whitened by a Laplace approximation that follows the step size and the exit rate. This is a change
of variables with an exact Jacobian: the approximations, and their constants, affect speed only.
"""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from scipy import linalg, optimize

N_WEEKS = 11
CENSUS_DAYS = 7 * np.arange(1, N_WEEKS + 1) + 1
DAYS = np.arange(1, CENSUS_DAYS[-1] + 1)
N_BRIDGES = DAYS.size - N_WEEKS
MAX_FIRST_RATE = 250.0
STEP_SD_RANGE = (0.1, 2.7)

_LAG = CENSUS_DAYS - DAYS[:, None]
_IN_WEEK = ((_LAG >= 1) & (_LAG <= 7)).astype(float)
_LOG_MAX = np.log(MAX_FIRST_RATE)
# Each day's week. The last day follows the last census, and moves with the week before it.
_WEEK_OF_DAY = (np.minimum((DAYS - 1) // 7, N_WEEKS - 1) == np.arange(N_WEEKS)[:, None]) * 1.0
_TYPICAL_STEP_SD = 0.5
# The first log rate is bent under its bound within about 1 / _BEND of it, and left alone elsewhere.
_BEND = 15.0


def _split_walk() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Write a walk with unit steps as means @ smooth + standard normals @ bridges."""
    steps = np.diff(np.eye(DAYS.size), axis=0)
    precision = steps.T @ steps
    mean_zero = linalg.null_space(_IN_WEEK.T)
    eigenvalues, eigenvectors = linalg.eigh(mean_zero.T @ precision @ mean_zero)
    bridges = (mean_zero @ eigenvectors / np.sqrt(eigenvalues)).T
    smooth = _IN_WEEK.T - _IN_WEEK.T @ precision @ bridges.T @ bridges
    return smooth, bridges, smooth @ precision @ smooth.T


_SMOOTH, _BRIDGES, _MEANS_PRECISION = _split_walk()
_UNSPLIT = linalg.inv(np.vstack([_WEEK_OF_DAY, _BRIDGES]))
_LOG_DET_SPLIT = -np.linalg.slogdet(_UNSPLIT)[1]


def occupancy(log_rate: Any, exit_rate: Any) -> Any:
    """The expected number in the ICU on each census day. Takes arrays or tensors."""
    exit_rate = exit_rate[..., None]
    admitted = np.exp(log_rate + exit_rate * DAYS) @ (_LAG > 0).astype(float)
    return admitted * np.exp(-exit_rate * CENSUS_DAYS)


class _Laplace(NamedTuple):
    """One age group's log intakes near their mode, in a basis that diagonalises both precisions."""

    walk: np.ndarray
    means: np.ndarray
    day_weights: np.ndarray  # weight the rates so that they sum, by week, to exp(means)
    signal: np.ndarray  # each intake, in units of its noise
    basis: np.ndarray
    data_precision: np.ndarray
    prior_precision: np.ndarray  # at a step sd of 1
    data_pull: np.ndarray
    prior_pull: np.ndarray
    exit_pull: np.ndarray  # the change in data_pull per unit of exit rate


def _approximate(in_icu: np.ndarray, exit_rate: float) -> _Laplace:
    prior = _MEANS_PRECISION / _TYPICAL_STEP_SD**2
    staying = (_LAG > 0) * np.exp(-exit_rate * _LAG)

    def expand(means: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        present = np.exp(means @ _SMOOTH)[:, None] * staying
        return present, present.sum(axis=0), _SMOOTH @ present

    def loss(means: np.ndarray) -> tuple[float, np.ndarray]:
        _, expected, slopes = expand(means)
        # The uniform prior on the first rate adds its log, which keeps the mode finite.
        value = np.sum(expected - in_icu * np.log(expected)) - means @ _SMOOTH[:, 0]
        gradient = slopes @ (1 - in_icu / expected) - _SMOOTH[:, 0]
        return value + means @ prior @ means / 2, gradient + prior @ means

    means = optimize.minimize(loss, np.log((in_icu + 1) * exit_rate), jac=True).x
    present, expected, slopes = expand(means)
    information = slopes / expected @ slopes.T
    prior_precision, basis = linalg.eigh(_MEANS_PRECISION, information + prior)
    intake = np.sum(present * _IN_WEEK, axis=0)
    prior_pull = -basis.T @ _MEANS_PRECISION @ means
    return _Laplace(
        walk=means @ _SMOOTH,
        means=means,
        day_weights=np.sum(staying * _IN_WEEK * np.exp(means) / intake, axis=1),
        signal=intake / np.sqrt(expected),
        basis=basis.T,
        data_precision=np.diag(basis.T @ information @ basis),
        prior_precision=np.maximum(prior_precision, 0),
        data_pull=-prior_pull / _TYPICAL_STEP_SD**2,
        prior_pull=prior_pull,
        exit_pull=basis.T @ slopes @ (np.sum(present * _LAG, axis=0) / expected),
    )


def _inverse_softplus(x: Any) -> Any:
    return x + np.log(-np.expm1(-x))


class WhitenedWalk(Transform):
    """Map nearly independent standard normals, shaped (age, day), to the walk."""

    name = "whitened"
    ndim_supp = 1

    def __init__(self, in_icu: np.ndarray, exit_rate: np.ndarray) -> None:
        fits = map(_approximate, in_icu, exit_rate)
        self.fit = _Laplace(*map(np.stack, zip(*fits, strict=True)))
        self.exit_rate = exit_rate
        # Intake is the softplus of a linear term. Like the likelihood, that is linear where the
        # intake stands out from its noise; like the prior, it is logarithmic where it does not.
        self.centre = _inverse_softplus(self.fit.signal)
        self.stretch = self.fit.signal / -np.expm1(-self.fit.signal)
        self.basis = self.fit.basis * self.stretch[:, None, :]
        self.offset = self.fit.means - np.log(self.fit.signal)

    def _conditional(self, inputs: tuple) -> tuple:
        """The step sd, the softplus's sharpness, and the mean and sd along each basis vector."""
        fit = self.fit
        step_sd, exit_rate = (parameter[:, None] for parameter in inputs[1:3])
        precision = fit.data_precision + fit.prior_precision / step_sd**2
        pull = fit.data_pull + fit.prior_pull / step_sd**2
        pull += fit.exit_pull * (exit_rate - self.exit_rate[:, None])
        # Large steps let a faint week's log intake fall far; a sharper softplus absorbs that tail.
        sharpness = 1 + step_sd**2 / (1 + step_sd)
        return step_sd, sharpness, pull / precision, 1 / pt.sqrt(precision)

    def _levels(self, walk: TensorVariable) -> TensorVariable:
        """Each week's log intake at the typical exit rate, plus a constant."""
        return pt.log((pt.exp(walk) * self.fit.day_weights) @ _IN_WEEK)

    def _unbounded_walk(self, value: TensorVariable, inputs: tuple) -> tuple:
        step_sd, sharpness, mean, sd = self._conditional(inputs)
        weights = mean + sd * value[:, :N_WEEKS]
        linear = sharpness * (self.centre + pt.sum(weights[:, :, None] * self.basis, axis=1))
        signal = pt.softplus(linear)
        log_signal = pt.log(signal / sharpness)
        levels = self.offset + log_signal
        rough = levels @ _SMOOTH + step_sd * (value[:, N_WEEKS:] @ _BRIDGES)
        # Shifting whole weeks onto their levels is a shear, so it adds nothing to the Jacobian.
        walk = rough + (levels - self._levels(rough)) @ _WEEK_OF_DAY
        log_slopes = pt.log(sd) + linear - signal - log_signal
        return walk, pt.sum(log_slopes + N_BRIDGES / N_WEEKS * pt.log(step_sd), axis=-1)

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        walk, _ = self._unbounded_walk(value, inputs)
        return walk - pt.softplus(_BEND * (walk[:, :1] - _LOG_MAX)) * ((DAYS == 1) / _BEND)

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        walk, log_jacobian = self._unbounded_walk(value, inputs)
        constant = _LOG_DET_SPLIT + np.linalg.slogdet(self.basis)[1]
        return log_jacobian + constant - pt.softplus(_BEND * (walk[:, 0] - _LOG_MAX))

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        step_sd, sharpness, mean, sd = self._conditional(inputs)
        walk = value - pt.log1mexp(_BEND * (value[:, :1] - _LOG_MAX)) * ((DAYS == 1) / _BEND)
        levels = self._levels(walk)
        bridges = (walk - levels @ _SMOOTH) @ _UNSPLIT[:, N_WEEKS:]
        linear = _inverse_softplus(sharpness * pt.exp(levels - self.offset)) / sharpness
        weights = pt.sum((linear - self.centre)[:, :, None] * np.linalg.inv(self.basis), axis=1)
        return pt.concatenate([(weights - mean) / sd, bridges / step_sd], axis=1)


def _draw_walk(step_sd: TensorVariable, exit_rate: TensorVariable, size: Any) -> TensorVariable:
    if not rv_size_is_none(size):
        step_sd = pt.broadcast_to(step_sd, size)
    first = pm.Uniform.dist(0, MAX_FIRST_RATE, size=(*step_sd.shape, 1))
    steps = pm.Normal.dist(0, step_sd[..., None], size=(*step_sd.shape, DAYS.size - 1))
    return pt.concatenate([pt.log(first), steps], axis=-1).cumsum(axis=-1)


def _log_density(
    walk: TensorVariable, step_sd: TensorVariable, exit_rate: TensorVariable
) -> TensorVariable:
    first = pt.switch(walk[..., 0] <= _LOG_MAX + 1e-12, walk[..., 0] - _LOG_MAX, -np.inf)
    squares = pt.sum((walk[..., 1:] - walk[..., :-1]) ** 2, axis=-1)
    log_scale = pt.log(step_sd) + np.log(2 * np.pi) / 2
    return first - squares / (2 * step_sd**2) - (DAYS.size - 1) * log_scale


def log_rate_walk(
    name: str,
    step_sd: TensorVariable,
    exit_rate: TensorVariable,
    *,
    in_icu: np.ndarray,
    typical_exit_rate: np.ndarray,
    dims: tuple[str, str],
) -> TensorVariable:
    """Add the walk to the model. Its prior depends on ``step_sd`` alone; the rest tunes NUTS."""
    transform = WhitenedWalk(in_icu, typical_exit_rate)
    start = np.minimum(transform.fit.walk, np.where(DAYS == 1, _LOG_MAX - 1, np.inf))
    return pm.CustomDist(
        name,
        step_sd,
        exit_rate,
        dist=_draw_walk,
        logp=_log_density,
        support_point=lambda rv, *_: pt.as_tensor(start),
        signature="(),()->(day)",
        default_transform=transform,
        dims=dims,
    )
