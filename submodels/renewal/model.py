"""A renewal process seen through one or more streams of data."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

import melding
from melding import SpecificationError

from . import sampling
from .checks import require_positive, require_whole
from .delays import as_generation, mean_lag
from .recursion import renew
from .streams import Stream, Uncertain
from .tables import Table, day_number, label, read_rows
from .timeline import Timeline
from .trends import RandomWalk, Trend

MOST_DAYS = 10_000


class Renewal:
    r"""Infections :math:`I_t = R_t \sum_s w_s I_{t-s}`, and the streams that measure them.

    Parameters
    ----------
    streams
        One or more of `Counts`, `SurveyCounts` and `SurveyEstimates`.
    generation
        The generation interval w: probabilities from a lag of 0 days, a frozen SciPy distribution
        or an `UncertainDelay`.
    reproduction
        The prior of R(t); by default, a weekly `RandomWalk`.
    initial_infections
        The prior of daily infections at the start. By default it is wide, about the first data.
    imports
        Dated numbers infected elsewhere. They transmit, and the streams count them.
    population, susceptible
        The number of people, and the share who can be infected at the start. Giving
        ``susceptible`` turns depletion on.
    offspring_dispersion
        Makes infections random, with the variance of a branching process whose offspring are
        negative binomial with this dispersion, or Poisson if it is infinite.
    start, end
        The days to model. By default, from one mean delay before the first data to the last.
    """

    def __init__(
        self,
        streams: Stream | Sequence[Stream],
        generation: Any,
        reproduction: Trend | None = None,
        *,
        initial_infections: Uncertain | None = None,
        imports: Table | None = None,
        population: float | None = None,
        susceptible: float | None = None,
        offspring_dispersion: float | None = None,
        start: Any = None,
        end: Any = None,
    ) -> None:
        self.streams: list[Stream] = list(streams) if isinstance(streams, Sequence) else [streams]
        self._check_streams()
        self.dated = self.streams[0].rows.dated
        self.generation = as_generation(generation)
        self.reproduction = reproduction or RandomWalk()
        self.population, self.susceptible = population, susceptible
        self.offspring_dispersion = offspring_dispersion
        self._check_population()
        if offspring_dispersion not in (None, np.inf):
            require_positive(offspring_dispersion=offspring_dispersion)
        self.start, self.end = self._span(start, end)
        self.imports = None if imports is None else read_rows("Imports", imports, None, "day")
        self._check_imports()
        rough = {stream: stream.rough_infections(population) for stream in self.streams}
        earliest = min(self.streams, key=lambda stream: stream.rows.first[0])
        first_week = earliest.rows.first < earliest.rows.first[0] + 7
        self.initial_infections = initial_infections or Uncertain(
            float(rough[earliest][first_week].mean()), 2.0
        )

    def _check_streams(self) -> None:
        if not self.streams or not all(isinstance(stream, Stream) for stream in self.streams):
            raise SpecificationError(
                "Wrap each table in Counts, SurveyCounts or SurveyEstimates, and pass one or more."
            )
        names = [stream.name for stream in self.streams]
        if len(set(names)) < len(names) or {"date", "infections", "reproduction"} & set(names):
            raise SpecificationError(
                f"The streams are named {names}. Give each its own name, other than 'date', "
                "'infections' and 'reproduction'."
            )
        if len({stream.rows.dated for stream in self.streams}) > 1:
            raise SpecificationError(f"Of the streams {names}, some have dates and some do not.")

    def _check_population(self) -> None:
        if self.population is not None:
            require_positive(population=self.population)
        if self.susceptible is not None and not (self.population and 0 < self.susceptible <= 1):
            raise SpecificationError(
                f"susceptible={self.susceptible!r} must be a share above 0 and at most 1, "
                "and needs population=."
            )

    def _check_imports(self) -> None:
        if (rows := self.imports) is None:
            return
        if len(rows.columns) != 1 or rows.dated != self.dated:
            raise SpecificationError("Imports need one column, dated in the way the streams are.")
        rows.require(rows.values[:, 0] >= 0, "imports cannot be negative")
        rows.require(
            (rows.first >= self.start) | (rows.values[:, 0] == 0),
            f"the model starts on {label(self.start, self.dated)} (see start=)",
        )

    def _span(self, start: Any, end: Any) -> tuple[int, int]:
        first = min(stream.rows.first[0] for stream in self.streams)
        last = max(stream.rows.last[-1] for stream in self.streams)
        span = [min(s.rows.first[0] - round(mean_lag(s.curve)) for s in self.streams), last]
        for side, (name, given) in enumerate({"start": start, "end": end}.items()):
            if given is not None:
                span[side], dated = day_number(given, name)
                if dated != self.dated or span[0] > first or span[1] < last:
                    raise SpecificationError(
                        f"{name}={given!r} must enclose the data, which run from "
                        f"{label(first, self.dated)} to {label(last, self.dated)}."
                    )
        return int(span[0]), int(span[1])

    def to_pymc(self) -> pm.Model:
        """The model, for use with any of PyMC's tools."""
        return self._build(self.end)[0]

    def _build(self, end: int, ahead: bool = False) -> tuple[pm.Model, Timeline]:
        curves = [self.generation, *(stream.curve for stream in self.streams)]
        lead = max(2, *(len(curve.typical) for curve in curves))
        timeline = Timeline(self.start, end, self.dated, lead, self.population)
        if end - self.start >= MOST_DAYS:
            raise SpecificationError(
                f"The model would run from {label(self.start, self.dated)} to "
                f"{label(end, self.dated)}, past the limit of {MOST_DAYS:,} days. Check the dates."
            )
        with pm.Model(coords={"date": timeline.label(timeline.days)}) as model:
            infections = self._infections(timeline)
            for stream in self.streams:
                rows = stream.rows.continued_to(end) if ahead else stream.rows
                stream.build(infections, timeline, rows)
        return model, timeline

    def _infections(self, timeline: Timeline) -> TensorVariable:
        log_reproduction = self.reproduction.build("log_reproduction", timeline)
        if log_reproduction.ndim == 0:
            log_reproduction = pt.full(len(timeline.days), log_reproduction)
        reproduction = pt.exp(log_reproduction)
        by_lag = pt.concatenate([self.generation.build("generation"), np.zeros(1)])
        # Nobody infects on the day of their own infection: that share waits a day.
        weights = by_lag[1 : max(2, len(self.generation.typical))][0].inc(by_lag[0])
        growth = _growth_rate(log_reproduction[0] + np.log(self.susceptible or 1), weights)
        level = self.initial_infections.build("log_initial_infections", timeline)
        seeds = pt.exp(level + growth * np.arange(-timeline.lead, 0.0))

        options: dict[str, Any] = {"imports": self._daily_imports(timeline)}
        if self.susceptible and self.population:
            options["pool"] = self.population * np.array([1.0, self.susceptible])
        if self.offspring_dispersion:
            options["excess"] = 1 + reproduction / self.offspring_dispersion
            options["shocks"] = pm.Normal("infection_shock", dims="date")
            timeline.continuations["infection_shock"] = _continue_shocks
        infections = renew(reproduction, weights, seeds, **options)

        daily = pm.Deterministic("infections", infections[timeline.lead :], dims="date")
        if "pool" in options:
            local = daily - options["imports"]
            left = self.susceptible - (pt.cumsum(local) - local) / self.population
            reproduction *= pm.Deterministic("susceptible", left, dims="date")
        pm.Deterministic("reproduction", reproduction, dims="date")
        return infections

    def _daily_imports(self, timeline: Timeline) -> np.ndarray:
        daily = np.zeros(len(timeline.days))
        if (rows := self.imports) is not None:
            for first, last, total in zip(rows.first, rows.last, rows.values[:, 0], strict=True):
                within = (timeline.days >= first) & (timeline.days <= last)
                daily[within] = total / (last - first + 1)
        return daily

    def fit(self, *, draws: int = 1000, chains: int = 4, random_seed: Any = None) -> xr.DataTree:
        """Sample by NUTS, until R-hat is below 1.01 and under 0.5% of transitions diverge.

        The result also holds the daily curves and the posterior predictive of each stream.
        """
        require_whole(100, draws=draws)
        require_whole(2, chains=chains)
        rng = np.random.default_rng(random_seed)
        compiled = sampling.compile_model(self.to_pymc(), self.generation.typical)
        fit = sampling.sample(compiled, draws, chains, rng)
        result = self.predict(fit, random_seed=rng)
        result["sample_stats"] = fit["sample_stats"]
        return result

    def predict(self, fit: xr.DataTree, *, random_seed: Any = None) -> xr.DataTree:
        """Daily curves and replicated data, from a fit of this model or a meld of its streams."""
        return sampling.predict(*self._build(self.end), fit, np.random.default_rng(random_seed))

    def forecast(self, fit: xr.DataTree, days: int, *, random_seed: Any = None) -> xr.DataTree:
        """As `predict`, carried ``days`` past the end. Each stream repeats its last row's span."""
        require_whole(1, days=days)
        model, timeline = self._build(self.end + days, ahead=True)
        result = sampling.predict(model, timeline, fit, np.random.default_rng(random_seed))
        seen = {stream.dimension: slice(len(stream.rows.last)) for stream in self.streams}
        result["observed_data"] = result["observed_data"].to_dataset().isel(seen)
        return result

    def only(self, name: str) -> Renewal:
        """The same days and priors, with one stream."""
        part = copy.copy(self)
        part.streams = [stream for stream in self.streams if stream.name == name]
        if not part.streams:
            names = [stream.name for stream in self.streams]
            raise SpecificationError(f"There is no stream {name!r}; the streams are {names}.")
        return part

    def submodel(
        self,
        name: str,
        shared: Sequence[str] | Mapping[str, Any] | None = None,
        posterior: xr.DataTree | None = None,
    ) -> melding.Submodel:
        """This model as a sub-model. By default it shares all that determines the infections."""
        model = self.to_pymc()
        if shared is None:
            parents = set(ancestors([model["infections"]]))
            shared = [variable.name for variable in model.free_RVs if variable in parents]
        return melding.Submodel.from_pymc(name, model, shared=shared, posterior=posterior)


def _growth_rate(log_reproduction: TensorVariable, weights: TensorVariable) -> TensorVariable:
    """The growth rate at this R, for a gamma interval with the weights' mean and variance."""
    lags = pt.arange(1, weights.shape[0] + 1)
    mean = (lags * weights).sum()
    shape = mean**2 / (((lags - mean) ** 2 * weights).sum() + 1e-9)
    return pt.expm1(log_reproduction / shape) * shape / mean


def _continue_shocks(shocks: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    return np.hstack([shocks, rng.standard_normal((len(shocks), size - shocks.shape[1]))])
