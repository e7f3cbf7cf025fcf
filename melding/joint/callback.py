"""A NumPy log density inside a PyTensor graph. It is exact but slow, so it is the last resort."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import undefined_grad
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from melding.arrays import Array, LogDensity
from melding.support import Support

STEP = 1e-4  # of each column's sd


class Callback(Op):
    """From the columns on the real line to their log density, followed by its gradient."""

    def __init__(self, function: LogDensity, support: Support, region: Array) -> None:
        self.function, self.support = function, support
        self.moved = np.flatnonzero(~support.integer)
        self.steps = STEP * np.maximum(support.to_real(region).std(axis=0)[self.moved], 1e-12)
        offsets = np.eye(len(support))[self.moved] * self.steps[:, None]
        self.stencil = np.vstack([np.zeros(len(support)), offsets, -offsets])

    def log_density(self, real: Any) -> Any:
        return self(real)[0]

    def evaluate(self, real: Array) -> Array:
        result = np.zeros(1 + len(real))
        if not np.isfinite(real).all():
            return result - np.inf
        with np.errstate(all="ignore"):
            heights = self.function(self.support.from_real(real + self.stencil))
            up, down = heights[1:].reshape(2, -1)
            slope = (up - down) / (2 * self.steps)
        result[0], result[1 + self.moved] = heights[0], np.where(np.isfinite(slope), slope, 0)
        return result

    def make_node(self, real: Any) -> Apply:
        return Apply(self, [real], [pt.tensor(dtype="float64", shape=(1 + len(self.support),))])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0] = self.evaluate(inputs[0])

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        # Second derivatives taken through the gradient would silently be zero.
        return [cotangents[0][0] * undefined_grad(outputs[0][1:])]


@register_funcify_and_cache_key(Callback)
def _compile(op: Callback, **_: Any) -> tuple[Callable[[Array], Array], None]:
    def evaluate(real: Array) -> Array:
        return op.evaluate(real)

    @numba_njit
    def callback(real: Array) -> Array:
        with numba.objmode(result="float64[::1]"):
            result = evaluate(real)
        return result

    return callback, None
