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
from pytensor.graph import rewrite_graph, vectorize_graph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import applys_between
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
    return pt.concatenate([pt.zeros(0), *(part.ravel().astype("float64") for part in parts)])


def batched(vector: Any, outputs: Sequence[Any]) -> Callable[[Array], list[Array]]:
    """Evaluate the outputs for each row of a matrix.

    NumPy needs no compilation, so it does the work unless some step would loop in Python.
    """
    rows = pt.tensor(shape=(None, vector.type.shape[0]), dtype="float64")
    try:
        with COMPILING:
            together = vectorize_graph(list(outputs), {vector: rows})
        loops = any(map(_loops_in_python, applys_between([rows], together)))
    except (NotImplementedError, TypeError, ValueError):
        loops = True
    compiled = function([vector], outputs, "NUMBA") if loops else function([rows], together)
    constant = [
        not loops and new.ndim == old.ndim
        for new, old in zip(outputs if loops else together, outputs, strict=True)
    ]
    chunk = max(64, CHUNK_VALUES // max(vector.type.shape[0], 8))
    running = threading.Lock()  # a PyTensor function keeps its working arrays between calls

    def evaluate(part: Array) -> list[Array]:
        if loops:
            return list(map(np.array, zip(*map(compiled.vm.jit_fn, part), strict=True)))
        return [
            np.broadcast_to(value, (len(part), *value.shape[not fixed :]))
            for value, fixed in zip(map(np.asarray, compiled(part)), constant, strict=True)
        ]

    def run(matrix: Array) -> list[Array]:
        matrix = np.array(matrix, dtype=float, order="C")
        with running, np.errstate(all="ignore"):
            parts = [evaluate(matrix[at : at + chunk]) for at in range(0, len(matrix), chunk)]
        return list(map(np.concatenate, zip(*parts, strict=True)))

    return run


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
