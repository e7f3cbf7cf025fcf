"""A NumPy log density inside a PyTensor graph. It is exact but slow, so it is the last resort."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import undefined_grad
from pytensor.graph import Apply, Op
from pytensor.graph.replace import _vectorize_node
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
        """Any leading axes are chains, which take little longer together than one alone."""
        rows = real.reshape(-1, real.shape[-1])
        usable = np.isfinite(rows).all(axis=1)
        result: Any = np.zeros((len(rows), 1 + rows.shape[1]))
        result[~usable] = -np.inf
        if usable.any():
            points = np.concatenate(rows[usable] + self.stencil[:, None])
            with np.errstate(all="ignore"):
                heights = self.function(self.support.from_real(points))
                heights = heights.reshape(len(self.stencil), -1)
                up, down = np.split(heights[1:], 2)
                slope = (up - down).T / (2 * self.steps)
            result[usable, 0] = heights[0]
            result[np.ix_(usable, 1 + self.moved)] = np.where(np.isfinite(slope), slope, 0)
        return result.reshape(*real.shape[:-1], -1)

    def make_node(self, real: Any) -> Apply:
        shape = *real.type.shape[:-1], 1 + len(self.support)
        return Apply(self, [real], [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0] = self.evaluate(inputs[0])

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        # Second derivatives taken through the gradient would silently be zero.
        return [cotangents[0][..., :1] * undefined_grad(outputs[0][..., 1:])]


@_vectorize_node.register(Callback)
def _vectorize(op: Callback, node: Apply, real: Any) -> Apply:
    return op.make_node(real)


@register_funcify_and_cache_key(Callback)
def _compile(op: Callback, node: Apply, **_: Any) -> tuple[Callable[[Array], Array], None]:
    kind = numba.types.Array(numba.float64, node.outputs[0].ndim, "C")

    def evaluate(real: Array) -> Array:
        return op.evaluate(real)

    @numba_njit
    def callback(real: Array) -> Array:
        with numba.objmode(result=kind):
            result = evaluate(real)
        return result

    return callback, None
