"""Three standard test systems, as in PINTS (Clerx et al., 2019).

Each function returns a forward function that takes scalars, or arrays with ``vectorized=True``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .system import ODE, Parameters


def logistic(times: ArrayLike, initial: float | str = 2.0) -> Callable[[Parameters], np.ndarray]:
    """y' = r y (1 - y / k), in closed form. ``initial`` is y(0), or the name of that parameter."""
    times = np.array(times, float)

    def forward(parameters: Parameters) -> np.ndarray:
        first = parameters[initial] if isinstance(initial, str) else initial
        r, k, first = (np.asarray(x)[..., None] for x in (parameters["r"], parameters["k"], first))
        return k / (1 + (k / first - 1) * np.exp(-r * times))

    return forward


def _goodwin(
    t: float, state: np.ndarray, k2: float, k3: float, m1: float, m2: float, m3: float
) -> tuple[float, float, float]:
    x, y, z = state[0], state[1], state[2]
    return 1 / (1 + z**10) - m1 * x, k2 * x - m2 * y, k3 * y - m3 * z


def goodwin(times: ArrayLike, initial: Sequence[float | str] = (0.0054, 0.053, 1.93)) -> ODE:
    """The Goodwin oscillator, with rates k2, k3, m1, m2 and m3. All three states are observed."""
    return ODE(_goodwin, initial=initial, times=times)


def _sir(
    t: float, state: np.ndarray, infection_rate: float, recovery_rate: float
) -> tuple[float, float, float]:
    infections, recoveries = infection_rate * state[0] * state[1], recovery_rate * state[1]
    return -infections, infections - recoveries, recoveries


def sir(
    times: ArrayLike,
    initial: Sequence[float | str] = ("susceptible", 1.0, 0.0),
    observe: int | Sequence[int] = (1, 2),
) -> ODE:
    """An epidemic in head counts (S, I, R), which are ``initial`` at the first of ``times``.

    ``infection_rate`` is for one susceptible and one infected person; the other parameter is
    ``recovery_rate``. I and R are observed by default.
    """
    return ODE(_sir, initial=initial, times=times, start=np.ravel(times)[0], observe=observe)
