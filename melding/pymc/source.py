"""A sub-model that is a PyMC model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm

from melding.arrays import Array, effective_count
from melding.errors import SpecificationError
from melding.pymc.centring import centred
from melding.pymc.compile import batched, graph_digest
from melding.pymc.density import ModelDensity, Rebuilt
from melding.pymc.given import check_scores, given_states
from melding.pymc.plated import add_plate
from melding.pymc.prior import PriorPart
from melding.pymc.shared import find, make_evaluable
from melding.pymc.snapshot import Snapshot
from melding.quantities import (
    Shared,
    Supports,
    check_size,
    columns_of,
    shared_names,
    split_index,
    unknown_name,
)
from melding.sources.base import Draws, Marginal, Variables
from melding.sources.datasets import load_group
from melding.sources.draws import given_draws
from melding.sources.stated import StatedSource


class PyMCSource(Rebuilt, StatedSource):
    live = tiltable = True

    def __init__(
        self,
        name: str,
        model: Any,
        shared: Shared,
        posterior: Any,
        prior: Any,
        prior_potentials: Sequence[str] | None,
        support: Supports,
        plate: str | None,
    ) -> None:
        if not isinstance(model, pm.Model) or not model.free_RVs:
            raise SpecificationError(
                f"Sub-model {name!r} needs a pm.Model with free variables, and was given {model!r}."
            )
        self.name, self.plate = name, plate
        names = shared_names(name, shared)
        snapshot = Snapshot(model)
        if not snapshot.observed and posterior is None and prior is None:
            # A population model in non-centred form could otherwise only be estimated from draws.
            variables = [split_index(v)[0] for v in names.values() if isinstance(v, str)]
            other = centred(snapshot, variables)
            snapshot = snapshot if other is None else Snapshot(other)
        self.snapshot = snapshot
        self.prior_potentials = _potentials(name, snapshot, prior_potentials)
        self.has_data = bool(snapshot.observed or posterior is not None or prior is not None) or (
            len(snapshot.potentials) > len(self.prior_potentials or ())
        )
        self.prior_tiltable = prior is None
        self.found = [find(name, snapshot, *pair) for pair in names.items()]
        self.layouts = {rv.name: snapshot.layout(rv.name, s) for rv, s in snapshot.shapes.items()}
        self.declare(names, [found.quantity for found in self.found], prior, support)
        self.expressions = [found.expression for found in self.found]
        positions = self._value_positions(range(len(self.support)))
        # The prior keeps the model's own transforms, under which it is easier to sample.
        self.native = snapshot.copy()
        mapped = None if positions is None else make_evaluable(snapshot, positions)
        self.evaluable = mapped is not None
        self.positions: Array | None
        self.positions, self.scale = mapped or (None, self.support)
        if posterior is not None:
            self.given = self._take_over(posterior)
        if plate is not None:
            add_plate(self, plate)

    def _take_over(self, posterior: Any) -> Draws:
        tree, dataset = load_group(self.name, posterior, "posterior")
        count = dataset.sizes["chain"] * dataset.sizes["draw"]
        check_size(f"Sub-model {self.name!r} shares", len(self.support), count)
        states = given_states(self, self.snapshot, tree, dataset)
        shape = dataset.sizes["chain"], dataset.sizes["draw"], -1
        shared = self._joint.shared(states)
        draws = given_draws(self, tree, shared.reshape(shape), states.reshape(shape))
        if not draws.approximate and not draws.log_weight.any():
            check_scores(self, self._joint, states)
        return draws

    def _value_positions(self, columns: Sequence[int]) -> Array | None:
        each = [
            np.full(f.quantity.layout.size, -1) if f.positions is None else f.positions
            for f in self.found
        ]
        positions = np.concatenate(each)[list(columns)]
        return None if (positions < 0).any() else positions

    def _density(self, snapshot: Snapshot, total: Any, positions: Array | None) -> ModelDensity:
        return ModelDensity(self.name, snapshot, total, self.expressions, positions, self.scale)

    @cached_property
    def _joint(self) -> ModelDensity:
        snapshot = self.snapshot
        total = snapshot.log_density(snapshot.free + snapshot.observed, snapshot.potentials)
        return self._density(snapshot, total, self.positions)

    @cached_property
    def _prior(self) -> ModelDensity:
        part = self._part(range(len(self.support)))
        part.check()
        same = self.native.transforms == self.snapshot.transforms
        return self._density(self.native, part.log_density(), self.positions if same else None)

    def density(self, prior: bool = False) -> ModelDensity:
        return self._prior if prior else self._joint

    def identity(self) -> str:
        # Probes alone would miss a change wherever the density is zero at all of them.
        structure = graph_digest([self._joint.expression, *self.expressions])
        potentials = [potential.name for potential in self.prior_potentials or ()]
        return repr((structure, potentials, self.prior is None))

    def sample(self, draws: int, chains: int, rng: np.random.Generator, caution: int = 0) -> Draws:
        if not self.has_data and self._whole_prior.can_draw:
            forward = self._whole_prior.draw(draws * chains, rng, states=True)
            if effective_count(forward.weights) > 0.2 * draws * chains:
                return forward
        return self._joint.sample(draws, chains, rng, caution)

    @cached_property
    def _whole_prior(self) -> PriorPart:
        expressions = self.expressions + self.snapshot.free
        columns = np.arange(len(self.support))
        context = f"Sub-model {self.name!r}: the prior"
        return PriorPart(context, self.snapshot, expressions, columns, self.snapshot.potentials)

    def _reader(self, named: list[Any]) -> Callable[[Array], Variables]:
        expand = batched(self.snapshot.state, self.snapshot.of_state(named))
        return lambda states: {
            variable.name: (self.snapshot.layout(variable.name, values.shape[1:]), values)
            for variable, values in zip(named, expand(states), strict=True)
        }

    @cached_property
    def _read_all(self) -> Callable[[Array], Variables]:
        return self._reader(self.snapshot.free + self.snapshot.deterministics)

    @cached_property
    def _read_scalars(self) -> Callable[[Array], Variables]:
        named = self.snapshot.free + self.snapshot.deterministics
        scalars = [variable for variable in named if not variable.ndim]
        return self._read_all if len(scalars) == len(named) else self._reader(scalars)

    def variables(self, states: Array) -> Variables:
        return self._read_all(states)

    def scalars(self, states: Array) -> Variables:
        if all(v.ndim for v in self.snapshot.free + self.snapshot.deterministics):
            return {}
        return self._read_scalars(states)

    @cached_property
    def _parts(self) -> dict[tuple[int, ...], PriorPart]:
        return {}

    @cached_property
    def _exact(self) -> dict[tuple[int, ...], Marginal | None]:
        return {}

    def _part(self, columns: Sequence[int]) -> PriorPart:
        key = tuple(columns)
        if key not in self._parts:
            owned = columns_of(self.quantities)
            used = [number for number, own in enumerate(owned) if np.isin(own, key).any()]
            names = ", ".join(self.quantities[number].name for number in used[:6])
            self._parts[key] = PriorPart(
                f"Sub-model {self.name!r}: the prior of {names!r}",
                self.native,
                [self.expressions[number] for number in used],
                np.searchsorted(np.concatenate([owned[number] for number in used]), key),
                self.prior_potentials,
            )
        return self._parts[key]

    def exact_prior(self, columns: Sequence[int]) -> Marginal | None:
        if self.prior is not None:
            return super().exact_prior(columns)
        if (key := tuple(columns)) not in self._exact:
            self._exact[key] = self._part(columns).exact(self._value_positions(columns))
        return self._exact[key]

    def is_flat(self, columns: Sequence[int]) -> bool:
        if self.prior is not None:
            return super().is_flat(columns)
        part = self._part(columns)
        return bool(part.improper) and not part.potentials

    def sample_prior(
        self, columns: Sequence[int], size: int, rng: np.random.Generator, states: bool = False
    ) -> Draws:
        if self.prior is not None:
            return super().sample_prior(columns, size, rng)
        part = self._part(range(len(self.support)) if states else columns)
        if part.can_draw:
            draws = part.draw(size, rng, states)
            if effective_count(draws.weights) > 0.01 * size:
                return _only(draws, columns) if states else draws
        # MCMC costs some fifty times as much for each draw.
        return _only(self._prior.sample(max(1000, size // 20), 4, rng, caution=1), columns)


def _only(draws: Draws, columns: Sequence[int]) -> Draws:
    return replace(draws, shared=draws.shared[:, columns], r_hat=draws.r_hat[list(columns)])


def _potentials(submodel: str, snapshot: Snapshot, names: Sequence[str] | None) -> list[Any] | None:
    if names is None:
        return None
    known = {potential.name: potential for potential in snapshot.potentials}
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in set(names) - known.keys():
        raise unknown_name(f"Sub-model {submodel!r} has no Potential", name, known)
    return [known[name] for name in names]
