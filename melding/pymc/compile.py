"""PyTensor graphs of one flat vector, as functions of many vectors at once."""

import ctypes
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba import types
from pytensor.compile.mode import Mode
from pytensor.compile.ops import ViewOp
from pytensor.graph import rewrite_graph, vectorize_graph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.traversal import applys_between
from pytensor.tensor.basic import Join
from pytensor.tensor.blockwise import Blockwise

from melding.arrays import Array

COMPILING = threading.RLock()  # PyTensor's rewrites share state between threads
NUMPY_MODE = Mode("py", "minimum_compile")
CHUNK_VALUES = 1_000_000

_DOUBLES = types.CPointer(types.double)
_SIGNATURE = types.int64(types.uint64, _DOUBLES, _DOUBLES, _DOUBLES, types.voidptr)
_C_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)


def stabilised(outputs: Any) -> Any:
    """Rewritten for accuracy, and to give -inf where PyMC would raise on a bad parameter."""
    with COMPILING:
        return rewrite_graph(
            outputs, include=["canonicalize", "stabilize", "local_check_parameter_to_ninf_switch"]
        )


def function(inputs: Sequence[Any], outputs: Any, mode: Any = NUMPY_MODE) -> Any:
    with COMPILING:
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")


def flattened(parts: Sequence[Any]) -> Any:
    return pt.concatenate([part.ravel().astype("float64") for part in parts] or [pt.zeros(0)])


def batched(vector: Any, outputs: Sequence[Any]) -> Callable[[Array], list[Array]]:
    """Evaluate the outputs for each row of a matrix.

    NumPy needs no compilation, so it does the work unless some step would loop in Python.
    """
    rows = pt.tensor(shape=(None, vector.type.shape[0]), dtype="float64")
    together = _vectorised(vector, rows, outputs)
    if together is None:
        compiled = function([vector], outputs, "NUMBA")
    else:
        compiled = function([rows], together)
    chunk = max(64, CHUNK_VALUES // max(vector.type.shape[0], 8))
    running = threading.Lock()  # a PyTensor function keeps its working arrays between calls

    def evaluate(part: Array) -> list[Array]:
        if together is None:
            return list(map(np.array, zip(*map(compiled.vm.jit_fn, part), strict=True)))
        return [
            np.broadcast_to(value, (len(part), *value.shape[value.ndim - output.ndim :]))
            for value, output in zip(map(np.asarray, compiled(part)), outputs, strict=True)
        ]

    def run(matrix: Array) -> list[Array]:
        matrix = np.array(matrix, dtype=float, order="C")
        with running, np.errstate(all="ignore"):
            parts = [evaluate(matrix[at : at + chunk]) for at in range(0, len(matrix), chunk)]
        return list(map(np.concatenate, zip(*parts, strict=True)))

    return run


def _vectorised(vector: Any, rows: Any, outputs: Sequence[Any]) -> list[Any] | None:
    with COMPILING:
        try:
            together = vectorize_graph(list(outputs), {vector: rows})
        except (NotImplementedError, TypeError, ValueError):
            return None
        for include in ([], ["canonicalize", "specialize"]):
            together = rewrite_graph(together, include, custom_rewrite=dfs_rewriter(_unloop))
            if not any(map(_loops_in_python, applys_between([rows], together))):
                return together
    return None


@node_rewriter([Blockwise])
def _unloop(_: Any, node: Any) -> list[Any] | None:
    """PyTensor loops over views, and over concatenations in which only some parts vary by row."""
    if isinstance(node.op.core_op, ViewOp):
        return node.inputs
    if not isinstance(node.op.core_op, Join):
        return None
    leading = node.op.batch_ndim(node)
    batch = pt.extra_ops.broadcast_shape(
        *(tuple(part.shape)[:leading] for part in node.inputs), arrays_are_shapes=True
    )
    parts = [pt.broadcast_to(p, (*batch, *tuple(p.shape)[leading:])) for p in node.inputs]
    return [pt.concatenate(parts, node.op.core_op.axis + leading)]


def _loops_in_python(node: Any) -> bool:
    if isinstance(node.op, Blockwise):
        return node.op.gufunc_spec is None and node.op.batch_ndim(node) > 0
    return isinstance(node.op, HasInnerGraph)


class Compiled:
    """A log density and its gradient in machine code, callable from nutpie and from Numba."""

    def __init__(self, vector: Any, log_density: Any) -> None:
        self.size = vector.type.shape[0]
        with COMPILING, warnings.catch_warnings():
            warnings.simplefilter("ignore", numba.NumbaWarning)
            log_density = stabilised(log_density)
            gradient = pt.grad(log_density, vector, disconnected_inputs="ignore")
            outputs = [pt.shape_padleft(log_density).astype("float64"), gradient]
            self.cfunc = _as_cfunc(function([vector], outputs, "NUMBA").vm.jit_fn)
        self._pointer = _C_SIGNATURE(self.cfunc.address)

    def __call__(self, states: Array) -> tuple[Array, Array]:
        states = np.ascontiguousarray(states, dtype=float)
        log_density, gradient = np.empty(len(states)), np.empty(states.shape)
        _each_row(self._pointer, states, gradient, log_density)
        return log_density, gradient


def _as_cfunc(jitted: Any) -> Any:
    """With nutpie's calling convention, in which a positive code rejects the point."""

    def call(size: int, state: Any, gradient: Any, log_density: Any, _: Any) -> int:
        log_density[0] = -np.inf
        try:
            value, slope = jitted(numba.carray(state, (size,)).copy())
        except Exception:
            return 4
        log_density[0] = value[0]
        total = value[0]
        for index in range(len(slope)):
            gradient[index] = slope[index]
            total += slope[index]
        return 0 if np.isfinite(total) else 4

    return numba.cfunc(_SIGNATURE)(call)


@numba.njit(cache=True, nogil=True)
def _each_row(pointer: Any, states: Array, gradient: Array, log_density: Array) -> None:
    for row in range(len(states)):
        state, value = states[row].ctypes, log_density[row:].ctypes
        if pointer(states.shape[1], state, gradient[row].ctypes, value, state):
            if not log_density[row] < np.inf:
                log_density[row] = -np.inf
            gradient[row] = 0.0
