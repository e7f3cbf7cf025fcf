import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.graph import vectorize_graph
from scipy import stats

from melding import SpecificationError
from submodels import bowhead

PYTHON = pytensor.compile.Mode("py", None)
CATCHES = bowhead.simulate(1)
P0_PRIOR = stats.gamma(2.8085, loc=6400, scale=1 / 0.0002886)
MSYR_PRIOR = stats.gamma(8.2, scale=1 / 372.7)
points = st.tuples(st.floats(-5, -3), st.floats(2, 9)).map(np.array)


def project(p0, msyr, catches=CATCHES):
    stocks = {1848: p0}
    for year, kills in zip(range(1848, 1993), catches.kills, strict=False):
        stock = stocks[year]
        grown = stock - kills + 1.5 * msyr * stock * (1 - (stock / p0) ** 2)
        stocks[year + 1] = np.maximum(grown, 0)
    return stocks


@pytest.fixture(scope="module")
def evaluate():
    model = bowhead.dynamics_model(CATCHES[::-1])
    values = model.replace_rvs_by_values([model["p0"], model["msyr"], model["p1993"]])
    log_density = model.logp()
    outputs = [*values, log_density, pt.stack(pt.grad(log_density, model.value_vars))]
    function = pytensor.function(model.value_vars, outputs, mode=PYTHON)
    return lambda point: function(*point)


@given(points)
def test_the_density_is_as_specified(evaluate, point):
    p0, msyr, p1993, log_density, _ = evaluate(point)
    stocks = project(p0, msyr)
    assert p1993 == pytest.approx(stocks[1993])
    growth = np.log(stocks[1993] / stocks[1978]) / 15
    expected = P0_PRIOR.logpdf(p0) + MSYR_PRIOR.logpdf(msyr) + point.sum()
    expected += stats.t.logpdf((growth - 0.0302) / 0.0069, 8) - growth
    assert log_density == pytest.approx(expected, abs=1e-5)


@given(points)
def test_the_gradient_matches_differences(evaluate, point):
    steps = 1e-4 * np.eye(2)
    differences = [(evaluate(point + h)[3] - evaluate(point - h)[3]) / 2e-4 for h in steps]
    np.testing.assert_allclose(evaluate(point)[4], differences, rtol=1e-3, atol=1e-3)


@given(st.floats(-5, -3))
def test_the_transform_reaches_every_surviving_stock_and_no_other(evaluate, log_msyr):
    p0, msyr, p1993, *_ = evaluate([log_msyr, -30.0])
    assert p1993 > 0 and project(p0 - 1e-6, msyr)[1993] == 0


def test_the_real_catches_give_the_reference_answer(shared, rng):
    model = bowhead.dynamics_model(pd.read_csv(shared / "data/bowhead/catches.csv"))
    p0, msyr = (prior.rvs(200_000, random_state=rng) for prior in (P0_PRIOR, MSYR_PRIOR))
    outputs = [model[name] for name in ("p1993", "survives", "trend")]
    draws = {model["p0"]: pt.as_tensor(p0), model["msyr"]: pt.as_tensor(msyr)}
    with np.errstate(all="ignore"):
        p1993, survives, trend = pytensor.function(
            [], vectorize_graph(outputs, draws), mode=PYTHON
        )()
    assert np.exp(survives).mean() == pytest.approx(0.57, abs=0.01)

    weights = np.exp(survives + trend) * stats.norm.pdf(8293, p1993, 626)
    weights /= weights.sum()
    reference = pd.read_csv(shared / "reference/bowhead.csv", index_col=[0, 1])
    for name, values in {"p0": p0, "msyr": msyr, "p1993": p1993}.items():
        row, mean = reference.loc["dictatorial:dynamics", name], weights @ values
        error = np.hypot(np.linalg.norm(weights * (values - mean)), 0.02 * row["sd"])
        assert abs(mean - row["mean"]) < 4 * error < 0.25 * row["sd"]


def test_the_census_density():
    expected = stats.norm.logpdf(8000, [7800, 8293], [1300, 626]).sum()
    log_density = bowhead.census_model().logp().eval({"p1993": 8000.0}, mode=PYTHON)
    assert log_density == pytest.approx(expected)


@pytest.mark.parametrize(
    ("catches", "message"),
    [
        (CATCHES[1:], "must start in 1848"),
        (CATCHES[:-1], "reach 1992"),
        (CATCHES.drop(index=50), "no row for year 1898"),
        (CATCHES.assign(kills=-CATCHES.kills), "not negative"),
    ],
)
def test_bad_catches_are_refused(catches, message):
    with pytest.raises(SpecificationError, match=message):
        bowhead.dynamics_model(catches)
