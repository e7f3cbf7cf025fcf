"""From a right-hand side to a forward function, and on to a sub-model."""

from __future__ import annotations

import copy
import dis
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numba
import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple
from numpy.typing import ArrayLike
from scipy.integrate import ODEintWarning, odeint

import melding
from melding import SpecificationError

from . import dormand_prince

type Parameters = Mapping[str, Any]

_POINTER = numba.types.CPointer(numba.float64)
_SIGNATURE = numba.void(numba.float64, _POINTER, _POINTER, _POINTER)


def _uses_time(rhs: Callable[..., Any]) -> bool:
    time = next(iter(inspect.signature(rhs).parameters))
    variable_opcodes = {*dis.haslocal, *dis.hasfree}
    read = [step.argval for step in dis.get_instructions(rhs) if step.opcode in variable_opcodes]
    return any(time in np.ravel(names) for names in read)


class ODE:
    """A compiled initial value problem. Call it with parameters to solve it.

    Parameters
    ----------
    rhs
        ``rhs(t, state, a, b, ...)`` returns the derivatives as a tuple or an array. Its further
        arguments name scalar parameters, and may have defaults. Numba must be able to compile it.
    initial
        The state at ``start``: numbers, or names of parameters to be estimated.
    times
        When the system is observed, in order.
    observe
        The index, or indices, of the observed states; or ``observe(states, parameters)``, where
        the states are shaped (member, time, state). The default is every state.
    rtol, atol
        The error allowed in a step. ``atol`` defaults to ``rtol * 1e-8`` times the largest
        initial value. A fit tightens both if the error left would change the likelihood.
    max_step
        Set it below the length of the briefest input, such as a dose. If ``rhs`` uses ``t`` it
        defaults to a five-hundredth of the time span.
    """

    def __init__(
        self,
        rhs: Callable[..., Any],
        *,
        initial: Sequence[float | str],
        times: ArrayLike,
        start: float = 0.0,
        observe: int | Sequence[int] | Callable[[np.ndarray, Parameters], Any] | None = None,
        rtol: float = 1e-6,
        atol: float | None = None,
        max_step: float | None = None,
    ) -> None:
        self.rhs = getattr(rhs, "py_func", rhs)
        if not inspect.isfunction(self.rhs) or self.rhs.__code__.co_argcount < 2:
            raise SpecificationError("rhs must be a plain function rhs(t, state, parameter, ...).")
        self.arguments = dict(list(inspect.signature(self.rhs).parameters.items())[2:])
        self.initial = (
            list(initial) if isinstance(initial, list | tuple) else list(np.ravel(initial))
        )
        self.times = np.array(times, float)
        self.start, self.rtol, self.atol = float(start), float(rtol), atol
        self.observe = observe
        if not (
            self.times.ndim == 1
            and np.isfinite(self.times).all()
            and np.all(np.diff(self.times, prepend=self.start) >= 0)
            and np.any(self.times > self.start)
        ):
            raise SpecificationError(
                f"times must be a list of numbers in increasing order, from start={start} on."
            )
        if not (1e-13 <= self.rtol <= 0.1 and (atol is None or atol > 0)):
            raise SpecificationError("rtol must lie from 1e-13 to 0.1, and atol be positive.")
        span = self.times[-1] - self.start
        self.max_step = float(max_step or (span / 500 if _uses_time(self.rhs) else span))
        if not self.max_step > 1e-7 * span:
            raise SpecificationError("max_step must be at least a ten-millionth of the time span.")
        if not (observe is None or callable(observe)):
            indices = np.asarray(observe)
            if indices.dtype.kind != "i" or np.any((indices < 0) | (indices >= len(self.initial))):
                raise SpecificationError(
                    f"observe must pick states from 0 to {len(self.initial) - 1}, not {observe!r}."
                )

    def __call__(self, parameters: Parameters) -> np.ndarray:
        """The observed states; for arrays of parameters, with the ensemble on the first axis."""
        observed = self.states({name: np.atleast_1d(value) for name, value in parameters.items()})
        if callable(self.observe):
            columns = {name: np.reshape(value, (-1, 1)) for name, value in parameters.items()}
            observed = self.observe(observed, columns)
        elif self.observe is not None:
            observed = observed[..., self.observe]
        elif len(self.initial) == 1:
            observed = observed[..., 0]
        return observed if any(np.ndim(value) for value in parameters.values()) else observed[0]

    def states(self, parameters: Parameters) -> np.ndarray:
        """Every state, shaped (member, time, state); NaN for members that could not be solved."""
        members = max((np.size(value) for value in parameters.values()), default=1)
        arguments = self._table(list(self.arguments), parameters, members)
        initial = self._table(self.initial, parameters, members)
        largest = np.abs(initial).max(axis=1)
        atol = self.rtol * 1e-8 * np.where(largest > 0, largest, 1e-6)
        if self.atol is not None:
            atol[:] = self.atol
        paths = np.empty((members, len(self.times), len(self.initial)))
        status, work = np.empty(members, np.int64), np.empty((9, len(self.initial)))
        dormand_prince.solve(
            self._compiled[1].ctypes,
            *(arguments, initial, self.start, self.times, self.max_step, self.rtol, atol),
            *(paths, status, work),
        )
        paths[status != dormand_prince.SOLVED] = np.nan
        for member in np.flatnonzero(status == dormand_prince.STIFF):
            paths[member] = self._solve_stiff(initial[member], arguments[member], atol[member])
        return paths

    def refined(self) -> Self:
        """The same system, solved a hundred times more accurately."""
        finer = copy.copy(self)
        finer._compiled = self._compiled
        finer.rtol = max(self.rtol / 100, 1e-13)
        finer.max_step = self.max_step / 2
        finer.atol = self.atol and self.atol / 100
        return finer

    def submodel(self, name: str, **options: Any) -> melding.Submodel:
        """Takes the keywords of :meth:`melding.Submodel.from_forward_model`."""
        return melding.Submodel.from_forward_model(name, self, vectorized=True, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_compiled"}

    def _table(self, entries: list, parameters: Parameters, members: int) -> np.ndarray:
        table = np.empty((members, len(entries)))
        for column, entry in enumerate(entries):
            if not isinstance(entry, str):
                table[:, column] = entry
            elif entry in parameters and np.ndim(parameters[entry]) <= 1:
                table[:, column] = parameters[entry]
            elif entry not in parameters and self._default(entry) is not None:
                table[:, column] = self._default(entry)
            else:
                raise SpecificationError(
                    f"The system needs a scalar parameter {entry!r}, and was given "
                    f"{list(parameters)}. Give it a prior, or a default in the right-hand side."
                )
        return table

    def _default(self, name: str) -> float | None:
        argument = self.arguments.get(name)
        return None if argument is None or argument.default is argument.empty else argument.default

    @cached_property
    def _compiled(self) -> tuple[Any, Any]:
        """The right-hand side for Python callers, and as a C function for the solver."""
        size, count = len(self.initial), len(self.arguments)
        self._check_one_call()
        rhs = numba.njit(self.rhs, error_model="numpy", boundscheck=True)

        def derivatives(t: float, state: Any, arguments: Any, out: Any) -> None:
            for i in range(size):
                out[i] = np.nan  # what the solver sees if rhs raises
            values = (t, numba.carray(state, size)) + to_fixed_tuple(
                numba.carray(arguments, count), count
            )
            try:
                slopes = rhs(*values)
            except Exception:
                return
            if len(slopes) == size:
                for i in range(size):
                    out[i] = slopes[i]

        try:
            return rhs, numba.cfunc(_SIGNATURE, error_model="numpy")(derivatives)
        except numba.core.errors.NumbaError as error:
            raise SpecificationError(
                "Numba cannot compile the right-hand side. Use arithmetic, math and NumPy only, "
                "write constant derivatives as floats (0.0), and decorate helpers with numba.njit; "
                "or call any solver inside Submodel.from_forward_model."
            ) from error

    def _check_one_call(self) -> None:
        size = len(self.initial)
        try:
            with np.errstate(all="ignore"):
                slopes = self.rhs(self.start, np.ones(size), *np.ones(len(self.arguments)))
        except ArithmeticError:
            return
        except (IndexError, TypeError, ValueError) as error:
            slopes = error
        if np.shape(slopes) != (size,):
            raise SpecificationError(
                f"rhs(t, state, ...) must return one derivative for each of the {size} initial "
                f"values, as a tuple or an array; at a state of ones it gave {slopes!r}."
            )

    def _solve_stiff(self, initial: np.ndarray, arguments: np.ndarray, atol: float) -> Any:
        with warnings.catch_warnings(action="ignore", category=ODEintWarning):
            path, report = odeint(
                self._compiled[0],
                initial,
                np.r_[self.start, self.times],
                args=tuple(arguments),
                tfirst=True,
                rtol=self.rtol,
                atol=atol,
                hmax=self.max_step,
                mxstep=20_000,
                full_output=True,
            )
        return path[1:] if report["message"] == "Integration successful." else np.nan
