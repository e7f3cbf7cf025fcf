"""A sub-model that is only a published estimate and its interval."""

from typing import Any

import numpy as np
from scipy import stats

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.quantities import Layout, Quantity, Shared, shared_names, unknown_name
from melding.sources.base import Draws, Marginal, StateDensity, Variables
from melding.sources.stated import StatedSource
from melding.support import Support

SCALES = {"identity": (-np.inf, np.inf), "log": (0.0, np.inf), "logit": (0.0, 1.0)}
MAX_ASYMMETRY = 0.25  # of the interval's width, which leaves room for rounding


class PublishedSource(StatedSource, StateDensity):
    """A posterior that is normal on the stated scale. A state is the quantity on that scale."""

    live = evaluable = tiltable = differentiable = True

    def __init__(
        self,
        name: str,
        shared: Shared,
        estimate: Any,
        interval: tuple[Any, Any],
        level: float,
        scale: str,
        prior: Any,
    ) -> None:
        self.name = name
        names = shared_names(name, shared)
        context = f"Sub-model {name!r}, {next(iter(names))!r}"
        if scale not in SCALES:
            raise unknown_name(f"{context}: there is no scale", scale, SCALES)
        if len(names) > 1 or prior is None or not 0 < level < 1:
            raise SpecificationError(
                f"{context}: a summary needs one shared name, a level between 0 and 1, and prior= "
                "with the prior behind the estimate ('flat' for a confidence interval)."
            )
        layout = Layout(np.shape(estimate))
        self.size, self.positions = layout.size, np.arange(layout.size)
        self.scale = Support.of(self.size, *SCALES[scale])
        self.integer = self.scale.integer
        lower, self.centre, upper = self._on_scale(context, estimate, interval, scale)
        self.sd = (upper - lower) / (2 * stats.norm.ppf((1 + level) / 2))
        if isinstance(prior, str) and scale != "identity":
            # A confidence interval is a posterior under a prior that is flat on its own scale.
            prior = FlatOnScale(self.scale) if prior.lower() == "flat" else prior
        self.declare(names, [Quantity(next(iter(names)), layout, self.scale)], prior, None)

    def _on_scale(self, context: str, estimate: Any, interval: Any, scale: str) -> Array:
        try:
            lower, upper = interval
            values = np.array([lower, estimate, upper], float).reshape(3, self.size)
        except (TypeError, ValueError):
            values = np.full((3, self.size), np.nan)
        if not (np.diff([self.scale.lower, *values, self.scale.upper], axis=0) > 0).all():
            raise SpecificationError(
                f"{context}: the estimate is {estimate} and the interval {interval}. Give lower < "
                f"estimate < upper, all inside {SCALES[scale]}, as published and not transformed."
            )
        real = self.scale.to_real(values)
        if (np.abs(np.diff(real, 2, axis=0)) > MAX_ASYMMETRY * (real[2] - real[0])).any():
            raise SpecificationError(
                f"{context}: the interval {interval} is not symmetric about {estimate} on the "
                f"{scale} scale. Give the scale it was computed on: one of {list(SCALES)}."
            )
        return real

    def density(self, prior: bool = False) -> StateDensity:
        return self

    def log_density(self, states: Array) -> Array:
        return self.gradient(states)[0]

    def gradient(self, states: Array) -> tuple[Array, Array]:
        white = (states - self.centre) / self.sd
        return -(white**2).sum(axis=1) / 2, -white / self.sd

    def sample(self, draws: int, chains: int, rng: np.random.Generator, caution: int = 0) -> Draws:
        states = rng.normal(self.centre, self.sd, (draws * chains, self.size))
        return Draws.independent(self.shared(states), states)

    def variables(self, states: Array) -> Variables:
        return {}


class FlatOnScale:
    """The prior that is flat once the quantity is on the real line."""

    def __init__(self, support: Support) -> None:
        self.support = support

    def marginal(self, columns: Any) -> Marginal:
        scale = self.support[columns]
        return Marginal(
            lambda values: -scale.log_jacobian(scale.to_real(values)), flat=True, normalised=False
        )
