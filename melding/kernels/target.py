"""A log density that is a sum of terms, and the chains that explore it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from melding.arrays import Array, LogDensity


@dataclass(frozen=True, eq=False)
class Term:
    """A term that depends on some coordinates. Its functions take (chain, coordinate) arrays."""

    coordinates: Array
    log_density: LogDensity
    gradient: Callable[[Array], tuple[Array, Array]] | None = None
    costly: bool = False  # too slow to difference at every step

    def at(self, states: Array) -> Array:
        values = self.log_density(states[:, self.coordinates])
        return np.where(values < np.inf, values, -np.inf)


class Population:
    """The chains' states, with the value of every term and the draw held from every supply."""

    def __init__(self, terms: Sequence[Term], states: Array, held: Array | None = None) -> None:
        self.terms = terms
        self.states = np.array(states, dtype=float)
        self.held = np.zeros((len(states), 0), int) if held is None else held.copy()
        with np.errstate(all="ignore"):
            values = [term.at(self.states) for term in terms]
        self.values = np.reshape(values, (len(terms), len(states)))
        self._terms_of: list[list[int]] = [[] for _ in range(states.shape[1])]
        for number, term in enumerate(terms):
            for coordinate in term.coordinates:
                self._terms_of[coordinate].append(number)

    def __len__(self) -> int:
        return len(self.states)

    def touching(self, coordinates: Array) -> list[int]:
        """The terms that depend on any of the coordinates."""
        return sorted({number for c in coordinates for number in self._terms_of[c]})

    def neighbours(self, coordinates: Array) -> Array:
        """The other coordinates that share a term with these."""
        near = [self.terms[number].coordinates for number in self.touching(coordinates)]
        return np.setdiff1d(np.concatenate([coordinates, *near]), coordinates)

    def keep(self, chains: Array) -> None:
        self.states, self.held = self.states[chains], self.held[chains]
        self.values = self.values[:, chains]

    def metropolis(
        self,
        coordinates: Array,
        proposal: Array,
        terms: list[int],
        log_ratio: Array | float,
        rng: np.random.Generator,
        known: dict[int, Array] | None = None,
    ) -> tuple[Array, Array]:
        """Accept or reject new values of some coordinates, which enter only the given terms.

        Returns which chains moved, and their log acceptance ratios.
        """
        current = self.states[:, coordinates]
        self.states[:, coordinates] = proposal
        known = known or {}
        values = np.empty((len(terms), len(self)))
        for row, number in enumerate(terms):
            values[row] = known[number] if number in known else self.terms[number].at(self.states)
        before = self.values[terms]
        log_ratio = (values - before).sum(axis=0) + log_ratio
        log_ratio[np.isnan(log_ratio)] = -np.inf
        accepted = -rng.standard_exponential(len(self)) < log_ratio
        self.states[:, coordinates] = np.where(accepted[:, None], proposal, current)
        self.values[terms] = np.where(accepted, values, before)
        return accepted, log_ratio
