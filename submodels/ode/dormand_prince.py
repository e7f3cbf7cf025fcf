"""An adaptive Runge-Kutta 5(4) solver for a whole ensemble, with SciPy's coefficients.

The right-hand side arrives as a C function pointer, so this module is compiled once and cached,
whatever the system.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numba import njit
from scipy.integrate import RK45

SOLVED, DIVERGED, STIFF = 0, 1, 2
_MOST_STEPS = 20_000

_STAGES = np.zeros((7, 6))
_STAGES[:6, :5], _STAGES[6] = RK45.A, RK45.B
_NODES = np.append(RK45.C, 1.0)
_ERROR, _DENSE = np.array(RK45.E), np.array(RK45.P)


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def solve(
    rhs: Callable,
    arguments: np.ndarray,
    initial: np.ndarray,
    start: float,
    times: np.ndarray,
    longest: float,
    rtol: float,
    atol: np.ndarray,
    paths: np.ndarray,
    status: np.ndarray,
    work: np.ndarray,
) -> None:
    """Fill ``paths`` (member, time, state) and ``status``. ``work`` is scratch, (9, state)."""
    size = initial.shape[1]
    state, trial = work[7], work[8]
    span = times[-1] - start
    for member in range(len(initial)):
        parameters = arguments[member].ctypes
        for i in range(size):
            state[i] = initial[member, i]
        t, step, written = start, min(1e-4 * span, longest), 0
        rhs(t, state.ctypes, parameters, work[0].ctypes)
        status[member] = STIFF
        for _ in range(_MOST_STEPS + int(span / longest)):
            last = t + step >= times[-1]
            if last:
                step = times[-1] - t
            for stage in range(1, 7):
                for i in range(size):
                    slope = 0.0
                    for earlier in range(stage):
                        slope += _STAGES[stage, earlier] * work[earlier, i]
                    trial[i] = state[i] + step * slope
                rhs(t + _NODES[stage] * step, trial.ctypes, parameters, work[stage].ctypes)
            error = 0.0
            for i in range(size):
                estimate = 0.0
                for stage in range(7):
                    estimate += _ERROR[stage] * work[stage, i]
                allowed = atol[member] + rtol * max(abs(state[i]), abs(trial[i]))
                if state[i] == 0:
                    # No relative tolerance can be met where an input first fills an empty state.
                    allowed += 1e-3 * rtol * span * abs(trial[i]) / step
                error += (step * estimate / allowed) ** 2
            if error <= 1:
                while written < len(times) and (last or times[written] <= t + step):
                    x = (times[written] - t) / step
                    for i in range(size):
                        paths[member, written, i] = state[i]
                    for stage in range(7):
                        row = _DENSE[stage]
                        weight = step * x * (row[0] + x * (row[1] + x * (row[2] + x * row[3])))
                        for i in range(size):
                            paths[member, written, i] += weight * work[stage, i]
                    written += 1
                if last:
                    status[member] = SOLVED
                    break
                t += step
                for i in range(size):
                    state[i], work[0, i] = trial[i], work[6, i]
            growth = 0.9 * error**-0.1 if error < np.inf else 0.0  # NaN shrinks the step too
            step = min(step * min(5.0, max(0.2, growth)), longest)
            if not step > 1e-15 * max(abs(t), 1e-10 * span):
                status[member] = DIVERGED
                break
