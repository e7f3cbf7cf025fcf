"""A plate that is known only by its draws, whose independence can only be tested."""

import numpy as np
from scipy import stats

from melding.arrays import Array, moments
from melding.plates.members import IndependentPlate
from melding.sources.base import Draws
from melding.sources.stated import StatedSource

FALSE_ALARM = 1e-6
BATCHES = 40


class DrawnPlate(IndependentPlate):
    def __init__(self, source: StatedSource, dim: str) -> None:
        assert source.given is not None
        super().__init__(source, dim, source.given.state[:1])
        check_stated_prior(self, source)

    def check(self, draws: Draws) -> None:
        check_uncorrelated(self, draws, "posterior")


def check_stated_prior(plate: IndependentPlate, source: StatedSource) -> None:
    draws = source.given_prior()
    if draws is None:
        draws = source.sample_prior(range(len(source.support)), 20_000, np.random.default_rng(0))
    check_uncorrelated(plate, draws, "prior")


def check_uncorrelated(plate: IndependentPlate, draws: Draws, kind: str) -> None:
    """Of ranks and of their spread, pair by pair and summed, which finds a weak common cause."""
    step = max(1, len(draws) // 20_000)
    ranks = stats.rankdata(np.nan_to_num(draws.shared[::step]), axis=0)  # a flat prior draws NaN
    weights = draws.weights[::step] / draws.weights[::step].sum()
    member = np.empty(ranks.shape[1], int)
    member[plate.columns] = np.arange(len(plate))[:, None]
    apart = member[:, None] < member
    if len(ranks) < 5 * BATCHES or not apart.any():
        return
    for values in (ranks, np.abs(ranks - ranks.mean(axis=0))):
        mean, covariance = moments(values, weights)
        scores = (values - mean) / np.sqrt(np.diag(covariance)) * (np.ptp(values, axis=0) > 0)
        total, squares, sums = np.zeros(apart.sum()), np.zeros(apart.sum()), []
        for rows in np.array_split(np.arange(len(scores)), BATCHES):
            products = (scores[rows].T * weights[rows]) @ scores[rows]
            total, squares = total + products[apart], squares + products[apart] ** 2
            sums.append([np.triu(products[np.ix_(c, c)], 1).sum() for c in plate.columns.T])
        # Rare values make the batches agree by chance, so the error has a floor.
        floor = (weights @ weights) * len(ranks) / min(draws.ess, len(ranks))
        pairs = _is_clear(total, squares, floor) & (np.abs(total) > 0.1)
        summed = _is_clear(np.sum(sums, axis=0), np.square(sums).sum(axis=0), floor * len(plate))
        if pairs.any() or summed.any():
            worst = np.argwhere(apart)[np.abs(total).argmax()]
            names = " and ".join(repr(plate.source.column_names[column]) for column in worst)
            raise plate.dependent(f"its {kind} draws are correlated, most of all {names}")


def _is_clear(total: Array, squares: Array, floor: float) -> Array:
    variance = (squares - total**2 / BATCHES) * BATCHES / (BATCHES - 1)
    limit = stats.t.isf(FALSE_ALARM / len(total), BATCHES - 1)
    return np.abs(total) > limit * np.sqrt(np.maximum(variance, floor))
