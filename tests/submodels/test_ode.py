import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.integrate import solve_ivp

from melding import SpecificationError
from melding.fitters import ForwardProblem, fit, noise
from submodels import ode

GOODWIN = {"k2": 2, "k3": 4, "m1": 0.12, "m2": 0.08, "m3": 0.1}
TIMES = np.linspace(0, 100, 41)


def growth(t, y, r, k=50.0):
    return (r * y[0] * (1 - y[0] / k),)


GROWTH = ode.ODE(growth, initial=["first"], times=TIMES)


def test_the_specifications_values():
    np.testing.assert_allclose(
        ode.logistic([20, 50])({"r": 0.1, "k": 50}), [11.770115, 43.039974], atol=1e-6
    )
    assert ode.logistic([400])({"r": 0.015, "k": 500})[0] == pytest.approx(309.174578, abs=1e-6)
    np.testing.assert_allclose(
        ode.goodwin([50, 100]).refined()(GOODWIN),
        [[0.0032798, 0.0934075, 2.8750665], [0.0010140, 0.0655619, 3.0522299]],
        atol=2e-7,
    )
    epidemic = ode.sir(range(1, 22)).refined()
    np.testing.assert_allclose(
        epidemic({"infection_rate": 0.026, "recovery_rate": 0.285, "susceptible": 38})[[9, 20]],
        [[11.042904, 23.505785], [0.862240, 36.816046]],
        atol=2e-6,
    )


@given(st.floats(0.01, 1), st.floats(0.1, 100), st.integers(-15, 15))
def test_the_solver_matches_the_closed_form_in_any_units(r, first, exponent):
    unit = 10.0**exponent
    parameters = {"r": r, "k": 50 * unit, "first": first * unit}
    exact = ode.logistic(TIMES, "first")(parameters)
    np.testing.assert_allclose(GROWTH(parameters), exact, rtol=1e-4)


def test_an_ensemble_is_solved_member_by_member_and_survives_a_blow_up():
    paths = GROWTH({"r": np.array([0.1, 0.1, 0.2]), "first": np.array([2, -2, 3])})
    assert np.isnan(paths[1]).all()
    np.testing.assert_array_equal(paths[2], GROWTH({"r": 0.2, "first": 3}))


def test_a_stiff_system_is_solved():
    def robertson(t, y, fast):
        slow = 0.04 * y[0] - 1e4 * y[1] * y[2]
        return np.array([-slow, slow - fast * y[1] ** 2, fast * y[1] ** 2])

    times = [1, 100, 1e4]
    exact = solve_ivp(
        robertson, (0, 1e4), [1, 0, 0], "LSODA", times, args=(3e7,), rtol=1e-9, atol=1e-14
    )
    solved = ode.ODE(robertson, initial=[1, 0, 0], times=times)({"fast": 3e7})
    np.testing.assert_allclose(solved, exact.y.T, rtol=1e-4)


@pytest.mark.parametrize("first", [0, 1])
def test_a_brief_dose_between_two_observations_is_not_stepped_over(first):
    def dosed(t, y):
        return (1.0 if 60 < t < 61 else 0.0,)

    final = ode.ODE(dosed, initial=[first], times=[50, 100])({})[1]
    assert final == pytest.approx(first + 1, rel=1e-3)


def test_a_fit_tightens_a_solver_that_is_too_coarse_for_the_data(rng):
    exact = ode.logistic(TIMES)
    model = {
        "prior": {"r": stats.uniform(0.05, 0.1), "k": stats.uniform(40, 20)},
        "observed": rng.normal(exact({"r": 0.1, "k": 50}), 1e-5),
        "noise_sd": 1e-5,
        "vectorized": True,
    }
    coarse = ode.ODE(growth, initial=[2], times=TIMES, rtol=1e-3)
    ours = fit(ForwardProblem(coarse, **model), effective_draws=500, random_seed=1).posterior
    theirs = fit(ForwardProblem(exact, **model), effective_draws=10_000, random_seed=1).posterior
    assert abs(ours["r"].mean() - theirs["r"].mean()) < 4 * theirs["r"].std() / np.sqrt(500)


def test_goodwin_is_recovered_from_wide_priors(rng):
    system, sd = ode.goodwin(np.linspace(0, 100, 200)), np.array([0.001, 0.01, 0.1])
    prior = {k: stats.uniform(1, 9) if k[0] == "k" else stats.uniform(0.01, 0.99) for k in GOODWIN}
    observed = rng.normal(system(GOODWIN), sd)
    problem = ForwardProblem(system, prior=prior, observed=observed, noise_sd=sd, vectorized=True)
    posterior = fit(problem, effective_draws=500, random_seed=1).posterior
    for name, truth in GOODWIN.items():
        assert abs(posterior[name].mean() - truth) < 4 * posterior[name].std() < 0.25 * truth


def test_the_cold_on_tristan_da_cunha(shared):
    table = pd.read_csv(shared / "data/outbreaks/cold1967_tristan_da_cunha.csv")
    prior = {
        "infection_rate": stats.uniform(0, 0.1),
        "recovery_rate": stats.uniform(0, 1),
        "susceptible": stats.uniform(20, 80),
    }
    problem = ForwardProblem(
        ode.sir(table["day"]),
        prior=prior,
        observed=table[["infected", "recovered"]],
        noise=noise.Normal(stats.halfnorm(scale=5)),
        vectorized=True,
    )
    posterior = fit(problem, effective_draws=500, random_seed=1).posterior
    for name, published in zip(prior, [0.026, 0.285, 38], strict=True):
        assert posterior[name].mean() == pytest.approx(published, rel=0.25)


def test_a_compiled_system_can_be_sent_to_a_worker():
    system = ode.goodwin([50])
    np.testing.assert_array_equal(system(GOODWIN), pickle.loads(pickle.dumps(system))(GOODWIN))


def test_mistakes_are_named():
    with pytest.raises(SpecificationError, match="parameter 'r'"):
        GROWTH({"rate": 1, "first": 1})
    with pytest.raises(SpecificationError, match="increasing"):
        ode.ODE(growth, initial=[1], times=[2, 1])
    with pytest.raises(SpecificationError, match="each of the 2"):
        ode.ODE(growth, initial=[1, 2], times=[1])({"r": 1})
    with pytest.raises(SpecificationError, match="Numba cannot compile"):
        ode.ODE(lambda t, y: (stats.norm.pdf(t),), initial=[1], times=[1])({})
