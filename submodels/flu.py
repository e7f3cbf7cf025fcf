"""Influenza: A/H1N1 in English intensive care in 2010-11, and a toy model with an integer link.

Both follow Goudie, Presanis, Lunn, De Angelis and Wernisch (2019), doi:10.1214/18-BA1104.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import melding

from ._icu_coordinates import CENSUS_DAYS, DAYS, N_WEEKS
from ._icu_occupancy import occupancy
from ._icu_walk import STEP_SD_RANGE, log_rate_walk
from ._real_binomial import real_binomial
from ._tables import check_at_most, read_counts, with_plain_headers

AGES = ("child", "adult")
WEEKS = range(1, N_WEEKS + 1)

_ALPHA_MEAN, _BETA_MEAN = 2.7058, -0.4696
_IS_CHILD = np.array([1.0, 0.0])
_TYPICAL_EXIT_RATE = np.exp(-_ALPHA_MEAN - _BETA_MEAN * _IS_CHILD)
# Which week's swabs apply to each day: the first week's cover a fortnight, the last week's one day.
_SWAB_WEEK = (np.maximum(1, (DAYS[:, None] - 1) // 7) == np.array(WEEKS)).astype(float)


def icu(table: pd.DataFrame) -> melding.Submodel:
    """The sub-model ``"icu"``, which shares ``admissions`` by age. See `icu_model`."""
    return melding.Submodel.from_pymc("icu", icu_model(table), shared=["admissions"])


def severity() -> melding.Submodel:
    """The sub-model ``"severity"``, which shares ``admissions`` by age. See `severity_model`."""
    return melding.Submodel.from_pymc("severity", severity_model(), shared=["admissions"])


def toy(stratified: bool = False) -> list[melding.Submodel]:
    """The sub-models ``"hospital"`` and ``"survey"``, which share ``n``. See `toy_models`."""
    return [
        melding.Submodel.from_pymc(name, model, shared=["n"])
        for name, model in toy_models(stratified).items()
    ]


def icu_model(table: pd.DataFrame) -> pm.Model:
    """Confirmed ICU admissions, from weekly counts of suspected patients and from swab results.

    ``table`` has a row for each ``week`` (1 to 11) and ``age`` (child, adult), with the columns
    ``in_icu``, ``swabs_positive`` and ``swabs_tested``. Week w is counted on day 7 w + 1.

    Suspected patients arrive at a daily rate whose log, ``log_rate``, is a random walk with step sd
    ``gamma``. Adults leave at the rate exp(-alpha) and children at exp(-alpha - beta). The share of
    them with A/H1N1 is uniform between the swabs' ``positivity`` and 1; ``excess`` is its place in
    that range. ``admissions`` totals the arrivals with A/H1N1.
    """
    in_icu, positive, tested = _read_weekly(table)
    by_week = ("age", "week")
    with pm.Model(coords={"age": AGES, "week": WEEKS, "day": DAYS}) as model:
        gamma = pm.Uniform("gamma", *STEP_SD_RANGE, dims="age")
        alpha = pm.Normal("alpha", _ALPHA_MEAN, 0.0788)
        beta = pm.Normal("beta", _BETA_MEAN, 0.2048)
        exit_rate = pt.exp(-alpha - beta * _IS_CHILD)
        log_rate = log_rate_walk(
            "log_rate",
            gamma,
            exit_rate,
            in_icu=in_icu,
            typical_exit_rate=_TYPICAL_EXIT_RATE,
            dims=("age", "day"),
        )
        pm.Poisson("in_icu", occupancy(log_rate, exit_rate), observed=in_icu, dims=by_week)

        positivity = pm.Uniform("positivity", 0, 1, dims=by_week)
        pm.Binomial("swabs_positive", tested, positivity, observed=positive, dims=by_week)
        excess = pm.Uniform("excess", 0, 1, dims=by_week)
        confirmed = (positivity + excess * (1 - positivity)) * (pt.exp(log_rate) @ _SWAB_WEEK)
        pm.Deterministic("admissions", confirmed.sum(axis=-1), dims="age")
    return model


def severity_model() -> pm.Model:
    """A prior only: ``admissions`` are the ``true_admissions`` found with chance ``detection``."""
    with pm.Model(coords={"age": AGES}) as model:
        detection = pm.Beta("detection", 6, 4)
        true_admissions = pm.LogNormal("true_admissions", [4.93, 7.71], [0.17, 0.23], dims="age")
        real_binomial("admissions", true_admissions, detection, dims="age")
    return model


def toy_models(stratified: bool = False) -> dict[str, pm.Model]:
    """Two views of ``n``, the number ill: 100 are in hospital, and a survey finds 40 in 500.

    With ``stratified``, the hospital's ``n`` is the sum of two strata. The answer is the same.
    """
    with pm.Model() as hospital:
        if stratified:
            n = pm.Deterministic("n", pm.Poisson("n1", 400) + pm.Poisson("n2", 600))
        else:
            n = pm.Poisson("n", 1000)
        pm.Binomial("in_hospital", n, pm.Beta("p", 1, 9), observed=100)
    with pm.Model() as survey:
        q = pm.Beta("q", 2, 18)
        pm.Binomial("ill_in_survey", 500, q, observed=40)
        pm.Binomial("n", 12_000, q)
    return {"hospital": hospital, "survey": survey}


def simulate(seed: int | np.random.Generator | None = None) -> pd.DataFrame:
    """Simulate a table for `icu`: one winter wave, of a size that `severity` finds plausible."""
    rng = np.random.default_rng(seed)
    wave = np.exp(-(((DAYS - 20) / 14) ** 2) / 2) + 0.04
    rate = wave * np.exp(rng.normal(0, 0.1, (len(AGES), DAYS.size)))
    positivity = 0.4 * np.exp(-(((CENSUS_DAYS - 15) / 20) ** 2) / 2) + 0.005
    confirmed = np.sum(rate @ _SWAB_WEEK * rng.uniform(positivity, 1, (len(AGES), N_WEEKS)), axis=1)
    rate *= (np.array([95, 1300]) / confirmed)[:, None]
    tested = rng.poisson(np.outer([1200, 3500], positivity * 2 + 0.2))
    present = occupancy(np.log(rate), _TYPICAL_EXIT_RATE).eval(mode="FAST_COMPILE")
    return pd.DataFrame(
        {
            "week": np.tile(WEEKS, len(AGES)),
            "day": np.tile(CENSUS_DAYS, len(AGES)),
            "age": np.repeat(AGES, N_WEEKS),
            "in_icu": rng.poisson(present).ravel(),
            "swabs_positive": rng.binomial(tested, positivity).ravel(),
            "swabs_tested": tested.ravel(),
        }
    )


def _read_weekly(table: pd.DataFrame) -> list[np.ndarray]:
    what = "The table of sub-model 'icu'"
    columns = ["in_icu", "swabs_positive", "swabs_tested"]
    day = ["day"] if "day" in with_plain_headers(table, what) else []
    weekly = read_counts(table, what, {"age": AGES, "week": WEEKS}, columns + day)
    check_at_most(weekly, what, "swabs_positive", "swabs_tested")
    if day and np.any(weekly["day"] != np.tile(CENSUS_DAYS, len(AGES))):
        raise melding.SpecificationError(
            f"{what} has a 'day' that is not 7 * week + 1. The model counts patients on days "
            "8, 15, ..., 78: correct that column, or drop it."
        )
    return [weekly[column].to_numpy().reshape(len(AGES), N_WEEKS) for column in columns]
