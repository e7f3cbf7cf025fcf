"""A sub-model given as a plain Python log density."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.quantities import (
    Bounds,
    Layout,
    Shared,
    Supports,
    consecutive,
    parse_bounds,
    shared_names,
)
from melding.sources.base import Draws, StateDensity, Variables
from melding.sources.explore import density_term, explore
from melding.sources.selection import select
from melding.sources.stated import StatedSource
from melding.support import Support


class Parameters:
    """Named, bounded parameters, laid end to end on the real line."""

    def __init__(self, layouts: Mapping[str, Layout], support: Support) -> None:
        self.layouts, self.support = layouts, support
        places = consecutive(layout.size for layout in layouts.values())
        self.places = dict(zip(layouts, places, strict=True))

    def variables(self, states: Array) -> Variables:
        values = self.support.from_real(states)
        return {
            name: (layout, values[:, self.places[name]].reshape(-1, *layout.shape))
            for name, layout in self.layouts.items()
        }


class _FunctionDensity(StateDensity):
    def __init__(self, source: "LogpSource") -> None:
        self.source, self.parameters = source, source.parameters
        self.size, self.integer = len(self.parameters.support), self.parameters.support.integer
        self.positions = None
        if all(quantity.variable for quantity in source.quantities):
            self.positions = np.concatenate(
                [self.parameters.places[str(q.variable)][q.positions] for q in source.quantities]
            )
            self.scale = self.parameters.support[self.positions]

    def log_density(self, states: Array) -> Array:
        variables = self.parameters.variables(states)
        support = self.parameters.support
        values = support.from_real(states)
        result = np.full(len(states), -np.inf)
        for row in np.flatnonzero(
            ((values > support.lower) & (values < support.upper)).all(axis=1)
        ):
            try:
                result[row] = self.source.logp({n: v[row] for n, (_, v) in variables.items()})
            except OverflowError:
                continue
        return np.where(result < np.inf, result, -np.inf) + support.log_jacobian(states)

    def shared(self, states: Array) -> Array:
        return select(self.source.name, self.source.shared, self.parameters.variables(states))[1]


class LogpSource(StatedSource):
    live = tiltable = costly = True

    def __init__(
        self,
        name: str,
        logp: Callable[[Mapping[str, Any]], float],
        parameters: Mapping[str, Bounds],
        shared: Shared,
        prior: Any,
        support: Supports = None,
    ) -> None:
        self.name, self.logp, self.shared = name, logp, shared_names(name, shared)
        if prior is None or not parameters:
            raise SpecificationError(
                f"Sub-model {name!r} needs parameters= with their bounds, and prior= with the "
                f"prior that its log density gives {list(self.shared)}, or 'flat'."
            )
        layouts = {
            key: Layout(np.broadcast_shapes(*map(np.shape, np.atleast_1d(np.array(b, object)))))
            for key, b in parameters.items()
        }
        bounds = Support.join(
            parse_bounds(f"Sub-model {name!r}, {key!r}", parameters[key], layout.shape)
            for key, layout in layouts.items()
        )
        self.parameters = Parameters(layouts, bounds)
        centre = np.zeros((1, len(bounds)))
        quantities = [
            replace(q, support=bounds[self.parameters.places[q.variable][q.positions]])
            if q.variable
            else q
            for q in select(name, self.shared, self.parameters.variables(centre))[0]
        ]
        self.declare(self.shared, quantities, prior, support)
        self.evaluable = self.density().positions is not None
        try:
            with np.errstate(all="ignore"):
                self.density().log_density(centre)
        except Exception as error:
            raise SpecificationError(
                f"Sub-model {name!r}: its log density failed with {error!r}. It is given a mapping "
                f"with the keys {list(layouts)}, and must return one number."
            ) from error

    def density(self, prior: bool = False) -> StateDensity:
        return _FunctionDensity(self)

    def variables(self, states: Array) -> Variables:
        return self.parameters.variables(states)

    def sample(self, draws: int, chains: int, rng: np.random.Generator, caution: int = 0) -> Draws:
        density = self.density()
        starts = optimised_starts(density, rng)
        term = density_term(density, costly=caution == 0)
        return explore(self.name, density, term, starts, draws * chains, rng)


def optimised_starts(density: StateDensity, rng: np.random.Generator, tries: int = 8) -> Array:
    """States scattered about the optima that are reached from dispersed points."""

    def cost(state: Array) -> float:
        return float(min(-density.log_density(state[None])[0], 1e100))

    with np.errstate(all="ignore"):
        points = rng.standard_normal((256, density.size)) * np.geomspace(1, 8, 256)[:, None]
        finite = points[np.isfinite(density.log_density(points))]
        optima = [optimize.minimize(cost, point, method="BFGS") for point in finite[:tries]]
    best = min((optimum.fun for optimum in optima), default=0.0)
    clouds = [
        rng.multivariate_normal(optimum.x, optimum.hess_inv, 32, check_valid="ignore")
        for optimum in optima
        if optimum.fun < best + 15 and np.isfinite(optimum.hess_inv).all()
    ]
    return np.concatenate(clouds or [points])
