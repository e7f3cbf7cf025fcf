"""The daily renewal equation as a PyTensor Op, with its adjoint. Both cost days x lags."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from numpy import ndarray
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor import TensorVariable

_OPTIONS = {"cache": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
# PyTensor caches compiled graphs, these loops included. Raise this whenever they change.
_CACHE_VERSION = 1


@numba.njit(**_OPTIONS)
def _pressure(weights: ndarray, infections: ndarray, day: int) -> float:
    recent = infections[day - len(weights) : day]
    total = 0.0
    for i in range(len(weights)):
        total += weights[i] * recent[i]
    return total


@numba.njit(**_OPTIONS)
def _chance(mean: float, excess: float, shock: float) -> tuple[float, float]:
    """A log-normal factor of mean 1 and variance excess / mean, and the sd of its log.

    The variance stops growing below one infection a day, where it would have no bound.
    """
    spread = np.sqrt(np.log1p(excess / np.sqrt(mean * mean + 1)))
    return np.exp(spread * shock - spread * spread / 2), spread


@numba.njit(**_OPTIONS)
def _forward(
    reproduction: ndarray,
    weights: ndarray,
    seeds: ndarray,
    imports: ndarray,
    pool: ndarray,
    excess: ndarray,
    shocks: ndarray,
) -> ndarray:
    lead = len(seeds)
    infections = np.empty(lead + len(reproduction))
    for day in range(lead):
        infections[day] = seeds[day]
    susceptible = pool[1] if len(pool) else 0.0
    for t in range(len(reproduction)):
        local = reproduction[t] * _pressure(weights, infections, lead + t)
        if len(shocks):
            local *= _chance(local, excess[t], shocks[t])[0]
        if len(pool):
            hazard = local / pool[0]
            local = -susceptible * np.expm1(-hazard)
            susceptible *= np.exp(-hazard)
        infections[lead + t] = local + imports[t]
    return infections


@numba.njit(**_OPTIONS)
def _backward(
    reproduction: ndarray,
    weights: ndarray,
    seeds: ndarray,
    imports: ndarray,
    pool: ndarray,
    excess: ndarray,
    shocks: ndarray,
    infections: ndarray,
    cotangent: ndarray,
) -> tuple[ndarray, ...]:
    lead, days, lags = len(seeds), len(reproduction), len(weights)
    d_infections = cotangent.copy()
    d_reproduction, d_weights, d_pool = np.zeros(days), np.zeros(lags), np.zeros(len(pool))
    d_excess, d_shocks = np.zeros(len(excess)), np.zeros(len(shocks))
    susceptible = np.zeros(days + 1)
    if len(pool):
        susceptible[0] = pool[1]
        for t in range(days):
            susceptible[t + 1] = susceptible[t] - (infections[lead + t] - imports[t])
    for t in range(days - 1, -1, -1):
        pressure = _pressure(weights, infections, lead + t)
        mean = reproduction[t] * pressure
        factor, spread = _chance(mean, excess[t], shocks[t]) if len(shocks) else (1.0, 0.0)
        slope = d_infections[lead + t]
        if len(pool):
            hazard = mean * factor / pool[0]
            slope -= d_pool[1]
            d_pool[1] -= slope * np.expm1(-hazard)
            slope *= susceptible[t + 1] / pool[0]
            d_pool[0] -= slope * hazard
        if len(shocks):
            size = np.sqrt(mean * mean + 1)
            d_log_factor = slope * mean * factor
            d_shocks[t] = d_log_factor * spread
            d_excess[t] = d_log_factor * (shocks[t] - spread) / (2 * spread * (size + excess[t]))
            slope = slope * factor - d_excess[t] * excess[t] * mean / (size * size)
        d_reproduction[t] = slope * pressure
        slope *= reproduction[t]
        recent, d_recent = infections[lead + t - lags :], d_infections[lead + t - lags :]
        for i in range(lags):
            d_weights[i] += slope * recent[i]
        for i in range(lags):
            d_recent[i] += slope * weights[i]
    d_seeds, d_imports = d_infections[:lead].copy(), d_infections[lead:].copy()
    return d_reproduction, d_weights, d_seeds, d_imports, d_pool, d_excess, d_shocks


class _Renew(Op):
    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        vectors = [pt.as_tensor(value, ndim=1).astype("float64") for value in inputs]
        return Apply(self, vectors, [pt.dvector()])

    def perform(self, node: Apply, inputs: list[ndarray], outputs: list[list]) -> None:
        outputs[0][0] = _forward(*map(np.array, inputs))

    def infer_shape(self, *context: Any) -> list[tuple]:
        shapes = context[-1]
        return [(shapes[0][0] + shapes[2][0],)]

    def pullback(self, inputs: Sequence, outputs: Sequence, cotangents: Sequence) -> list:
        return _RenewAdjoint()(*inputs, *outputs, *cotangents)


class _RenewAdjoint(Op):
    __props__ = ()

    def make_node(self, *inputs: TensorVariable) -> Apply:
        return Apply(self, list(inputs), [value.type() for value in inputs[:-2]])

    def perform(self, node: Apply, inputs: list[ndarray], outputs: list[list]) -> None:
        for output, gradient in zip(outputs, _backward(*map(np.array, inputs)), strict=True):
            output[0] = gradient

    def infer_shape(self, *context: Any) -> list[tuple]:
        return context[-1][:-2]


# Copies are contiguous and writable, so one compiled version of each loop serves every model.
@register_funcify_default_op_cache_key(_Renew)
def _compile_forward(op: Op, **_: Any) -> tuple[Callable, int]:
    @numba_njit
    def renew(a, b, c, d, e, f, g):  # type: ignore[no-untyped-def]
        return _forward(a.copy(), b.copy(), c.copy(), d.copy(), e.copy(), f.copy(), g.copy())

    return renew, _CACHE_VERSION


@register_funcify_default_op_cache_key(_RenewAdjoint)
def _compile_backward(op: Op, **_: Any) -> tuple[Callable, int]:
    @numba_njit
    def renew_adjoint(a, b, c, d, e, f, g, h, i):  # type: ignore[no-untyped-def]
        return _backward(
            a.copy(), b.copy(), c.copy(), d.copy(), e.copy(), f.copy(), g.copy(), h.copy(), i.copy()
        )

    return renew_adjoint, _CACHE_VERSION


def renew(
    reproduction: Any,
    generation: Any,
    seeds: Any,
    *,
    imports: Any = None,
    pool: Any = (),
    excess: Any = (),
    shocks: Any = (),
) -> TensorVariable:
    r"""The seeds, followed by :math:`I_t = R_t \sum_s w_s I_{t-s}` + imports.

    ``generation`` holds w for lags 1, 2, ..., and is no longer than ``seeds``. ``pool`` is
    (population N, susceptibles S at the start); it turns x new infections into S (1 - exp(-x / N)).
    Standard normal ``shocks`` give each day's infections a variance of ``excess`` times their mean.
    """
    reproduction = pt.as_tensor(reproduction)
    imports = pt.zeros_like(reproduction) if imports is None else imports
    optional = [
        np.empty(0) if isinstance(x, tuple) and not x else x for x in (pool, excess, shocks)
    ]
    return _Renew()(reproduction, pt.as_tensor(generation)[::-1], seeds, imports, *optional)
