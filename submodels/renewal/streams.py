"""How infections are seen: as reported counts, or as the share who test positive in a survey."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from pytensor.tensor.signal import convolve1d
from scipy import linalg, special, stats

from melding import SpecificationError

from .checks import require_positive
from .delays import Curve, as_delay, as_positivity
from .tables import Covers, Rows, Table, read_rows
from .timeline import Timeline
from .trends import Trend


class Stream(ABC):
    """Dated measurements of past infections, weighted by a curve over days since infection."""

    name: str
    rows: Rows
    curve: Curve

    @abstractmethod
    def build(self, infections: TensorVariable, timeline: Timeline, rows: Rows) -> None:
        """Add the likelihood of ``rows`` to the current PyMC model."""

    @abstractmethod
    def rough_infections(self, population: float | None) -> np.ndarray:
        """The daily infections that each row suggests, to centre the prior of the seeds."""

    def _weigh(self, infections: TensorVariable, timeline: Timeline, part: str) -> TensorVariable:
        history = infections[timeline.lead + 1 - len(self.curve.typical) :]
        return convolve1d(history, self.curve.build(f"{self.name}_{part}"), mode="valid")

    def _total(self, daily: TensorVariable, timeline: Timeline, rows: Rows) -> TensorVariable:
        """Sum over each row's days, and add the rows' coordinate."""
        pm.modelcontext(None).add_coord(self.dimension, timeline.label(rows.last))
        if (rows.widths == 1).all():
            return daily[rows.last - timeline.start]
        row = np.repeat(np.arange(len(rows.last)), rows.widths)
        days = np.concatenate(list(map(np.arange, rows.first, rows.last + 1)))
        return pt.zeros(len(rows.last))[row].inc(daily[days - timeline.start])

    def _data(self, values: np.ndarray) -> TensorVariable:
        return pm.Data(f"{self.name}_data", values, dims=self.dimension)

    @property
    def dimension(self) -> str:
        return f"{self.name}_date"


@dataclass(frozen=True)
class Uncertain:
    """A constant with a log-normal prior: its ``median``, and the sd of its logarithm."""

    median: float
    log_sd: float

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    def build(self, name: str, timeline: Timeline) -> TensorVariable:
        return pm.Normal(name, np.log(self.median), self.log_sd)


class Counts(Stream):
    """Cases, admissions or deaths.

    ``delay`` runs from infection to the date of the count. ``ascertainment`` is the number counted
    for each infection: a number, an `Uncertain` one, or a trend such as `RandomWalk`. ``weekday``
    effects are on by default for daily counts with calendar dates. ``covers`` says which days a
    row with a single date stands for.
    """

    def __init__(
        self,
        table: Table,
        name: str = "cases",
        *,
        column: str | None = None,
        covers: Covers | None = None,
        delay: Any = (1.0,),
        ascertainment: float | Trend = 1.0,
        weekday: bool | None = None,
        noise: Literal["negative_binomial", "poisson"] = "negative_binomial",
    ) -> None:
        owner = f"Stream {name!r}"
        if column is None and name in getattr(table, "columns", ()):
            column = name
        self.rows = read_rows(owner, table, None if column is None else [column], covers)
        if len(self.rows.columns) != 1:
            raise SpecificationError(f"{owner}: choose one of {self.rows.columns} with column=.")
        self.rows.require_counts()
        if not self.rows.values.any():
            raise SpecificationError(f"{owner}: every count is 0, which says nothing about R.")
        if noise not in ("negative_binomial", "poisson"):
            raise SpecificationError(
                f"{owner}: noise is 'negative_binomial' or 'poisson', not {noise!r}."
            )
        if not hasattr(ascertainment, "build"):
            require_positive(ascertainment=ascertainment)
        self.name, self.noise, self.ascertainment = name, noise, ascertainment
        self.curve = as_delay(delay, f"{owner}: the delay")
        daily = self.rows.dated and np.median(self.rows.widths) < 7
        self.weekday = daily if weekday is None else weekday

    def rough_infections(self, population: float | None) -> np.ndarray:
        given: Any = self.ascertainment
        share = getattr(given, "median", getattr(given, "initial", 1.0))
        share = share if hasattr(given, "build") else given
        return (self.rows.values[:, 0] + 0.5) / self.rows.widths / share

    def build(self, infections: TensorVariable, timeline: Timeline, rows: Rows) -> None:
        name, share = self.name, self.ascertainment
        if hasattr(share, "build"):
            share = pt.exp(share.build(f"{name}_log_ascertainment", timeline))
            pm.Deterministic(f"{name}_ascertainment", share, dims="date" if share.ndim else None)
        daily = share * self._weigh(infections, timeline, "delay")
        if self.weekday:
            daily *= self._weekday_effect(timeline)
        # The floor keeps the gradient finite where infections underflow.
        mean = self._total(daily, timeline, rows) + 1e-12
        pm.Deterministic(f"{name}_expected", mean, dims=self.dimension)
        seen = {"observed": self._data(rows.values[:, 0].astype(int)), "dims": self.dimension}
        if self.noise == "poisson":
            pm.Poisson(name, mean, **seen)
        else:
            variation = pm.LogNormal(f"{name}_overdispersion", np.log(0.15), 1)
            pm.NegativeBinomial(name, mu=mean, alpha=variation**-2, **seen)

    def _weekday_effect(self, timeline: Timeline) -> TensorVariable:
        # Day 0, the first of January 1970, was a Thursday.
        names = ["Thu", "Fri", "Sat", "Sun", "Mon", "Tue", "Wed"] if timeline.dated else range(7)
        pm.modelcontext(None).add_coord("weekday", list(names))
        contrasts = pm.Normal(f"{self.name}_weekday_contrast", 0, 0.5, shape=6)
        effect = pt.exp((linalg.helmert(7).T * contrasts).sum(axis=1))
        effect = pm.Deterministic(f"{self.name}_weekday", effect / effect.mean(), dims="weekday")
        return effect[timeline.days % 7]


class _Survey(Stream):
    def __init__(
        self, table: Table, name: str, columns: list[str], covers: Covers, positivity: Any
    ) -> None:
        self.name = name
        self.rows = read_rows(f"Stream {name!r}", table, columns, covers)
        self.curve = as_positivity(positivity, f"Stream {name!r}: positivity")

    @abstractmethod
    def _shares(self) -> np.ndarray: ...

    def rough_infections(self, population: float | None) -> np.ndarray:
        if population is None:
            raise SpecificationError(f"Stream {self.name!r} is a survey, so pass population=.")
        return self._shares() * population / self.curve.typical.sum()

    def _logit(self, infections: TensorVariable, timeline: Timeline, rows: Rows) -> TensorVariable:
        daily = self._weigh(infections, timeline, "positivity") / timeline.population
        pm.Deterministic(f"{self.name}_prevalence", daily, dims="date")
        share = self._total(daily, timeline, rows) / rows.widths
        pm.Deterministic(f"{self.name}_expected", share, dims=self.dimension)
        # Without depletion the share can pass 1 in warm-up. This still slopes back from there.
        return pt.log(share) - pt.log1p(-pt.minimum(share, 0.999))


class SurveyCounts(_Survey):
    """A survey given as numbers ``positive`` and ``tested``, with a binomial likelihood.

    ``positivity`` is the chance of a positive test by days since infection.
    """

    def __init__(
        self,
        table: Table,
        name: str = "survey",
        *,
        positivity: Any,
        positive: str = "positive",
        tested: str = "tested",
        covers: Covers = "day",
    ) -> None:
        super().__init__(table, name, [positive, tested], covers, positivity)
        self.rows.require_counts()
        self.rows.require(np.less_equal(*self.rows.values.T), "more are positive than were tested")

    def _shares(self) -> np.ndarray:
        positive, tested = self.rows.values.T
        return (positive + 0.5) / (tested + 1)

    def build(self, infections: TensorVariable, timeline: Timeline, rows: Rows) -> None:
        positive, tested = rows.values.astype(int).T
        logit = self._logit(infections, timeline, rows)
        pm.Binomial(
            self.name, tested, logit_p=logit, observed=self._data(positive), dims=self.dimension
        )


class SurveyEstimates(_Survey):
    """A survey given as a proportion with an interval, taken as normal on the logit scale."""

    def __init__(
        self,
        table: Table,
        name: str = "survey",
        *,
        positivity: Any,
        estimate: str = "positivity",
        lower: str = "lower95",
        upper: str = "upper95",
        level: float = 0.95,
        covers: Covers = "day",
    ) -> None:
        super().__init__(table, name, [estimate, lower, upper], covers, positivity)
        if not 0 < level < 1:
            raise SpecificationError(f"Stream {name!r}: level={level!r} is not between 0 and 1.")
        self.level = level
        middle, low, high = self.rows.values.T
        self.rows.require(
            (low > 0) & (high < 1), "proportions (not percentages) lie strictly between 0 and 1"
        )
        self.rows.require(
            (low <= middle) & (middle <= high) & (low < high),
            "the interval must have some width and contain the estimate",
        )

    def _shares(self) -> np.ndarray:
        return self.rows.values[:, 0]

    def build(self, infections: TensorVariable, timeline: Timeline, rows: Rows) -> None:
        _, low, high = special.logit(rows.values.T)
        error = (high - low) / (2 * stats.norm.ppf((1 + self.level) / 2))
        logit = self._logit(infections, timeline, rows)
        estimate = self._data(rows.values[:, 0])
        pm.LogitNormal(self.name, logit, error, observed=estimate, dims=self.dimension)
