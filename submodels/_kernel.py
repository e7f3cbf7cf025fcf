"""Put a Numba function with hand-derived derivatives into a PyTensor graph.

A recursion written this way compiles and runs many times faster than a ``scan`` and its gradient.
"""

import hashlib
import inspect
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import vectorize_node_fallback
from pytensor.tensor.rewriting.basic import register_canonicalize

# With fast math, a kernel would round differently when fresh than when loaded from the cache.
compiled = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=False)

_THREADS = min(os.cpu_count() or 1, 4)
_LEAST_ROWS = 8  # for a thread to be worth waking


def apply_kernel(
    kernel: Callable,
    parameters: Sequence[TensorVariable],
    data: Any,
    n_values: int = 1,
    slow: bool = False,
) -> TensorVariable:
    """Evaluate ``kernel(parameters, data, values, jacobians)``, which fills the last two.

    ``parameters`` are scalars, and ``data`` is a vector. The kernel is given rows of parameters,
    and zeros shaped (row, n_values) and (row, n_values, parameter). The second is empty unless a
    gradient is wanted. The result is differentiable once, in the parameters.

    A ``slow`` kernel takes tens of microseconds a row and releases the GIL, so threads share it.
    """
    parameters = pt.stack(pt.broadcast_arrays(*parameters), axis=-1).astype("float64")
    return _apply(_Kernel(kernel, n_values, slow=slow), parameters, data)


def apply_with_adjoint(
    kernel: Callable, adjoint: Callable, parameters: TensorVariable, data: Any, n_values: int
) -> TensorVariable:
    """The same for a long vector of parameters, where neither kernel fills a Jacobian.

    ``adjoint`` takes the parameters followed by the values' cotangents, and gives the gradient.
    """
    return _apply(_Kernel(kernel, n_values, False, adjoint), parameters, data)


def _apply(op: "_Kernel", parameters: TensorVariable, data: Any) -> TensorVariable:
    return pt.vectorize(op, op.gufunc_signature)(parameters, pt.cast(data, "float64"))[0]


class _Kernel(Op):
    """Takes any leading axes of the parameters as rows, so a million prior draws are quick."""

    __props__ = ("kernel", "n_values", "has_jacobian", "adjoint", "is_adjoint")

    def __init__(
        self,
        kernel: Callable,
        n_values: int,
        has_jacobian: bool = False,
        adjoint: Callable | None = None,
        is_adjoint: bool = False,
        slow: bool = False,
    ) -> None:
        self.kernel, self.n_values, self.slow = kernel, n_values, slow
        self.has_jacobian, self.adjoint, self.is_adjoint = has_jacobian, adjoint, is_adjoint
        self.gufunc_signature = "(p),(d)->(v),(v,p)" if has_jacobian else "(p),(d)->(v),(v,z)"

    def make_node(self, parameters: TensorVariable, data: TensorVariable) -> Apply:
        *batch, n_parameters = parameters.type.shape
        values = pt.tensor(dtype="float64", shape=(*batch, self.n_values))
        width = n_parameters if self.has_jacobian else 0
        jacobian = pt.tensor(dtype="float64", shape=(*batch, self.n_values, width))
        return Apply(self, [parameters, data], [values, jacobian])

    def infer_shape(self, *args: Any) -> list[tuple]:
        *batch, n_parameters = args[-1][0]
        return [
            (*batch, self.n_values),
            (*batch, self.n_values, n_parameters * int(self.has_jacobian)),
        ]

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list]) -> None:
        (parameters, data), on_rows = inputs, _on_rows(self)
        threads = min(len(parameters) // _LEAST_ROWS, _THREADS) if parameters.ndim > 1 else 1
        if not self.slow or threads < 2:
            outputs[0][0], outputs[1][0] = on_rows(parameters, data)
            return
        ours, *others = np.array_split(parameters, threads)
        running = [_pool(os.getpid()).submit(on_rows, part, data) for part in others]
        parts = [on_rows(ours, data), *(part.result() for part in running)]
        outputs[0][0], outputs[1][0] = map(np.concatenate, zip(*parts, strict=True))

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, True], [False, False]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        if self.adjoint is not None:
            adjoint = _Kernel(self.adjoint, inputs[0].type.shape[-1], is_adjoint=True)
            gradient = adjoint(pt.concatenate([inputs[0], cotangents[0]], axis=-1), inputs[1])[0]
        elif not self.is_adjoint and isinstance(cotangents[1].type, DisconnectedType):
            jacobian = _Kernel(self.kernel, self.n_values, True, slow=self.slow)(*inputs)[1]
            gradient = pt.sum(cotangents[0][..., None] * jacobian, axis=-2)
        else:
            gradient = grad_not_implemented(self, 0, inputs[0], "no second derivatives")
        return [gradient, DisconnectedType()()]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_THREADS)


def _on_rows(op: _Kernel) -> Callable:
    kernel, n_values, has_jacobian = op.kernel, op.n_values, op.has_jacobian

    def on_rows(parameters: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch, n_parameters = parameters.shape[:-1], parameters.shape[-1]
        rows, data = parameters.copy().reshape(-1, n_parameters), data.copy()
        values = np.zeros((len(rows), n_values))
        width = n_parameters if has_jacobian else 0
        jacobian = np.zeros((len(rows), n_values, width))
        kernel(rows, data, values, jacobian)
        return (
            values.reshape(batch + (n_values,)),
            jacobian.reshape(batch + (n_values, width)),
        )

    return on_rows


@register_canonicalize
@node_rewriter([_Kernel])
def _share_with_gradient(graph: Any, node: Apply) -> dict | None:
    """The call that gives a Jacobian gives the values too."""
    with_jacobian = _Kernel(node.op.kernel, node.op.n_values, True)
    for other, _ in graph.clients[node.inputs[0]]:
        if other.op == with_jacobian != node.op and other.inputs == node.inputs:
            return {node.outputs[0]: other.outputs[0]}
    return None


@register_funcify_and_cache_key(_Kernel)
def _compile(op: _Kernel, **_: Any) -> tuple[Callable, str]:
    sources = [inspect.getsource(inspect.getmodule(f) or f) for f in (op.kernel, _on_rows)]
    key = repr((op.kernel.__name__, op.n_values, op.has_jacobian, sources))
    return numba_njit(_on_rows(op)), hashlib.sha256(key.encode()).hexdigest()


@_vectorize_node.register(_Kernel)
def _vectorize(op: _Kernel, node: Apply, parameters: TensorVariable, data: TensorVariable) -> Any:
    if data.ndim == 1:
        shape = (*[None] * (parameters.ndim - 1), node.inputs[0].type.shape[-1])
        return op.make_node(pt.specify_shape(parameters, shape), data)
    return vectorize_node_fallback(op, node, parameters, data)
