"""Put a Numba function with hand-derived derivatives into a PyTensor graph.

A recursion written this way compiles and runs many times faster than a ``scan`` and its gradient.
"""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.graph.replace import _vectorize_node
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import vectorize_node_fallback


def apply_kernel(
    kernel: Callable, parameters: Sequence[TensorVariable], data: Any, n_values: int = 1
) -> TensorVariable:
    """Evaluate ``kernel(parameters, data, values, jacobian)``, which fills the last two.

    ``parameters`` are scalars, and ``data`` is a vector. The kernel is given zeros shaped
    (n_values,) and (n_values, parameter). The result is differentiable once, in the parameters.
    """
    parameters = pt.stack(pt.broadcast_arrays(*parameters), axis=-1).astype("float64")
    op = _Kernel(kernel, n_values)
    return pt.vectorize(op, op.gufunc_signature)(parameters, pt.cast(data, "float64"))[0]


class _Kernel(Op):
    """Loops over any leading axes of the parameters itself, so a million prior draws are quick."""

    __props__ = ("kernel", "n_values")
    gufunc_signature = "(p),(d)->(v),(v,p)"

    def __init__(self, kernel: Callable, n_values: int) -> None:
        self.kernel, self.n_values = kernel, n_values

    def make_node(self, parameters: TensorVariable, data: TensorVariable) -> Apply:
        *batch, n_parameters = parameters.type.shape
        values = pt.tensor(dtype="float64", shape=(*batch, self.n_values))
        jacobian = pt.tensor(dtype="float64", shape=(*batch, self.n_values, n_parameters))
        return Apply(self, [parameters, data], [values, jacobian])

    def infer_shape(self, *args: Any) -> list[tuple]:
        *batch, n_parameters = args[-1][0]
        return [(*batch, self.n_values), (*batch, self.n_values, n_parameters)]

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list]) -> None:
        outputs[0][0], outputs[1][0] = _looped(self)(*inputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, True], [False, False]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        if isinstance(cotangents[1].type, DisconnectedType):
            gradient = pt.sum(cotangents[0][..., None] * outputs[1], axis=-2)
        else:
            gradient = grad_not_implemented(self, 0, inputs[0], "no second derivatives")
        return [gradient, DisconnectedType()()]


def _looped(op: _Kernel) -> Callable:
    kernel, n_values = op.kernel, op.n_values

    def looped(parameters: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch, n_parameters = parameters.shape[:-1], parameters.shape[-1]
        rows, data = parameters.copy().reshape(-1, n_parameters), data.copy()
        values = np.zeros((len(rows), n_values))
        jacobian = np.zeros((len(rows), n_values, n_parameters))
        for row in range(len(rows)):
            kernel(rows[row], data, values[row], jacobian[row])
        return (
            values.reshape(batch + (n_values,)),
            jacobian.reshape(batch + (n_values, n_parameters)),
        )

    return looped


@register_funcify_and_cache_key(_Kernel)
def _compile(op: _Kernel, **_: Any) -> tuple[Callable, str]:
    sources = [inspect.getsource(inspect.getmodule(f) or f) for f in (op.kernel, _looped)]
    key = repr((op.kernel.__name__, op.n_values, sources))
    return numba_njit(_looped(op)), hashlib.sha256(key.encode()).hexdigest()


@_vectorize_node.register(_Kernel)
def _vectorize(op: _Kernel, node: Apply, parameters: TensorVariable, data: TensorVariable) -> Any:
    if data.ndim == 1:
        return op.make_node(parameters, data)
    return vectorize_node_fallback(op, node, parameters, data)
