"""Variables that have a random scale: finding them, and writing them in centred form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.tensor.elemwise import Elemwise

from melding.kernels.hierarchy import MOST_PARENTS, Hierarchy
from melding.pymc.compile import batched, flattened, function
from melding.pymc.snapshot import Snapshot
from melding.pymc.transplant import Transplant, empty_model

# Their last two parameters are the location and the scale, on the scale that they are sampled on.
_FAMILIES = {"Normal", "StudentT", "Laplace", "Logistic", "Cauchy", "LogNormal", "LogitNormal"}
MOST_WITH_LOCATION = 8  # parents; beyond this only the scale's get moves of their own
_LINKED = {ps.Exp: (pm.LogNormal, pt.log), ps.Sigmoid: (pm.LogitNormal, pm.math.logit)}


def find_hierarchy(snapshot: Snapshot) -> Hierarchy | None:
    """The variables whose scale is random, if they hold several values."""
    places = snapshot.state_places
    priors = {r: r.owner.op.dist_params(r.owner)[-2:] for r in places if _family(r) in _FAMILIES}
    priors = {rv: prior for rv, prior in priors.items() if snapshot.parents(prior[1] + 0)}
    members = [rv for rv in priors if not any(rv in snapshot.ancestors(other) for other in priors)]
    if sum(len(places[rv]) for rv in members) < 2:
        return None
    # With theirs, since through a transform a value can depend on its own parents' coordinates.
    parents = set().union(*map(snapshot.ancestors, members))
    if sum(len(places[rv]) for rv in parents) > MOST_WITH_LOCATION:
        parents = set().union(*(snapshot.ancestors(priors[rv][1] + 0) for rv in members))
    moving = np.concatenate([own for rv, own in places.items() if rv in parents])
    if len(moving) > MOST_PARENTS or any(rv.dtype[0] != "f" for rv in parents):
        return None
    whole = [[part + np.zeros(snapshot.shapes[rv]) for part in priors[rv]] for rv in members]
    parts = [flattened(snapshot.of_state(part)) for part in zip(*whole, strict=True)]
    evaluate = batched(snapshot.state, parts)
    return Hierarchy(
        np.concatenate([places[rv] for rv in members]),
        moving,
        lambda states: tuple(evaluate(states)),  # type: ignore[arg-type,return-value]
    )


def _family(rv: Any) -> str:
    return type(rv.owner.op).__name__.removesuffix("RV")


def centred(snapshot: Snapshot, names: Sequence[str | None]) -> Any:
    """The same model, with each named array of the form a + b z made free, and z derived from it.

    It can then be evaluated at any value of that array. None if there is no such array.
    """
    forms: dict[Any, tuple[Any, ...]] = {}
    for variable in snapshot.deterministics:
        for z in snapshot.free if variable.name in names else ():
            if z not in forms and (form := _form(snapshot, variable, z)):
                forms[z] = variable, *form
                break
    needs = {rv: snapshot.parents(rv) for rv in snapshot.free}
    for z, (variable, *_) in forms.items():
        needs[z] |= snapshot.parents(variable) - {z}
    if not forms:
        return None
    with empty_model() as model:
        transplant = Transplant(snapshot, model)
        while needs:
            if (rv := next((rv for rv in needs if not needs[rv] & needs.keys()), None)) is None:
                return None
            del needs[rv]
            _add_centred(transplant, rv, *forms[rv]) if rv in forms else transplant.add_free(rv)
        freed = {form[0] for form in forms.values()}
        for variable in [*forms, *(v for v in snapshot.deterministics if v not in freed)]:
            transplant.add_deterministic(variable)
        for potential in snapshot.potentials:
            transplant.add_potential(potential)
    return model


def _add_centred(
    transplant: Transplant, z: Any, variable: Any, family: Any, link: Any, offset: Any, slope: Any
) -> None:
    snapshot = transplant.snapshot
    parameters = offset, slope, *z.owner.op.dist_params(z.owner)
    offset, slope, mean, sd = map(transplant.copy, parameters)
    shape = snapshot.shapes[z]
    dims = transplant.dims(snapshot.dims.get(variable.name), snapshot.coords, shape)
    free = family(variable.name, offset + slope * mean, abs(slope) * sd, shape=shape, dims=dims)
    transplant.replace(variable, free)
    transplant.replace(z, (link(free) - offset) / slope)


def _form(snapshot: Snapshot, variable: Any, z: Any) -> tuple[Any, Any, Any, Any] | None:
    """The variable's family and link, and the offset and slope of that link in a normal ``z``."""
    plain = _family(z) == "Normal" and snapshot.transforms[z] is None
    if not plain or len(snapshot.value_places[z]) < 2 or z not in snapshot.parents(variable):
        return None
    inner = variable
    while _is_copy(inner):
        inner = inner.owner.inputs[0]
    family, link = _LINKED.get(type(getattr(inner.owner.op, "scalar_op", None)), (pm.Normal, None))
    if (line := _line(snapshot, inner.owner.inputs[0] if link else inner, z)) is None:
        return None
    values, slope = function([snapshot.values], snapshot.of_values([variable, line[1]]))(
        snapshot.initial_values
    )
    usable = values.shape == snapshot.shapes[z] and np.all(slope != 0)
    return (family, link or pt.as_tensor, *line) if usable else None


def _is_copy(variable: Any) -> bool:
    op = variable.owner.op
    return isinstance(op, TypeCastingOp) or isinstance(getattr(op, "scalar_op", None), ps.Identity)


def _line(snapshot: Snapshot, expression: Any, z: Any) -> tuple[Any, Any] | None:
    """The offset and slope of an expression that is linear in ``z``, element by element."""
    zero = pt.constant(0.0, dtype="float64")
    if expression is z:
        return zero, zero + 1
    inputs = expression.owner.inputs
    if _is_copy(expression):
        return _line(snapshot, inputs[0], z)
    op = expression.owner.op
    varying = [n for n, part in enumerate(inputs) if part is z or z in _parents(snapshot, part)]
    if not isinstance(op, Elemwise) or len(varying) > 1:
        return None
    if (line := _line(snapshot, inputs[at := varying[0]], z)) is None:
        return None
    offset, slope = (op(*inputs[:at], part, *inputs[at + 1 :]) for part in line)
    if isinstance(op.scalar_op, ps.Add | ps.Sub):
        return offset, -line[1] if isinstance(op.scalar_op, ps.Sub) and at else line[1]
    scales = isinstance(op.scalar_op, ps.Mul | ps.Neg) or (op.scalar_op == ps.true_div and not at)
    return (offset, slope) if scales else None


def _parents(snapshot: Snapshot, expression: Any) -> set[Any]:
    """None for a random variable, which stands for itself."""
    return set() if expression in snapshot.value_of else snapshot.parents(expression)
