"""Priors for a logarithm that changes over time, such as log R(t).

Each has one vector of knot values with no random parents. The size of the changes is learnt, but
integrated out, which leaves a Student-t law: melding gets an exact prior marginal, and NUTS meets
no funnel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import linalg, special
from scipy.interpolate import BSpline

from melding import SpecificationError

from .checks import require_positive, require_whole
from .tables import label, read_rows
from .timeline import Timeline

# The prior on the size of the changes carries the weight of this many observed changes.
_FREEDOM = 4.0


class Trend(Protocol):
    def build(self, name: str, timeline: Timeline) -> TensorVariable:
        """Add variables, named from ``name``, to the current PyMC model; return daily values."""


def _add_knots(name: str, timeline: Timeline, every: int, degree: int) -> tuple[str, Any]:
    """Add the knots' coordinate. Return its name and the sparse (day, knot) B-spline basis."""
    elapsed = timeline.days - timeline.start
    spans = max(1, -(-elapsed[-1] // every))
    edges = every * np.arange(-degree, spans + degree + 1.0)
    centres = timeline.start + every * (np.arange(spans + degree) - degree // 2)
    labels = label(centres, timeline.dated)
    dimension = f"{name}_knot"
    pm.modelcontext(None).add_coord(
        dimension, (labels.astype(str) if timeline.dated else labels).tolist()
    )
    return dimension, BSpline.design_matrix(elapsed, edges, degree)


def _interpolate(basis: Any, values: TensorVariable) -> TensorVariable:
    days = basis.shape[0]
    return (values[basis.indices.astype(int)] * basis.data).reshape((days, -1)).sum(axis=1)


def _continue_student(seen: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Lengthen draws of a standard multivariate Student-t, given the elements ``seen``."""
    *batch, known = seen.shape
    variance = (_FREEDOM + (seen**2).sum(axis=-1)) / rng.chisquare(_FREEDOM + known, batch)
    fresh = np.sqrt(variance)[..., None] * rng.standard_normal((*batch, size - known))
    return np.concatenate([seen, fresh], axis=-1)


@dataclass(frozen=True)
class RandomWalk:
    """A random walk on the log scale, with a knot ``every`` so many days and lines between.

    It starts within a factor of about exp(``initial_sd``) of ``initial``. ``weekly_sd`` is the
    prior guess at the sd of a week's change.
    """

    every: int = 7
    weekly_sd: float = 0.15
    initial: float = 1.0
    initial_sd: float = 0.5
    degree: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_whole(1, every=self.every)
        require_positive(**vars(self))

    @property
    def _step(self) -> float:
        return self.weekly_sd * np.sqrt(self.every / 7)

    def build(self, name: str, timeline: Timeline) -> TensorVariable:
        dimension, basis = _add_knots(name, timeline, self.every, self.degree)
        steps = basis.shape[1] - 1
        constant = (
            special.gammaln((_FREEDOM + steps) / 2)
            - special.gammaln(_FREEDOM / 2)
            - steps / 2 * np.log(_FREEDOM * np.pi * self._step**2)
            - np.log(2 * np.pi * self.initial_sd**2) / 2
        )

        def logp(value: TensorVariable, centre: TensorVariable) -> TensorVariable:
            first = (value[..., 0] - centre[..., 0]) / self.initial_sd
            squares = pt.sum((value[..., 1:] - value[..., :-1]) ** 2, axis=-1) / self._step**2
            return constant - first**2 / 2 - (_FREEDOM + steps) / 2 * pt.log1p(squares / _FREEDOM)

        def random(centre: np.ndarray, rng: np.random.Generator, size: Any) -> np.ndarray:
            first = rng.normal(centre[..., :1], self.initial_sd, (*(size or ()), 1))
            return self._continue(first, steps + 1, rng)

        values = pm.CustomDist(
            name,
            np.full(steps + 1, np.log(self.initial)),
            logp=logp,
            random=random,
            support_point=lambda variable, size, centre: centre,
            signature="(n)->(n)",
            dims=dimension,
        )
        timeline.continuations[name] = self._continue
        return _interpolate(basis, values)

    def _continue(self, values: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        steps = self._step * _continue_student(np.diff(values) / self._step, size - 1, rng)
        return np.concatenate([values[..., :1], steps], axis=-1).cumsum(axis=-1)


@dataclass(frozen=True)
class Spline(RandomWalk):
    """A cubic B-spline on the log scale, whose coefficients follow a random walk."""

    degree: ClassVar[int] = 3


@dataclass(frozen=True)
class GaussianProcess:
    """A Matérn 3/2 process on the log scale, about log ``median``, held at knots.

    ``length_scale`` is in days. ``sd`` is the prior guess at the amplitude.
    """

    every: int = 7
    length_scale: float = 28.0
    sd: float = 0.4
    median: float = 1.0

    def __post_init__(self) -> None:
        require_whole(1, every=self.every)
        require_positive(**vars(self))

    def _root(self, size: int) -> np.ndarray:
        distance = np.sqrt(3) * self.every * np.arange(size) / self.length_scale
        correlation = linalg.toeplitz((1 + distance) * np.exp(-distance))
        return self.sd * np.linalg.cholesky(correlation + 1e-9 * np.eye(size))

    def build(self, name: str, timeline: Timeline) -> TensorVariable:
        dimension, basis = _add_knots(name, timeline, self.every, degree=1)
        size = basis.shape[1]
        centre = np.full(size, np.log(self.median))
        values = pm.MvStudentT(name, nu=_FREEDOM, mu=centre, chol=self._root(size), dims=dimension)
        timeline.continuations[name] = self._continue
        return _interpolate(basis, values)

    def _continue(self, values: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        root, known, centre = self._root(size), values.shape[-1], np.log(self.median)
        seen = linalg.solve_triangular(root[:known, :known], (values - centre).T, lower=True).T
        return centre + _continue_student(seen, size, rng) @ root.T


class Covariates:
    """A baseline plus a linear effect of each column of a dated ``table``, on the log scale.

    A row holds until the next, and the first also holds before its date. ``baseline`` is another
    trend, or by default a constant. ``effect_sd`` is the prior sd of the effect of one unit.
    """

    def __init__(
        self, table: pd.DataFrame, baseline: Trend | None = None, effect_sd: float = 0.5
    ) -> None:
        require_positive(effect_sd=effect_sd)
        self.rows = read_rows("Covariates", table, None, "day")
        self.baseline, self.effect_sd = baseline, effect_sd

    def build(self, name: str, timeline: Timeline) -> TensorVariable:
        rows = self.rows
        if rows.dated != timeline.dated or rows.first[0] > timeline.end:
            raise SpecificationError(
                f"Covariates start on {rows.when(0)}, which is not on the data's calendar."
            )
        current = (np.searchsorted(rows.first, timeline.days, side="right") - 1).clip(0)
        dimension = f"{name}_covariate"
        pm.modelcontext(None).add_coord(dimension, rows.columns)
        effects = pm.Normal(f"{name}_effect", 0, self.effect_sd, dims=dimension)
        baseline = self.baseline.build(name, timeline) if self.baseline else pm.Normal(name, 0, 1)
        return baseline + pt.dot(rows.values[current], effects)
