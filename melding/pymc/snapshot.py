"""A PyMC model as it stood when it was handed over, as functions of flat vectors.

A vector of *values* holds the free variables on their own scales. A *state* holds them
unconstrained. The user's model is only ever read.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from melding.arrays import Array
from melding.pymc import registered
from melding.pymc.compile import COMPILING, flattened, function
from melding.pymc.ranges import Ranges
from melding.quantities import Layout, consecutive


class Snapshot:
    def __init__(self, model: Any) -> None:
        self.free, self.observed = list(model.free_RVs), list(model.observed_RVs)
        self.potentials, self.deterministics = list(model.potentials), list(model.deterministics)
        self.data_variables = list(model.data_vars)
        self.value_of = dict(model.rvs_to_values)
        self.transforms = {rv: model.rvs_to_transforms.get(rv) for rv in self.free}
        self.strategies = dict(model.rvs_to_initial_values)
        self.dims = dict(model.named_vars_to_dims)
        self.coords = {
            dim: list(labels) for dim, labels in model.coords.items() if labels is not None
        }
        everything = [*model.named_vars.values(), *(self.value_of[rv] for rv in self.observed)]
        self.frozen = {
            variable: variable.type.make_constant(variable.get_value(), variable.name)
            for variable in ancestors(everything)
            if isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType)
        }
        self.ranges = Ranges(dict(self.transforms), self.constant)
        initial = self._initial(transformed=False)
        self.shapes = {rv: value.shape for rv, value in zip(self.free, initial, strict=True)}
        self.initial_values = _flat(initial)
        self.value_places = dict(zip(self.free, consecutive(v.size for v in initial), strict=True))
        self.values = pt.tensor("values", shape=self.initial_values.shape, dtype="float64")

    def __getstate__(self) -> tuple[dict[str, Any], registered.Entries]:
        return vars(self), registered.entries_for(self.free + self.observed + self.potentials)

    def __setstate__(self, state: tuple[dict[str, Any], registered.Entries]) -> None:
        vars(self).update(state[0])
        registered.restore(state[1])

    def copy(self) -> Snapshot:
        """One whose transforms stay as they are now. Take it before any state is used."""
        other = copy.copy(self)
        other.transforms = dict(self.transforms)
        return other

    def _initial(self, transformed: bool) -> list[Array]:
        with COMPILING:
            expressions = make_initial_point_expression(
                free_rvs=self.free,
                rvs_to_transforms=self.transforms,
                initval_strategies=self.strategies,
                return_transformed=transformed,
            )
        rngs = [v for v in ancestors(expressions) if isinstance(v.type, RandomType) and not v.owner]
        own = {rng: pytensor.shared(np.random.default_rng(seed)) for seed, rng in enumerate(rngs)}
        evaluate = function([], clone_replace(list(map(_tensor, expressions)), self.frozen | own))
        return list(map(np.asarray, evaluate()))

    @cached_property
    def _initial_parts(self) -> list[Array]:
        return self._initial(transformed=True)

    @cached_property
    def initial_state(self) -> Array:
        return _flat(self._initial_parts)

    @cached_property
    def state_places(self) -> dict[Any, Array]:
        sizes = (part.size for part in self._initial_parts)
        return dict(zip(self.free, consecutive(sizes), strict=True))

    @cached_property
    def state(self) -> Any:
        return pt.tensor("state", shape=self.initial_state.shape, dtype="float64")

    def layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        dims = tuple(self.dims.get(name) or ())
        labelled = [
            d for d, size in zip(dims, shape, strict=False) if len(self.coords.get(d, ())) == size
        ]
        return Layout(shape, dims, {dim: self.coords[dim] for dim in labelled})

    def parents(self, expression: Any) -> set[Any]:
        """The free variables that it uses directly. Observed variables count as their data."""
        inputs = expression.owner.inputs if expression in self.value_of else [expression]
        return set(ancestors(inputs, blockers=self.value_of)).intersection(self.transforms)

    def ancestors(self, expression: Any) -> set[Any]:
        """Its parents, and theirs."""
        found: set[Any] = set()
        frontier = [expression]
        while frontier:
            new = self.parents(frontier.pop()) - found
            found |= new
            frontier += new
        return found

    def constant(self, expression: Any) -> Array | None:
        """Its value, unless that is random."""
        expression = (
            self.frozen.get(expression, expression)
            if hasattr(expression, "type")
            else pt.as_tensor(expression)
        )
        if isinstance(expression, Constant):
            return np.asarray(expression.data)
        if expression in self.transforms or any(
            v in self.transforms for v in ancestors([expression], self.value_of)
        ):
            return None
        return np.asarray(function([], self.with_data([expression])[0])())

    def with_data(self, expressions: Sequence[Any]) -> list[Any]:
        data = {rv: self.value_of[rv] for rv in self.observed}
        return self._substitute(replace_rvs_by_values(list(expressions), rvs_to_values=data), {})

    def _substitute(self, expressions: Sequence[Any], pieces: dict[Any, Any]) -> list[Any]:
        with COMPILING:
            return clone_replace(list(map(_tensor, expressions)), self.frozen | pieces)

    @cached_property
    def _natural(self) -> dict[Any, Any]:
        """A placeholder for each free variable on its own scale, and each observed one's data."""
        return self.value_of | {rv: rv.type(rv.name) for rv in self.free}

    def _pieces(
        self, vector: Any, places: dict[Any, Array], shapes: Iterable[Any], of: dict[Any, Any]
    ) -> dict[Any, Any]:
        pieces = {}
        for (rv, own), shape in zip(places.items(), shapes, strict=True):
            start = int(own[0]) if len(own) else 0
            piece = vector[start : start + len(own)].reshape(shape) if shape else vector[start]
            pieces[of[rv]] = of[rv].type.filter_variable(piece.astype(of[rv].dtype))
        return pieces

    @cached_property
    def _value_pieces(self) -> dict[Any, Any]:
        return self._pieces(self.values, self.value_places, self.shapes.values(), self._natural)

    @cached_property
    def _state_pieces(self) -> dict[Any, Any]:
        shapes = [part.shape for part in self._initial_parts]
        return self._pieces(self.state, self.state_places, shapes, self.value_of)

    def of_values(self, expressions: Sequence[Any]) -> list[Any]:
        replaced = replace_rvs_by_values(list(expressions), rvs_to_values=self._natural)
        return self._substitute(replaced, self._value_pieces)

    def of_state(self, expressions: Sequence[Any]) -> list[Any]:
        replaced = replace_rvs_by_values(
            list(expressions), rvs_to_values=self.value_of, rvs_to_transforms=self.transforms
        )
        return self._substitute(replaced, self._state_pieces)

    def state_of_values(self) -> Any:
        parts = [
            rv if transform is None else transform.forward(rv, *rv.owner.inputs)
            for rv, transform in self.transforms.items()
        ]
        return flattened(self.of_values(parts))

    def value_terms(self, variables: Sequence[Any]) -> list[Any]:
        """The log densities of random variables, element by element, given ``values``."""
        return self._substitute(self._terms(variables, self._natural, {}), self._value_pieces)

    def log_density(self, variables: Sequence[Any], potentials: Sequence[Any]) -> Any:
        """The sum of their terms given ``state``, with the transforms' Jacobians."""
        terms = self._terms(variables, self.value_of, self.transforms)
        terms = self._substitute(terms, self._state_pieces) + self.of_state(potentials)
        return sum((term.sum() for term in terms), pt.constant(np.float64(0)))

    def _terms(
        self, variables: Sequence[Any], values: dict[Any, Any], transforms: dict[Any, Any]
    ) -> list[Any]:
        if not variables:
            return []
        with COMPILING:
            return transformed_conditional_logp(
                list(variables), rvs_to_values=values, rvs_to_transforms=transforms
            )


def _tensor(expression: Any) -> Any:
    return pt.as_tensor(expression, allow_xtensor_conversion=True)


def _flat(parts: Sequence[Array]) -> Array:
    return np.concatenate([np.ravel(part).astype(float) for part in parts])
