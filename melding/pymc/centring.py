"""Writing a non-centred population model in centred form."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.transforms import LogOddsTransform
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from melding.pymc.compile import function
from melding.pymc.ranges import family_of
from melding.pymc.snapshot import Snapshot
from melding.pymc.transplant import Transplant, empty_model

_LINKED = {
    ps.Exp: (pm.LogNormal, pt.log),
    ps.Sigmoid: (partial(pm.LogitNormal, default_transform=LogOddsTransform()), pm.math.logit),
}
# Of continuous variables, these are zero with no probability, unless they always are.
_SMOOTH = (
    *(ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Reciprocal, ps.Identity, ps.Pow, ps.Sqr),
    *(ps.Sqrt, ps.Exp, ps.Log, ps.Softplus, ps.Sigmoid, DimShuffle, TypeCastingOp),
    *(Subtensor, AdvancedSubtensor),
)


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
            if rv in forms:
                _add_centred(transplant, rv, *forms[rv])
            else:
                transplant.add_free(rv)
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
    plain = family_of(z) == "Normal" and snapshot.transforms[z] is None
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
    usable = usable and _is_smooth(snapshot, line[1])
    return (family, link or pt.as_tensor, *line) if usable else None


def _is_smooth(snapshot: Snapshot, slope: Any) -> bool:
    """A slope that can be zero, as under an indicator, leaves no density to centre."""
    parts = [part for part in ancestors([slope], snapshot.value_of) if part.owner]
    steps = [part.owner.op for part in parts if _parents(snapshot, part)]
    continuous = all(part.dtype[0] == "f" for part in parts if part in snapshot.transforms)
    return continuous and all(isinstance(getattr(op, "scalar_op", op), _SMOOTH) for op in steps)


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
