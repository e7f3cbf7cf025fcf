"""Simulated epidemics, to try a model on."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .checks import require_positive
from .delays import as_generation


def simulate_infections(
    reproduction: ArrayLike,
    generation: Any,
    initial: float,
    *,
    offspring_dispersion: float | None = None,
    random_seed: Any = None,
) -> np.ndarray:
    """Infections on each day of ``reproduction``, after a steady ``initial`` number a day.

    They are the expected numbers, unless ``offspring_dispersion`` asks for a branching process.
    """
    require_positive(initial=initial)
    rng = np.random.default_rng(random_seed)
    by_lag = np.append(as_generation(generation).typical, 0)
    weights = np.r_[by_lag[0] + by_lag[1], by_lag[2:]][::-1]
    infections = [float(initial)] * len(weights)
    for rate in np.asarray(reproduction, dtype=float):
        pressure = weights @ infections[-len(weights) :]
        if offspring_dispersion is not None and offspring_dispersion < np.inf:
            pressure = rng.gamma(offspring_dispersion * pressure, 1 / offspring_dispersion)
        mean = rate * pressure
        infections.append(mean if offspring_dispersion is None else rng.poisson(mean))
    return np.array(infections[len(weights) :], dtype=float)
