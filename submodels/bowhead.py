"""Bowhead whales: a deterministic model with priors on both its inputs and its output.

This is the Bayesian melding example of Poole and Raftery (2000), as set up by Carvalho et al.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

import melding

from ._kernel import apply_kernel, compiled
from ._tables import read_counts

FIRST_YEAR, CENSUS_YEAR = 1848, 1993
_TREND_YEARS = 15
_SMALLEST_P0 = 6400.0


def dynamics(catches: pd.DataFrame) -> melding.Submodel:
    """The sub-model ``"dynamics"``, which shares ``p1993``. See `dynamics_model`."""
    return melding.Submodel.from_pymc(
        "dynamics",
        dynamics_model(catches),
        shared=["p1993"],
        prior_potentials=["survives"],
        support={"p1993": (0, np.inf)},
    )


def census() -> melding.Submodel:
    """The sub-model ``"census"``, which shares ``p1993``. See `census_model`."""
    return melding.Submodel.from_pymc("census", census_model(), shared=["p1993"])


def dynamics_model(catches: pd.DataFrame) -> pm.Model:
    """The stock in 1993, ``p1993``, from its size ``p0`` in 1848 and its yield rate ``msyr``.

    ``catches`` has the ``kills`` in each ``year`` from 1848 to 1992 or later. The Potential
    ``survives`` restricts the prior to stocks that last until 1993. The Potential ``trend`` is the
    likelihood of the growth seen from 1978 to 1993.
    """
    kills = _read(catches)

    def p0_bounds(size: Any, msyr: TensorVariable, *rng: Any) -> tuple:
        return apply_kernel(_smallest_viable_p0, [msyr], kills)[..., 0], None

    with pm.Model() as model:
        msyr = pm.Gamma("msyr", 8.2, 372.7)
        # The prior of p0 is free of msyr, but its transform is not. The posterior is a thin curved
        # ridge along the edge of extinction; the log of the distance from that edge is easy.
        p0 = pm.CustomDist(
            "p0",
            msyr,
            dist=lambda msyr, size: _SMALLEST_P0 + _p0_excess(size),
            # Left to derive this, PyMC would inline `dist` and hand the transform other inputs.
            logp=lambda p0, msyr: pm.logp(_p0_excess(), p0 - _SMALLEST_P0),
            support_point=lambda rv, size, msyr: p0_bounds(size, msyr)[0] + 200,
            default_transform=pm.distributions.transforms.Interval(bounds_fn=p0_bounds),
        )
        stock = apply_kernel(_project, [p0, msyr], kills, n_values=2)
        p1993 = pm.Deterministic("p1993", stock[1])
        pm.Potential("survives", pt.switch(p1993 > 0, 0.0, -np.inf))
        growth = pt.log(p1993 / stock[0]) / _TREND_YEARS
        trend = pm.logp(pm.StudentT.dist(8), (growth - 0.0302) / 0.0069) - growth
        pm.Potential("trend", pt.switch(p1993 > 0, trend, -np.inf))
    return model


def census_model() -> pm.Model:
    """A direct prior on ``p1993``, and that year's census."""
    with pm.Model() as model:
        pm.Normal("counted", pm.Normal("p1993", 7800, 1300), 626, observed=8293)
    return model


def simulate(seed: int | np.random.Generator | None = None) -> pd.DataFrame:
    """Simulate ``catches``: a boom that fades by 1914, then a small hunt."""
    years = np.arange(FIRST_YEAR, CENSUS_YEAR)
    expected = 25 + (years < 1914) * (120 + 1000 * np.exp(-(years - FIRST_YEAR) / 11))
    rng = np.random.default_rng(seed)
    kills = rng.poisson(expected * rng.gamma(4, 1 / 4, years.size))
    return pd.DataFrame({"year": years, "kills": kills})


def _p0_excess(size: Any = None) -> TensorVariable:
    return pm.Gamma.dist(2.8085, 0.0002886, size=size)


@compiled
def _stocks(p0: float, msyr: float, kills: np.ndarray) -> tuple:
    """The stocks in 1978 and 1993, each with its slopes in p0 and msyr. Extinct, they are 0."""
    stock, by_p0, by_msyr, per_p0 = p0, 1.0, 0.0, 1 / p0
    earlier = extinct = (0.0, 0.0, 0.0)
    for year in range(len(kills)):
        share = stock * per_p0
        surplus = 1.5 * stock * (1 - share * share)
        by_stock = 1 + 1.5 * msyr * (1 - 3 * share * share)
        by_p0 = by_stock * by_p0 + 3 * msyr * share * share * share
        by_msyr = by_stock * by_msyr + surplus
        stock += msyr * surplus - kills[year]
        if not stock > 0:
            return earlier, extinct
        if year == len(kills) - 1 - _TREND_YEARS:
            earlier = stock, by_p0, by_msyr
    return earlier, (stock, by_p0, by_msyr)


@compiled
def _project(
    parameters: np.ndarray, kills: np.ndarray, stocks: np.ndarray, jacobians: np.ndarray
) -> None:
    for row in range(len(parameters)):
        for when, stock in enumerate(_stocks(parameters[row, 0], parameters[row, 1], kills)):
            stocks[row, when] = stock[0]
            if jacobians.size:
                jacobians[row, when, 0], jacobians[row, when, 1] = stock[1], stock[2]


@compiled
def _smallest_viable_p0(
    parameters: np.ndarray, kills: np.ndarray, p0: np.ndarray, jacobians: np.ndarray
) -> None:
    """Bisect for the edge of extinction. The stock rises with p0 wherever msyr < 1/3."""
    for row in range(len(parameters)):
        msyr, low, high = parameters[row, 0], float(_SMALLEST_P0), _SMALLEST_P0 + kills.sum()
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (low, middle) if _stocks(middle, msyr, kills)[1][0] else (middle, high)
        p0[row, 0] = high
        if jacobians.size and low > _SMALLEST_P0:
            _, by_p0, by_msyr = _stocks(high, msyr, kills)[1]
            jacobians[row, 0, 0] = -by_msyr / by_p0


def _read(catches: pd.DataFrame) -> np.ndarray:
    what = "The table of sub-model 'dynamics'"
    table = read_counts(catches, what, {"year": None}, ["kills"])
    years = table.index.get_level_values("year")
    if years[0] != FIRST_YEAR or years[-1] < CENSUS_YEAR - 1:
        raise melding.SpecificationError(
            f"{what} runs from {years[0]} to {years[-1]}. It must start in {FIRST_YEAR} and "
            f"reach {CENSUS_YEAR - 1}; give years without a hunt as 0."
        )
    return table["kills"].to_numpy(float)[: CENSUS_YEAR - FIRST_YEAR]
