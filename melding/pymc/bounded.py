"""A ``Support`` in PyMC's terms: its map to the real line, and flat variables that lie in it."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import IntervalTransform

from melding.arrays import Array
from melding.support import Support


def to_real(support: Support, values: Any) -> tuple[Any, Any]:
    """``Support.to_real`` of a symbolic vector, and log |d value / d real| for each element."""
    below = np.isfinite(support.lower) & ~support.integer
    above = np.isfinite(support.upper) & ~support.integer
    real, log_slope = values * ~(below | above), pt.zeros(len(support))
    for bounded, bound, side, sign in (
        (below, support.lower, 1, 1.0),
        (above, support.upper, -1, np.where(below, -1.0, 1.0)),
    ):
        if bounded.any():
            gap = pt.switch(bounded, side * (values - np.where(bounded, bound, 0)), 1.0)
            log_gap = pt.log(pt.maximum(gap, np.float64(1e-300)))
            real, log_slope = real + sign * log_gap, log_slope + log_gap
    return real, log_slope - np.log(np.where(below & above, support.upper - support.lower, 1))


def walls(support: Support, values: Any) -> Any:
    """For each element, 0 inside the support and -inf outside it."""
    lower, upper = (end.reshape(values.type.shape) for end in (support.lower, support.upper))
    return pt.switch((values >= lower) & (values <= upper), np.float64(0), -np.inf)


def interval(support: Support, shape: tuple[int, ...]) -> Any:
    if support.is_identity:
        return None
    ends = [
        pt.as_tensor(end.reshape(shape)) if np.isfinite(end).any() else None
        for end in (support.lower, support.upper)
    ]
    is_mixed = any(np.ptp(np.isfinite(end) * 1) for end in (support.lower, support.upper))
    return (_MixedInterval if is_mixed else IntervalTransform)(lambda *_: ends)


class _MixedInterval(IntervalTransform):
    """PyMC's own has a NaN gradient when only some elements have a bound."""

    def backward(self, value: Any, *inputs: Any) -> Any:
        lower, upper = (pt.as_tensor(end) for end in self.get_a_and_b(inputs)[:2])
        below, above = ~pt.isinf(lower), ~pt.isinf(upper)
        lower, upper = pt.switch(below, lower, 0), pt.switch(above, upper, 0)
        gap = pt.exp(pt.switch(below ^ above, value, 0))
        between = lower + (upper - lower) * pt.sigmoid(value)
        return pt.switch(
            below, pt.switch(above, between, lower + gap), pt.switch(above, upper - gap, value)
        )


def flat_variable(name: str, support: Support, start: Array, dims: Any = None) -> Any:
    """A free variable of the open model, shaped like ``start``, with a constant density."""
    shape = start.shape
    lower, upper = support.lower.reshape(shape), support.upper.reshape(shape)
    options = {"shape": shape, "dims": dims, "initval": start}
    if support.integer.any():
        options["initval"] = np.rint(start).astype(int)
        if (lower == 0).all() and (upper == 1).all():
            return pm.Bernoulli(name, 0.5, **options)

        def logp(value: Any) -> Any:
            return walls(support, pt.specify_shape(value, shape))

        return pm.CustomDist(name, logp=logp, dtype="int64", **options)
    if np.isfinite(upper - lower).all():
        return pm.Uniform(name, lower, upper, **options)
    if (lower == 0).all() and np.isinf(upper).all():
        return pm.HalfFlat(name, **options)
    return pm.Flat(name, default_transform=interval(support, shape), **options)
