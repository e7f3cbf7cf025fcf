"""Two models of the reproduction number, each fitted to a series of daily deaths."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import linalg, stats

import melding
from melding import SpecificationError
from melding.fitters import ForwardProblem, noise

from .dynamics import UK_POPULATION, expected_deaths

type Parameters = Mapping[str, np.ndarray]

_FLOOR = 0.5  # deaths; keeps the log of a day with none finite
_REPORTING_SD = 0.2
_MOST_DAYS = 1500


def _log_variance(deaths: np.ndarray) -> np.ndarray:
    """Reporting error plus sampling error."""
    return _REPORTING_SD**2 + np.log1p((np.sqrt(deaths) + 1) / deaths) ** 2


class _DeathsModel(ABC):
    """
    Parameters
    ----------
    deaths
        Daily deaths, indexed by date. Days may be missing.
    start, lockdown
        Day 0 of the epidemic, and the first day of the lower R.
    prior
        Replaces the priors that it names.
    """

    delay = 0  # days between the model's deaths and the count they are compared with

    def __init__(
        self,
        deaths: pd.Series,
        *,
        start: Any = "2020-02-01",
        lockdown: Any = "2020-03-23",
        population: float = UK_POPULATION,
        prior: Mapping[str, Any] | None = None,
    ) -> None:
        self.start = pd.Timestamp(start)
        self.deaths = _read_deaths(deaths, self.start)
        self.observed_days = (self.deaths.index - self.start).days.to_numpy()
        self.days = int(self.observed_days[-1]) + 1 - self.delay
        self.lockdown = (pd.Timestamp(lockdown) - self.start).days
        if not 0 < self.lockdown < _MOST_DAYS:
            raise SpecificationError(f"lockdown ({lockdown}) must follow start ({start}).")
        if not population > self.deaths.sum():
            raise SpecificationError(f"population ({population}) must exceed the total of deaths.")
        self.population = population
        self.observed = np.maximum(self.deaths.to_numpy(), _FLOOR)
        self.prior = {
            "latent_period": stats.norm(4.5, 0.5),
            "infectious_period": stats.norm(2.5, 0.5),
            "log_initial": stats.norm(-15, 15),
            "fatality_ratio": stats.norm(0.0075, 0.00125),
            **self._reproduction_prior(),
        }
        if unknown := sorted(set(prior or ()) - set(self.prior)):
            raise SpecificationError(
                f"prior names {unknown}; the parameters are {list(self.prior)}."
            )
        self.prior.update(prior or {})

    @abstractmethod
    def _reproduction_prior(self) -> dict[str, Any]: ...

    @abstractmethod
    def _reproduction(self, parameters: Parameters) -> np.ndarray:
        """R on each fitted day."""

    @abstractmethod
    def _future(self, parameters: Parameters, days: int, rng: np.random.Generator) -> np.ndarray:
        """R on the ``days`` that follow the fitted ones."""

    @abstractmethod
    def _noise(self) -> Any: ...

    def forward(self, parameters: Parameters) -> np.ndarray:
        """Expected deaths on the observed days."""
        deaths = expected_deaths(parameters, self._reproduction(parameters), self.population)
        return np.maximum(deaths[..., self.observed_days - self.delay], _FLOOR)

    def _specification(self) -> dict[str, Any]:
        data = {"observed": self.observed, "noise": self._noise()}
        return {"prior": self.prior, "vectorized": True, **data}

    def problem(self) -> ForwardProblem:
        """For :func:`melding.fitters.fit`."""
        return ForwardProblem(self.forward, **self._specification())

    def submodel(
        self, name: str = "deaths", shared: Any = ("fatality_ratio",), **options: Any
    ) -> melding.Submodel:
        """Options, such as ``fitter``, go to :meth:`melding.Submodel.from_forward_model`."""
        return melding.Submodel.from_forward_model(
            name, self.forward, shared=shared, **self._specification(), **options
        )

    def project(
        self,
        fit: xr.DataTree,
        *,
        horizon: int = 0,
        lockdown_earlier: int = 0,
        name: str = "deaths",
        random_seed: int | None = None,
    ) -> xr.Dataset:
        """R, expected deaths and reported deaths by date, to ``horizon`` days past the data.

        With ``lockdown_earlier``, the whole course of R from lockdown on comes that many days
        sooner. ``fit`` is this model's own, or a meld in which it is called ``name``. Calls with
        the same seed share their random future, so their draws can be subtracted.
        """
        if not (isinstance(horizon, Integral) and 0 <= horizon <= _MOST_DAYS):
            raise SpecificationError(f"horizon must be a whole number from 0 to {_MOST_DAYS}.")
        if not (isinstance(lockdown_earlier, Integral) and 0 <= lockdown_earlier <= self.lockdown):
            raise SpecificationError(
                f"lockdown_earlier must be a whole number of days from 0 to {self.lockdown}."
            )
        rng = np.random.default_rng(random_seed)
        parameters = {local: _find(fit, name, local) for local in self.prior}
        days = self.days + self.delay + horizon
        future = self._future(parameters, days - self.days + self.lockdown, rng)
        course = np.concatenate([self._reproduction(parameters), future], axis=-1)
        skipped = np.arange(self.lockdown - lockdown_earlier, self.lockdown)
        reproduction = np.delete(course, skipped, axis=-1)[..., :days]
        expected = expected_deaths(parameters, reproduction, self.population)
        expected = expected[..., np.maximum(np.arange(days) - self.delay, 0)]
        reported = rng.poisson(expected.clip(0) * rng.lognormal(0, _REPORTING_SD, expected.shape))
        dims = ("chain", "draw", "date")
        return xr.Dataset(
            {
                "reproduction": (dims, np.clip(reproduction, 0.01, 10)),
                "expected_deaths": (dims, expected),
                "reported_deaths": (dims, reported),
            },
            coords={"date": pd.date_range(self.start, periods=days)},
            attrs={
                key: value
                for key, value in {**fit.attrs, **fit["posterior"].attrs}.items()
                if key == "approximate"
            },
        )


class _AgeingNoise:
    """Lognormal noise that depends on the prediction and trusts older counts less."""

    def __init__(self, ages: np.ndarray) -> None:
        self.model_variance = (0.05 * ages) ** 2

    def log_density(self, observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        sd = np.sqrt(_log_variance(predicted) + self.model_variance)
        return noise.LogNormal(sd).log_density(observed, predicted, sd)


class TwoPhase(_DeathsModel):
    """R is ``r_before`` until lockdown and ``r_after`` from then on.

    As in Annan's code, a day's count is compared with the model's deaths of the day before.
    """

    delay = 1

    def _reproduction_prior(self) -> dict[str, Any]:
        return {"r_before": stats.norm(3, 1), "r_after": stats.norm(1, 0.5)}

    def _on(self, parameters: Parameters, days: np.ndarray) -> np.ndarray:
        before, after = (np.asarray(parameters[key])[..., None] for key in ("r_before", "r_after"))
        return np.where(days < self.lockdown, before, after)

    def _reproduction(self, parameters: Parameters) -> np.ndarray:
        return self._on(parameters, np.arange(self.days))

    def _future(self, parameters: Parameters, days: int, rng: np.random.Generator) -> np.ndarray:
        return self._on(parameters, self.days + np.arange(days))

    def _noise(self) -> _AgeingNoise:
        return _AgeingNoise(self.observed_days[-1] - self.observed_days)


class BrownianR(_DeathsModel):
    """``r`` has a value for each day: a random walk that starts afresh at lockdown.

    Its noise is fixed by the data, so the Kalman fitters apply. ``step_sd`` is the daily change.
    """

    def __init__(self, deaths: pd.Series, *, step_sd: float = 0.03, **options: Any) -> None:
        if not 0 < step_sd < np.inf:
            raise SpecificationError(f"step_sd must be positive, not {step_sd!r}.")
        self.step_sd = step_sd
        super().__init__(deaths, **options)

    def _reproduction_prior(self) -> dict[str, Any]:
        if self.lockdown >= self.days:
            raise SpecificationError("The deaths end before lockdown. Use TwoPhase, or more data.")
        lengths = [self.lockdown, self.days - self.lockdown]
        blocks = [
            first_sd**2 + self.step_sd**2 * np.minimum.outer(np.arange(days), np.arange(days))
            for first_sd, days in zip([1.0, 0.5], lengths, strict=True)
        ]
        mean = np.repeat([3.0, 1.0], lengths)
        return {"r": stats.multivariate_normal(mean, linalg.block_diag(*blocks))}

    def _reproduction(self, parameters: Parameters) -> np.ndarray:
        return parameters["r"]

    def _future(self, parameters: Parameters, days: int, rng: np.random.Generator) -> np.ndarray:
        last = parameters["r"][..., -1:]
        return last + rng.normal(0, self.step_sd, (*last.shape[:-1], days)).cumsum(axis=-1)

    def _noise(self) -> noise.LogNormal:
        return noise.LogNormal(np.sqrt(_log_variance(self.observed)))


def _read_deaths(deaths: pd.Series, start: pd.Timestamp) -> pd.Series:
    if not isinstance(deaths, pd.Series) or pd.api.types.is_numeric_dtype(deaths.index):
        raise SpecificationError(
            "deaths must be a pandas Series indexed by date, such as "
            "table.set_index('date')['deaths']."
        )
    try:
        dates = pd.to_datetime(deaths.index, format="ISO8601").tz_localize(None).normalize()
        series = pd.Series(deaths.to_numpy(float), dates).dropna().sort_index()
    except (TypeError, ValueError) as error:
        raise SpecificationError(
            f"deaths must be numbers indexed by dates such as 2020-03-23: {error}"
        ) from error
    if series.empty or series.index.hasnans:
        raise SpecificationError("deaths must hold at least one count, and every count a date.")
    days = (series.index - start).days
    for bad, cause in (
        (series.index.duplicated(), "appears twice. Give one count a day"),
        (~np.isfinite(series) | (series < 0), "has a negative or infinite count. Set it to NaN"),
        (days < 1, f"is not after start={start.date()}. Drop it, or move start back"),
        (days > _MOST_DAYS, f"is over {_MOST_DAYS} days after start={start.date()}. Set start="),
    ):
        if bad.any():
            raise SpecificationError(f"deaths: {series.index[bad][0].date()} {cause}.")
    return series


def _find(fit: xr.DataTree, submodel: str, parameter: str) -> np.ndarray:
    for key in (f"{submodel}::{parameter}", parameter):
        if key in fit["posterior"]:
            return fit["posterior"][key].to_numpy()
    raise SpecificationError(
        f"The fit has neither '{submodel}::{parameter}' nor {parameter!r}. Pass the sub-model's "
        "name as name=, and share parameters under their own names."
    )
