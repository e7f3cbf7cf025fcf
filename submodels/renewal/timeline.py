"""The days a model runs over, and what its parts record while it is built."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .tables import label

# (draws shaped (draw, n), a size of n or more, generator) -> draws shaped (draw, size)
Continuation = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Timeline:
    start: int
    end: int
    dated: bool
    lead: int  # days of seeded infections before the start
    population: float | None
    # For each free variable that grows with the timeline, how to draw its future.
    continuations: dict[str, Continuation] = field(default_factory=dict)

    @property
    def days(self) -> np.ndarray:
        return np.arange(self.start, self.end + 1)

    def label(self, days: np.ndarray) -> np.ndarray:
        labels = label(days, self.dated)
        return labels.astype("datetime64[s]") if self.dated else labels
