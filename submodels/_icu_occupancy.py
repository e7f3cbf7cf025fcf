"""The expected number in the ICU on each census day."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from ._icu_coordinates import N_DAYS, N_WEEKS
from ._kernel import apply_with_adjoint, compiled

_EXIT_RATES = 2 * N_DAYS  # where they stand among the parameters, after the two walks


def occupancy(log_rate: Any, exit_rate: Any) -> TensorVariable:
    """Shaped (age, week), from log admission rates by (age, day) and exit rates by age."""
    parameters = pt.zeros(_EXIT_RATES + 2)[:-2].set(log_rate.ravel())[-2:].set(exit_rate)
    present = apply_with_adjoint(_forward, _adjoint, parameters, np.zeros(0), 2 * N_WEEKS)
    return present.reshape((2, N_WEEKS))


@compiled
def _forward(parameters: np.ndarray, data: np.ndarray, values: np.ndarray, _: np.ndarray) -> None:
    for row in range(len(parameters)):
        for age in range(2):
            staying, present = np.exp(-parameters[row, _EXIT_RATES + age]), 0.0
            for day in range(7 * N_WEEKS):
                present = (present + np.exp(parameters[row, age * N_DAYS + day])) * staying
                values[row, age * N_WEEKS + day // 7] = present


@compiled
def _adjoint(parameters: np.ndarray, data: np.ndarray, values: np.ndarray, _: np.ndarray) -> None:
    for row in range(len(parameters)):
        for age in range(2):
            staying, worth, worth_by_lag = np.exp(-parameters[row, _EXIT_RATES + age]), 0.0, 0.0
            for day in range(7 * N_WEEKS - 1, -1, -1):
                if day % 7 == 6:
                    worth += parameters[row, _EXIT_RATES + 2 + age * N_WEEKS + day // 7]
                worth, worth_by_lag = worth * staying, (worth_by_lag + worth) * staying
                rate = np.exp(parameters[row, age * N_DAYS + day])
                values[row, age * N_DAYS + day] = rate * worth
                values[row, _EXIT_RATES + age] -= rate * worth_by_lag
