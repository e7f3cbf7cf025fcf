"""The density of shares that sum to under 1, such as all but one element of a simplex.

On each share's own logit scale that wall is curved, and no smooth estimate fits it. So each share
is taken as a fraction of what the ones before it have left, which may be anything from 0 to 1.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from melding.arrays import Array
from melding.densities.edges import Edges
from melding.densities.estimate import Estimate, Weighed
from melding.densities.sample import Estimator

LEAST_POINTS = 50  # of a region, for it to be followed


def share_columns(draws: Weighed) -> Array:
    """The columns between 0 and 1, if their sum comes near 1 and never passes it."""
    support = draws.support
    columns = np.flatnonzero((support.lower == 0) & (support.upper == 1) & ~support.integer)
    rest = 1 - draws.values[:, columns].sum(axis=1)
    return columns if len(columns) > 1 and -1e-9 < rest.min() < np.median(rest) / 4 else columns[:0]


class Shares:
    def __init__(
        self,
        draws: Weighed,
        columns: Array,
        region: Array,
        estimator: Estimator,
        falls_away: bool,
        rng: np.random.Generator,
    ) -> None:
        # An order between two shares does not show in their fractions.
        self.columns, self.edges = columns, Edges.of(draws.values, draws.support, draws.efficiency)
        fractions, near = self._fractions(draws.values)[0], self._inside(region)
        near = near if len(near) > LEAST_POINTS else fractions
        self.inner = Estimate(replace(draws, values=fractions), near, estimator, falls_away, rng)
        self.method = f"{self.inner.method}, of shares"

    def _fractions(self, values: Array) -> tuple[Array, Array]:
        """With the log Jacobian, which is -inf past the wall."""
        shares, fractions = values[:, self.columns], values.astype(float)
        left = np.maximum(1 - np.cumsum(shares, axis=1) + shares, 1e-300)
        fractions[:, self.columns] = np.minimum(shares / left, 1)
        return fractions, np.where(shares.sum(axis=1) <= 1, -np.log(left).sum(axis=1), -np.inf)

    def _inside(self, values: Array) -> Array:
        fractions, log_jacobian = self._fractions(values)
        return fractions[np.isfinite(log_jacobian)]

    def serves(self, region: Array) -> bool:
        near = self._inside(region)
        return len(near) <= LEAST_POINTS or self.inner.serves(near)

    def log_density(self, values: Array) -> Array:
        fractions, log_jacobian = self._fractions(values)
        heights = self.inner.log_density(fractions) + log_jacobian
        return np.where(self.edges.allow(values), heights, -np.inf)

    def covers(self, values: Array) -> Array:
        return self.inner.covers(self._fractions(values)[0])

    def errors(self, values: Array) -> Array:
        return self.inner.errors(self._fractions(values)[0])
