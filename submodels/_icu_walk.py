"""The ICU model's random walk of log admission rates, whitened for the data at hand."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from scipy import linalg, optimize

from ._icu_coordinates import (
    BEND,
    DAYS,
    IN_WEEK,
    LAG,
    LOG_DET_SPLIT,
    LOG_MAX,
    MAX_FIRST_RATE,
    MEANS_PRECISION,
    N_WEEKS,
    SMOOTH,
    UNSPLIT,
    conditional,
    to_walks,
)
from ._kernel import apply_with_adjoint

STEP_SD_RANGE = (0.1, 2.7)
_TYPICAL_STEP_SD = 0.5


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
    prior = MEANS_PRECISION / _TYPICAL_STEP_SD**2
    staying = (LAG > 0) * np.exp(-exit_rate * LAG)

    def expand(means: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        present = np.exp(means @ SMOOTH)[:, None] * staying
        return present, present.sum(axis=0), SMOOTH @ present

    def loss(means: np.ndarray) -> tuple[float, np.ndarray]:
        _, expected, slopes = expand(means)
        # The uniform prior on the first rate adds its log, which keeps the mode finite.
        value = np.sum(expected - in_icu * np.log(expected)) - means @ SMOOTH[:, 0]
        gradient = slopes @ (1 - in_icu / expected) - SMOOTH[:, 0]
        return value + means @ prior @ means / 2, gradient + prior @ means

    means = optimize.minimize(loss, np.log((in_icu + 1) * exit_rate), jac=True).x
    present, expected, slopes = expand(means)
    information = slopes / expected @ slopes.T
    prior_precision, basis = linalg.eigh(MEANS_PRECISION, information + prior)
    intake = np.sum(present * IN_WEEK, axis=0)
    prior_pull = -basis.T @ MEANS_PRECISION @ means
    return _Laplace(
        walk=means @ SMOOTH,
        means=means,
        day_weights=np.sum(staying * IN_WEEK * np.exp(means) / intake, axis=1),
        signal=intake / np.sqrt(expected),
        basis=basis.T,
        data_precision=np.diag(basis.T @ information @ basis),
        prior_precision=np.maximum(prior_precision, 0),
        data_pull=-prior_pull / _TYPICAL_STEP_SD**2,
        prior_pull=prior_pull,
        exit_pull=basis.T @ slopes @ (np.sum(present * LAG, axis=0) / expected),
    )


def _inverse_softplus(x: Any) -> Any:
    return x + np.log(-np.expm1(-x))


class WhitenedWalk(Transform):
    """Map nearly independent standard normals, shaped (age, day), to the walk."""

    name = "whitened"
    ndim_supp = 1

    def __init__(self, in_icu: np.ndarray, exit_rate: np.ndarray) -> None:
        fits = map(_approximate, in_icu, exit_rate)
        fit = self.fit = _Laplace(*map(np.stack, zip(*fits, strict=True)))
        self.exit_rate = exit_rate
        # Intake is the softplus of a linear term. Like the likelihood, that is linear where the
        # intake stands out from its noise; like the prior, it is logarithmic where it does not.
        self.centre = _inverse_softplus(fit.signal)
        self.basis = fit.basis * (fit.signal / -np.expm1(-fit.signal))[:, None, :]
        self.offset = fit.means - np.log(fit.signal)
        self.terms = [fit.data_precision, fit.prior_precision, fit.data_pull, fit.prior_pull]
        self.terms.append(fit.exit_pull)
        by_week = np.dstack([*self.terms, self.centre, self.offset, self.basis])
        self.data = np.hstack([by_week.reshape(2, -1), fit.day_weights]).ravel()

    def _parameters(self, inputs: tuple) -> tuple:
        return inputs[1][:, None], (inputs[2] - self.exit_rate)[:, None]

    def _walk_and_log_jacobian(self, value: TensorVariable, inputs: tuple) -> TensorVariable:
        step_sd, exit_change = self._parameters(inputs)
        rows = pt.zeros((2, DAYS.size + 2))[:, :-2].set(value)
        rows = rows[:, -2:-1].set(step_sd)[:, -1:].set(exit_change)
        size = 2 * (DAYS.size + 1)
        both = apply_with_adjoint(to_walks, to_walks, rows.ravel(), self.data, size)
        return both.reshape((2, size // 2))

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return self._walk_and_log_jacobian(value, inputs)[:, :-1]

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        constant = LOG_DET_SPLIT + np.linalg.slogdet(self.basis)[1]
        return self._walk_and_log_jacobian(value, inputs)[:, -1] + constant

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        step_sd, exit_change = self._parameters(inputs)
        sharpness, mean, precision = conditional(self.terms, step_sd, exit_change)
        walk = value - pt.log1mexp(BEND * (value[:, :1] - LOG_MAX)) * ((DAYS == 1) / BEND)
        levels = pt.log((pt.exp(walk) * self.fit.day_weights) @ IN_WEEK)
        bridges = (walk - levels @ SMOOTH) @ UNSPLIT[:, N_WEEKS:]
        linear = _inverse_softplus(sharpness * pt.exp(levels - self.offset)) / sharpness
        weights = pt.sum((linear - self.centre)[:, :, None] * np.linalg.inv(self.basis), axis=1)
        return pt.concatenate([(weights - mean) * pt.sqrt(precision), bridges / step_sd], axis=1)


def _draw_walk(step_sd: TensorVariable, exit_rate: TensorVariable, size: Any) -> TensorVariable:
    if not rv_size_is_none(size):
        step_sd = pt.broadcast_to(step_sd, size)
    first = pm.Uniform.dist(0, MAX_FIRST_RATE, size=(*step_sd.shape, 1))
    steps = pm.Normal.dist(0, step_sd[..., None], size=(*step_sd.shape, DAYS.size - 1))
    return pt.concatenate([pt.log(first), steps], axis=-1).cumsum(axis=-1)


def _log_density(
    walk: TensorVariable, step_sd: TensorVariable, exit_rate: TensorVariable
) -> TensorVariable:
    first = pt.switch(walk[..., 0] <= LOG_MAX + 1e-12, walk[..., 0] - LOG_MAX, -np.inf)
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
    start = np.minimum(transform.fit.walk, np.where(DAYS == 1, LOG_MAX - 1, np.inf))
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
