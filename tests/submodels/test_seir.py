import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from melding import SpecificationError
from melding.fitters import IterativeEnKF, fit
from submodels import seir

DISEASE = {
    "latent_period": 4.5,
    "infectious_period": 2.5,
    "log_initial": -17,
    "fatality_ratio": 0.0075,
}
DATES = pd.date_range("2020-03-10", "2020-04-30")


def course(lockdown, days=101):
    return np.where(np.arange(days) < lockdown, 3.2, 0.8)


def as_fit(parameters, draws=1):
    dims = ["chain", "draw", "day"]
    posterior = {
        name: (dims[: 2 + np.ndim(value)], np.broadcast_to(value, (1, draws, *np.shape(value))))
        for name, value in parameters.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(posterior)})


@pytest.fixture
def uk_deaths(shared):
    table = pd.read_csv(shared / "data/uk_covid/uk_deaths_spring2020_all_settings.csv")
    return table.set_index("date")["deaths_adjusted"]


def test_the_specifications_values():
    deaths = seir.expected_deaths(DISEASE, course(51))[[40, 60, 70, 100]]
    np.testing.assert_allclose(deaths, [1.9417, 141.192, 367.930, 221.187], rtol=2e-5)


@given(st.floats(1.5, 4), st.floats(2, 6), st.floats(1.5, 4))
def test_total_deaths_follow_the_final_size_equation(r, latent, infectious):
    disease = {**DISEASE, "latent_period": latent, "infectious_period": infectious}
    infected = seir.expected_deaths(disease, np.full(900, r), 1).sum() / 0.0075
    assert infected == pytest.approx(1 - np.exp(-r * infected), rel=1e-3)


def test_two_phase_fit_matches_annans(uk_deaths):
    posterior = fit(seir.TwoPhase(uk_deaths).problem(), random_seed=1).posterior
    after = posterior["r_after"].values
    found = [after.mean(), *np.quantile(after, [0.025, 0.975])]
    np.testing.assert_allclose(found, [0.80, 0.66, 0.93], atol=0.03)


def test_brownian_fit_matches_the_specification(uk_deaths):
    model = seir.BrownianR(uk_deaths)
    result = fit(model.problem(), IterativeEnKF(1000), random_seed=1)
    projection = model.project(result)
    r = projection["reproduction"].sel(date=["2020-03-22", "2020-03-23", "2020-04-15"])
    np.testing.assert_allclose(r.mean(["chain", "draw"]), [2.6, 0.61, 0.89], rtol=0.03)
    np.testing.assert_allclose(r.std(["chain", "draw"]), [0.2, 0.09, 0.06], rtol=0.2)
    assert "EnKF" in projection.attrs["approximate"]


@given(st.integers(0, 51))
def test_an_earlier_lockdown_moves_the_drop_in_r(days):
    model = seir.TwoPhase(pd.Series(10.0, DATES))
    draw = as_fit({**DISEASE, "r_before": 3.2, "r_after": 0.8})
    deaths = model.project(draw, horizon=12, lockdown_earlier=days)["expected_deaths"]
    np.testing.assert_allclose(deaths[0, 0, 1:], seir.expected_deaths(DISEASE, course(51 - days)))


def test_the_forecast_continues_the_random_walk():
    model = seir.BrownianR(pd.Series(10.0, DATES))
    draws = as_fit({**DISEASE, "r": course(51, 90)}, draws=2000)
    forecast = model.project(draws, horizon=25, random_seed=1)
    last = forecast["reproduction"].sel(date="2020-05-25")
    assert last.std() == pytest.approx(0.03 * 5, rel=4 / np.sqrt(2 * 2000))
    earlier = model.project(draws, horizon=25, lockdown_earlier=7, random_seed=1)
    np.testing.assert_array_equal(earlier["reproduction"].sel(date="2020-05-18"), last)


def test_order_text_dates_and_gaps_do_not_matter():
    clean = pd.Series(np.arange(52.0), DATES)
    untidy = clean.where(clean != 9)[::-1].rename(lambda date: str(date.date()))
    points = np.zeros((1, 6))
    one, other = (seir.TwoPhase(deaths).problem() for deaths in (clean[clean != 9], untidy))
    assert one.log_density(points) == other.log_density(points)


@pytest.mark.parametrize(
    ("deaths", "message"),
    [
        (pd.Series([1, 2]), "indexed by date"),
        (pd.Series([1, 2], ["2020-05-10", "2020-05-10"]), "2020-05-10 appears twice"),
        (pd.Series([1, -2], ["2020-05-10", "2020-05-11"]), "2020-05-11 has a negative"),
        (pd.Series([1, 2], ["05/04/2020", "06/04/2020"]), "dates such as"),
        (pd.Series([1], ["2020-01-10"]), "not after start"),
    ],
)
def test_bad_deaths_are_refused(deaths, message):
    with pytest.raises(SpecificationError, match=message):
        seir.TwoPhase(deaths)
