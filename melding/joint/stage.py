"""The joint model's chains, in the shape of a stage two, so that the same checks judge them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from melding import progress
from melding.arrays import Array
from melding.joint.exact import is_symbolic
from melding.joint.model import JointModel, Points
from melding.kernels import Population, Sampler, free_moves
from melding.kernels.hierarchy import Hierarchy
from melding.plan import Plan
from melding.pymc.compile import batched
from melding.pymc.density import ModelDensity
from melding.pymc.snapshot import Snapshot
from melding.quantities import consecutive
from melding.sources.base import Source
from melding.sources.explore import density_term
from melding.staged.funnels import movable_hierarchy
from melding.staged.run import Settings
from melding.staged.stage_one import RETRY_DIVERGENT, StageOne
from melding.staged.stage_two import CANDIDATES, MOST_JUMPING, StageTwo
from melding.staged.terms import BoundFactor
from melding.support import Support


class Target:
    """The joint model with its densities at hand, as a function of unconstrained states."""

    def __init__(
        self, plan: Plan, stage_one: StageOne, region: Array, pilot: Points | None
    ) -> None:
        self.plan, self.stage_one, self.pilot = plan, stage_one, pilot
        keys = dict.fromkeys(key for factor in plan.factors for key in factor.keys)
        self.marginals = stage_one.marginals(keys, region)
        self.factors = [BoundFactor(factor, self.marginals) for factor in plan.factors]
        self.joint = JointModel(plan, pilot)
        numerical = [bound for bound in self.factors if not is_symbolic(plan, bound.factor)]
        self.joint.add_numerical(numerical, region)
        self.walled = _has_wall(numerical, plan.graph.support, region)

    @cached_property
    def density(self) -> ModelDensity:
        return joint_density(self.joint)

    @cached_property
    def read(self) -> Any:
        """From states to the shared columns, and then each entrant's own state."""
        snapshot = self.density.snapshot
        parts = [*self.density.shared_expressions, *self.joint.local_states.values()]
        return batched(snapshot.state, snapshot.of_state(parts))

    @cached_property
    def hierarchy(self) -> Hierarchy | None:
        """From the entrants, since the joint model hides a shared member's prior in a Potential."""
        found = [self._hierarchy_of(*pair) for pair in enumerate(self.joint.entrants.values(), 1)]
        return movable_hierarchy(found, np.flatnonzero(~self.density.integer))

    def _hierarchy_of(self, number: int, source: Source) -> Hierarchy | None:
        if (own := source.density().hierarchy) is None:
            return None
        # A coordinate that the joint model has kept takes the same value in every state.
        probes = self.starts(np.random.default_rng(0))[:16]
        places = np.full(source.density().size, -1)
        for coordinate, values in enumerate(self.read(probes)[number].T):
            same = np.isclose(probes, values[:, None]).all(axis=0)
            places[coordinate] = same.argmax() if same.any() else -1
        kept = (places[own.inputs] >= 0).all()
        return own.within(places, lambda states: self.read(states)[number]) if kept else None

    def starts(self, rng: np.random.Generator) -> Array:
        density = self.density
        if self.pilot is not None:
            snapshot, values = density.snapshot, self.joint.values(self.pilot)
            chosen = values[rng.permutation(len(values))[:CANDIDATES]]
            states = batched(snapshot.values, [snapshot.state_of_values()])(chosen)[0]
            states = states[np.isfinite(density.log_density(states))]
            if len(states) > CANDIDATES / 8:
                return states
        return density._starts(rng)

    def links(self) -> list[Array]:
        """The coordinates of each link's continuous free columns."""
        places: dict[int, int] = {}
        for rv, (table, columns) in self.joint.origins.items():
            if table is None and rv.dtype[0] == "f":
                places |= dict(zip(columns, self.density.snapshot.state_places[rv], strict=True))
        links = [[places[c] for c in link.columns if c in places] for link in self.plan.graph.links]
        return [np.array(link) for link in links if 0 < len(link) <= MOST_JUMPING]


def _has_wall(factors: Sequence[BoundFactor], support: Support, region: Array) -> bool:
    """Whether they fall to zero just beyond the meld, which NUTS would take for divergences."""
    real = support.to_real(region[:: max(1, len(region) // 1000)])
    beyond = np.where(
        support.integer, real, support.from_real(real + (real - real.mean(axis=0)) / 2)
    )
    return any(np.isinf(factor(beyond[:, factor.columns])).any() for factor in factors)


def joint_density(joint: JointModel) -> ModelDensity:
    snapshot, support = Snapshot(joint.model), joint.graph.support
    total = snapshot.log_density(snapshot.free + snapshot.observed, snapshot.potentials)
    name = " + ".join(joint.graph.members)
    return ModelDensity(name, snapshot, total, [joint.gather(range(len(support)))], None, support)


class Nuts:
    """A few long chains, cut into as many batches as the population sampler has chains."""

    def __init__(self, target: Target, settings: Settings, rng: np.random.Generator) -> None:
        self.density, self.settings, self.rng = target.density, settings, rng
        self.starts, self.thin, self.caution = target.starts(rng), 1, 0
        self.length = settings.population // settings.chains * settings.length
        self.chains, self.divergent = self._run()
        while self.divergent > RETRY_DIVERGENT and self.caution < 2:
            self.caution += 1
            self.chains, self.divergent = self._run()

    def _run(self) -> tuple[Array, float]:
        size = self.length * self.thin, self.settings.chains
        states, divergent = self.density.nuts(self.starts, *size, self.rng, self.caution)
        return states[:, :: self.thin], divergent

    def lengthen(self) -> None:
        """Do as much work again, and keep every other draw."""
        more, divergent = self._run()
        self.chains = np.concatenate([self.chains, more], axis=1)[:, 1::2]
        self.thin, self.divergent = 2 * self.thin, (self.divergent + divergent) / 2

    @property
    def states(self) -> Array:
        return self.chains.reshape(self.settings.population, self.settings.length, -1)

    @property
    def sweeps(self) -> int:
        return self.settings.chains * self.length * self.thin


def gibbs(target: Target, settings: Settings, rng: np.random.Generator) -> Sampler:
    """Hamiltonian moves, in turn with Metropolis moves along integers, funnels and modes."""
    density, free = target.density, np.arange(target.density.size)
    moves = free_moves(free, density.bounds, target.links(), hierarchy=target.hierarchy)
    sampler = Sampler(Population([density_term(density)], target.starts(rng)), moves, rng)
    sampler.warm_up(settings.population)
    progress.mover()(0.3)
    sampler.draw(settings.length)
    return sampler


class _Translated:
    """A sampler whose rows are read as the shared columns, then each entrant's own state."""

    def __init__(self, inner: Nuts | Sampler, read: Any) -> None:
        self.inner, self.read = inner, read
        self._translate()

    def _translate(self) -> None:
        inner = self.inner
        parts = self.read(inner.states.reshape(-1, inner.states.shape[2]))
        self.coordinates = consecutive(part.shape[1] for part in parts)
        self.rows = self.states = np.hstack(parts, dtype=float).reshape(*inner.states.shape[:2], -1)
        self.thin, self.sweeps, self.divergent = inner.thin, inner.sweeps, inner.divergent

    def lengthen(self) -> None:
        self.inner.lengthen()
        self._translate()


@dataclass(frozen=True, eq=False)
class _Entered:
    coordinates: Array

    def local(self, states: Array) -> Array:
        return states


class JointStage(StageTwo):
    def __init__(self, target: Target, sampler: Nuts | Sampler, rng: np.random.Generator) -> None:
        self.target, self.plan, self.graph = target, target.plan, target.plan.graph
        self.stage_one, self.rng, self.supplied = target.stage_one, rng, []
        self.marginals, self.factors = target.marginals, target.factors
        self.scale = Support.of(len(self.graph.support))
        self.is_nuts = isinstance(sampler, Nuts)
        translated: Any = _Translated(sampler, target.read)
        entered: list[Any] = list(map(_Entered, translated.coordinates[1:]))
        self.sampler = translated
        self.evaluated = dict(zip(target.joint.entrants, entered, strict=True))
