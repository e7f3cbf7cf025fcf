"""Little owls: an integrated population model, as a chain of three sub-models or as one model.

The model is that of Abadi et al. (2010), and the chain that of Manderson and Goudie (2023),
doi:10.1214/22-BA1327. Logarithmic pooling of the chain with weights 1/2 gives the joint model.

``yearly`` has a row for each ``year``, with the ``count`` of females, ``breeding_females`` and
``fledglings``. ``m_array`` has a row for each ``sex`` (female, male), ``age`` (juvenile, adult) and
``release_year`` (every year but the last). Its columns ``year_2``, ``year_3``, ... count the owls
first seen again in that year, and ``never`` the rest.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import expit

import melding

from ._kernel import apply_kernel
from ._owl_counts import counts_log_mass
from ._owl_population import FIRST_YEAR_MASS, draw_counts, draw_population, population_log_mass
from ._tables import read_counts, with_plain_headers

SEXES = ("female", "male")
AGES = ("juvenile", "adult")
MAX_YEARS = 100
MAX_FIRST_COUNT, MAX_COUNT = 200, 1000

_SURVIVAL = ["survival_intercept", "survival_adult"]
_SHARED = {"recapture": _SURVIVAL, "counts": [*_SURVIVAL, "fecundity"], "nests": ["fecundity"]}


def chain(
    yearly: pd.DataFrame, m_array: pd.DataFrame, latent_counts: bool = False
) -> list[melding.Submodel]:
    """The sub-models ``"recapture"``, ``"counts"`` and ``"nests"``. See `chain_models`."""
    return [
        melding.Submodel.from_pymc(name, model, shared=_SHARED[name])
        for name, model in chain_models(yearly, m_array, latent_counts).items()
    ]


def chain_models(
    yearly: pd.DataFrame, m_array: pd.DataFrame, latent_counts: bool = False
) -> dict[str, pm.Model]:
    """The chain's three PyMC models, by name.

    ``counts`` shares ``survival_intercept`` and ``survival_adult`` with ``recapture``, and
    ``fecundity`` with ``nests``. The true population is summed out, unless ``latent_counts`` makes
    it the integer variable ``population``.
    """
    yearly, m_array = _read(yearly, m_array)
    with pm.Model() as recapture:
        _add_recaptures(m_array, *_survival_priors())
    with pm.Model() as counts:
        (intercept, adult), fecundity = _survival_priors(), _fecundity_prior()
        _add_counts(yearly, intercept, adult, fecundity, latent_counts)
    with pm.Model() as nests:
        _add_nests(yearly, _fecundity_prior())
    return {"recapture": recapture, "counts": counts, "nests": nests}


def joint_model(
    yearly: pd.DataFrame, m_array: pd.DataFrame, latent_counts: bool = False
) -> pm.Model:
    """All three sources of data in one model, with the variables of `chain_models`."""
    yearly, m_array = _read(yearly, m_array)
    with pm.Model() as model:
        (intercept, adult), fecundity = _survival_priors(), _fecundity_prior()
        _add_recaptures(m_array, intercept, adult)
        _add_counts(yearly, intercept, adult, fecundity, latent_counts)
        _add_nests(yearly, fecundity)
    return model


def simulate(
    seed: int | np.random.Generator | None = None, n_years: int = 26
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate ``yearly`` and ``m_array``, given that 3 to 60 females are alive in every year."""
    _check_years("A simulation", n_years)
    rng = np.random.default_rng(seed)
    years, fecundity, immigration = np.arange(1, n_years + 1), 2.3, 0.3
    survival = expit(-2.8 + np.add.outer([0, 0.4], [0, 3.3]))
    recruitment = fecundity * survival[0, 0] / 2 + immigration
    population = np.zeros(1)
    while population.min() < 3 or population.max() > 60:
        population = draw_population(recruitment, survival[0, 1], years, rng)
    breeding = rng.poisson(population)
    yearly = pd.DataFrame(
        {
            "year": years,
            "count": rng.poisson(population),
            "breeding_females": breeding,
            "fledglings": rng.poisson(breeding * fecundity),
        }
    )

    recapture = expit(rng.normal(0, 0.5, years.size - 1) + np.array([[0], [0.3]]))
    alive = np.zeros((len(SEXES), len(AGES), years.size - 1), int)
    released = rng.poisson(np.array([[13], [3]]), alive.shape)
    seen = np.zeros((*alive.shape, years.size), int)
    for year in range(years.size - 1):
        alive = rng.binomial(alive, survival[:, 1, None, None])
        alive[..., year] = rng.binomial(released[..., year], survival)
        seen[..., year] = rng.binomial(alive, recapture[:, year, None, None])
        alive -= seen[..., year]
    seen[..., -1] = released - seen.sum(axis=-1)
    rows = pd.MultiIndex.from_product(
        [SEXES, AGES, years[:-1]], names=["sex", "age", "release_year"]
    )
    return yearly, pd.DataFrame(seen.reshape(-1, years.size), rows, _fates(years)).reset_index()


def _survival_priors() -> list[TensorVariable]:
    return [pm.Normal(name, 0, 2) for name in _SURVIVAL]


def _fecundity_prior() -> TensorVariable:
    return pm.Uniform("fecundity", 0, 10)


def _add_nests(yearly: pd.DataFrame, fecundity: TensorVariable) -> None:
    # The last year's young would join the population after the last count.
    nests = yearly.iloc[:-1].query("breeding_females > 0")
    expected = nests["breeding_females"].to_numpy() * fecundity
    pm.Poisson("fledglings", expected, observed=nests["fledglings"].to_numpy())


def _add_counts(
    yearly: pd.DataFrame,
    intercept: TensorVariable,
    adult: TensorVariable,
    fecundity: TensorVariable,
    latent_counts: bool,
) -> None:
    years, count = yearly.index.get_level_values("year").to_numpy(), yearly["count"].to_numpy()
    pm.modelcontext(None).add_coord("year", years)
    immigration = pt.exp(pm.Normal("log_immigration", 0, 2))
    recruitment = fecundity * pt.sigmoid(intercept) / 2 + immigration
    parameters = recruitment, pt.sigmoid(intercept + adult), years
    options = {"signature": "(),(),(year)->(year)", "dtype": "int64", "dims": "year"}
    if not latent_counts:
        logp = _log_mass(counts_log_mass, slow=True)
        pm.CustomDist(
            "count", *parameters, logp=logp, random=draw_counts, observed=count, **options
        )
        return
    start = np.maximum(count, 1)
    start[0] = np.clip(start[0], *np.flatnonzero(FIRST_YEAR_MASS)[[0, -1]])
    population = pm.CustomDist(
        "population",
        *parameters,
        logp=_log_mass(population_log_mass),
        random=draw_population,
        support_point=lambda *_: pt.as_tensor(start),
        **options,
    )
    pm.Poisson("count", population, observed=count, dims="year")


def _log_mass(kernel: Any, slow: bool = False) -> Any:
    def logp(value: Any, recruitment: Any, survival: Any, years: Any) -> TensorVariable:
        return apply_kernel(kernel, [recruitment, survival], value, slow=slow)[..., 0]

    return logp


def _add_recaptures(
    m_array: pd.DataFrame, intercept: TensorVariable, adult: TensorVariable
) -> None:
    release_years = m_array.index.unique("release_year").to_numpy()
    fates = m_array.to_numpy().reshape(len(SEXES), len(AGES), release_years.size, -1)
    pm.modelcontext(None).add_coord("recapture_year", release_years + 1)
    first_or_second = np.array([0.0, 1.0])
    is_male = first_or_second[:, None]
    survival = intercept + adult * first_or_second + pm.Normal("survival_male", 0, 2) * is_male
    by_year = pm.Normal("recapture_intercept", 0, 2, dims="recapture_year")
    recapture = by_year + pm.Normal("recapture_male", 0, 2) * is_male
    after = np.triu(np.ones((release_years.size,) * 2))

    def log_factors(survival: TensorVariable, recapture: TensorVariable) -> tuple:
        """Split the log chance of a first recapture into a term for its row and for its column."""
        log_survival = -pt.softplus(-survival)
        log_missed = -pt.softplus(recapture)
        unseen_so_far = (log_survival[:, 1:] + log_missed) @ np.triu(after, 1)
        rows = log_survival[:, :, None] - unseen_so_far[:, None, :]
        return rows, unseen_so_far + log_missed + recapture

    def dist(survival: TensorVariable, recapture: TensorVariable, size: Any) -> TensorVariable:
        rows, columns = log_factors(survival, recapture)
        seen = pt.exp(rows[..., None] + columns[:, None, None, :]) * after
        chances = pt.concatenate([seen, 1 - seen.sum(axis=-1, keepdims=True)], axis=-1)
        return pm.Multinomial.dist(fates.sum(axis=-1), chances)

    def logp(value: TensorVariable, survival: TensorVariable, recapture: TensorVariable) -> Any:
        # The multinomial's log mass, from the table's margins: no table of chances is formed.
        rows, columns = log_factors(survival, recapture)
        seen, never = value[..., :-1], value[..., -1]
        ever = pt.exp(rows) * (pt.exp(columns) @ after.T)[:, None, :]
        log_ways = pt.gammaln(value.sum(axis=-1) + 1).sum() - pt.gammaln(value + 1).sum()
        by_row = seen.sum(axis=-1) * rows + never * pt.log1p(-ever)
        return log_ways + by_row.sum() + pt.sum(seen.sum(axis=(1, 2)) * columns)

    signature = "(sex,age),(sex,year)->(sex,age,year,fate)"
    pm.CustomDist(
        "m_array", survival, recapture, dist=dist, logp=logp, signature=signature, observed=fates
    )


def _fates(years: Any) -> list[str]:
    return [f"year_{year}" for year in years[1:]] + ["never"]


def _check_years(what: str, count: int) -> None:
    if not 2 <= count <= MAX_YEARS:
        raise melding.SpecificationError(f"{what} needs 2 to {MAX_YEARS} years, not {count}.")


def _read(yearly: pd.DataFrame, m_array: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    what = "The owls' yearly table"
    yearly = read_counts(yearly, what, {"year": None}, ["count", "breeding_females", "fledglings"])
    years = yearly.index.get_level_values("year")
    _check_years(what, len(years))
    if yearly["count"].max() > MAX_COUNT or yearly["count"].iloc[0] > MAX_FIRST_COUNT:
        raise melding.SpecificationError(
            f"{what} has counts too large for this model, whose prior allows 150 females in the "
            f"first year. The limit is {MAX_FIRST_COUNT} in that year and {MAX_COUNT} in any other."
        )
    if len(orphans := yearly.query("breeding_females == 0 and fledglings > 0")):
        raise melding.SpecificationError(
            f"{what} has fledglings but no breeding_females in year {orphans.index[0][0]}. "
            "Correct one of the two."
        )

    what = "The owls' m-array"
    keys = {"sex": SEXES, "age": AGES, "release_year": range(years[0], years[-1])}
    headers = with_plain_headers(m_array, what).columns
    if extra := [h for h in headers if h.startswith("year_") and h not in _fates(years)]:
        raise melding.SpecificationError(
            f"{what} has a column {extra[0]!r}, but the yearly table allows recaptures in years "
            f"{years[1]} to {years[-1]} only. Make the two tables cover the same years."
        )
    m_array = read_counts(m_array, what, keys, _fates(years))
    released = m_array.index.get_level_values("release_year").to_numpy()
    early = (m_array.to_numpy()[:, :-1] > 0) & (years[1:].to_numpy() <= released[:, None])
    if early.any():
        row, column = np.argwhere(early)[0]
        sex, age, year = m_array.index[row]
        raise melding.SpecificationError(
            f"{what} has {age} {sex}s released in year {year} and recaptured in "
            f"{m_array.columns[column]}, which is not later. Check that its columns are aligned."
        )
    return yearly, m_array
