"""Each sub-model against the rest, by node splitting."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, stats

from melding.arrays import Array, effective_count, moments, normalised
from melding.assess.likelihood import Likelihood, Product, likelihoods
from melding.densities.estimate import spread_to_real
from melding.densities.normals import NormalMixture
from melding.pooling.normaliser import prior_draws
from melding.staged.stage_one import StageOne

LEVEL = 0.05  # the chance of flagging any sub-model when all agree
VAGUENESS = 5.0
DRAWS = 40_000
FEWEST_BEYOND = 10  # effective draws in a tail, below which it is extrapolated


@dataclass(frozen=True, eq=False)
class Gap:
    """The normal form of the difference between two sides, where both have something to say."""

    mean: Array
    covariance: Array
    axes: Array  # (column, direction); the difference has unit variance along each

    @classmethod
    def between(cls, own: list[NormalMixture], rest: list[NormalMixture]) -> Gap:
        """Each side comes at two degrees of vagueness. An open direction widens with it."""
        usual, vaguer = (
            a.covariances[0] + b.covariances[0] for a, b in zip(own, rest, strict=True)
        )
        growth, axes = linalg.eigh(vaguer, usual)
        return cls(own[0].means[0] - rest[0].means[0], usual, axes[:, growth < 1.5])

    @property
    def dimensions(self) -> int:
        return self.axes.shape[1]

    @property
    def statistic(self) -> float:
        return float(((self.mean @ self.axes) ** 2).sum())

    @property
    def normal_p_value(self) -> float:
        return float(stats.chi2.sf(self.statistic, self.dimensions))

    def p_value(self, differences: Array, log_weight: Array) -> float:
        """How far out zero lies among weighted draws of the difference."""
        if not self.dimensions or not np.isfinite(log_weight).any():
            return self.normal_p_value
        weights, along = normalised(log_weight), differences @ self.axes
        effective = effective_count(weights)
        if effective < 200:
            return self.normal_p_value
        if self.dimensions == 1:
            below = weights[along[:, 0] < 0].sum()
            tail = 2 * max(min(below, 1 - below), 0)
        else:
            normal = NormalMixture.fit_normal(along, weights)
            tail = weights[normal.distance(along) > normal.distance(0 * along[:1])].sum()
        return float(max(tail, min(self.normal_p_value, FEWEST_BEYOND / effective)))


class Split:
    """One sub-model on one side of the columns that it shares, and some others on the other."""

    def __init__(self, own: Likelihood, others: list[Likelihood], rng: np.random.Generator) -> None:
        self.likelihood, self.own, self.rest, self.rng = own, Product([own]), Product(others), rng
        self.columns = np.intersect1d(own.columns, self.rest.columns)
        self.gap = Gap.between(*(_normals(side, self.columns) for side in (self.own, self.rest)))
        self.p_value = self.gap.normal_p_value
        if self.own.shaped(self.columns) or self.rest.shaped(self.columns):
            drawn = self.own.draw(self.columns, VAGUENESS, DRAWS, rng)
            self.p_value = self._against_rest(self.gap, self.columns, *drawn)

    def _against_rest(self, gap: Gap, columns: Array, points: Array, log_weight: Array) -> float:
        theirs, their_weight = self.rest.draw(columns, VAGUENESS, len(points), self.rng)
        return gap.p_value(points - theirs, log_weight + their_weight)

    def prior_p_value(self) -> float:
        """NaN where the prior is flat, since nothing can contradict that."""
        own = self.likelihood
        if not own.source.has_data:
            return self.p_value
        count = DRAWS // 2 if len(own.columns) <= 20 else DRAWS // 10
        local = np.flatnonzero(np.isin(own.columns, self.columns)).tolist()
        proper, draws = prior_draws(own.source, local, count, self.rng)
        if draws is None:
            return np.nan
        points = spread_to_real(own.support[proper], draws.shared, self.rng).clip(-1e100, 1e100)
        mean, covariance = moments(points, draws.weights)
        prior, columns = NormalMixture.around(mean[None], covariance), own.columns[proper]
        gap = Gap.between([prior, prior], _normals(self.rest, columns))
        rows = np.resize(self.rng.permutation(len(draws)), count)
        return self._against_rest(gap, columns, points[rows], draws.log_weight[rows])


def _normals(side: Product, columns: Array) -> list[NormalMixture]:
    return [side.normal(columns, vagueness) for vagueness in (VAGUENESS, 2 * VAGUENESS)]


def conflict(one: StageOne) -> pd.DataFrame:
    parts, rng = likelihoods(one), one.runner.rng("conflict")
    splits = _splits(parts, rng)
    flagged = _flagged(parts, splits, rng)
    rows = {}
    for name, split in splits.items():
        scores = split.gap.mean / np.sqrt(np.diag(split.gap.covariance))
        worst = np.abs(scores).argmax()
        rows[name] = {
            "p_value": split.p_value,
            "prior_p_value": split.prior_p_value(),
            "flagged": name in flagged,
            "quantity": one.graph.column_names[split.columns[worst]],
            "z": scores[worst],
            "dimensions": split.gap.dimensions,
            "evidence": "prior" if parts[name].speaks_through_prior else "data",
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("submodel")


def _splits(parts: dict[str, Likelihood], rng: np.random.Generator) -> dict[str, Split]:
    splits = {}
    for name, own in parts.items():
        others = [part for part in parts.values() if part is not own]
        if others and np.isin(own.columns, Product(others).columns).any():
            splits[name] = Split(own, others, rng)
    return splits


def _flagged(
    parts: dict[str, Likelihood], splits: dict[str, Split], rng: np.random.Generator
) -> set[str]:
    """An outlier drags the rest with it, so set the worst aside before judging the others."""
    flagged: set[str] = set()
    while failing := {
        name: split.gap for name, split in splits.items() if split.p_value < LEVEL / len(splits)
    }:
        # The p-values of gross conflicts all round to zero.
        scores = {
            n: (gap.statistic - gap.dimensions) / gap.dimensions**0.5 for n, gap in failing.items()
        }
        worst = failing[max(scores, key=scores.__getitem__)].statistic
        flagged |= {n for n, split in splits.items() if np.isclose(split.gap.statistic, worst)}
        splits = _splits({name: parts[name] for name in parts if name not in flagged}, rng)
    return flagged
