"""Coordinates in which NUTS finds a renewal model easy, however long the series."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

# Below this the logarithm goes on as a straight line, so that warm-up meets no wall.
_FLOOR = 0.5


def use_log_incidence(model: pm.Model, generation: np.ndarray) -> None:
    """Change how ``model`` is sampled, if its R has knots. Its distribution stays the same."""
    if (knots := model.coords.get("log_reproduction_knot")) is None:
        return
    every = np.diff(np.array(knots, "datetime64[D]").astype(int))[0]
    levels = [model["log_initial_infections"]]
    if len(model.observed_RVs) == 1:  # then the data fix only infections times ascertainment
        levels += [x for x in model.free_RVs if x.name.endswith("_ascertainment") and x.ndim == 0]
    transform = LogIncidence(model, levels, every, generation)
    model.create_value_var(model["log_reproduction"], default_transform=None, transform=transform)


class LogIncidence(Transform):
    """Swap log R at each knot for roughly the log incidence that it leads to.

    Each log R moves all later data, but each log incidence moves only the data near it. R and the
    growth rate are related as for a gamma generation interval. ``levels`` are the untransformed
    scalar variables that shift every log count alike.
    """

    name = "log_incidence"
    ndim_supp = 1

    def __init__(
        self, model: pm.Model, levels: list[TensorVariable], every: int, generation: np.ndarray
    ) -> None:
        lags = np.arange(len(generation)).clip(1)
        mean = lags @ generation
        self.bend = max((lags - mean) ** 2 @ generation / mean**2, 0.01)
        self.span = every / mean
        # The first knot, which also tilts the seeds, stays as it is. This is its lasting effect.
        self.first_effect = (self.span - 1 - self.bend) / 2
        self.level = sum(levels)
        self.level_value = sum(model.rvs_to_values[level] for level in levels)

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        bent = self.bend * value[1:]
        curved = pt.maximum(bent, np.log(_FLOOR))
        growth = (pt.expm1(curved) + (bent - curved) * _FLOOR) * self.span / self.bend
        return value[1:].set(self.level + self.first_effect * value[0] + pt.cumsum(growth))

    def _ratio(self, value: TensorVariable) -> TensorVariable:
        before = value[:-1][0].set(self.level_value + self.first_effect * value[0])
        return 1 + self.bend * (value[1:] - before) / self.span

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        ratio = self._ratio(value)
        curved = pt.maximum(ratio, _FLOOR)
        return value[1:].set((pt.log(curved) + (ratio - curved) / _FLOOR) / self.bend)

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return -pt.log(self.span * pt.maximum(self._ratio(value), _FLOOR)).sum()
