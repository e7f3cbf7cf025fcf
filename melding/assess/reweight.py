"""Results under many poolings from few runs. Pooling changes one factor, so draws can be reused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from melding import convergence
from melding.arrays import Array, normalised, resample
from melding.errors import UnreliableResult
from melding.plan import Plan
from melding.pooling.rule import Factor, Key
from melding.results.tree import to_tree
from melding.sources.base import Marginal
from melding.staged import checks
from melding.staged.error import Budget, Use
from melding.staged.outcome import Outcome
from melding.staged.run import Run, Settings
from melding.staged.stage_one import StageOne
from melding.staged.terms import BoundFactor
from melding.staged.verdict import complaints

ENOUGH = 1000  # effective draws of each shared column after reweighting
MOST_UNCOVERED = 0.02

type Effects = dict[Key, Array]
"""What each error of each estimated density does to some result, shaped (error, ...)."""


class Anchor:
    """A finished run, with each density evaluated once at its draws."""

    def __init__(self, outcome: Outcome, number: int) -> None:
        self.outcome, self.number = outcome, number
        self.plan, self.points = outcome.stage.plan, outcome.stage.points
        self._marginals: dict[Key, Marginal] = {}
        self._sampling = copy(outcome.errors)
        self._sampling.changes = {}

    def marginal(self, key: Key) -> Marginal:
        """Its functions ignore their argument, and answer for this run's draws."""
        if key not in self._marginals:
            stage = self.outcome.stage
            found = stage.marginals.get(key) or stage.stage_one.marginals([key], self.points)[key]
            values = self.points[:, key.columns]
            self._marginals[key] = replace(
                found,
                log_density=_constant(found.log_density(values)),
                covers=_constant(found.covers(values)) if found.covers else None,
                errors=_constant(found.errors(values)) if found.errors else None,
            )
        return self._marginals[key]

    def bound(self, factors: Sequence[Factor]) -> list[BoundFactor]:
        return [BoundFactor(f, {key: self.marginal(key) for key in f.keys}) for f in factors]

    def log_ratio(self, plan: Plan) -> Array:
        """That plan's pooled prior over this run's, both as their rules leave them."""
        total = np.zeros(len(self.points))
        for sign, own in ((1, plan), (-1, self.plan)):
            for bound in self.bound(own.correction):
                total += sign * bound(self.points[:, bound.columns])
        return total

    def sampling_error(self, influence: Array, attached: Use | None = None) -> Budget:
        return self._sampling.budget(influence).attaching(attached, influence)


def _constant(values: Array) -> Callable[[Array], Array]:
    return lambda _: values


@dataclass(frozen=True, eq=False)
class Means:
    """Weighted means, with what is needed for the error of their differences."""

    anchor: Anchor
    mean: Array
    influence: Array  # (draw, column); its plain mean has the same error
    effects: Effects
    attached: Use | None = None

    @property
    def variance(self) -> Array:
        sampling = self.anchor.sampling_error(self.influence, self.attached).total
        return sampling + sum((effect**2).sum(axis=0) for effect in self.effects.values())

    def variance_of_change(self, other: Means) -> Array:
        """Errors that two results from one run have in common cancel."""
        if other.anchor is not self.anchor:
            return self.variance + other.variance
        keys = dict.fromkeys([*self.effects, *other.effects])
        effects = {key: self.effects.get(key, 0) - other.effects.get(key, 0) for key in keys}
        change = replace(self, influence=self.influence - other.influence, effects=effects)  # type: ignore[arg-type]
        return change.variance


class Reweighted:
    """One run's draws, weighted to stand for another pooling."""

    def __init__(self, anchor: Anchor, plan: Plan) -> None:
        self.anchor, self.plan = anchor, replace(plan, roles=anchor.plan.roles)
        self.log_weights = anchor.log_ratio(plan)
        self.weights = normalised(self.log_weights)
        self.k_hat = convergence.k_hat(self.log_weights)

    @property
    def log_mean_weight(self) -> float:
        return float(logsumexp(self.log_weights) - np.log(len(self.weights)))

    def changes(self) -> Effects:
        """How the estimated densities' errors change the log target, at each draw."""
        found: Effects = {}
        for bound in self.anchor.bound(self.plan.factors):
            for key, change in bound.errors(self.anchor.points[:, bound.columns]).items():
                found[key] = found.get(key, 0) + change
        return found

    def means(self, values: Array, attached: Use | None = None) -> Means:
        mean = self.weights @ values
        deviations = self.weights[:, None] * (values - mean)
        effects = {key: change @ deviations for key, change in self.changes().items()}
        return Means(self.anchor, mean, len(values) * deviations, effects, attached)

    @cached_property
    def ess(self) -> float:
        """The least over the shared columns, counting every stage."""
        points = self.anchor.points
        means = self.means(points)
        with np.errstate(all="ignore"):
            return float(np.nanmin(self.weights @ (points - means.mean) ** 2 / means.variance))

    @property
    def trusted(self) -> bool:
        if not self.k_hat <= convergence.MAX_K_HAT or not np.isfinite(self.weights).all():
            return False
        own = self.anchor.outcome.shared
        enough = max(min(ENOUGH, 0.6 * own.ess(own.total).min()), convergence.LEAST_ESS)
        points = self.anchor.points
        rows = resample(self.weights, len(points), np.random.default_rng(0))
        return (
            self.ess >= enough
            and not self._leans_on_a_guess()
            and checks.piled_at_bound(self.plan, points[rows]) is None
        )

    def _leans_on_a_guess(self) -> bool:
        """Whether more of the weight lies beyond an estimate's draws than the run accepted."""
        stage = self.anchor.outcome.stage
        for key in dict.fromkeys(key for factor in self.plan.factors for key in factor.keys):
            if covers := self.anchor.marginal(key).covers:
                beyond = ~covers(self.anchor.points)
                accepted = beyond.mean() if key in stage.marginals else 0.0
                if self.weights @ beyond > accepted + MOST_UNCOVERED:
                    return True
        return False


class Reweighter:
    def __init__(self, one: StageOne) -> None:
        self.one = one
        self.anchors: list[Anchor] = []

    def under(self, plan: Plan) -> Reweighted:
        """From the earliest run that can be trusted to stand for it, or else from a new one."""
        for anchor in self.anchors:
            try:
                reweighted = Reweighted(anchor, plan)
            except UnreliableResult:
                continue  # A density that it needs cannot be had there; a run may mend that.
            if reweighted.trusted:
                return reweighted
        self.anchors.append(Anchor(trusted_run(plan, self.one), len(self.anchors)))
        return Reweighted(self.anchors[-1], plan)


def trusted_run(plan: Plan, one: StageOne) -> Outcome:
    run = Run(plan, one, Settings())
    outcome = run.finish()
    if found := complaints(outcome):
        fit = to_tree(outcome, run.settings, run.repairs, refused=True)
        raise UnreliableResult(f"Under {plan.rule!r}: {found[0]}", fit)
    return outcome
