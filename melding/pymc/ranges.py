"""The bounds of PyMC variables, read off their distributions and the arithmetic on them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from pymc.distributions.transforms import _default_transform
from pymc.logprob import transforms
from scipy.special import expit

type Range = tuple[Any, Any]

ANYWHERE: Range = (-np.inf, np.inf)
UNTRANSFORMED: dict[str, Range] = {"LogitNormal": (0.0, 1.0)}  # bounded, but PyMC does not say so
_COUNTS = {"poisson", "negative_binomial", "geometric", "hypergeometric", "multinomial"}
_INCREASING: dict[str, Callable[[Any], Any]] = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Sigmoid": expit,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Tanh": np.tanh,
    "Sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
    "Log": lambda x: np.log(np.maximum(x, 0)),
}
_PICKING = {"DimShuffle", "Reshape", "SpecifyShape", "ViewOp", "DeepCopyOp", "Identity"}
_PICKING |= {"Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"}


class Ranges:
    """Bounds that are sure to hold, though they may be loose."""

    def __init__(
        self, transforms: dict[Any, Any], constant: Callable[[Any], np.ndarray | None]
    ) -> None:
        """``constant`` gives the value of an expression, or None if that is random."""
        self.transforms, self.constant = transforms, constant
        self._known: dict[Any, Range] = {}

    def of_variable(self, rv: Any) -> Range:
        """Element by element where they are constants."""
        op = rv.owner.op
        if rv.dtype.startswith(("int", "uint", "bool")):
            return self._of_integer(rv)
        lower, upper = UNTRANSFORMED.get(family_of(rv), ANYWHERE)
        for transform in chained(self.transforms[rv]) + chained(_default_transform(op, rv)):
            own = self.of_transform(transform, rv)
            lower, upper = np.maximum(lower, own[0]), np.minimum(upper, own[1])
        return lower, upper

    def of_transform(self, transform: Any, rv: Any) -> Range:
        if isinstance(transform, transforms.IntervalTransform):
            lower, upper = transform.args_fn(*rv.owner.inputs)
            return self._end(lower, 0), self._end(upper, 1)
        if isinstance(transform, transforms.LogOddsTransform | transforms.SimplexTransform):
            return 0.0, 1.0
        return (0.0, np.inf) if isinstance(transform, transforms.LogTransform) else ANYWHERE

    def _end(self, bound: Any, side: int) -> Any:
        if bound is None:
            return ANYWHERE[side]
        value = self.constant(bound)
        return self.of(bound)[side] if value is None else value.astype(float)

    def _of_integer(self, rv: Any) -> Range:
        name = getattr(rv.owner.op, "name", None)
        if name in ("binomial", "beta_binomial", "betabinom"):
            return 0, self._end(rv.owner.op.dist_params(rv.owner)[0], 1)
        if name == "discrete_uniform":
            lower, upper = rv.owner.op.dist_params(rv.owner)
            return self._end(lower, 0), self._end(upper, 1)
        if name == "bernoulli":
            return 0, 1
        if name == "categorical":
            return 0, (rv.owner.op.dist_params(rv.owner)[0].type.shape[-1] or np.inf) - 1
        return (0, np.inf) if name in _COUNTS else ANYWHERE

    def of(self, expression: Any) -> Range:
        """One pair for all its elements."""
        if expression not in self._known:
            try:
                with np.errstate(all="ignore"):
                    lower, upper = self._derive(expression)
            except RecursionError:
                lower, upper = ANYWHERE
            self._known[expression] = (
                float(np.fmax(np.min(lower), -np.inf)),
                float(np.fmin(np.max(upper), np.inf)),
            )
        return self._known[expression]

    def only_rearranges(self, expression: Any) -> bool:
        """Whether each of its elements is an element of a free variable."""
        if expression in self.transforms or expression.owner is None:
            return expression in self.transforms
        name, inputs = _operation(expression.owner.op), expression.owner.inputs
        if name in ("MakeVector", "Join"):
            return all(self.only_rearranges(i) for i in inputs if i.ndim or name != "Join")
        fixed = name in _PICKING and all(
            not hasattr(index, "dtype") or self.constant(index) is not None for index in inputs[1:]
        )
        return fixed and self.only_rearranges(inputs[0])

    def _derive(self, expression: Any) -> Range:
        if expression in self.transforms:
            return self.of_variable(expression)
        if (value := self.constant(expression)) is not None:
            return (value, value) if value.size else ANYWHERE
        op, inputs = expression.owner.op, expression.owner.inputs
        name = _operation(op)
        if name in _PICKING or name in ("Alloc", "Max", "Min"):
            return self.of(inputs[0])
        if name in _INCREASING:
            return tuple(map(_INCREASING[name], self.of(inputs[0])))  # type: ignore[return-value]
        if name in ("Sum", "CumOp", "Dot") and getattr(op, "mode", "add") == "add":
            lower, upper = functools.reduce(_product, map(self.of, inputs))
            return (0 if lower >= 0 else -np.inf), (0 if upper <= 0 else np.inf)
        if name in ("MakeVector", "Join", "Switch"):
            parts = [
                self.of(part) for part in inputs[name == "Switch" :] if part.ndim or name != "Join"
            ]
            return min(part[0] for part in parts), max(part[1] for part in parts)
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*map(self.of, inputs))
        return (0, 1) if name == "Softmax" or expression.dtype == "bool" else ANYWHERE


def _operation(op: Any) -> str:
    if type(op).__name__ in ("Elemwise", "Blockwise"):
        op = getattr(op, "scalar_op", None) or op.core_op
    return type(op).__name__


def family_of(rv: Any) -> str:
    return type(rv.owner.op).__name__.removesuffix("RV")


def chained(transform: Any) -> list[Any]:
    return [] if transform is None else list(getattr(transform, "transform_list", [transform]))


def _product(first: Range, second: Range) -> Range:
    corners = [a * b if a and b else 0.0 for a in first for b in second]
    return min(corners), max(corners)


def _inverse(value: Range) -> Range:
    lower, upper = value
    return ANYWHERE if lower < 0 else (np.divide(1, upper), np.divide(1, abs(lower)))


_ARITHMETIC: dict[str, Any] = {
    "Add": lambda *parts: (sum(part[0] for part in parts), sum(part[1] for part in parts)),
    "Sub": lambda first, second: (first[0] - second[1], first[1] - second[0]),
    "Neg": lambda value: (-value[1], -value[0]),
    "Mul": lambda *parts: functools.reduce(_product, parts),
    "TrueDiv": lambda first, second: _product(first, _inverse(second)),
    "Reciprocal": _inverse,
    "Abs": lambda value: (0, np.inf),
    "Sqr": lambda value: (0, np.inf),
    "Pow": lambda base, power: (0, np.inf) if base[0] >= 0 or power == (2, 2) else ANYWHERE,
}
