"""Run stage two, judge it, and repair it until it is good or nothing is left to try."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from melding import convergence, progress
from melding.kernels import CHAINS
from melding.plan import Plan, Role, assign_roles, is_better_evaluated
from melding.pooling.rule import Key
from melding.sources.base import Source
from melding.staged import checks
from melding.staged.error import Budget
from melding.staged.outcome import Outcome
from melding.staged.overlap import first_region, weights_towards
from melding.staged.stage_one import StageOne
from melding.staged.stage_two import StageTwo
from melding.staged.terms import BoundFactor

MAX_ROUNDS = 16
MAX_THIN = 128
STORED_DRAWS = 10_000
STOCK = 6000  # useful draws that a supply needs for the meld to reach its target
ENOUGH_FROM_GIVEN = 400  # effective draws, below which a given fit is run again if it can be


@dataclass(frozen=True)
class Settings:
    draws: int | None = None
    chains: int = 4
    plain: bool = False

    @property
    def returned(self) -> int:
        return self.draws or math.ceil(STORED_DRAWS / self.chains)

    @property
    def population(self) -> int:
        return math.ceil(CHAINS / self.chains) * self.chains

    @property
    def length(self) -> int:
        return max(math.ceil(max(STORED_DRAWS, self.returned * self.chains) / self.population), 64)


class Run:
    def __init__(self, plan: Plan, stage_one: StageOne, settings: Settings) -> None:
        self.plan, self.stage_one, self.settings = plan, stage_one, settings
        self.rng = stage_one.runner.rng("stage two")
        self.region = first_region(plan.graph, stage_one.first, self.rng, _known(plan))
        stage_one.tilts.clear()
        self.barred: set[str] = set()  # from supplying
        self.favoured: set[str] = set()  # to supply, whatever their overlap seems to be
        graph = plan.graph
        self.bound = {  # to supply, since they cannot send a message
            name
            for name in graph.sources
            if graph.is_mixed_member(name) or len(stage_one.atoms(name))
        }
        self.repairs: list[str] = []

    def finish(self) -> Outcome:
        self._plan()
        self._stock_supplies()
        for round_number in range(MAX_ROUNDS):
            last = round_number == MAX_ROUNDS - 1
            stage = self._start()
            if not last and self._repair_reach(stage):
                continue
            # A short run is enough to see a large shortfall in stage one, and saves a long one.
            outcome = self._lengthen(Outcome(stage), most_thin=4)
            if not last and (self._unbind(outcome) or self._add_draws(outcome, patience=1.5)):
                continue
            outcome = self._lengthen(outcome, MAX_THIN)
            lengthened = stage.sampler.thin > 1
            if last or not (lengthened and self._repair_reach(stage) or self._add_draws(outcome)):
                break
        return outcome

    def _plan(self) -> None:
        """Assign the roles by what stage one has shown, and mend the fits that they rest on."""
        while True:
            graph = self.plan.graph
            easy = [name for name in graph.sources if self.stage_one.fit(name).easy]
            self.plan = replace(self.plan, roles=assign_roles(graph, self._merit, easy, self.bound))
            self.stage_one.settle(relied_on(self.plan))
            failed = [
                name
                for name in relied_on(self.plan)
                if self.plan.graph.sources[name].evaluable and fit_complaint(self.stage_one, name)
            ]
            if not failed:
                return
            self.barred.update(failed)

    def _stock_supplies(self) -> None:
        """Draw what the suppliers will plainly need, without waiting for stage two to say so."""
        one, lacks = self.stage_one, {}
        for name in self.plan.named(Role.SUPPLIER):
            lack = STOCK / max(self._merit(self.plan.graph.sources[name]), 1e-9)
            untried = one.fit(name) is one.first[name] and not one.is_given(one.key(name))
            if 1.5 < lack < 12 and untried and not fit_complaint(one, name):
                lacks[one.key(name)] = lack
        if one.grow(lacks, self.region, may_tilt=False):
            self._plan()

    def _merit(self, source: Source) -> float:
        """About how many effective draws it would supply, or 0 if it had better not."""
        graph, draws = self.plan.graph, self.stage_one.fit(source.name)
        columns = graph.columns[source.name]
        must = source.name in self.bound | self.favoured
        if must and source.name not in self.barred:
            return max(draws.effective(draws.weights), 1.0)
        if source.name in self.barred or (source.evaluable and not source.has_data):
            return 0.0
        if is_better_evaluated(graph, source):
            return 0.0
        support, region = graph.support[columns], self.region[:, columns]
        weights = weights_towards(support, draws.shared, draws.log_weight, region)
        effective = draws.effective(weights)
        share = effective / draws.effective(draws.weights)
        if source.evaluable:
            given = self.stage_one.is_given(key := self.stage_one.key(source.name))
            serves = (
                effective >= ENOUGH_FROM_GIVEN if given else share >= 0.2 / (1 + 9 * source.costly)
            )
            # A brief fit is too short to converge, and is run again if it comes to supply.
            serves &= draws.r_hat.max() < (2 if self.stage_one.is_brief(key) else 1.2)
        elif source.tiltable:
            serves = share >= 0.01 or (len(columns) <= 6 and bool(weights.any()))
        elif graph.parent_name(source.name) != source.name and source.live:
            # One move swaps all a plate's suppliers, where each message needs its own.
            serves = share >= 0.05
        else:
            ample = effective >= 1000 or share >= 0.5
            serves = ample and not checks.looks_thin(support, draws, region)
        return effective * serves

    def _start(self) -> StageTwo:
        progress.step("Estimating densities")
        stage = StageTwo(self.plan, self.stage_one, self.region, self.settings.plain, self.rng)
        progress.step("Stage two")
        stage.sampler.warm_up(self.settings.population, branch=True)
        progress.mover()(0.3)
        stage.sampler.draw(self.settings.length)
        return stage

    def _move_region(self, stage: StageTwo, doubtful: bool) -> None:
        """Follow the draws, though not to infinity if an estimate has let them run away."""
        scale = self.plan.graph.support.smoothed()
        old = scale.to_real(self.region)
        mean, reach = old.mean(axis=0), 50 * old.std(axis=0)
        points = stage.points
        new = scale.to_real(points)
        wild = ~(np.abs(new - mean) <= reach) & ~self.plan.graph.support.integer
        tamed = scale.from_real(np.nan_to_num(new).clip(mean - reach, mean + reach))
        points = np.where(wild, tamed, points)
        # A doubtful run may have collapsed onto a flaw, so it can only add to the region.
        self.region = np.concatenate([self.region[::2], points[::2]]) if doubtful else points

    def _repair_reach(self, stage: StageTwo) -> bool:
        """Mend supplies and estimates that fall short of where the meld lies."""
        covers = checks.check_cover(stage)
        self._move_region(stage, any(cover.uncovered > 0.5 for cover in covers.values()))
        one, graph = self.stage_one, self.plan.graph
        tilts, more = [], {}
        pinched = stage.pinched() if stage.supplied else set()
        barred = pinched - self.bound
        gaps = {
            k: c for k, c in covers.items() if c.uncovered > checks.UNCOVERED and k in one.draws
        }
        for number, supplied in enumerate(stage.supplied):
            name, key = supplied.submodel, one.key(supplied.submodel)
            check = checks.check_supply(stage, number)
            if not check.thin and (check.overlap > 0.03 or one.is_fixed(key)):
                continue
            if name in self.bound:
                more[key] = 3.0
            elif graph.sources[name].evaluable or not one.can_tilt(key):
                barred.add(name)
            elif check.overlap > 0.1 and check.edge_mass < 0.03 and one.grows_cheaply(key):
                # Chains also stick to the edge where an estimate is poor, so mend that first.
                more[key] = 1.5 if gaps else 4.0
            else:
                tilts.append(key)
        moved = not all(one.serves(key, self.region) for key in stage.marginals)
        for key, cover in gaps.items():
            # More draws mend a small gap more cheaply than a tilt does, unless a tilt made it.
            tilted = one.draws[key].base is not None
            patient = one.can_grow(key) and one.key(key.submodel) not in tilts
            if one.can_tilt(key) and (tilted or cover.uncovered > (0.1 if patient else 0.02)):
                tilts.append(key)
            elif not tilted:
                more[key] = min(cover.uncovered / 0.0015, 20.0)
        if self._bar(sorted(barred), "did not reach far enough to supply"):
            return True
        tilted = one.tilt(tilts, self.region)
        self.repairs += [f"refitted {one.describe(key)} under a tilt" for key in tilts]
        return one.grow(more, self.region) or tilted or moved

    def _unbind(self, outcome: Outcome) -> bool:
        if not outcome.stage.supplied or outcome.stage_two_shortfall() < 2:
            return False
        names = sorted(outcome.stage.binding() - self.bound)
        return self._bar(names, "held an integer still while it supplied")

    def _bar(self, names: Sequence[str], reason: str) -> bool:
        """Plan again without these suppliers, if there are any."""
        self.repairs += [f"{name!r} {reason}" for name in names]
        self.barred.update(names)
        if names:
            self._plan()
        return bool(names)

    def _lengthen(self, outcome: Outcome, most_thin: int) -> Outcome:
        stage, sampler = outcome.stage, outcome.stage.sampler
        history = [outcome.stage_two_shortfall()]
        while history[-1] > 1 and sampler.thin < most_thin:
            if len(history) > 3 and history[-1] > 0.7 * history[-4]:
                break  # The chains are stuck apart, and running on does not help.
            progress.mover()(0.3 + 0.7 / history[-1])
            for _ in range(1 + (history[-1] > 1.9)):
                sampler.lengthen()
            outcome = Outcome(stage)
            history.append(outcome.stage_two_shortfall())
        return outcome

    def _add_draws(self, outcome: Outcome, patience: float = 1.0) -> bool:
        one = self.stage_one
        if any(fit_complaint(one, name) for name in relied_on(self.plan)):
            return False
        ess = float(outcome.shared.ess(outcome.shared.stage_one).min())
        earlier = {key for budget, _ in outcome.budgets for key in budget.earlier}
        fixed = {key for key in earlier if key not in one.draws or one.is_fixed(key)}
        if ess >= ENOUGH_FROM_GIVEN:
            fixed |= set(filter(one.is_given, earlier))
        if one.grow(outcome.stage_one_shortfall(fixed, patience), self.region):
            self._plan()
            return True
        if patience > 1:
            return False
        worn = [
            name
            for name in self.plan.named(Role.SUPPLIER)
            if _is_worn(outcome.shared, one.key(name), one.fit(name).worth)
            and name not in self.bound
        ]
        if self._bar(worn, "left too few useful draws to supply"):
            return True
        rough = self._roughest_message(outcome.shared)
        self.repairs += [f"{name!r} had too rough an estimate, so it supplied" for name in rough]
        self.favoured.update(rough)
        if rough:
            self._plan()
        return bool(rough)

    def _roughest_message(self, budget: Budget) -> list[str]:
        """One whose error alone would have the run refused, and whose draws are still untried."""
        keys = budget.earlier.keys() & map(self.stage_one.key, self.plan.named(Role.MESSAGE))
        worth = {key.submodel: budget.ess(budget.earlier[key]).min() for key in keys}
        untried = sorted(worth.keys() - self.barred - self.favoured, key=lambda n: (worth[n], n))
        return [name for name in untried[:1] if worth[name] < convergence.LEAST_ESS]


def _known(plan: Plan) -> list[BoundFactor]:
    """The factors that pooling adds, if none of them needs an estimate."""
    factors = plan.correction
    exact = {key: plan.exact(key) for factor in factors for key in factor.keys}
    known = {key: marginal for key, marginal in exact.items() if marginal and not marginal.costly}
    return [BoundFactor(factor, known) for factor in factors] if len(known) == len(exact) else []


def _is_worn(budget: Budget, key: Key, own_ess: float) -> bool:
    """Whether reweighting has cost a supply so much that a smooth estimate would do better."""
    return bool(budget.ess(budget.earlier[key]).min() < min(ENOUGH_FROM_GIVEN, own_ess / 4))


def relied_on(plan: Plan) -> list[str]:
    """The sub-models whose stage-one draws enter the result, not just its starting points."""
    return [name for name, role in plan.roles.items() if role != Role.EVALUATED]


def fit_complaint(stage_one: StageOne, name: str) -> str | None:
    draws, source = stage_one.fit(name), stage_one.graph.sources[name]
    worst = int(draws.r_hat.argmax())
    if draws.r_hat[worst] > convergence.MAX_R_HAT:
        return (
            f"Sub-model {name!r}: its chains disagree on {source.column_names[worst]!r} (R-hat "
            f"{draws.r_hat[worst]:.2f}) even when run longer. It may have several modes or be "
            "improper by itself: reparameterise it, or tighten its priors."
        )
    if draws.divergent > convergence.MAX_DIVERGENT and not stage_one.is_given(stage_one.key(name)):
        return (
            f"Sub-model {name!r}: {draws.divergent:.0%} of its transitions diverge even with small "
            f"steps, so its draws of {source.column_names[0]!r} may be biased. Reparameterise it, "
            "or pass a fit of your own as posterior=."
        )
    return None
