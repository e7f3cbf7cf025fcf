"""A log density and its gradient in machine code, callable from nutpie and from Numba."""

import inspect
import time
import warnings
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from melding.arrays import Array
from melding.pymc.compile import COMPILING, THREADS, function, stabilised, workers

THREAD_SECONDS = 4e-4  # of work, below which a thread is not worth waking

_VECTOR = types.float64[::1]
_RESULT = types.UniTuple(types.float64[:], 2)
_DOUBLES = types.CPointer(types.double)


class Compiled:
    def __init__(self, vector: Any, log_density: Any) -> None:
        self.size, self._row_seconds = vector.type.shape[0], 0.0
        # With fast math, fresh code and cached code round differently, and so draw differently.
        exactly = pytensor.config.change_flags(numba__fastmath=False)
        with COMPILING, exactly, warnings.catch_warnings():
            warnings.simplefilter("ignore", numba.NumbaWarning)
            log_density = stabilised(log_density)
            gradient = pt.grad(log_density, vector, disconnected_inputs="ignore")
            outputs = [pt.shape_padleft(log_density).astype("float64"), gradient]
            jitted = function([vector], outputs, "NUMBA").vm.jit_fn
            # A cached function takes *args. A tuple of one array is passed just as that array is.
            starred = inspect.getfullargspec(jitted.py_func).varargs
            jitted.compile(signature := (types.UniTuple(_VECTOR, 1) if starred else _VECTOR,))
        self._code = jitted.overloads[signature]
        address = self._code.library.get_pointer_to_function(self._code.fndesc.llvm_func_name)
        self.address = np.array([address], np.uintp)

    def value(self, states: Array) -> Array:
        return self(states)[0]

    def __call__(self, states: Array) -> tuple[Array, Array]:
        states = np.array(states, dtype=float, order="C")
        log_density, gradient = np.empty(len(states)), np.empty(states.shape)
        arrays, began = (states, gradient, log_density), time.thread_time()
        # Rows are independent, so how they are shared out cannot change the result.
        threads = max(1, min(int(self._row_seconds * len(states) / THREAD_SECONDS), THREADS))
        rows = max(-(-len(states) // threads), 1)
        ours, *others = ([a[i * rows : (i + 1) * rows] for a in arrays] for i in range(threads))
        running = [workers().submit(_each_row, self.address[0], *part) for part in others]
        _each_row(self.address[0], *ours)
        self._row_seconds = (time.thread_time() - began) / max(len(ours[0]), 1)
        for part in running:
            part.result()
        return log_density, gradient


@intrinsic
def _call(_typing: Any, address: Any, state: Any) -> Any:
    """Call a compiled Numba function by its address, and say whether it raised.

    Calling it by name would link it into each caller and optimise it again, which takes seconds.
    """
    signature = types.Tuple((types.boolean, _RESULT))(address, _VECTOR)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        convention = context.call_conv
        function_type = convention.get_function_type(_RESULT, (_VECTOR,))
        pointer = builder.inttoptr(arguments[0], function_type.as_pointer())
        status, result = convention.call_function(
            builder, pointer, _RESULT, (_VECTOR,), arguments[1:]
        )
        result = builder.select(status.is_error, cgutils.get_null_value(result.type), result)
        return context.make_tuple(builder, signature.return_type, (status.is_error, result))

    return signature, generate


@numba.njit(cache=True, nogil=True)
def _evaluate(address: int, state: Array, gradient: Array) -> tuple[float, bool]:
    """The log density, -inf where it is undefined, and whether the gradient is usable."""
    failed, (value, slope) = _call(address, state)
    if failed or not np.isfinite(value[0]):
        return -np.inf, False
    total = 0.0
    for index in range(len(gradient)):
        gradient[index] = slope[index]
        total += slope[index]
    return value[0], np.isfinite(total)


@numba.njit(cache=True, nogil=True)
def _each_row(address: int, states: Array, gradient: Array, log_density: Array) -> None:
    for row in range(len(states)):
        log_density[row], usable = _evaluate(address, states[row], gradient[row])
        if not usable:
            gradient[row] = 0.0


@numba.cfunc(types.int64(types.uint64, _DOUBLES, _DOUBLES, _DOUBLES, types.voidptr), cache=True)
def nutpie_callback(size: int, state: Any, gradient: Any, log_density: Any, data: Any) -> int:
    """``data`` points at a ``Compiled.address``. A positive code rejects the point."""
    address = numba.carray(data, (1,), np.uintp)[0]
    log_density[0], usable = _evaluate(
        address, numba.carray(state, (size,)), numba.carray(gradient, (size,))
    )
    return 0 if usable else 4
