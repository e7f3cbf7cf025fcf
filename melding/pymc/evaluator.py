"""A log density and its gradient at many states: by NumPy, or compiled where that would pay.

Numba takes seconds over even a small model, which is longer than NumPy takes to sample it with many
chains at once. The choice depends on the model alone, never on timing, so a seed fixes the draws.
"""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.elemwise import Elemwise

from melding.arrays import Array
from melding.pymc.compile import COMPILING, as_program, loops_in_python, stabilised, vectorised
from melding.pymc.program import Program

MOST_PARAMETERS = 100
MOST_MEAN_SIZE = 150  # of a step's result for one state, beyond which compiled loops win
TRIAL_ROWS = 7
CACHED_VALUES = 32_000  # in one array


class Evaluator(Protocol):
    def value(self, states: Array) -> Array:
        """The log density, or -inf where it is undefined."""

    def __call__(self, states: Array) -> tuple[Array, Array]:
        """The same with its gradient, which is 0 where it is undefined."""


def evaluator(vector: Any, log_density: Any, typical: Array) -> Evaluator:
    """``typical`` is a state at which the density can be evaluated."""
    if len(typical) <= MOST_PARAMETERS:
        quick = Interpreted.of(vector, log_density, typical)
        if quick is not None and quick.mean_size <= MOST_MEAN_SIZE:
            return quick
    return compiled(vector, log_density)


def compiled(vector: Any, log_density: Any) -> Any:
    from melding.pymc.machine import Compiled  # compiles as it is imported

    return Compiled(vector, log_density)


class Interpreted:
    def __init__(self, value: Program, both: Program, trial: Array) -> None:
        self._value, self._both = value, both
        sizes: list[int] = []
        with np.errstate(all="ignore"):
            both(trial, sizes=sizes)
        self.mean_size = float(np.mean(sizes)) / len(trial)
        self._chunk = max(16, CACHED_VALUES * len(trial) // max(sizes))

    @classmethod
    def of(cls, vector: Any, log_density: Any, typical: Array) -> Interpreted | None:
        """None if some step would loop over the states in Python, or fails on several at once."""
        rows = pt.tensor(shape=(None, len(typical)), dtype="float64")
        together = vectorised(vector, rows, [stabilised(log_density)])
        if together is None or together[0].type.shape != (None,):
            return None
        try:
            with COMPILING:
                gradient = pt.grad(together[0].sum(), rows, disconnected_inputs="ignore")
            both = as_program(rows, stabilised([together[0], gradient]))
            if any(loops_in_python(node) or _lacks_ufunc(node) for node in both.nodes):
                return None
            return cls(as_program(rows, together), both, np.tile(typical, (TRIAL_ROWS, 1)))
        except Exception:
            return None  # If the fault is the model's, the compiled code will report it.

    def _run(self, program: Program, states: Array) -> list[Array]:
        states = np.asarray(states, float)
        with np.errstate(all="ignore"):
            if len(states) <= self._chunk:
                return program(states)
            parts = map(program, np.array_split(states, -(-len(states) // self._chunk)))
            return list(map(np.concatenate, zip(*parts, strict=True)))

    def value(self, states: Array) -> Array:
        (value,) = self._run(self._value, states)
        return np.where(np.isfinite(value), value, -np.inf)

    def __call__(self, states: Array) -> tuple[Array, Array]:
        value, gradient = self._run(self._both, states)
        finite = np.isfinite(value)
        usable = finite & np.isfinite(gradient).all(axis=1)
        return np.where(finite, value, -np.inf), np.where(usable[:, None], gradient, 0.0)


def _lacks_ufunc(node: Any) -> bool:
    if not isinstance(node.op, Elemwise) or isinstance(node.op.scalar_op, ps.Cast):
        return False
    return getattr(node.op.scalar_op, "nfunc_spec", None) is None
