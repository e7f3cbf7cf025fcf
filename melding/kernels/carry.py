"""Carrying the neighbours of a moved block along with it.

When a block moves from a to b, its continuous neighbours move by m(b) - m(a), where the regression
m is frozen after warm-up. A shift preserves volume, so the acceptance ratio needs no new factor.
"""

import numpy as np

from melding.arrays import Array, slopes
from melding.kernels.target import Population

PLAIN_SHARE = 0.1  # of moves, which leave the neighbours where they are


class Carry:
    def __init__(
        self,
        population: Population,
        block: Array,
        movable: Array,
        recent: Array,
        features: Array,
        by_term: bool = False,
    ) -> None:
        """``features`` describes the block in each of the ``recent`` states, on the real line.

        ``by_term`` suits a large block, with a feature for each coordinate: a neighbour follows
        only what it shares a term with.
        """
        self.block = block
        near = population.neighbours(block)
        self.carried = np.intersect1d(near, movable)
        self.coordinates = np.concatenate([block, self.carried])
        self.terms = population.touching(self.coordinates)
        groups = [population.terms[n].coordinates for n in population.touching(block)]
        self.slopes = np.zeros((features.shape[1], len(self.carried)))
        for group in groups if by_term else [np.concatenate([block, near])]:
            leading = np.isin(block, group) if by_term else np.ones(features.shape[1], bool)
            if (led := np.isin(self.carried, group)).any():
                still = np.intersect1d(np.setdiff1d(near, movable), group)
                inputs = np.hstack([features[:, leading], recent[:, still]])
                fitted = slopes(inputs, recent[:, self.carried[led]])
                self.slopes[np.ix_(leading, led)] = fitted[: leading.sum()]

    def propose(
        self,
        population: Population,
        values: Array,
        step: Array,
        log_ratio: Array | float,
        rng: np.random.Generator,
    ) -> Array:
        """Offer the block new values, ``step`` away in its features. Returns who accepted."""
        if len(self.carried):
            shift = (step @ self.slopes) * (rng.random((len(step), 1)) > PLAIN_SHARE)
            values = np.hstack([values, population.states[:, self.carried] + shift])
        return population.metropolis(self.coordinates, values, self.terms, log_ratio, rng)[0]
