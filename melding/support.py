"""Where a vector of quantities may lie, and its map to the real line."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from melding.arrays import Array


@dataclass(frozen=True, eq=False)
class Support:
    """Bounds for each column. The maps are PyMC's, and leave integer columns as they are."""

    lower: Array
    upper: Array
    integer: Array

    @classmethod
    def of(
        cls,
        size: int,
        lower: ArrayLike = -np.inf,
        upper: ArrayLike = np.inf,
        integer: ArrayLike = False,
    ) -> Support:
        return cls(
            np.full(size, lower, float), np.full(size, upper, float), np.full(size, integer, bool)
        )

    @classmethod
    def join(cls, parts: Iterable[Support]) -> Support:
        fields = [(part.lower, part.upper, part.integer) for part in (cls.of(0), *parts)]
        return cls(*map(np.concatenate, zip(*fields, strict=True)))

    def __len__(self) -> int:
        return len(self.lower)

    def __getitem__(self, columns: ArrayLike) -> Support:
        index = np.asarray(columns, dtype=int)
        return Support(self.lower[index], self.upper[index], self.integer[index])

    def __and__(self, other: Support) -> Support:
        return Support(
            np.maximum(self.lower, other.lower),
            np.minimum(self.upper, other.upper),
            self.integer | other.integer,
        )

    def only(self, bounded: Array) -> Support:
        """Keep the bounds of the marked columns, and drop the rest."""
        lower = np.where(bounded, self.lower, -np.inf)
        return Support(lower, np.where(bounded, self.upper, np.inf), self.integer)

    def smoothed(self) -> Support:
        """The support once each integer is spread over the unit interval around it."""
        half = self.integer / 2
        return Support(self.lower - half, self.upper + half, np.zeros(len(self), bool))

    def contains(self, values: Array) -> Array:
        return ((values >= self.lower) & (values <= self.upper)).all(axis=-1)

    @cached_property
    def _kinds(self) -> tuple[Array, Array, Array]:
        below = np.isfinite(self.lower) & ~self.integer
        above = np.isfinite(self.upper) & ~self.integer
        return (
            np.flatnonzero(below & ~above),
            np.flatnonzero(above & ~below),
            np.flatnonzero(below & above),
        )

    @cached_property
    def is_identity(self) -> bool:
        return not any(map(len, self._kinds))

    def to_real(self, values: Array) -> Array:
        """Values on or past a bound go far out, and stay finite."""
        if self.is_identity:
            return values
        below, above, both = self._kinds
        real = np.array(values, dtype=float)
        if len(below):
            real[..., below] = _log_gap(values[..., below], self.lower[below])
        if len(above):
            real[..., above] = _log_gap(-values[..., above], -self.upper[above])
        if len(both):
            inner = values[..., both]
            real[..., both] = _log_gap(inner, self.lower[both]) - _log_gap(
                -inner, -self.upper[both]
            )
        return real

    def from_real(self, real: Array) -> Array:
        if self.is_identity:
            return real
        below, above, both = self._kinds
        values = np.array(real, dtype=float)
        if len(below):
            values[..., below] = self.lower[below] + np.exp(real[..., below])
        if len(above):
            values[..., above] = self.upper[above] - np.exp(real[..., above])
        if len(both):
            width = self.upper[both] - self.lower[both]
            values[..., both] = self.lower[both] + width * expit(real[..., both])
        return values

    def log_jacobian(self, real: Array) -> Array:
        """log |d value / d real|, summed over the columns."""
        if self.is_identity:
            return np.zeros(real.shape[:-1])
        below, above, both = self._kinds
        total = real[..., below].sum(axis=-1) + real[..., above].sum(axis=-1)
        if len(both):
            distance = np.abs(real[..., both])
            log_width = np.log(self.upper[both] - self.lower[both])
            total += (log_width - distance - 2 * np.log1p(np.exp(-distance))).sum(axis=-1)
        return total

    def derivatives(self, real: Array) -> tuple[Array, Array]:
        """d value / d real, and the gradient of the log Jacobian."""
        below, above, both = self._kinds
        slope, gradient = np.ones(real.shape), np.zeros(real.shape)
        for columns, sign in ((below, 1), (above, -1)):
            if len(columns):
                slope[..., columns] = sign * np.exp(real[..., columns])
                gradient[..., columns] = 1
        if len(both):
            share = expit(real[..., both])
            slope[..., both] = (self.upper[both] - self.lower[both]) * share * (1 - share)
            gradient[..., both] = 1 - 2 * share
        return slope, gradient


def _log_gap(values: Array, bound: Array) -> Array:
    return np.log(np.maximum(values - bound, np.maximum(1e-16 * np.abs(bound), 1e-300)))
