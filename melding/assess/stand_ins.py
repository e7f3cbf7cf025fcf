"""Melds in which one sub-model is replaced by a density of its shared columns alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from melding.arrays import Array
from melding.densities.normals import NormalMixture
from melding.plan import Plan
from melding.pooling import PoolingRule
from melding.results.tree import finished_fit
from melding.sources.base import Draws, Marginal, Source, StateDensity, Variables
from melding.staged.overlap import first_region
from melding.staged.run import Run, Settings
from melding.staged.stage_one import StageOne

JACKKNIFE_GROUPS = 20


class WithoutData(Source):
    """A sub-model's prior marginal, and nothing else of it."""

    has_data = False

    def __init__(self, source: Source, fit: Draws) -> None:
        self.source, self.name, self.quantities = source, source.name, source.quantities
        self.tiltable, self.prior_tiltable = source.tiltable, source.prior_tiltable
        # Only for show, so its faults are not the meld's.
        self.given: Draws = replace(fit, r_hat=np.ones(len(fit.r_hat)), approximate="")

    def variables(self, states: Array) -> Variables:
        return {}

    def density(self, prior: bool = False) -> StateDensity:
        return self.source.density(prior)

    def identity(self) -> str:
        return self.source.identity()

    def exact_prior(self, columns: Sequence[int]) -> Marginal | None:
        return self.source.exact_prior(columns)

    def is_flat(self, columns: Sequence[int]) -> bool:
        return self.source.is_flat(columns)

    def given_prior(self) -> Draws | None:
        return self.source.given_prior()

    def sample_prior(
        self, columns: Sequence[int], size: int, rng: np.random.Generator, states: bool = False
    ) -> Draws:
        return self.source.sample_prior(columns, size, rng, states)


class AsNormal(WithoutData):
    """A normal with the mean and covariance of a sub-model's posterior, on the user's scale."""

    def is_flat(self, columns: Sequence[int]) -> bool:
        return False

    def exact_prior(self, columns: Sequence[int]) -> Marginal:
        fit, values = self.given, self.given.shared[:, list(columns)]
        normal = NormalMixture.fit_normal(values, fit.weights)
        groups = fit.blocks * JACKKNIFE_GROUPS // (fit.blocks[-1] + 1)
        others = [
            NormalMixture.fit_normal(values, fit.weights * (groups != group))
            for group in range(JACKKNIFE_GROUPS)
        ]

        def errors(points: Array) -> Array:
            heights = np.array([other.log_density(points) for other in others])
            return (heights - normal.log_density(points)) * (fit.ess / fit.worth) ** 0.5

        return Marginal(normal.log_density, method="normal", errors=errors)


def fit_with(
    stand_in: WithoutData, one: StageOne, rule: PoolingRule, label: str = ""
) -> xr.DataTree:
    """The other sub-models' fits come from the runner's memory."""
    name = stand_in.name
    graph = one.graph.with_source(stand_in)
    run = Run(Plan.make(graph, rule), type(one)(graph, one.runner, one.estimators), Settings())
    run.barred.add(name)
    if not isinstance(stand_in, AsNormal):
        fit = stand_in.given
        silent = replace(fit, shared=fit.shared[:1], log_weight=np.zeros(1))
        run.region = first_region(graph, run.stage_one.first | {name: silent}, run.rng)
    return finished_fit(run, label)
