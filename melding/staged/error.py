"""The Monte Carlo variance of posterior means, from every stage and every estimated density."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from melding.arrays import Array
from melding.pooling.rule import Key
from melding.staged.attach import Attached
from melding.staged.stage_two import StageTwo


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

    def ess(self, error: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.where(error > 0, self.variance / error, np.inf)


class ErrorModel:
    """First-order error propagation through one run of stage two."""

    def __init__(self, stage: StageTwo, attached: dict[str, Attached]) -> None:
        self.chains = len(stage.sampler.rows)
        points = stage.points
        self.changes: dict[Key, Array] = {}
        for factor in stage.factors:
            for key, change in factor.errors(points[:, factor.columns]).items():
                self.changes[key] = self.changes.get(key, 0) + change.astype(np.float32)
        self.supplied = {supplied.submodel for supplied in stage.supplied}
        self.halves: dict[Key, tuple[sparse.csr_array, sparse.csr_array, float]] = {}
        for name, own in attached.items():
            if own.index is not None:
                draws = stage.stage_one.fit(name)
                first, second = _block_means(draws.blocks[own.index], draws.blocks[-1] + 1)
                self.halves[stage.stage_one.key(name)] = first, second, draws.inherited

    def budget(self, values: Array, owner: str | None = None) -> Budget:
        """``values`` is (draw, column). ``owner`` names the sub-model whose variables they are."""
        with np.errstate(all="ignore"):
            centred = values - values.mean(axis=0)
            chain_means = centred.reshape(self.chains, -1, values.shape[1]).mean(axis=1)
            # An error in the log target moves a mean by its covariance with that error.
            earlier = {
                key: ((change @ centred / len(values)) ** 2).sum(axis=0)
                for key, change in self.changes.items()
            }
            # A block of stage-one draws moves a mean by the deviations of the draws that hold it.
            # Multiplying two independent halves of stage two leaves out stage two's own noise.
            for key, (first, second, inherited) in self.halves.items():
                if key.submodel in self.supplied or key.submodel == owner:
                    blocks = first.shape[0]
                    product = ((first @ centred) * (second @ centred)).sum(axis=0)
                    earlier[key] = earlier.get(key, 0) + product * inherited * blocks / (blocks - 1)
            stage_two = chain_means.var(axis=0, ddof=1) / self.chains
            return Budget((centred**2).mean(axis=0), stage_two, earlier)


def _block_means(blocks: Array, count: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    first, second = (
        sparse.csr_array(
            (np.full(len(rows), 1 / len(rows)), (blocks[rows], rows)), (count, len(blocks))
        )
        for rows in np.array_split(np.arange(len(blocks)), 2)
    )
    return first, second
