"""Sample the rest of a meld with one sub-model's shared columns held at given values."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass

import numpy as np

from melding import convergence, progress
from melding.arrays import Array, resample, slopes
from melding.densities.estimate import spread_to_real
from melding.errors import UnreliableResult
from melding.kernels import CHAINS, Population, Sampler, free_moves
from melding.kernels.population import WALKERS
from melding.plan import Plan, Role
from melding.pooling.rule import Factor, Key, factor_columns
from melding.staged import checks
from melding.staged.overlap import first_region
from melding.staged.run import fit_complaint, relied_on
from melding.staged.stage_one import StageOne
from melding.staged.stage_two import MOST_JUMPING, StageTwo

ROUNDS = 4
PILOT_LENGTH = 64
BURN_INS = 4  # each twice as long as the last
TWINS = 256  # held values that get a second chain, to show whether chains forget their starts
MOST_UNCOVERED = 0.1
STRANDED = 0.005  # share of the held values that may be impossible downstream


@dataclass(frozen=True, eq=False)
class ConditionalPlan(Plan):
    """The supplier is the sub-model upstream. Factors of its columns alone are constants."""

    @classmethod
    def below(cls, upstream: str, plan: Plan) -> ConditionalPlan:
        roles = {
            name: Role.EVALUATED if source.evaluable else Role.MESSAGE
            for name, source in plan.graph.sources.items()
        }
        return cls(plan.graph, plan.rule, plan.pool, roles | {upstream: Role.SUPPLIER})

    @property
    def factors(self) -> list[Factor]:
        held = self.graph.columns[self.named(Role.SUPPLIER)[0]]
        return [f for f in super().factors if not np.isin(factor_columns(f), held).all()]


class Conditional(StageTwo):
    """Stage two without its swaps. Each chain keeps one upstream draw, or else ``point``."""

    def __init__(
        self,
        plan: ConditionalPlan,
        one: StageOne,
        region: Array,
        index: Array,
        point: Array | None,
        rng: np.random.Generator,
    ) -> None:
        self.upstream, self.index, self.point = plan.named(Role.SUPPLIER)[0], index, point
        self.fixed = plan.graph.columns[self.upstream]
        super().__init__(plan, one, region, False, rng)
        population = self.sampler.population
        self.free = np.setdiff1d(np.arange(population.states.shape[1]), self.fixed)
        self.continuous = self.free[~self.bounds.integer[self.free]]
        links = [np.intersect1d(link.columns, self.continuous) for link in self.graph.links]
        jumping = [own for own in links if 0 < len(own) <= MOST_JUMPING]
        moves = free_moves(self.free, self.bounds, jumping)
        self.sampler = Sampler(population, moves, rng)

    def _starts(self, region: Array, size: int) -> tuple[Array, Array]:
        states = np.zeros((len(region), size))
        states[:, : region.shape[1]] = self.scale.to_real(region)
        if self.point is not None:
            states[:, self.fixed] = self.point
        for name, model in self.evaluated.items():
            self._start_parameters(model, self.stage_one.first[name], states)
        return states, self.index[:, None]

    def sample(self) -> None:
        """Store one draw for each row of the region."""
        sampler, count = self.sampler, len(self.index)
        starts = copy(sampler.population)  # warming up replaces its arrays, and leaves these
        if not len(self.free):
            sampler.rows = np.hstack([starts.states, starts.held])[:, None]
            return
        sampler.warm_up()
        if self.point is not None:
            sampler.draw_until(count // CHAINS, worth=0.4)
            self._require_agreement(sampler.states)
            return
        sampler.draw(PILOT_LENGTH)
        while (memory := _memory(sampler.states[..., self.free])) > 0.5 and sampler.thin < 16:
            sampler.thin *= 2
            sampler.draw(PILOT_LENGTH)
        starts.keep(np.arange(count + TWINS) % count)
        sampler.population = self._released(starts, sampler.states)
        sampler.thin *= max(3, int(np.ceil(-3 / np.log(np.clip(memory, 0.01, 0.95)))))
        self._burn_in()

    def _released(self, starts: Population, pilot: Array) -> Population:
        """Pilot states shifted to each held value, or else the plain starts."""
        rows = pilot.reshape(-1, pilot.shape[2])
        support = self.graph.support[self.fixed].smoothed()
        old, new = (support.to_real(part[:, self.fixed]) for part in (rows, starts.states))
        chosen = self.rng.integers(len(rows), size=len(starts))
        states = rows[chosen]
        states[:, self.continuous] += (new - old[chosen]) @ slopes(old, rows[:, self.continuous])
        states[:, self.fixed] = starts.states[:, self.fixed]
        possible = _possible(Population(starts.terms, states))
        states[~possible] = starts.states[~possible]
        population = Population(starts.terms, states, starts.held)
        possible = _possible(population)
        if 1 - possible.mean() > STRANDED:
            raise UnreliableResult(
                f"{1 - possible.mean():.1%} of the draws of {self.graph.label(self.fixed)!r} in "
                f"{self.upstream!r} are impossible in {list(self.evaluated)}, so the cut is "
                "undefined there. Give the upstream prior the same bounds."
            )
        count = len(self.index)
        possible[:TWINS] = possible[count:] = possible[:TWINS] & possible[count:]
        spare = self.rng.choice(np.flatnonzero(possible), count)[np.arange(len(possible)) % count]
        population.keep(np.where(possible, np.arange(len(possible)), spare))
        return population

    def _burn_in(self) -> None:
        """Run until nothing drifts, and a chain is as far from its past as from its twin."""
        sampler = self.sampler
        for _ in range(BURN_INS):
            sampler.draw(WALKERS)
            states = sampler.states[:, :, self.free]
            early, late = np.moveaxis(states[:, [0, -1]] - states.mean(axis=(0, 1)), 1, 0)
            apart = np.abs(late[:TWINS] - late[-TWINS:]) - np.abs(late - early)[:TWINS]
            if all(map(_averages_zero, (late - early, np.abs(late) - np.abs(early), apart))):
                sampler.rows = sampler.rows[:-TWINS, -1:]
                return
            sampler.thin *= 2
        raise self._unmixed()

    def _require_agreement(self, states: Array) -> None:
        if convergence.r_hat(states[..., self.free]).max() > convergence.MAX_R_HAT:
            raise self._unmixed()

    def _unmixed(self) -> UnreliableResult:
        others = [name for name in self.graph.sources if name != self.upstream]
        return UnreliableResult(
            f"The chains for {others} do not settle with {self.graph.label(self.fixed)!r} held "
            "fixed. They may have several modes: reparameterise them, or tighten their priors."
        )


def _possible(population: Population) -> Array:
    return np.isfinite(population.values.sum(axis=0))


def _averages_zero(changes: Array) -> bool:
    noise = changes.std(axis=0) / len(changes) ** 0.5
    return bool((np.abs(changes.mean(axis=0)) <= 4 * noise).all())


def _memory(states: Array) -> float:
    """The largest correlation between one stored draw and the next, within chains."""
    centred = states - states.mean(axis=1, keepdims=True)
    lagged = (centred[:, 1:] * centred[:, :-1]).mean(axis=(0, 1))
    return float(np.max(lagged / (centred.var(axis=(0, 1)) + 1e-300)))


def sample_conditional(
    plan: ConditionalPlan, one: StageOne, count: int, point: Array | None = None
) -> Conditional:
    """The cut distribution, or with ``point`` the posterior given that value."""
    graph, upstream = plan.graph, plan.named(Role.SUPPLIER)[0]
    rng, fixed = one.runner.rng("conditional", point is None), graph.columns[upstream]
    one.settle(relied_on(plan))
    for name in relied_on(plan):
        if complaint := fit_complaint(one, name):
            raise UnreliableResult(complaint)
    draws = one.fit(upstream)
    inside = graph.support[fixed].contains(draws.shared)
    if (outside := draws.weights[~inside].sum()) > STRANDED and point is None:
        raise UnreliableResult(
            f"{outside:.1%} of the draws of {graph.label(fixed)!r} in {upstream!r} lie outside the "
            "other sub-models' support, so the cut is undefined there. Give the upstream prior "
            "the same bounds."
        )
    index = rng.permutation(resample(draws.weights * inside, count, rng))
    region = _region_given(one, fixed, draws.shared[index], rng)
    for _ in range(ROUNDS):
        progress.step("Sampling downstream")
        stage = Conditional(plan, one, region, index, point, rng)
        stage.sample()
        uncovered = _uncovered(stage, region)
        if point is None:
            region = stage.points
        tilts = [key for key, share in uncovered.items() if share > 0.02 and key in one.draws]
        served = all(one.serves(key, stage.points) for key in stage.marginals)
        if not one.tilt(tilts, region) and (served or point is not None):
            break
    for key, share in uncovered.items():
        if share > MOST_UNCOVERED:
            raise UnreliableResult(
                f"{share:.0%} of the values taken from {upstream!r} lie beyond the draws of "
                f"{one.describe(key)}, where it can only be guessed. Give that sub-model as a "
                "model, so that it can be refitted there, or give it more draws."
            )
    return stage


def _region_given(one: StageOne, fixed: Array, values: Array, rng: np.random.Generator) -> Array:
    """The meld's likely region, moved by regression to the given values of some columns."""
    support = one.graph.support
    scale = support.smoothed()
    real = spread_to_real(support, first_region(one.graph, one.first, rng), rng)
    real = real[np.arange(len(values)) % len(real)]
    real += (scale[fixed].to_real(values) - real[:, fixed]) @ slopes(real[:, fixed], real)
    region = scale.from_real(real)
    region = np.where(support.integer, np.rint(region), region).clip(support.lower, support.upper)
    region[:, fixed] = values
    return region


def _uncovered(stage: Conditional, region: Array) -> dict[Key, float]:
    """The share of the draws beyond each estimate, or beyond a fit that lends its variables."""
    one, points = stage.stage_one, stage.points
    shares = {key: check.uncovered for key, check in checks.check_cover(stage).items()}
    for name in stage.plan.named(Role.MESSAGE):
        source, key = stage.graph.sources[name], one.key(name)
        if key not in shares and source.own(source.variables(one.fit(name).state[:1])):
            covers = one.marginals([key], region)[key].covers
            shares[key] = 1 - covers(points[:, key.columns]).mean() if covers else 0.0
    return shares
