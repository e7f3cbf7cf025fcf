"""Constraints between shared values, such as a < b or p + q < 1, read off their draws.

A smooth estimate would spill over them, and a meld would then draw what its source rules out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from melding.arrays import Array
from melding.support import Support

MOST_COLUMNS = 40
# The gap of the 10th nearest draw over that of the 100th. It is 0.1 where a density is cut off, and
# about 0.5 where a tail merely ends close by.
SHARP = 0.25
NEAR, FAR = 10, 100  # effective draws


@dataclass(frozen=True, eq=False)
class Edges:
    """The source allows only values whose gaps, ``values @ slopes + offsets``, are positive."""

    slopes: Array  # (column, edge)
    offsets: Array

    @classmethod
    def of(cls, values: Array, support: Support, efficiency: float) -> Edges:
        """Those that no draw crosses, and that many come right up to."""
        slopes, offsets = _candidates(support)
        near, far = int(NEAR / efficiency), int(FAR / efficiency)
        found = []
        with np.errstate(all="ignore"):
            kept = (values[:: max(1, len(values) // 200)] @ slopes + offsets >= 0).all(axis=0)
            for edge in np.flatnonzero(kept) if 2 * far < len(values) else ():
                gaps = np.partition(values @ slopes[:, edge] + offsets[edge], [0, near, far])
                if gaps[0] >= 0 and gaps[near] < SHARP * gaps[far]:
                    found.append(edge)
        return cls(slopes[:, found], offsets[found])

    def __len__(self) -> int:
        return len(self.offsets)

    def allow(self, values: Array) -> Array | bool:
        return not len(self) or (values @ self.slopes + self.offsets >= 0).all(axis=1)


def _candidates(support: Support) -> tuple[Array, Array]:
    """Every order of two real columns, and for shares, every pair's sum and their total."""
    real = np.eye(len(support))[~support.integer & (len(support) <= MOST_COLUMNS)]
    orders = [a - b for a in real for b in real if a @ b == 0]
    shares = [a for a in real if (support.lower[a > 0], support.upper[a > 0]) == (0, 1)]
    sums = [a + b for number, a in enumerate(shares) for b in shares[:number]]
    sums += [sum(shares)] * (len(shares) > 2)
    slopes = np.reshape([*orders, *np.negative(sums)], (-1, len(support))).T
    return slopes, np.repeat([0.0, 1.0], [len(orders), len(sums)])
