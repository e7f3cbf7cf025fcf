"""The Monte Carlo variance of posterior means, from every stage and every estimated density."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from melding.arrays import Array
from melding.densities.normals import NormalMixture
from melding.pooling.rule import Key
from melding.sources.base import Draws
from melding.staged.stage_two import StageTwo
from melding.support import Support


@dataclass(frozen=True, eq=False)
class Budget:
    """Variances of the mean of each column of some values."""

    variance: Array  # of the values themselves
    stage_two: Array
    earlier: dict[Key, Array]  # from the draws behind each supply or estimate

    @property
    def stage_one(self) -> Array:
        return np.maximum(sum(self.earlier.values(), np.zeros(len(self.variance))), 0)

    @property
    def total(self) -> Array:
        return self.stage_two + self.stage_one

    def attaching(self, use: Use | None, values: Array) -> Budget:
        """With the error of taking these variables from a message's draws."""
        if use is None:
            return self
        with np.errstate(all="ignore"):
            added = self.earlier.get(use.key, 0) + use.variance(values - values.mean(axis=0))
        return replace(self, earlier=self.earlier | {use.key: added})

    def __getitem__(self, columns: slice) -> Budget:
        earlier = {key: part[columns] for key, part in self.earlier.items()}
        return Budget(self.variance[columns], self.stage_two[columns], earlier)

    def ess(self, error: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.where(error > 0, self.variance / error, np.inf)


class Use(NamedTuple):
    """Matrices that average each half of stage two's draws within blocks of a stage-one fit."""

    key: Key
    first: sparse.csr_array
    second: sparse.csr_array

    def variance(self, centred: Array) -> Array:
        """A block of stage-one draws moves a mean by the deviations of the draws that hold it.

        Multiplying two independent halves of stage two leaves out stage two's own noise.
        """
        blocks = self.first.shape[0]
        product = ((self.first @ centred) * (self.second @ centred)).sum(axis=0)
        return product * blocks / (blocks - 1)


class ErrorModel:
    """First-order error propagation through one run of stage two."""

    def __init__(self, stage: StageTwo) -> None:
        self.stage_one, self.chains = stage.stage_one, len(stage.sampler.rows)
        points = stage.points
        self.changes: dict[Key, Array] = {}
        for factor in stage.factors:
            for key, change in factor.errors(points[:, factor.columns]).items():
                self.changes[key] = self.changes.get(key, 0) + change
        self.inherited: dict[Key, Array] = {
            self.stage_one.key(name): _inherited(
                source.support, fit, points[:, stage.graph.columns[name]]
            )
            for name, source in stage.graph.sources.items()
            if (fit := self.stage_one.fit(name)).inherited
        }
        self.uses = [self.use(s.submodel, stage.held(n)) for n, s in enumerate(stage.supplied)]

    def use(self, submodel: str, index: Array) -> Use:
        """``index`` holds the stage-one draw behind each of stage two's."""
        draws = self.stage_one.fit(submodel)
        first, second = _block_means(draws.blocks[index], draws.blocks[-1] + 1)
        return Use(self.stage_one.key(submodel), first, second)

    def budget(self, values: Array) -> Budget:
        """``values`` is (draw, column)."""
        with np.errstate(all="ignore"):
            centred = values - values.mean(axis=0)
            chain_means = centred.reshape(self.chains, -1, values.shape[1]).mean(axis=1)
            # An error in the log target moves a mean by its covariance with that error.
            earlier: dict[Key, Array] = {}
            for key, change in [*self.changes.items(), *self.inherited.items()]:
                effects = change @ centred / len(values)
                earlier[key] = earlier.get(key, 0) + (effects**2).sum(axis=0)
            for use in self.uses:
                earlier[use.key] = earlier.get(use.key, 0) + use.variance(centred)
            stage_two = chain_means.var(axis=0, ddof=1) / self.chains
            return Budget((centred**2).mean(axis=0), stage_two, earlier)


def _inherited(support: Support, fit: Draws, values: Array) -> Array:
    """Errors in the log density that an earlier meld left: in each location, and in each scale."""
    normal = NormalMixture.fit_normal(support.to_real(fit.shared), fit.weights)
    white = normal.whiten(support.to_real(values))[0].T.clip(-30, 30)
    return np.vstack(
        [fit.inherited**0.5 * white, (fit.inherited_spread / 2) ** 0.5 * (white**2 - 1)]
    )


def _block_means(blocks: Array, count: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    first, second = (
        sparse.csr_array(
            (np.full(len(rows), 1 / len(rows)), (blocks[rows], rows)), (count, len(blocks))
        )
        for rows in np.array_split(np.arange(len(blocks)), 2)
    )
    return first, second
