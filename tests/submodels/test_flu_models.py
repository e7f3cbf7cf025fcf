import io

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymc.distributions.shape_utils import change_dist_size
from scipy import integrate, stats
from scipy.special import expit, gammaln

from melding import SpecificationError
from submodels import _real_binomial, flu

PYTHON = pytensor.compile.Mode("py", None)
TABLE = flu.simulate(1)
seeds = st.integers(0, 2**32 - 1)


def column(name):
    return TABLE[name].to_numpy().reshape(2, 11)


def plain_icu(gamma, alpha, beta, log_rate, positivity, excess):
    total = stats.norm.logpdf([alpha, beta], [2.7058, -0.4696], [0.0788, 0.2048]).sum()
    admissions = np.zeros(2)
    for age, exit_rate in enumerate(np.exp([-alpha - beta, -alpha])):
        rate = np.exp(log_rate[age])
        total += stats.uniform.logpdf(gamma[age], 0.1, 2.6) + np.log(rate[0] / 250)
        total += stats.norm.logpdf(np.diff(log_rate[age]), 0, gamma[age]).sum()
        expected = [
            sum(rate[s - 1] * np.exp(-exit_rate * (t - s)) for s in range(1, t))
            for t in range(8, 79, 7)
        ]
        total += stats.poisson.logpmf(column("in_icu")[age], expected).sum()
        confirmed = positivity[age] + excess[age] * (1 - positivity[age])
        admissions[age] = sum(
            confirmed[max(1, (t - 1) // 7) - 1] * rate[t - 1] for t in range(1, 79)
        )
    total += stats.binom.logpmf(column("swabs_positive"), column("swabs_tested"), positivity).sum()
    return total, admissions


def plain_real_binomial(value, n, p):
    ways = gammaln(n + 1) - gammaln(value + 1) - gammaln(n - value + 1)
    return ways + value * np.log(p) + (n - value) * np.log1p(-p)


def observations(table):
    model = flu.icu_model(table)
    return [model.rvs_to_values[rv].data for rv in model.observed_RVs]


@pytest.fixture(scope="module")
def model():
    return flu.icu_model(TABLE)


@pytest.fixture(scope="module")
def evaluate(model):
    """From a seed to a random point's variables, admissions, log density and log Jacobian."""
    plain = model.logp(jacobian=False)
    variables = model.replace_rvs_by_values([*model.free_RVs, model["admissions"]])
    function = pytensor.function(
        model.value_vars, [*variables, plain, model.logp() - plain], mode=PYTHON
    )

    def at(seed):
        rng = np.random.default_rng(seed)
        sizes = [(2, 78), (2, 11), (2, 11)]
        point = [rng.normal(0, 2, 2), rng.normal(2.7, 0.1), rng.normal(-0.5, 0.2)]
        point += [rng.normal(size=size) for size in sizes]
        return point, function(*point)

    return at


@given(seeds)
def test_the_icu_density_is_as_specified(evaluate, seed):
    _, (*variables, admissions, log_density, _) = evaluate(seed)
    expected, expected_admissions = plain_icu(*variables)
    assert log_density == pytest.approx(expected, rel=1e-9)
    np.testing.assert_allclose(admissions, expected_admissions)


@pytest.mark.parametrize("scale", [1, 12], ids=["usual", "first rate near its bound"])
def test_the_walks_transform_is_invertible_with_an_exact_jacobian(scale, rng):
    model = flu.icu_model(TABLE.assign(in_icu=TABLE.in_icu * scale))
    transform = model.rvs_to_transforms[model["log_rate"]]
    value = pt.dmatrix()
    inputs = None, pt.as_tensor([1.3, 0.2]), pt.as_tensor([0.12, 0.06])
    walk = transform.backward(value, *inputs)
    outputs = [walk, transform.forward(walk, *inputs), transform.log_jac_det(value, *inputs)]
    function = pytensor.function([value], outputs, mode=PYTHON)

    point = rng.normal(size=(2, 78))
    walk, round_trip, log_jacobian = function(point)
    assert np.all(np.exp(walk[:, 0]) < 250) and (scale == 1 or np.exp(walk[1, 0]) > 200)
    np.testing.assert_allclose(round_trip, point, atol=1e-6)
    slopes = [(function(point + h)[0] - function(point - h)[0]) / 2e-4 for h in 1e-4 * np.eye(78)]
    expected = np.linalg.slogdet(np.stack(slopes, axis=1))[1]
    np.testing.assert_allclose(log_jacobian, expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1, 12], ids=["usual", "first rate near its bound"])
def test_the_hand_written_adjoints_match_finite_differences(scale, rng):
    model = flu.icu_model(TABLE.assign(in_icu=TABLE.in_icu * scale))
    transform = model.rvs_to_transforms[model["log_rate"]]
    x = pt.dmatrix(shape=(2, 80))
    arguments = x[:, :78], None, x[:, 78], x[:, 79]
    total = (transform.backward(*arguments) * rng.normal(size=(2, 78))).sum()
    total += transform.log_jac_det(*arguments) @ [0.7, -1.2]
    total += (flu.occupancy(x[:, :78], x[:, 79]) * rng.normal(size=(2, 11))).sum()
    function = pytensor.function([x], [total, pt.grad(total, x)], mode=PYTHON)

    point = np.hstack([rng.normal(size=(2, 78)), [[1.3, 0.12], [0.2, 0.06]]])
    steps = 1e-6 * np.eye(160).reshape(-1, 2, 80)
    expected = [(function(point + h)[0] - function(point - h)[0]) / 2e-6 for h in steps]
    np.testing.assert_allclose(function(point)[1].ravel(), expected, rtol=1e-5, atol=1e-5)


def test_the_model_applies_that_jacobian(model, evaluate):
    point, (gamma, alpha, beta, *_, log_jacobian) = evaluate(0)
    inputs = None, pt.as_tensor(gamma), pt.exp([-alpha - beta, -alpha])
    walk = model.rvs_to_transforms[model["log_rate"]].log_jac_det(pt.as_tensor(point[3]), *inputs)
    logits = np.concatenate([point[index].ravel() for index in (0, 4, 5)])
    others = stats.logistic.logpdf(logits).sum() + 2 * np.log(2.6)
    assert log_jacobian == pytest.approx(walk.eval(mode=PYTHON).sum() + others)


def test_forward_draws_of_the_walk_follow_the_prior(model, rng):
    walks = change_dist_size(model["log_rate"], (2000,), expand=True)
    with pytensor.config.change_flags(mode=PYTHON):
        gamma, walks = pm.draw([model["gamma"], walks], random_seed=rng)
    assert stats.kstest(np.exp(walks[..., 0]).ravel(), stats.uniform(0, 250).cdf).pvalue > 1e-3
    assert stats.kstest((np.diff(walks) / gamma[:, None]).ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("scale", [0, 1, 100])
def test_sampling_starts_from_a_finite_density(scale):
    model = flu.icu_model(TABLE.assign(in_icu=TABLE.in_icu * scale))
    with pytensor.config.change_flags(mode=PYTHON):
        assert np.isfinite(model.logp().eval(model.initial_point()))


def test_the_severity_density_is_as_specified():
    model = flu.severity_model()
    point = {
        "detection_logodds__": 0.3,
        "true_admissions_log__": [5.0, 7.6],
        "admissions_interval__": [0.5, 0.2],
    }
    true = np.exp([5.0, 7.6])
    expected = plain_real_binomial(true * expit([0.5, 0.2]), true, expit(0.3)).sum()
    expected += stats.lognorm.logpdf(true, [0.17, 0.23], scale=np.exp([4.93, 7.71])).sum()
    expected += stats.beta.logpdf(expit(0.3), 6, 4)
    assert model.logp(jacobian=False).eval(point, mode=PYTHON) == pytest.approx(expected)
    outside = _real_binomial.log_density(pt.as_tensor([-0.5, 0, 9.5, 10.2]), 9.5, 0.5)
    assert np.all(outside.eval(mode=PYTHON) == -np.inf)


@pytest.mark.parametrize(("n", "p"), [(140.3, 0.6), (2200.7, 0.995), (80.2, 1e-4), (0.7, 0.5)])
def test_real_binomial_draws_follow_its_density(n, p, rng):
    grid = np.linspace(0, n, 200_001)
    area = integrate.cumulative_trapezoid(np.exp(plain_real_binomial(grid, n, p)), initial=0)
    draws = _real_binomial.draw(n, p, rng, size=(50_000,))
    assert stats.kstest(np.interp(draws, grid, area / area[-1]), "uniform").pvalue > 1e-3


def test_the_toy_densities_are_as_specified():
    common = stats.beta.logpdf(0.5, 1, 9) + stats.binom.logpmf(100, 990, 0.5)
    survey = stats.beta.logpdf(0.5, 2, 18) + stats.binom.logpmf([40, 990], [500, 12_000], 0.5).sum()
    strata = stats.poisson.logpmf([390, 600], [400, 600]).sum()
    point = {"n": 990, "n1": 390, "n2": 600, "p_logodds__": 0.0, "q_logodds__": 0.0}
    for model, expected in [
        (flu.toy_models()["hospital"], common + stats.poisson.logpmf(990, 1000)),
        (flu.toy_models(stratified=True)["hospital"], common + strata),
        (flu.toy_models()["survey"], survey),
    ]:
        values = {value: point[value.name] for value in model.value_vars}
        assert model.logp(jacobian=False).eval(values, mode=PYTHON) == pytest.approx(expected)


def test_a_table_as_people_save_it_gives_the_clean_tables_data():
    messy = TABLE.sample(frac=1, random_state=1).assign(age=lambda t: t.age.str.title() + " ")
    text = messy.rename(columns=lambda name: f" {name.upper()}").to_csv() + ",,,,,,\n"
    for table in (
        pd.read_csv(io.StringIO(text)),
        messy.astype(str),
        TABLE.drop(columns="day").set_index(["week", "age"]),
    ):
        np.testing.assert_array_equal(observations(table), observations(TABLE))


def test_simulated_tables_repeat_and_have_the_real_layout(shared):
    real = pd.read_csv(shared / "data/icu_flu/weekly.csv")
    pd.testing.assert_frame_equal(flu.simulate(1), TABLE)
    pd.testing.assert_frame_equal(TABLE.iloc[:, :3], real.iloc[:, :3])
    assert list(TABLE) == list(real) and not TABLE.equals(flu.simulate(2))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("weekly.csv", "must be a pandas DataFrame"),
        (TABLE[:0], "has no rows"),
        (TABLE.drop(columns="in_icu"), "no columns named 'in_icu'"),
        (TABLE.assign(Week=1), "2 columns named 'week'"),
        (TABLE.assign(in_icu=-1), "'-1' in column 'in_icu', data row 1"),
        (TABLE.assign(in_icu=2.5), "whole number"),
        (TABLE.assign(in_icu="<5"), "'<5'"),
        (TABLE.assign(in_icu=TABLE.in_icu.where(TABLE.week != 3)), "missing value.*row 3"),
        (TABLE.assign(swabs_tested=1), "above swabs_tested = 1 for age child, week 1"),
        (TABLE.drop(index=13), "no row for age adult, week 3"),
        (pd.concat([TABLE, TABLE[2:3]]), "more than one row for age child, week 3"),
        (pd.concat([TABLE, TABLE[:1].assign(week=12)]), "unexpected row for age child, week 12"),
        (TABLE.replace("child", "kid"), r"no row for age child.*\(child, adult\)"),
        (TABLE.assign(day=TABLE.week), r"7 \* week \+ 1"),
    ],
)
def test_bad_tables_are_refused(table, message):
    with pytest.raises(SpecificationError, match=f"sub-model 'icu'.*{message}"):
        flu.icu_model(table)
