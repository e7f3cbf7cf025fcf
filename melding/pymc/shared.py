"""Finding the shared quantities in a PyMC model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob import transforms
from pytensor.tensor.elemwise import Elemwise

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.pymc.bounded import interval
from melding.pymc.compile import function
from melding.pymc.snapshot import Snapshot
from melding.quantities import Layout, Local, Quantity, locate, split_index
from melding.support import Support

_ELEMENTWISE = (transforms.LogTransform, transforms.LogOddsTransform, transforms.IntervalTransform)


@dataclass(frozen=True, eq=False)
class Found:
    quantity: Quantity
    expression: Any
    positions: Array | None  # among the values, if it is just some of them


def find(submodel: str, snapshot: Snapshot, name: str, local: Local) -> Found:
    named = {v.name: v for v in (*snapshot.free, *snapshot.deterministics)}
    context = f"Sub-model {submodel!r}, {name!r}"
    variable = None
    if callable(local):
        whole = _call(context, local, named)
    else:
        variable = local if local in named else split_index(local)[0]
        if variable not in named and any(rv.name == variable for rv in snapshot.observed):
            raise SpecificationError(
                f"{context}: {variable!r} is observed. Share a parameter or a Deterministic."
            )
        if variable not in named:
            locate(submodel, local, dict.fromkeys(named, Layout()))
        whole = named[variable]
    if whole not in snapshot.transforms and not snapshot.parents(whole):
        raise SpecificationError(f"{context} is a constant. Share something that is uncertain.")
    shape, positions = _probe(snapshot, whole)
    layout = snapshot.layout(variable or _labelled_input(snapshot, whole), shape)
    picked = np.arange(layout.size)
    support = Support.of(layout.size, *snapshot.ranges.of(whole), whole.dtype[0] != "f")
    if positions is not None:
        support = value_support(snapshot)[positions]
    expression = pt.as_tensor(whole, allow_xtensor_conversion=True)
    if variable:
        _, picked, layout = locate(submodel, str(local), {variable: layout})
        expression = expression if layout.shape == shape else expression.ravel()[picked]
    quantity = Quantity(name, layout, support[picked], variable, picked if variable else None)
    return Found(quantity, expression, None if positions is None else positions[picked])


def _call(context: str, local: Any, named: Mapping[str, Any]) -> Any:
    try:
        return pt.as_tensor(local(named), allow_xtensor_conversion=True)
    except Exception as error:
        raise SpecificationError(
            f"{context}: its function failed with {error!r}. It is given the model's variables, "
            f"{list(named)[:12]}, so write it with operators, methods and pm.math."
        ) from error


def _labelled_input(snapshot: Snapshot, expression: Any) -> str:
    """The variable whose labels it keeps, by being a function of it element by element."""
    frontier = [expression]
    while frontier and expression.ndim:
        part = frontier.pop()
        if snapshot.dims.get(part.name):
            return str(part.name)
        if part.owner and isinstance(part.owner.op, Elemwise):
            frontier += part.owner.inputs
    return ""


def _probe(snapshot: Snapshot, expression: Any) -> tuple[tuple[int, ...], Array | None]:
    """Its shape, and the values that it consists of if it only picks and rearranges them."""
    if expression in snapshot.transforms:
        return snapshot.shapes[expression], snapshot.value_places[expression]
    evaluate = function([snapshot.values], snapshot.of_values([expression])[0])
    with np.errstate(all="ignore"):
        shape = np.shape(evaluate(snapshot.initial_values))
    if not snapshot.ranges.only_rearranges(expression):
        return shape, None
    return shape, np.ravel(evaluate(np.arange(len(snapshot.initial_values), dtype=float))).astype(
        int
    )


def value_support(snapshot: Snapshot) -> Support:
    return Support.join(
        _support(shape, snapshot.ranges.of_variable(rv), rv)
        for rv, shape in snapshot.shapes.items()
    )


def _support(shape: tuple[int, ...], bounds: tuple[Any, Any], rv: Any) -> Support:
    lower, upper = (np.broadcast_to(end, shape).ravel() for end in bounds)
    return Support.of(len(lower), lower, upper, rv.dtype[0] != "f")


def make_evaluable(snapshot: Snapshot, positions: Array) -> tuple[Array, Support] | None:
    """Where the values stand in the state, and their map from it; None if there is no such map.

    A transform whose bounds move with other parameters is replaced by one whose bounds do not.
    """
    holders = [rv for rv, own in snapshot.value_places.items() if np.isin(own, positions).any()]
    used = [snapshot.transforms[rv] for rv in holders]
    if not all(transform is None or isinstance(transform, _ELEMENTWISE) for transform in used):
        return None
    scale = Support.of(len(snapshot.initial_values))
    for rv, transform in zip(holders, used, strict=True):
        bounds = snapshot.ranges.of_transform(transform, rv)
        own, places = _support(snapshot.shapes[rv], bounds, rv), snapshot.value_places[rv]
        scale.lower[places], scale.upper[places] = own.lower, own.upper
        scale.integer[places] = own.integer
        if isinstance(transform, transforms.IntervalTransform):
            ends = transform.args_fn(*rv.owner.inputs)
            if any(end is not None and snapshot.constant(end) is None for end in ends):
                snapshot.transforms[rv] = interval(own, snapshot.shapes[rv])
    coordinates = np.zeros(len(scale), int)
    for rv in holders:
        coordinates[snapshot.value_places[rv]] = snapshot.state_places[rv]
    return coordinates[positions], scale[positions]
