"""Means, by the forward renewal equation and the trapezoid rule. The cost is steps x ages."""

from __future__ import annotations

import numpy as np
from scipy.linalg.blas import daxpy

from .grid import Curves, Grid


def means(grid: Grid) -> Curves:
    step, nodes, ages = grid.step, len(grid.rate), grid.kernel.shape[1]
    kernel, survival = (np.broadcast_to(x, (nodes, ages)) for x in (grid.kernel, grid.survival))
    # Each cohort adds its future pressure and prevalence, so lifetimes may differ by cohort.
    pressure, prevalence = np.zeros(nodes + ages), np.zeros(nodes + ages)
    implicit = 1 - step / 2 * grid.rate * kernel[:, 0]
    implicit[implicit <= 0] = np.nan  # the step is too long, and the caller will shorten it
    first = grid.rate[0] * kernel[0, 0]
    gains = (step * grid.rate / implicit).tolist()
    for node in range(nodes):
        cohort = gains[node] * pressure.item(node) if node else 1 + step / 2 * first
        daxpy(kernel[node], pressure, ages, cohort, 0, 1, node)
        daxpy(survival[node], prevalence, ages, cohort, 0, 1, node)
    # The loop gave each time's own cohort a whole weight, where the rule gives it half.
    pressure = pressure[:nodes] / (2 - implicit)
    pressure[0] = kernel[0, 0]
    halves = step / 2 * grid.rate * pressure
    return {
        "prevalence": np.r_[1, prevalence[1:nodes] - halves[1:]],
        "incidence": grid.rate_at_node * pressure,
        "cumulative_incidence": 1 + np.r_[0, np.cumsum(halves[1:] + halves[:-1])],
    }
