"""Copying parts of one PyMC model into another, with some variables replaced."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.basic import transformed_conditional_logp
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from melding.pymc.compile import COMPILING
from melding.pymc.snapshot import Snapshot


class Transplant:
    """Copies never share a node with the original, which is only read."""

    def __init__(
        self, snapshot: Snapshot, model: Any, prefix: str = "", reserved: Collection[str] = ()
    ) -> None:
        """``reserved`` holds the names that no dimension may take."""
        self.snapshot, self.model, self.prefix, self.reserved = snapshot, model, prefix, reserved
        self.copies: dict[Any, Any] = dict(snapshot.frozen)

    def replace(self, variable: Any, expression: Any) -> None:
        self.copies[variable] = variable.type.filter_variable(expression.astype(variable.dtype))

    def copy(self, expression: Any) -> Any:
        for node in toposort([expression], blockers=self.copies):
            for variable in node.inputs:
                if isinstance(variable.type, RandomType) and variable not in self.copies:
                    self.copies[variable] = pytensor.shared(np.random.default_rng())
            twin = node.clone_with_new_inputs([self.copies.get(v, v) for v in node.inputs])
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                self.copies.setdefault(old, new)
        return self.copies.get(expression, expression)

    def log_terms(self, variables: Sequence[Any]) -> list[Any]:
        """The log densities of replaced variables at their replacements, element by element."""
        if not variables:
            return []
        blanks = {rv: rv.type() for rv in self.snapshot.free}
        self.copies |= {blank: self.copies[rv] for rv, blank in blanks.items() if rv in self.copies}
        with COMPILING:
            terms = transformed_conditional_logp(
                list(variables), rvs_to_values=self.snapshot.value_of | blanks, rvs_to_transforms={}
            )
        return [as_tensor(self.copy(term)) for term in terms]

    def add_free(self, rv: Any, initval: Any = None) -> Any:
        twin = self._named(rv, self.copy(rv), self.model.free_RVs)
        self.model.create_value_var(
            twin, transform=self.snapshot.transforms[rv], default_transform=None
        )
        initval = self.snapshot.strategies.get(rv) if initval is None else initval
        self.model.set_initval(twin, self.copy(initval) if hasattr(initval, "owner") else initval)
        return twin

    def add_observed(self, rv: Any) -> None:
        twin = self._named(rv, self.copy(rv), self.model.observed_RVs)
        data = twin.tag.observations = self.copy(self.snapshot.value_of[rv]).copy()
        self.model.create_value_var(twin, transform=None, default_transform=None, value_var=data)

    def add_potential(self, potential: Any) -> None:
        self._named(potential, self.copy(potential).copy(), self.model.potentials)

    def add_deterministic(self, variable: Any) -> None:
        self._named(variable, self.copy(variable).copy(), self.model.deterministics)

    def _named(self, original: Any, twin: Any, kind: list[Any]) -> Any:
        twin.name = (self.prefix + original.name).replace("/", "_")
        dims = self.dims(self.snapshot.dims.get(original.name), self.snapshot.coords, twin.shape)
        self.model.add_named_variable(twin, dims)
        kind.append(twin)
        return twin

    def dims(self, dims: Sequence[str | None] | None, coords: Any, shape: Any) -> Any:
        return add_dims(self.model, dims, coords, shape, self.prefix, self.reserved)


def add_dims(
    model: Any,
    dims: Sequence[str | None] | None,
    coords: Any,
    shape: Any,
    prefix: str = "",
    reserved: Collection[str] = (),
) -> tuple[str | None, ...] | None:
    """Declare the dimensions in the model. One that it uses differently gains the prefix."""
    names = []
    for axis, dim in enumerate(dims or ()):
        if dim is not None:
            labels = tuple(coords[dim]) if dim in coords else None
            differs = labels is None or model.coords.get(dim, labels) != labels
            dim = prefix + dim if differs or dim in reserved else dim
            if dim not in model.coords:
                model.add_coord(dim, labels, length=None if labels else shape[axis])
        names.append(dim)
    return tuple(names) or None


def as_tensor(expression: Any) -> Any:
    return pt.as_tensor(expression, allow_xtensor_conversion=True)


def is_elementwise(transform: Any) -> bool:
    return transform is None or getattr(transform, "ndim_supp", None) == 0


def empty_model() -> Any:
    """A model that does not nest in whichever one is open."""
    return pm.Model(model=None)
