"""Stage two: one population of chains over the whole graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from melding.arrays import Array, resample, slopes, standardised_moment
from melding.densities import Mixture, Sample
from melding.errors import UnreliableResult
from melding.kernels import (
    MOST_REFRESHED,
    Move,
    Population,
    Refresh,
    Sampler,
    Supply,
    Swap,
    free_moves,
)
from melding.kernels.jumps import Leap
from melding.plan import Plan, Role
from melding.sources.base import Draws
from melding.staged.funnels import hierarchy_of, movable_hierarchy, pinched
from melding.staged.overlap import weights_towards
from melding.staged.plate_swaps import plate_swaps
from melding.staged.stage_one import StageOne
from melding.staged.terms import BoundFactor, Evaluated, support_term
from melding.support import Support

CANDIDATES = 512  # starting points tried
HEAVY_KURTOSIS = 8
STUCK = 0.15  # share of a variance that lies between the chains
MOST_JUMPING = 12  # columns in a link that independent proposals can serve


@dataclass(frozen=True, eq=False)
class Supplied:
    submodel: str
    draws: Draws
    supply: Supply


class StageTwo:
    def __init__(
        self, plan: Plan, stage_one: StageOne, region: Array, plain: bool, rng: np.random.Generator
    ) -> None:
        self.plan, self.stage_one, self.rng = plan, stage_one, rng
        graph = self.graph = plan.graph
        factors = plan.factors
        keys = dict.fromkeys(key for factor in factors for key in factor.keys)
        self.marginals = stage_one.marginals(keys, region)
        self.factors = [BoundFactor(factor, self.marginals) for factor in factors]
        untabulated = list(self.factors)
        self.supplied = [self._supply(name, untabulated) for name in plan.named(Role.SUPPLIER)]

        direct = np.ones(len(graph.column_names), bool)
        for supplied in self.supplied:
            direct[supplied.supply.coordinates] = False
        self.scale = graph.support.only(direct)
        self.evaluated: dict[str, Evaluated] = {}
        free, bounds = direct, [graph.support.only(graph.support.integer)]
        for name in plan.named(Role.EVALUATED):
            density = graph.sources[name].density()
            model = self.evaluated[name] = Evaluated(
                density, graph.columns[name], len(free), self.scale
            )
            free = np.append(free, np.ones(len(model.own), bool))
            bounds.append(density.bounds[model.own])
        self.bounds = Support.join(bounds)
        integer = self.bounds.integer

        terms = [factor.term(self.scale) for factor in untabulated]
        terms += [model.term(graph.sources[name].costly) for name, model in self.evaluated.items()]
        bounded = direct & (np.isfinite(graph.support.lower) | np.isfinite(graph.support.upper))
        for link in graph.links:
            if len(columns := np.array(link.columns)[bounded[list(link.columns)]]):
                terms.append(support_term(columns, graph.support))

        continuous = np.flatnonzero(free & ~integer)
        funnel = movable_hierarchy(map(hierarchy_of, self.evaluated.values()), continuous)
        # Carrying a hierarchy's members along would cost every one of their terms at each swap.
        carried = np.setdiff1d(continuous, funnel.members) if funnel else continuous
        moves: list[Move] = [
            Swap(number, supplied.supply, carried, plain)
            for number, supplied in enumerate(self.supplied)
        ]
        if not plain:
            swaps = dict(zip(plan.named(Role.SUPPLIER), moves, strict=True))
            moves = plate_swaps(graph, swaps, self.evaluated)
        links = [np.intersect1d(link.columns, continuous) for link in graph.links]
        jumping = [columns for columns in links if 0 < len(columns) <= MOST_JUMPING]
        moves += free_moves(np.flatnonzero(free), self.bounds, jumping, hierarchy=funnel)
        moves += self._leaps(continuous)
        swapped = sum(isinstance(move, Swap) for move in moves) == len(self.supplied)
        small = len(free) <= MOST_REFRESHED and not (free & integer).any()
        if small and swapped and len(moves) > 1 and not plain and not funnel:
            moves = [Refresh(moves, continuous)]
        population = Population(terms, *self._starts(region, len(free)))
        if not np.isfinite(population.values.sum(axis=0)).any():
            raise UnreliableResult(
                f"No value of {graph.label(np.arange(len(direct)))!r} was found that all of "
                f"{list(graph.sources)} allow. Check that they share it on the same scale, and "
                "give support= where a bound depends on other parameters."
            )
        self.sampler = Sampler(population, moves, rng)

    def _supply(self, name: str, untabulated: list[BoundFactor]) -> Supplied:
        """Fold the factors that need only this supplier's columns into its draws' weights."""
        columns, draws = self.graph.columns[name], self.stage_one.fit(name)
        support = self.graph.support[columns]
        log_weight = np.where(support.contains(draws.shared), draws.log_weight, -np.inf)
        for factor in [f for f in untabulated if np.isin(f.columns, columns).all()]:
            log_weight += factor(draws.shared[:, self.graph.local(name, factor.columns)])
            untabulated.remove(factor)
        real = support.to_real(draws.shared).clip(-1e100, 1e100)
        return Supplied(name, draws, Supply(columns, draws.shared, real, log_weight))

    def _leaps(self, continuous: Array) -> Iterator[Move]:
        """Keep an awkward fit's modes on offer, since the chains may all leave a light one."""
        for name, model in self.evaluated.items():
            fit, coordinates = self.stage_one.first[name], model.coordinates
            free = len(coordinates) <= MOST_JUMPING and set(coordinates) <= set(continuous)
            if not free or not self.graph.sources[name].has_data:
                continue
            states = np.hstack([model.scale.to_real(fit.shared), fit.state[:, model.own]])
            states = states[resample(fit.weights, 4000, self.rng)]
            if not fit.easy or standardised_moment(states, 4).max() > HEAVY_KURTOSIS:
                yield Leap(coordinates, Mixture(4).fit(Sample.of(states), self.rng))

    def _starts(self, region: Array, size: int) -> tuple[Array, Array]:
        rng, count = self.rng, max(CANDIDATES, 4 * size)
        values = region[rng.integers(len(region), size=count)]
        held = np.zeros((count, len(self.supplied)), int)
        for number, supplied in enumerate(self.supplied):
            supply, columns = supplied.supply, supplied.supply.coordinates
            usable = np.isfinite(supply.log_weight)
            weights = weights_towards(
                self.graph.support[columns],
                supply.values,
                np.where(usable, supplied.draws.log_weight, -np.inf),
                region[:, columns],
            )
            held[:, number] = rng.permutation(resample(weights + 1e-9 * usable, count, rng))
            values[:, columns] = supply.values[held[:, number]]
        states = np.zeros((count, size))
        states[:, : values.shape[1]] = self.scale.to_real(values)
        for name, model in self.evaluated.items():
            self._start_parameters(model, self.stage_one.first[name], states)
        return states, held

    def _start_parameters(self, model: Evaluated, fit: Draws, states: Array) -> None:
        """Stage-one draws shifted to each start, tried again wherever that is impossible."""
        term, pending = model.term(costly=False), np.arange(len(states))
        whole = model.density.integer[model.own]
        shared, own = fit.state[:, model.positions], fit.state[:, model.own]
        slope = slopes(shared, own, fit.weights) * ~whole
        for attempt in range(8 * bool(len(model.own))):
            chosen = self.rng.choice(len(fit), len(pending), p=fit.weights)
            step = model.local(states[np.ix_(pending, model.coordinates)])[:, model.positions]
            start = own[chosen] + (step - shared[chosen]) @ slope * (attempt % 2 == 0)
            noise = self.rng.standard_normal(start.shape) * own.std(axis=0) * 2.0 ** (attempt - 4)
            states[np.ix_(pending, model.parameters)] = start + noise * ~whole * (attempt > 2)
            with np.errstate(all="ignore"):
                pending = pending[~np.isfinite(term.at(states[pending]))]
            if not len(pending):
                break

    @property
    def shared(self) -> Array:
        """The stored draws of the shared columns, shaped (chain, draw, column)."""
        with np.errstate(over="ignore"):
            return self.scale.from_real(self.sampler.states[..., : len(self.scale)])

    @property
    def points(self) -> Array:
        """The same, with the chains end to end."""
        return self.shared.reshape(-1, len(self.scale))

    def pinched(self) -> set[str]:
        supplies = {supplied.submodel: supplied.supply for supplied in self.supplied}
        states = np.concatenate(self.sampler.states[:, ::8])
        return pinched(self.evaluated.values(), supplies, states)

    def binding(self) -> set[str]:
        """The suppliers beside an integer on which the chains stay apart.

        It may change only if their columns move with it, and a supply cannot be carried along.
        """
        states = self.sampler.states[..., self.bounds.integer]
        apart = states.mean(axis=1).var(axis=0) > STUCK * states.var(axis=(0, 1))
        near = self.sampler.population.neighbours(np.flatnonzero(self.bounds.integer)[apart])
        return {s.submodel for s in self.supplied if np.isin(s.supply.coordinates, near).any()}

    def held(self, number: int) -> Array:
        return self.sampler.rows[..., self.sampler.states.shape[2] + number].ravel().astype(int)
