"""The melded density as one PyMC model."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from melding.arrays import Array, LogDensity
from melding.joint import stand_in
from melding.joint.callback import Callback
from melding.joint.exact import filled, is_symbolic, shaped, shared_elements, symbolic_factor
from melding.joint.roles import entrants, free_positions
from melding.plan import Plan
from melding.pymc.bounded import flat_variable, to_real, walls
from melding.pymc.compile import flattened
from melding.pymc.shared import value_support
from melding.pymc.source import PyMCSource
from melding.pymc.transplant import Transplant, add_dims, as_tensor, empty_model
from melding.results.posterior import own_name
from melding.staged.terms import BoundFactor


@dataclass(frozen=True, eq=False)
class Points:
    """Rows of the shared columns, and of the values of each sub-model that enters whole."""

    shared: Array
    values: Mapping[str, Array]


class JointModel:
    """``start`` gives the initial values in its first row. By default they are the sub-models'."""

    def __init__(self, plan: Plan, start: Points | None = None) -> None:
        self.plan, self.graph, self.entrants = plan, plan.graph, entrants(plan)
        self.start = start or self._default_start()
        self.own_initvals = start is None
        self.model = empty_model()
        self.cells: dict[int, tuple[Any, int]] = {}  # each column's variable, and its flat index
        self.origins: dict[Any, tuple[str | None, Array]] = {}  # where `Points` has each free one
        self.local_states: dict[str, Any] = {}
        self.notes: list[str] = []
        self._stand_ins: dict[tuple[int, ...], tuple[LogDensity, stand_in.StandIn]] = {}
        with self.model:
            self._add_free_columns()
            for source in self.entrants.values():
                self._enter(source)
            for name in self.graph.quantities:
                if name not in self.model.named_vars:
                    value = shaped(self.gather(self.graph.quantities[name]), self._shape(name))
                    pm.Deterministic(name, value, dims=self._dims(name))
            factors = [factor for factor in plan.factors if is_symbolic(plan, factor)]
            if terms := [symbolic_factor(plan, factor, self.gather) for factor in factors]:
                pm.Potential("::exact marginals", pt.add(0, *terms))

    def _default_start(self) -> Points:
        support = self.graph.support
        shared = support.from_real(np.zeros(len(support))).clip(support.lower, support.upper)
        for name, source in reversed(self.entrants.items()):
            positions, columns = free_positions(source), self.graph.columns[name]
            own, bounds = source.snapshot.initial_values[positions], support[columns]
            usable = (positions >= 0) & (own > bounds.lower) & (own < bounds.upper)
            shared[columns[usable]] = own[usable]
        values = {name: s.snapshot.initial_values[None] for name, s in self.entrants.items()}
        return Points(shared[None], values)

    def _shape(self, quantity: str) -> tuple[int, ...]:
        return self.graph.layouts[quantity].shape

    def _dims(self, quantity: str) -> Any:
        layout, names = self.graph.layouts[quantity], self.graph.quantities
        prefix = own_name(quantity, "")
        return add_dims(self.model, layout.dims, layout.coords, layout.shape, prefix, names)

    def _add_free_columns(self) -> None:
        computed = np.zeros(len(self.graph.support), bool)
        for name, source in self.entrants.items():
            computed[self.graph.columns[name][free_positions(source) < 0]] = True
        for name, columns in self.graph.quantities.items():
            free = columns[~computed[columns]]
            support, start = self.graph.support[free], self.start.shared[0, free]
            if len(free) == len(columns):
                rv = flat_variable(
                    name, support, start.reshape(self._shape(name)), self._dims(name)
                )
            elif len(free):
                rv = flat_variable(f"::free {name}", support, start)
            else:
                continue
            self.origins[rv] = None, free
            self.cells |= {column: (rv, index) for index, column in enumerate(free)}

    def gather(self, columns: Sequence[int] | Array) -> Any:
        """Those columns as a symbolic vector."""
        pieces = []
        for variable, run in itertools.groupby(
            map(self.cells.__getitem__, columns), lambda c: c[0]
        ):
            indices = [index for _, index in run]
            if not variable.ndim:
                pieces += [variable] * len(indices)
            elif None not in variable.type.shape and indices == [
                *range(np.prod(variable.type.shape))
            ]:
                pieces.append(variable.ravel())
            else:
                pieces.append(variable.ravel()[indices if len(indices) > 1 else indices[0]])
        if not any(piece.ndim for piece in pieces):
            return pt.stack(pieces)
        return pt.concatenate([pt.atleast_1d(piece) for piece in pieces])

    def _enter(self, source: PyMCSource) -> None:
        """Its shared variables become the meld's, and their densities become a Potential."""
        snapshot, name = source.snapshot, source.name
        transplant = Transplant(snapshot, self.model, own_name(name, ""), self.graph.quantities)
        positions, columns = free_positions(source), self.graph.columns[name]
        replaced = [
            rv for rv, own in snapshot.value_places.items() if np.isin(own, positions).any()
        ]
        for rv in replaced:
            transplant.replace(rv, self._assemble(source, rv, positions))
        state = []
        for rv, places in snapshot.value_places.items():
            if rv in replaced:
                transform = snapshot.transforms[rv]
                real = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
                state.append(transplant.copy(real))
            else:
                start = self.start.values[name][0, places].reshape(snapshot.shapes[rv])
                twin = transplant.add_free(
                    rv, None if self.own_initvals else start.astype(rv.dtype)
                )
                self.origins[twin] = name, places
                state.append(self.model.rvs_to_values[twin])
        self.local_states[name] = flattened(list(map(as_tensor, state)))
        for rv in snapshot.observed:
            transplant.add_observed(rv)
        for potential in snapshot.potentials:
            transplant.add_potential(potential)
        for variable in replaced + snapshot.deterministics:
            if not any(_is_whole(found, variable) for found in source.found):
                transplant.add_deterministic(variable)
        terms = [term.sum() for term in transplant.log_terms(replaced)]
        terms += self._compute_columns(source, transplant, columns, positions)
        if terms:
            pm.Potential(own_name(name, "::shared"), pt.add(0, *terms))

    def _assemble(self, source: PyMCSource, rv: Any, positions: Array) -> Any:
        """A variable from its shared elements, and new free ones for any others."""
        snapshot, name = source.snapshot, source.name
        places = snapshot.value_places[rv]
        elements, columns = shared_elements(places, positions, self.graph.columns[name])
        value = self.gather(columns)
        if len(rest := np.setdiff1d(np.arange(len(places)), elements)):
            support, start = value_support(snapshot)[places[rest]], self.start.values[name][0]
            own = flat_variable(own_name(name, f"::free {rv.name}"), support, start[places[rest]])
            self.origins[own] = name, places[rest]
            value = filled(elements, value, filled(rest, own, np.zeros(len(places))))
        return shaped(value, snapshot.shapes[rv])

    def _compute_columns(
        self, source: PyMCSource, transplant: Transplant, columns: Array, positions: Array
    ) -> list[Any]:
        """Returns walls for those that the meld confines more than this sub-model does."""
        terms, start = [], 0
        for found in source.found:
            size = found.quantity.layout.size
            own, is_computed = columns[start : start + size], positions[start] < 0
            start += size
            if is_computed:
                value = transplant.copy(found.expression).reshape((size,))
                self.cells |= {column: (value, index) for index, column in enumerate(own)}
                natural, support = found.quantity.support, self.graph.support[own]
                if (support.lower > natural.lower).any() or (support.upper < natural.upper).any():
                    terms.append(walls(support, value).sum())
        return terms

    def add_numerical(self, factors: Sequence[BoundFactor], region: Array) -> None:
        """Add the factors that are not PyMC's, to be accurate at the points of ``region``."""
        groups: dict[tuple[int, ...], list[BoundFactor]] = {}
        for bound in factors:
            groups.setdefault(tuple(bound.columns), []).append(bound)
        kinds: dict[tuple[int, ...], dict[tuple[int, ...], stand_in.StandIn]] = {}
        terms = []
        for columns, group in groups.items():
            arguments = partial(_total, group), self.graph.support[columns], region[:, columns]
            if fitted := stand_in.fit(*arguments):
                kinds.setdefault(fitted.kind, {})[columns] = fitted
                self._stand_ins[columns] = arguments[0], fitted
            else:
                terms.append(Callback(*arguments).log_density(self._real(columns)))
            self.notes.append(f"{self.graph.label(columns)}: {fitted or 'called from Python'}")
        for alike in kinds.values():
            real = self._real([column for columns in alike for column in columns])
            terms.append(stand_in.log_density(list(alike.values()), real.reshape((len(alike), -1))))
        if terms:
            pm.Potential("::other densities", pt.add(0, *terms), model=self.model)

    def misfit(self, points: Array) -> str | None:
        """The quantities whose stand-in fails at these points, if there are any."""
        for columns, (function, fitted) in self._stand_ins.items():
            values = points[:, columns]
            gaps = fitted(self.graph.support[columns].to_real(values)) - function(values)
            if not np.std(gaps) < stand_in.TAIL_TOLERANCE:
                return self.graph.label(columns)
        return None

    def _real(self, columns: Sequence[int]) -> Any:
        return to_real(self.graph.support[columns], self.gather(columns).astype("float64"))[0]

    def values(self, points: Points) -> Array:
        """The free variables, end to end."""
        origins = map(self.origins.__getitem__, self.model.free_RVs)
        return np.hstack(
            [(points.values[name] if name else points.shared)[:, own] for name, own in origins]
        )


def _is_whole(found: Any, variable: Any) -> bool:
    """Whether the quantity is all of the variable, which then goes by its shared name alone."""
    quantity = found.quantity
    return quantity.variable == variable.name and len(quantity.layout.shape) == variable.ndim


def _total(factors: Sequence[BoundFactor], values: Array) -> Array:
    return np.sum([factor(values) for factor in factors], axis=0)
