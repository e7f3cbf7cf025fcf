"""Ways in which a run can be wrong that its Monte Carlo error does not show."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from melding import convergence
from melding.arrays import Array, effective_count, normalised, row_groups
from melding.densities.normals import NormalMixture
from melding.densities.sample import radius
from melding.densities.strata import coarse_columns
from melding.plan import Plan
from melding.pooling.rule import Key, Power
from melding.sources.base import Draws
from melding.staged.overlap import weights_towards
from melding.staged.stage_two import StageTwo
from melding.support import Support

EDGE_DRAWS = 5  # the outermost draws of a supply, in any one direction
EDGE_MASS = 0.003  # melded mass on them that suggests more lies beyond
UNCOVERED = 0.005  # melded mass beyond an estimate's draws that is worth a repair
PILED = 0.02  # melded mass within a quarter of an sd of a bound


@dataclass(frozen=True)
class SupplyCheck:
    distinct: int
    overlap: float  # the effective share of the supply in use
    k_hat: float
    edge_mass: float

    @property
    def thin(self) -> bool:
        return self.k_hat > convergence.MAX_K_HAT or self.edge_mass > EDGE_MASS


def check_supply(stage: StageTwo, number: int) -> SupplyCheck:
    supply, draws = stage.supplied[number].supply, stage.supplied[number].draws
    held = stage.held(number)
    visits = np.bincount(held, minlength=len(draws)) / len(held)
    columns = supply.coordinates
    if stage.graph.is_mixed_member(stage.supplied[number].submodel):
        return _check_strata(stage, number, visits)
    if not stage.sampler.population.touching(columns):
        log_weights = np.where(_measured(stage, number), supply.log_weight, -np.inf)
    else:
        # The true weights integrate over other parameters, so stand normal fits in for them.
        support, melded = stage.graph.support[columns], supply.values[held]
        with np.errstate(divide="ignore"):
            log_weights = np.log(weights_towards(support, supply.values, draws.log_weight, melded))
    usable = np.isfinite(log_weights)
    if np.count_nonzero(usable) < 25:
        return SupplyCheck(int(np.count_nonzero(visits)), 0.0, np.inf, 1.0)
    possible = np.isfinite(supply.log_weight)
    edge_mass = _edge_mass(supply.real[possible], visits[possible])
    if draws.base is not None:
        own_scale = stage.graph.sources[stage.supplied[number].submodel].support.smoothed()
        beyond = ~draws.base.covers(own_scale.to_real(supply.values))
        edge_mass = max(edge_mass, float(visits[beyond].sum()) * EDGE_MASS / UNCOVERED)
    return SupplyCheck(
        int(np.count_nonzero(visits)),
        effective_count(np.exp(log_weights - log_weights.max())) / len(draws),
        convergence.k_hat(log_weights[usable]),
        edge_mass,
    )


def _measured(stage: StageTwo, number: int) -> Array:
    """Leaves out a few draws whose weights rest on extrapolation, which ``check_cover`` judges."""
    supplied = stage.supplied[number]
    covered = np.ones(len(supplied.draws), bool)
    for key, marginal in stage.marginals.items():
        if marginal.covers and set(key.columns) <= set(supplied.supply.coordinates):
            local = stage.graph.local(supplied.submodel, key.columns)
            covered &= marginal.covers(supplied.supply.values[:, local])
    return covered | (covered.mean() < 0.98)


def looks_thin(support: Support, draws: Draws, region: Array) -> bool:
    """Whether a meld over the region would pile on the outermost draws, were they its supply."""
    weights = weights_towards(support, draws.shared, draws.log_weight, region, 1 - 3 / len(draws))
    real = support.to_real(draws.shared).clip(-1e100, 1e100)
    return not weights.any() or _edge_mass(real, weights) > EDGE_MASS / 2


def _check_strata(stage: StageTwo, number: int, visits: Array) -> SupplyCheck:
    """The reach within each value of the coarse columns. The error budget covers their masses."""
    supply = stage.supplied[number].supply
    support, held = stage.graph.support[supply.coordinates], stage.held(number)
    strata = row_groups(supply.values[:, coarse_columns(support.integer, supply.values)])
    k_hat, edge_mass, inflation = 0.0, 0.0, 0.0
    for stratum in np.unique(strata[held]):
        rows = np.flatnonzero((strata == stratum) & np.isfinite(supply.log_weight))
        mass, overlap = visits[rows].sum(), 1.0
        varying = np.flatnonzero(np.ptp(supply.values[rows], axis=0))
        if len(varying) and len(rows) < 25:
            edge_mass += max(mass - 4 * len(rows) / len(visits), 0.0)
        elif len(varying):
            edge_mass += mass * _edge_mass(supply.real[rows][:, varying], visits[rows] / mass)
            if mass > 0.05:
                values, melded = supply.values[:, varying], held[strata[held] == stratum]
                weights = weights_towards(
                    support[varying], values[rows], supply.log_weight[rows], values[melded]
                )
                k_hat = max(k_hat, convergence.k_hat(np.log(weights[weights > 0])))
                overlap = effective_count(weights) / len(rows)
        inflation += mass**2 * len(visits) / len(rows) / overlap
    return SupplyCheck(int(np.count_nonzero(visits)), 1 / inflation, k_hat, float(edge_mass))


def _edge_mass(real: Array, visits: Array) -> float:
    """The most melded mass on the edge of the supply, beyond what equal weights would put there."""
    frame = NormalMixture.fit_normal(real)
    white = frame.whiten(real)[0]
    mean, covariance = visits @ white, (white.T * visits) @ white
    widest = np.linalg.eigh(covariance - np.outer(mean, mean))[1][:, -1]
    directions = np.column_stack([real, white @ mean, white @ widest])
    worst = 0.0
    for along in np.hstack([directions, -directions]).T:
        edge = along >= np.partition(along, -EDGE_DRAWS)[-EDGE_DRAWS]
        worst = max(worst, visits[edge].sum() - 4 * edge.mean())
    return float(worst)


@dataclass(frozen=True)
class CoverCheck:
    """How much of the meld lies where an estimate is only extrapolated, and what hangs on it."""

    uncovered: float
    mean_shift: float  # in sds, were those draws left out
    sd_shift: float

    @property
    def fatal(self) -> bool:
        return self.uncovered > 0.25 or self.mean_shift > 0.2 or self.sd_shift > 0.15


def check_cover(stage: StageTwo) -> dict[Key, CoverCheck]:
    points, checks = stage.points, {}
    for key, marginal in stage.marginals.items():
        if marginal.covers is None:
            continue
        values = points[:, key.columns]
        covered = marginal.covers(values) | _negligible(stage, key, points)
        if covered.mean() < 0.01:
            checks[key] = CoverCheck(1.0, np.inf, np.inf)
            continue
        sd = np.maximum(values.std(axis=0), 1e-300)
        checks[key] = CoverCheck(
            float(1 - covered.mean()),
            float(np.max(np.abs(values[covered].mean(axis=0) - values.mean(axis=0)) / sd)),
            float(np.max(np.abs(values[covered].std(axis=0) - values.std(axis=0)) / sd)),
        )
    return checks


def _negligible(stage: StageTwo, key: Key, points: Array) -> Array:
    """Where a density could be twenty times larger and change nothing, as in a linear pool."""
    effect = np.zeros(len(points))
    for bound in stage.factors:
        if key in bound.factor.keys:
            if isinstance(bound.factor, Power):
                return np.zeros(len(points), bool)
            with np.errstate(all="ignore"):
                centre = bound.log_marginals(points[:, bound.columns])
                raised = centre + 3 * np.array([[own == key] for own in bound.factor.keys])
                effect += np.abs(bound.factor.combine(raised) - bound.factor.combine(centre))
    return effect < 0.02


def stray_mass(stage: StageTwo, name: str) -> float:
    """Roughly the melded mass on outlying draws of a message that the meld never came near.

    A smooth estimate overlooks a few draws in a second mode, which the others may favour.
    """
    one, columns = stage.stage_one, stage.graph.columns[name]
    scale, draws = stage.graph.support[columns].smoothed(), one.fit(name)
    real = scale.to_real(draws.shared).clip(-1e100, 1e100)
    melded = NormalMixture.fit_normal(scale.to_real(stage.points[:, columns]))
    far = radius(len(columns), 1e-6)
    stray = (NormalMixture.fit_normal(real).distance(real) > far) & (melded.distance(real) > far)
    stray &= stage.graph.support[columns].contains(draws.shared)
    if stray.sum() * draws.ess / len(draws) < 4 or draws.base is not None:
        return 0.0
    log_weight = draws.log_weight.copy()
    for other, theirs in stage.graph.columns.items():
        if other != name and len(common := np.intersect1d(columns, theirs)):
            own, fit = stage.graph.local(name, common), one.first[other]
            points = scale[own].to_real(fit.shared[:, stage.graph.local(other, common)])
            normal = NormalMixture.fit_normal(points.clip(-1e100, 1e100), fit.weights)
            # Where the other has no draws, a normal says nothing about it.
            seen = (
                (real[:, own] >= points.min(axis=0)) & (real[:, own] <= points.max(axis=0))
            ).all(axis=1)
            log_weight += np.where(seen | ~stray, normal.log_density(real[:, own]), -np.inf)
    return float(normalised(log_weight)[stray].sum())


def piled_at_bound(plan: Plan, points: Array) -> str | None:
    """A complaint, if the meld presses against a bound that the pooled prior lacks."""
    graph = plan.graph
    for column, values in enumerate(points.T):
        for side, sign in (("lower", 1), ("upper", -1)):
            bound = getattr(graph.support, side)[column]
            if not np.isfinite(bound):
                continue
            owners = [
                name
                for name, own in graph.columns.items()
                if bound in getattr(graph.sources[name].support, side)[own == column]
            ]
            if _pool_has_bound(plan, column, owners):
                continue
            near = np.mean(sign * (values - bound) < 0.25 * values.std())
            if near > PILED:
                return (
                    f"{near:.0%} of the melded draws of {graph.column_names[column]!r} press "
                    f"against the bound at {bound:g}, beyond which sub-model {owners[0]!r} is "
                    "undefined although the pooled prior is not. Use logarithmic pooling or "
                    f"pooling.Dictatorial({owners[0]!r}), or give every prior that bound."
                )
    return None


def _pool_has_bound(plan: Plan, column: int, owners: list[str]) -> bool:
    for factor in plan.pool:
        bounded = [key.submodel in owners for key in factor.keys if column in key.columns]
        if bounded:
            with np.errstate(all="ignore"):
                outside = [[-np.inf if key.submodel in owners else 0.0] for key in factor.keys]
                if not factor.combine(np.array(outside))[0] > -np.inf:
                    return True
    return False
