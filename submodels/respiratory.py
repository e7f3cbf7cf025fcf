"""Respiratory failure in intensive care: a survival model whose event times are uncertain.

The chain is that of Manderson and Goudie (2023), doi:10.1214/22-BA1327:

    oxygen -(time, event)- survival -(slopes, breakpoint)- fluid

``patients`` has a row for each ``patient``, with the ``stay`` in days and any numeric covariates.
``readings`` has ``patient``, ``day`` and the P/F ``ratio`` in mmHg. ``balances`` has ``patient``,
``day`` and the cumulative fluid ``balance`` in litres.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.interpolate import BSpline

import melding
from melding import SpecificationError

from ._tables import with_plain_headers

THRESHOLD = 300.0  # of the P/F ratio, at which failure begins
STEP_SD = 45.0  # between neighbouring spline coefficients
OXYGEN, FLUID = ["time", "event"], ["early_slope", "late_slope", "breakpoint"]

_KNOTS = np.r_[0, 0, 0, np.linspace(0, 1, 9), 1, 1, 1]
_STEPS = len(_KNOTS) - 5
_GRID = np.linspace(0, 1, 33)  # the curve is taken as straight between these shares of the stay


def chain(
    patients: pd.DataFrame, readings: pd.DataFrame, balances: pd.DataFrame, event_rate: float = 0.2
) -> list[melding.Submodel]:
    """The sub-models ``"oxygen"``, ``"survival"`` and ``"fluid"``, each plated by patient."""
    build = melding.Submodel.from_pymc
    support = {"time": (0, None), "event": (0, 1)}
    return [
        build("oxygen", oxygen_model(patients, readings), OXYGEN, support=support, plate="patient"),
        build("survival", survival_model(patients, event_rate), OXYGEN + FLUID, plate="patient"),
        build("fluid", fluid_model(patients, balances), FLUID, plate="patient"),
    ]


def oxygen_model(patients: pd.DataFrame, readings: pd.DataFrame) -> pm.Model:
    """A spline that starts above 300. ``time`` is when it first falls to that, or else the stay."""
    stay = _patients(patients)["stay"]
    who, share, ratio = _series(readings, "The readings", "ratio", stay)
    with pm.Model(coords={"patient": stay.index, "step": range(_STEPS)}) as model:
        margin = pm.LogNormal("margin", np.log(100), 0.6, dims="patient")
        steps = pm.Normal("steps", 0, STEP_SD, dims=("patient", "step"))
        noise = pm.LogNormal("noise", np.log(30), 0.3, dims="patient")
        curve = THRESHOLD + margin[who] + (steps[who] * _basis(share)).sum(axis=1)
        pm.StudentT("ratio", nu=5, mu=curve, sigma=noise[who], observed=ratio)
        heights = margin[:, None] + steps @ _basis(_GRID).T
        falls = heights[:, 1:] <= 0
        cells = pt.switch(falls, heights[:, :-1] / pt.abs(heights[:, :-1] - heights[:, 1:]), 0)
        first = falls & (heights[:, :-1] > 0)
        crossing = pt.switch(first, _GRID[:-1] + cells * _GRID[1], 1.0).min(axis=1)
        pm.Deterministic("time", crossing * stay.to_numpy(), dims="patient")
        pm.Deterministic("event", (crossing < 1).astype("int64"), dims="patient")
    return model


def fluid_model(patients: pd.DataFrame, balances: pd.DataFrame) -> pm.Model:
    """Two straight lines that meet at ``breakpoint``, a share of the stay."""
    stay = _patients(patients)["stay"]
    who, share, balance = _series(balances, "The balances", "balance", stay)
    with pm.Model(coords={"patient": stay.index}) as model:
        early, late, bend = _fluid_priors()
        # The level at mid-stay, near the breakpoint, hardly trades off against the slopes.
        level = pm.Normal("level", 0, 100, dims="patient")
        noise = pm.LogNormal("noise", np.log(2), 0.3, dims="patient")
        gap = (share - bend[who]) * stay.to_numpy()[who]
        middle = (0.5 - bend) * stay.to_numpy()
        offset = level - middle * pt.switch(middle < 0, early, late)
        line = offset[who] + gap * pt.switch(gap < 0, early[who], late[who])
        pm.Normal("balance", line, noise[who], observed=balance)
    return model


def survival_model(
    patients: pd.DataFrame, event_rate: float = 0.2, known: Any | None = None
) -> pm.Model:
    """The hazard is ``shape * t**(shape - 1) * exp(baseline + effects·w + association * slope)``.

    ``event_rate``, a crude rate per day, centres the prior of ``baseline``. Covariates enter as
    given, so standardise them. ``known`` maps the five shared names to values, taken as data.
    """
    table = _patients(patients)
    stay, covariates = table["stay"].to_numpy(), table.drop(columns="stay")
    if not 0 < event_rate < np.inf:
        raise SpecificationError(f"event_rate is {event_rate!r}. Give a positive rate per day.")
    with pm.Model(coords={"patient": table.index, "covariate": covariates.columns}) as model:
        shape = pm.Gamma("shape", 9.05, 8.72)
        association = pm.SkewNormal("association", mu=0, sigma=0.5, alpha=-2)
        risk = pm.Normal("baseline", np.log(event_rate), 0.5) + np.zeros(len(stay))
        if len(covariates.columns):
            effects = pm.SkewNormal("effects", mu=0, sigma=0.5, alpha=-1, dims="covariate")
            risk += (effects * covariates.to_numpy()).sum(axis=1)
        early, late, bend = (
            _fluid_priors() if known is None else [np.asarray(known[name]) for name in FLUID]
        )
        time = pm.CustomDist(
            "time",
            *(shape, risk + association * early, risk + association * late, bend * stay, stay),
            logp=_log_density,
            random=_draw_time,
            support_point=lambda rv, size, *parameters: parameters[-1] / 4,
            default_transform=pm.distributions.transforms.log,
            observed=None if known is None else np.asarray(known["time"]),
            dims="patient",
        )
        if known is None:
            pm.Bernoulli("event", pt.cast(_is_event(time, stay), "float64"), dims="patient")
    return model


def simulate(
    count: int = 37, seed: int | np.random.Generator | None = None
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Simulated ``patients``, ``readings`` and ``balances``, with an association of -0.2."""
    rng = np.random.default_rng(seed)
    stay, age = rng.integers(4, 15, count).astype(float), rng.standard_normal(count)
    slopes, bend = rng.gamma(1.53, 1 / 0.24, (2, count)), rng.beta(5, 5, count) * stay
    early, late = np.log(0.35) - 0.3 * age - 0.2 * slopes
    time = _draw_time(1.1, early, late, bend, stay, rng, (count,))
    readings, balances = [], []
    for number in range(count):
        # Of many curves from the prior, the one that crosses nearest this patient's time.
        margin, steps = rng.lognormal(np.log(100), 0.6, 400), rng.normal(0, STEP_SD, (400, _STEPS))
        falls = margin[:, None] + steps @ _basis(_GRID).T <= 0
        crossing = np.where(falls, _GRID, 1.0).min(axis=1)
        best = np.abs(crossing - time[number] / stay[number]).argmin()
        share = np.sort(rng.random(20))
        ratio = THRESHOLD + margin[best] + _basis(share) @ steps[best] + 30 * rng.standard_t(5, 20)
        readings.append(pd.DataFrame({"day": share * stay[number], "ratio": ratio}))
        day = np.arange(stay[number] + 1)
        rises = np.minimum(day, bend[number]), np.maximum(day - bend[number], 0)
        balance = slopes[:, number] @ rises + rng.normal(0, 2, len(day))
        balances.append(pd.DataFrame({"day": day, "balance": balance}))
    labels = [f"p{number + 1:02}" for number in range(count)]
    first, second = (
        pd.concat(parts, keys=labels, names=["patient"]).reset_index(0).reset_index(drop=True)
        for parts in (readings, balances)
    )
    return pd.DataFrame({"patient": labels, "stay": stay, "age": age}), first, second


def _basis(share: np.ndarray) -> np.ndarray:
    """What each step of the coefficients' random walk adds to the curve."""
    splines = BSpline.design_matrix(share, _KNOTS, 3).toarray()
    return splines[:, :0:-1].cumsum(axis=1)[:, ::-1].copy()


def _fluid_priors() -> list[Any]:
    slopes = [pm.Gamma(name, 1.53, 0.24, dims="patient") for name in FLUID[:2]]
    return [*slopes, pm.Beta("breakpoint", 5, 5, dims="patient")]


def _is_event(time: Any, stay: Any) -> Any:
    return time < stay * (1 - 1e-12)  # a censored time may come back from its logarithm rounded


def _log_density(time: Any, shape: Any, early: Any, late: Any, bend: Any, stay: Any) -> Any:
    """A density before the stay ends, and an atom there. ``early`` and ``late`` are log rates."""
    log_time = pt.log(time)
    whole, first = pt.exp(shape * log_time), pt.exp(shape * pt.log(pt.minimum(time, bend)))
    log_hazard = pt.log(shape) + (shape - 1) * log_time + pt.switch(time < bend, early, late)
    exposure = pt.exp(early) * first + pt.exp(late) * (whole - first)
    beyond = pt.switch(time > stay * (1 + 1e-12), -np.inf, 0.0)
    return _is_event(time, stay) * log_hazard - exposure + beyond


def _draw_time(
    shape: Any, early: Any, late: Any, bend: Any, stay: Any, rng: np.random.Generator, size: Any
) -> np.ndarray:
    exposure = rng.standard_exponential(np.shape(early) if size is None else size)
    with np.errstate(all="ignore"):
        at_bend = np.exp(early) * bend**shape
        after = bend**shape + (exposure - at_bend) * np.exp(-late)
        time = np.where(exposure < at_bend, exposure * np.exp(-early), after) ** (1 / shape)
    return np.fmin(time, stay).clip(1e-100)


def _numbers(table: pd.DataFrame, what: str, needed: list[str], rest: bool) -> pd.DataFrame:
    """Indexed by patient, with the ``needed`` columns, and the ``rest`` too if asked."""
    table = with_plain_headers(table, what)
    for column in ("patient", *needed):
        if list(table.columns).count(column) != 1:
            raise SpecificationError(
                f"{what} need one column named {column!r}, and have {list(table.columns)}."
            )
    table = table.set_index("patient")
    values = (table if rest else table[needed]).apply(pd.to_numeric, errors="coerce").astype(float)
    if values.empty:
        raise SpecificationError(f"{what} have no rows.")
    for row, column in np.argwhere(~np.isfinite(values.to_numpy())):
        raise SpecificationError(
            f"{what}: {values.columns[column]!r} of patient {values.index[row]!r} is missing or "
            "not a number. Mend it, or leave it out."
        )
    return values


def _patients(patients: pd.DataFrame) -> pd.DataFrame:
    table = _numbers(patients, "The patients", ["stay"], rest=True)
    for label in table.index[table.index.duplicated() | (table["stay"] <= 0)]:
        raise SpecificationError(f"The patients: {label!r} needs one row, with a positive stay.")
    return table


def _series(table: pd.DataFrame, what: str, column: str, stay: pd.Series) -> tuple[Any, Any, Any]:
    """For each row, the patient's position, the share of the stay gone by, and the value."""
    table = _numbers(table, what, ["day", column], rest=False)
    who = stay.index.get_indexer(table.index)
    share = table["day"].to_numpy() / stay.to_numpy()[who]
    for label in table.index[(who < 0) | (share < 0) | (share > 1)]:
        raise SpecificationError(
            f"{what}: {label!r} is not among the patients, or has a day outside the stay. Count "
            "days from admission, and use the same labels in every table."
        )
    return who, share, table[column].to_numpy()
