"""A cut node as a shared quantity, and the prior that it is given beyond the cut."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats
from scipy.special import logit

from melding import convergence
from melding.arrays import Array
from melding.densities.estimate import spread_to_real
from melding.errors import SpecificationError
from melding.pymc.bounded import interval, to_real, walls
from melding.pymc.compile import function
from melding.pymc.prior import PriorPart
from melding.pymc.shared import find
from melding.pymc.snapshot import Snapshot
from melding.pymc.transplant import as_tensor, is_elementwise
from melding.quantities import Bounds, with_supports
from melding.support import Support

PRIOR_DRAWS = 4000
MOST_K_HAT = 0.5  # of the weights that turn the prior into its owner's fraction


class Link:
    def __init__(self, snapshot: Snapshot, node: Any, is_root: bool, bounds: Bounds | None) -> None:
        self.snapshot, self.node = snapshot, node
        transform = snapshot.transforms.get(node)
        # A simplex or an ordered vector has no density over a box, but its transformed value has.
        self.transform = None if is_elementwise(transform) else transform
        self.local, self.expression = node.name, as_tensor(node)
        if self.transform is None:
            quantity = find("split", snapshot, node.name, node.name).quantity
        else:
            if snapshot.parents(self.restored(snapshot.value_of[node].type())):
                raise SpecificationError(
                    f"Cannot cut at {node.name!r}, whose transform depends on other variables. "
                    "Name a copy of it with pm.Deterministic, and cut there."
                )
            self.local += "_unconstrained"
            self.expression = as_tensor(self.transform.forward(node, *node.owner.inputs))
            quantity = find("split", snapshot, self.local, lambda _: self.expression).quantity
        self.name = self.local.replace("::", "_")
        self.layout, self.support = quantity.layout, quantity.support
        if bounds is not None:
            self.support = with_supports("split", [quantity], {quantity.name: bounds})[0].support
        self.prior = PriorPart(
            f"The prior of {node.name!r}",
            snapshot,
            [self.expression],
            np.arange(self.layout.size),
            [],
        )
        # Whether its own distribution is its marginal prior.
        self.is_root = is_root and self.transform is None and not self.prior.constrained

    @property
    def bounds(self) -> Bounds:
        shape = self.layout.shape
        return self.support.lower.reshape(shape), self.support.upper.reshape(shape)

    def restored(self, value: Any) -> Any:
        """The node, given the shared value."""
        if self.transform is None:
            return value
        return self.transform.backward(value, *self.node.owner.inputs)

    @cached_property
    def start(self) -> Array:
        """Its value at the model's initial point, moved off any bound."""
        evaluate = function([self.snapshot.values], self.snapshot.of_values([self.expression])[0])
        start = np.ravel(evaluate(self.snapshot.initial_values)).astype(float)
        inside = self.support.integer | (start > self.support.lower) & (start < self.support.upper)
        fallback = self.support.from_real(np.zeros(len(start)))
        return np.where(inside, start, fallback).reshape(self.layout.shape)

    @cached_property
    def rough_prior(self) -> RoughPrior | None:
        """None if the prior cannot be drawn from, as when it is improper."""
        if not self.prior.can_draw:
            return None
        low, middle, high = np.quantile(self._real_draws, [0.1, 0.5, 0.9], axis=0)
        scale = (high - low) / (2 * logit(0.9))
        return RoughPrior(self.support, self.layout.shape, middle, np.where(scale > 0, scale, 1.0))

    @cached_property
    def _real_draws(self) -> Array:
        rng = np.random.default_rng(0)
        return spread_to_real(self.support, self.prior.draw(PRIOR_DRAWS, rng).shared, rng)

    def can_fractionate(self, parts: int) -> bool:
        """Whether its owner is left a proper prior, once the others have their shares."""
        if self.is_root or (rough := self.rough_prior) is None:
            return True
        log_rough = stats.logistic.logpdf(self._real_draws, rough.centre, rough.scale).sum(axis=1)
        log_rough -= self.support.smoothed().log_jacobian(self._real_draws)
        return convergence.k_hat((1 / parts - 1) * log_rough) < MOST_K_HAT


@dataclass(frozen=True, eq=False)
class RoughPrior:
    """Independent logistic distributions on the real line, with the prior's location and spread.

    It keeps a part proper when that is fitted alone. It cancels from the meld, so its errors cost
    no accuracy.
    """

    support: Support
    shape: tuple[int, ...]
    centre: Array
    scale: Array

    def log_density(self, value: Any) -> Any:
        flat = pt.specify_shape(value, self.shape).reshape((len(self.support),)).astype("float64")
        if self.support.integer.any():
            low, high = (self._standard(flat + half)[0] for half in (-0.5, 0.5))
            terms = pt.log1mexp(low - high) - pt.softplus(low) - pt.softplus(-high)
        else:
            standard, log_slope = self._standard(flat)
            terms = standard - 2 * pt.softplus(standard) - np.log(self.scale) - log_slope
        inside = pt.eq(walls(self.support, flat), 0)
        return pt.switch(inside, terms, -np.inf).reshape(self.shape)

    def _standard(self, flat: Any) -> tuple[Any, Any]:
        real, log_slope = to_real(self.support.smoothed(), flat)
        return (real - self.centre) / self.scale, log_slope

    def draw(self, rng: np.random.Generator, size: Any = None) -> Array:
        shape = self.shape if size is None else tuple(size)
        real = rng.logistic(size=shape).reshape(-1, len(self.support)) * self.scale + self.centre
        values = self.support.smoothed().from_real(real).reshape(shape)
        return np.rint(values).clip(-1e15, 1e15) if self.support.integer.any() else values

    def variable(self, name: str, start: Array, dims: Any) -> Any:
        dtype = "int64" if self.support.integer.any() else "float64"
        return pm.CustomDist(
            name,
            logp=self.log_density,
            random=self.draw,
            dtype=dtype,
            shape=self.shape,
            dims=dims,
            initval=start.astype(dtype),
            default_transform=interval(self.support, self.shape),
        )
