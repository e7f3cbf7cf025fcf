"""A sub-model made from a PINTS log posterior."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from melding.arrays import Array
from melding.fitters.pints_problem import PintsProblem
from melding.quantities import Shared
from melding.sources.base import Marginal
from melding.sources.simulator import SimulatorSource, naming
from melding.support import Support


class PintsSource(SimulatorSource):
    def __init__(self, name: str, model: dict[str, Any], shared: Shared, **options: Any) -> None:
        with naming(name):
            problem = PintsProblem(**model)
        self._parts = list(_independent_parts(problem.prior))
        bounds = Support.join(map(_bounds, self._parts))
        super().__init__(name, problem, bounds, shared, **options)

    def parameter_prior(self, positions: Array) -> Marginal | None:
        import pints

        pieces, first = [], 0
        for part in self._parts:
            size = part.n_parameters()
            places = np.flatnonzero((positions >= first) & (positions < first + size))
            places = places[np.argsort(positions[places])]
            box = self.parameters.support[positions[places]]
            first += size
            if not len(places):
                continue
            if isinstance(part, pints.UniformLogPrior) and np.isfinite(box.upper).all():
                pieces.append((places, partial(_uniform, box)))
            elif len(places) == size:
                pieces.append((places, partial(_row_by_row, part)))
            else:
                return None
        return Marginal(lambda points: np.sum([piece(points[:, at]) for at, piece in pieces], 0))


def _independent_parts(prior: Any) -> Iterator[Any]:
    # ComposedLogPrior has no public way to list its parts.
    if hasattr(prior, "_priors"):
        for part in prior._priors:
            yield from _independent_parts(part)
    else:
        yield prior


def _bounds(prior: Any) -> Support:
    size = prior.n_parameters()
    try:
        with np.errstate(all="ignore"):
            lower, upper = (np.ravel(prior.icdf(np.full(size, end))) for end in (0.0, 1.0))
    except (AttributeError, NotImplementedError):
        return Support.of(size)
    # The Cauchy quantiles end at tan(pi / 2), which is finite in floating point.
    middle = np.ravel(prior.icdf(np.full(size, 0.5)))
    reach = 1e12 * (np.ravel(prior.icdf(np.full(size, 0.99))) - middle)
    return Support.of(
        size,
        np.where(middle - lower < reach, lower, -np.inf),
        np.where(upper - middle < reach, upper, np.inf),
    )


def _uniform(box: Support, points: Array) -> Array:
    return np.where(box.contains(points), -np.log(box.upper - box.lower).sum(), -np.inf)


def _row_by_row(prior: Any, points: Array) -> Array:
    return np.array([prior(point) for point in points], float).reshape(-1)
