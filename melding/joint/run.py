"""Find the meld with a staged pilot, then build the joint model there and sample it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import xarray as xr

from melding import convergence, progress
from melding.errors import UnreliableResult
from melding.joint.exact import is_symbolic
from melding.joint.model import JointModel, Points
from melding.joint.roles import entrants, free_positions, joint_plan
from melding.joint.stage import JointStage, Nuts, Target, gibbs, joint_density
from melding.plan import Plan, Role
from melding.pymc.compile import function, stabilised
from melding.results.tree import to_tree, unless_refused
from melding.staged.outcome import Outcome
from melding.staged.run import Run, Settings, relied_on
from melding.staged.stage_one import StageOne
from melding.staged.verdict import complaints, lost_atoms

MEAN_GAP, SD_GAP = 0.1, 0.1  # from the pilot, in sds and beyond chance, that suggest a missed mode


class JointRun(Run):
    """It is lengthened, repaired and judged as a staged run is."""

    def __init__(self, plan: Plan, stage_one: StageOne, settings: Settings) -> None:
        super().__init__(joint_plan(plan), stage_one, settings)
        self.jumping = False
        self.pilot: Outcome | None = None
        try:
            self.pilot = _pilot(self.plan, stage_one, self.repairs)
            self.region = self.pilot.stage.points
            self.jumping = bool(self.pilot.r_hat.max() > convergence.MAX_R_HAT)
        except UnreliableResult:
            if not _is_all_symbolic(self.plan):
                raise

    def _plan(self) -> None:
        self.stage_one.settle(relied_on(self.plan))

    def _start(self) -> JointStage:
        progress.step("Building the joint model")
        points = _points(self.plan, self.pilot) if self.pilot else None
        target = Target(self.plan, self.stage_one, self.region, points)
        if not (self.jumping or target.walled or target.density.integer.any() or target.hierarchy):
            progress.step("Sampling the joint model")
            stage = JointStage(target, Nuts(target, self.settings, self.rng), self.rng)
            if not self._misses_modes(stage):
                return stage
            self.jumping = True
            self.repairs.append("NUTS did not cover the meld, so moves between modes were added")
        progress.step("Sampling the joint model")
        return JointStage(target, gibbs(target, self.settings, self.rng), self.rng)

    def _repair_reach(self, stage: Any) -> bool:
        return super()._repair_reach(stage) or bool(stage.target.joint.misfit(stage.points))

    def _misses_modes(self, stage: JointStage) -> bool:
        """A few chains can all sit in one mode and agree, so they are held against the pilot."""
        if self.pilot is None or complaints(self.pilot):
            return False
        ours, theirs = Outcome(stage), self.pilot
        sd = np.sqrt(np.maximum(theirs.shared.variance, 1e-300))
        chance = 4 * np.sqrt(ours.shared.total + theirs.shared.total) / sd
        gap = np.abs(stage.points.mean(axis=0) - theirs.stage.points.mean(axis=0)) / sd
        narrower = 1 - np.sqrt(ours.shared.variance) / sd
        chains = stage.points.reshape(self.settings.chains, -1, len(sd))
        apart = convergence.r_hat(chains).max() > convergence.MAX_R_HAT
        return bool(apart or (gap > MEAN_GAP + chance).any() or (narrower > SD_GAP + chance).any())


def joint_fit(plan: Plan, stage_one: StageOne, settings: Settings, label: str) -> xr.DataTree:
    run = JointRun(plan, stage_one, settings)
    outcome = run.finish()
    stage, found = outcome.stage, complaints(outcome)
    assert isinstance(stage, JointStage)
    if stage.sampler.divergent > convergence.MAX_DIVERGENT:
        found.append(
            f"{stage.sampler.divergent:.0%} of the joint model's transitions diverge, so its draws "
            f"of {stage.graph.column_names[0]!r} may be biased. Reparameterise "
            f'{list(stage.evaluated)}, give support= for hidden bounds, or use method="staged".'
        )
    if misfit := stage.target.joint.misfit(stage.points):
        found.append(
            f"The draws of {misfit!r} keep leaving the region in which its densities were "
            f"fitted. The meld of {list(stage.graph.sources)} may be improper under this pooling: "
            'check that, or use method="staged".'
        )
    fit = to_tree(outcome, settings, run.repairs, refused=bool(found))
    del fit.attrs["update"]
    fit.attrs |= {
        "method": "joint",
        "sampler": "NUTS" if stage.is_nuts else "Metropolis-within-Gibbs",
        "stand_ins": "\n".join(stage.target.joint.notes),
    }
    return unless_refused(fit, found, label)


def joint_model(plan: Plan, fitting: Callable[[], AbstractContextManager[StageOne]]) -> Any:
    """Nothing is fitted unless some density, or a place to start, has to be found."""
    plan = joint_plan(plan)
    if _is_all_symbolic(plan) and _can_start(joint := JointModel(plan)):
        return joint.model
    with fitting() as stage_one:
        pilot = _pilot(plan, stage_one, [])
        if not _is_all_symbolic(plan) and (found := complaints(pilot)):
            raise UnreliableResult("\n".join(found[:3]), to_tree(pilot, Settings(), [], True))
        return Target(plan, stage_one, pilot.stage.points, _points(plan, pilot)).joint.model


def _is_all_symbolic(plan: Plan) -> bool:
    return all(is_symbolic(plan, factor) for factor in plan.factors)


def _can_start(joint: JointModel) -> bool:
    density = joint_density(joint)
    evaluate = function([density.snapshot.state], stabilised(density.expression))
    with np.errstate(all="ignore"):
        return bool(np.isfinite(evaluate(density.snapshot.initial_state)))


def _pilot(plan: Plan, stage_one: StageOne, repairs: list[str]) -> Outcome:
    """A staged run on the joint model's messages, which it leaves as accurate as they need be."""
    for complaint in lost_atoms(plan, stage_one):
        raise UnreliableResult(complaint)
    run = Run(plan, stage_one, Settings())
    run.barred.update(plan.named(Role.MESSAGE))
    outcome = run.finish()
    repairs += [f"pilot: {repair}" for repair in run.repairs]
    return outcome


def _points(plan: Plan, pilot: Outcome) -> Points:
    """The pilot's draws, the most central first."""
    shared = pilot.stage.points
    ranks = shared.argsort(axis=0).argsort(axis=0) / len(shared)
    order = np.argsort(((ranks - 0.5) ** 2).sum(axis=1))
    values = {}
    for name, source in entrants(plan).items():
        snapshot, variables = source.snapshot, pilot.attached[name].variables
        table = np.tile(snapshot.initial_values, (len(shared), 1))
        for rv, places in snapshot.value_places.items():
            if rv.name in variables:
                table[:, places] = variables[rv.name][1].reshape(len(shared), -1)
        positions = free_positions(source, tied_too=True)
        table[:, positions[positions >= 0]] = shared[:, plan.graph.columns[name][positions >= 0]]
        values[name] = table[order]
    return Points(shared[order], values)
