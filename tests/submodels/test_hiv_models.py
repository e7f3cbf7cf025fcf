import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import integrate, stats

from melding import SpecificationError
from submodels import hiv

PYTHON = pytensor.compile.Mode("py", None)
TABLE = hiv.simulate(1)
PRIOR = stats.beta([1, 1, 1, 1, 1, 1, 1, 1, 3], [2, 9, 9, 9, 9, 1, 1, 1, 1])
ALLOWED = integrate.quad(lambda a: stats.beta.pdf(a, 1, 2) * stats.beta.cdf(1 - a, 1, 9), 0, 1)[0]


def chances(a, b, c, d, e, f, g, h, w):
    A, B, E = c * a, d * b, e * (1 - a - b)
    K, p6 = f * A + g * B + h * E, A + B + E
    middle = [(B + E) / (1 - a), p6, f * A / K, g * B / (g * B + h * E), K / p6]
    return [a, b, c, d, *middle, g, w, (B + w * E) / (B + E)]


@pytest.fixture(scope="module")
def evaluate():
    model = hiv.joint_model(TABLE[::-1])
    (value,), transform = model.value_vars, model.rvs_to_transforms[model["rho"]]
    rho = transform.backward(value)
    outputs = [rho, transform.forward(rho), model.logp(jacobian=False), model.logp()]
    return pytensor.function([value], outputs, mode=PYTHON)


@given(arrays(float, 9, elements=st.floats(-5, 5)))
def test_the_joint_density_and_its_jacobian_are_as_specified(evaluate, value):
    rho, round_trip, log_density, with_jacobian = evaluate(value)
    assert rho[0] + rho[1] < 1
    np.testing.assert_allclose(round_trip, value, atol=1e-8)
    expected = stats.binom.logpmf(TABLE.y, TABLE.n, chances(*rho)).sum()
    assert log_density == pytest.approx(expected + PRIOR.logpdf(rho).sum() - np.log(ALLOWED), 1e-9)
    steps = 1e-5 * np.eye(9)
    jacobian = [(evaluate(value + step)[0] - evaluate(value - step)[0]) / 2e-5 for step in steps]
    assert with_jacobian - log_density == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)


def test_the_prior_is_the_restricted_one(rng):
    rho = hiv.studies_model(TABLE)["rho"]
    assert pm.logp(rho, pt.full(9, 0.6)).eval(mode=PYTHON) == -np.inf
    many = pm.distributions.shape_utils.change_dist_size(rho, 100_000)
    draws = pm.draw(many, random_seed=rng, mode=PYTHON)
    plain = PRIOR.rvs((100_000, 9), random_state=rng)
    plain = plain[plain[:, 0] + plain[:, 1] < 1]
    assert np.all(draws[:, 0] + draws[:, 1] < 1)
    assert stats.ks_2samp(draws, plain).pvalue.min() > 1e-4


def test_the_twelfth_study_belongs_to_serotype_alone():
    studies, serotype = hiv.studies_model(TABLE), hiv.serotype_model(TABLE)
    assert studies.coords["parameter"] == tuple(range(1, 10))
    np.testing.assert_array_equal(studies.rvs_to_values[studies["y"]].data, TABLE.y[:11])
    log_density = serotype.logp(jacobian=False).eval({"p12_logodds__": 0.0}, mode=PYTHON)
    assert log_density == pytest.approx(stats.binom.logpmf(TABLE.y[11], TABLE.n[11], 0.5))


def test_the_real_table_is_read(shared):
    table = pd.read_csv(shared / "data/hiv/studies.csv")
    model = hiv.joint_model(table)
    assert model.rvs_to_values[model["y12"]].data == table.y[11]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE[:11], "no row for study 12"),
        (TABLE.rename(columns={"y": "n", "n": "y"}), "above n .* study 1. Check"),
        (TABLE.assign(y=TABLE.y / TABLE.n), "whole number"),
    ],
)
def test_bad_tables_are_refused(table, message):
    with pytest.raises(SpecificationError, match=message):
        hiv.joint_model(table)
