"""A PyMC model's plate: its members are independent, outright or given what they have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import clone_replace

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.plates.draws import check_stated_prior
from melding.plates.members import IndependentPlate, Plate
from melding.pymc.averaged import Averaged, Integrand
from melding.pymc.compile import flattened, stabilised
from melding.pymc.density import Rebuilt
from melding.pymc.evaluator import Evaluator, evaluator
from melding.quantities import Layout
from melding.sources.base import Draws

if TYPE_CHECKING:
    from melding.pymc.source import PyMCSource

IMPOSSIBLE = -1e100  # a finite stand-in for a log density of -inf
PAIRS = 128  # of states, in a check of independence


def add_plate(source: PyMCSource, dim: str) -> None:
    plate, snapshot = Plate(source, dim), source.snapshot
    common = [rv for rv in snapshot.free if dim not in (snapshot.dims.get(rv.name) or ())]
    if not common:
        source.members = SeparatePlate(source, dim).members
    elif source.evaluable:
        source.common = CommonPlate(source, dim, common)
    else:
        raise SpecificationError(
            f"{plate.context}: the members all depend on {common[0].name!r}, so the model must be "
            "evaluated at each member's shared values, and those are not free variables of it. "
            "Make them free variables (the centred form), or remove plate=."
        )


class SeparatePlate(IndependentPlate):
    source: PyMCSource

    def __init__(self, source: PyMCSource, dim: str) -> None:
        starts = source.density()._starts(np.random.default_rng(0))
        super().__init__(source, dim, starts[:1])
        self._check_states(starts)
        if source.prior is not None:
            check_stated_prior(self, source)

    def check(self, draws: Draws) -> None:
        self._check_states(draws.state)

    def _check_states(self, states: Array) -> None:
        def values(states: Array) -> Array:
            variables = self.source.variables(states)
            parts = [self.by_member(*variables[name]) for name in self.layouts]
            shared = self.source.density().shared(states)
            return np.concatenate([shared[:, self.columns], *parts], axis=2)

        _check_separate(self, self.source, states, values)


class CommonPlate(Rebuilt, Plate):
    source: PyMCSource

    def __init__(self, source: PyMCSource, dim: str, common: list[Any]) -> None:
        super().__init__(source, dim)
        self.common, snapshot = common, source.snapshot
        assert source.positions is not None
        self.has_own = bool((_owners(self, source) >= 0).sum() > len(source.positions))
        self.plated = [
            rv for rv in snapshot.free + snapshot.observed if dim in snapshot.dims.get(rv.name, ())
        ]
        starts = source.density()._starts(np.random.default_rng(0))
        _check_separate(self, source, starts, lambda states: self.terms(states)[..., None])

    @cached_property
    def _terms(self) -> Evaluator:
        snapshot, total = self.source.snapshot, pt.zeros(len(self))
        for rv, term in zip(self.plated, snapshot.value_terms(self.plated), strict=True):
            axis = snapshot.dims[rv.name].index(self.dim)
            if axis >= term.ndim:
                raise self.dependent(f"{rv.name!r} has one joint distribution over them")
            total += term.sum([other for other in range(term.ndim) if other != axis])
        # An evaluator gives one number and its gradient, so the terms come as a gradient.
        both = pt.tensor(shape=(len(snapshot.initial_state) + len(self),), dtype="float64")
        total = clone_replace(total, {snapshot.values: flattened(snapshot.of_state(snapshot.free))})
        total = stabilised(clone_replace(total, {snapshot.state: both[len(self) :]}))
        total = disconnected_grad(pt.switch(total > IMPOSSIBLE, total, IMPOSSIBLE))
        typical = np.pad(snapshot.initial_state, (len(self), 0))
        return evaluator(both, (both[: len(self)] * total).sum(), typical)

    def terms(self, states: Array) -> Array:
        """Each member's log density given the common parameters, shaped (state, member)."""
        return self._terms(np.pad(states, ((0, 0), (len(self), 0))))[1][:, : len(self)]

    @cached_property
    def _integrand(self) -> Integrand | None:
        source = self.source
        columns = range(len(source.support))
        if source.prior is not None or source.exact_prior(columns) is not None:
            return None
        return Integrand.of(source._part(columns), source._value_positions(columns), self.common)

    def averages(self, columns: Sequence[int]) -> bool:
        """Whether the prior of these columns is found by averaging over the common parameters."""
        whole = list(columns) == list(range(len(self.source.support)))
        return whole and self._integrand is not None

    def average(self, region: Array, rng: np.random.Generator) -> Averaged:
        assert self._integrand is not None
        return Averaged(self._integrand, region, rng)


def _owners(plate: Plate, source: PyMCSource) -> Array:
    """The member that each coordinate of a state belongs to, or -1 if they all share it."""
    snapshot = source.snapshot
    owners = np.full(len(snapshot.initial_state), -1)
    for rv, part in zip(snapshot.free, snapshot._initial_parts, strict=True):
        dims = tuple(snapshot.dims.get(rv.name) or ())
        if plate.dim not in dims:
            continue
        if dims.count(plate.dim) > 1 or part.shape[dims.index(plate.dim)] != len(plate):
            raise plate.dependent(f"{rv.name!r} ties them together")
        places = plate.by_member(Layout(part.shape, dims), snapshot.state_places[rv][None])[0]
        owners[places] = np.arange(len(plate))[:, None]
    return owners


def _check_separate(
    plate: Plate, source: PyMCSource, states: Array, values: Callable[[Array], Array]
) -> None:
    """Trade members between two states. The total density and each member's values must stay."""
    owners, log_density = _owners(plate, source), source.density().log_density
    first, second = states[np.random.default_rng(0).integers(len(states), size=(2, PAIRS))]
    second = np.where(owners < 0, first, second)
    heights = np.array([log_density(first), log_density(second)])
    usable = np.isfinite(heights[0] + heights[1])
    if not usable.any():
        return
    first, second, heights = first[usable], second[usable], heights[:, usable]
    own = values(first), values(second)
    for half in plate.halves():
        traded = (owners >= 0) & half[owners]
        mixed = np.where(traded, second, first), np.where(traded, first, second)
        gap = log_density(mixed[0]) + log_density(mixed[1]) - heights.sum(axis=0)
        if not (np.abs(gap) <= 1e-6 + 1e-10 * np.abs(heights).sum(axis=0)).all():
            raise plate.dependent("its log density is not a sum of one term for each")
        for state, (kept, other) in zip(mixed, (own, own[::-1]), strict=True):
            expected = np.where(half[:, None], other, kept)
            if not np.allclose(values(state), expected, equal_nan=True):
                raise plate.dependent("one member's values change with another's parameters")
