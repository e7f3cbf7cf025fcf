"""Stage two's log density, term by term.

A state holds the shared columns, then each evaluated sub-model's own parameters. Supplied columns
are on the user's scale. Columns sampled directly are on the real line, and bring a Jacobian.
"""

from collections.abc import Mapping

import numpy as np

from melding.arrays import Array
from melding.kernels import Term
from melding.pooling.rule import Factor, Key, Power, factor_columns
from melding.sources.base import Marginal, StateDensity
from melding.support import Support


class BoundFactor:
    """A factor with its densities at hand. It takes values of its own columns, in order."""

    def __init__(self, factor: Factor, marginals: Mapping[Key, Marginal]) -> None:
        self.factor, self.marginals = factor, [marginals[key] for key in factor.keys]
        self.columns = factor_columns(factor)
        self.places = [np.searchsorted(self.columns, key.columns) for key in factor.keys]

    def log_marginals(self, values: Array) -> Array:
        pairs = zip(self.marginals, self.places, strict=True)
        return np.array([marginal.log_density(values[:, places]) for marginal, places in pairs])

    def __call__(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            result = self.factor.combine(self.log_marginals(values))
        return np.where(result < np.inf, result, -np.inf)

    def term(self, scale: Support) -> Term:
        own = scale[self.columns]
        costly = any(marginal.costly for marginal in self.marginals)
        return Term(self.columns, lambda states: self(own.from_real(states)), costly=costly)

    def errors(self, values: Array) -> dict[Key, Array]:
        """How each estimated density's errors change this factor, shaped (error, point)."""
        changes = {}
        for row, (marginal, places) in enumerate(zip(self.marginals, self.places, strict=True)):
            if marginal.errors is not None:
                with np.errstate(all="ignore"):
                    change = self._slope(values, row) * marginal.errors(values[:, places])
                changes[self.factor.keys[row]] = np.nan_to_num(change).clip(-1e3, 1e3)
        return changes

    def _slope(self, values: Array, row: int) -> Array | float:
        if isinstance(self.factor, Power):
            return self.factor.exponent
        centre = self.log_marginals(values)
        nudged = centre + 1e-5 * (np.arange(len(centre)) == row)[:, None]
        return (self.factor.combine(nudged) - self.factor.combine(centre)) / 1e-5


def support_term(columns: Array, support: Support) -> Term:
    """The Jacobian of directly sampled columns, and the bounds of integers among them."""
    own = support[columns]
    bounds = own.only(own.integer)

    def log_density(states: Array) -> Array:
        return np.where(bounds.contains(states), own.log_jacobian(states), -np.inf)

    return Term(columns, log_density, lambda s: (log_density(s), own.derivatives(s)[1]))


class Evaluated:
    """A sub-model's joint density as a function of the shared columns and its own parameters.

    The Jacobian of its own transform of the shared columns is taken back out.
    """

    def __init__(self, density: StateDensity, columns: Array, first: int, scale: Support) -> None:
        assert density.positions is not None
        self.density, self.positions, self.scale = density, density.positions, scale[columns]
        self.own = np.setdiff1d(np.arange(density.size), self.positions)
        self.columns, self.parameters = columns, first + np.arange(len(self.own))
        self.coordinates = np.concatenate([columns, self.parameters])
        self.order = np.concatenate([self.positions, self.own])
        self.unbounded = self.scale.is_identity and density.scale.is_identity

    def term(self, costly: bool) -> Term:
        gradient = self._gradient if self.density.differentiable else None
        return Term(self.coordinates, self._log_density, gradient, costly)

    def local(self, states: Array) -> Array:
        """The sub-model's own states, from the values of ``coordinates``."""
        local = np.empty(states.shape)
        local[:, self.order] = states
        if not self.unbounded:
            values = self.scale.from_real(states[:, : len(self.columns)])
            local[:, self.positions] = self.density.scale.to_real(values)
        return local

    def _log_density(self, states: Array) -> Array:
        local = self.local(states)
        jacobian = self.density.scale.log_jacobian(local[:, self.positions])
        return self.density.log_density(local) - jacobian

    def _gradient(self, states: Array) -> tuple[Array, Array]:
        local = self.local(states)
        log_density, gradient = self.density.gradient(local)
        gradient = gradient[:, self.order]
        if self.unbounded:
            return log_density, gradient
        shared, real = slice(len(self.columns)), local[:, self.positions]
        own_slope, jacobian_gradient = self.density.scale.derivatives(real)
        slope = self.scale.derivatives(states[:, shared])[0] / own_slope
        gradient[:, shared] = (gradient[:, shared] - jacobian_gradient) * slope
        return log_density - self.density.scale.log_jacobian(real), gradient
