import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from melding import SpecificationError
from melding.fitters import ESMDA, ExactCorrection, ForwardProblem, IterativeEnKF, fit, noise

BAD_START = dict(zip("ab", np.random.default_rng(0).normal(5, 0.01, (2, 20_000)), strict=True))


@pytest.mark.parametrize(
    "fitter",
    [
        IterativeEnKF(20_000, iterations=30),
        IterativeEnKF(iterations=30, start=BAD_START),
        ESMDA(20_000, steps=4),
        ESMDA(20_000, steps=[7, 3.5, 1.75]),
    ],
)
def test_the_specifications_linear_case(fitter, line):
    posterior = fit(line.problem, fitter, random_seed=1).posterior
    draws = np.vstack([posterior["a"], posterior["b"]])
    np.testing.assert_allclose(draws.mean(axis=1), line.mean, atol=0.01)
    np.testing.assert_allclose(np.cov(draws), line.covariance, atol=0.01)


@given(st.integers(1, 12), st.integers(1, 150), st.integers(0, 2**32))
def test_any_linear_problem_is_solved_exactly_by_the_smallest_ensemble(size, count, seed):
    rng = np.random.default_rng(seed)
    design, sd = rng.standard_normal((count, size)), rng.uniform(0.5, 2, count)
    observed = rng.normal(0, 3, count)
    prior = stats.multivariate_normal(rng.standard_normal(size), 0.5 + np.eye(size))
    problem = ForwardProblem(
        lambda p: p["x"] @ design.T,
        prior={"x": prior},
        observed=observed,
        noise_sd=sd,
        vectorized=True,
    )
    covariance = np.linalg.inv(np.linalg.inv(prior.cov) + design.T / sd**2 @ design)
    mean = covariance @ (np.linalg.solve(prior.cov, prior.mean) + design.T @ (observed / sd**2))
    for fitter in ESMDA(100), IterativeEnKF(100, iterations=30, inflation=1.5):
        draws = fit(problem, fitter, random_seed=rng).posterior["x"].values[0]
        np.testing.assert_allclose(draws.mean(axis=0), mean, atol=1e-6)
        np.testing.assert_allclose(np.atleast_2d(np.cov(draws.T)), covariance, atol=1e-6)


def test_lognormal_noise_and_prior_are_linear_on_the_log_scale():
    problem = ForwardProblem(
        lambda p: p["a"], prior={"a": stats.lognorm(1)}, observed=np.e**2, noise=noise.LogNormal(1)
    )
    logged = np.log(fit(problem, ESMDA(500), random_seed=1).posterior["a"].values)
    np.testing.assert_allclose([logged.mean(), logged.var(ddof=1)], [1, 0.5], rtol=1e-6)


def test_the_correction_removes_the_bias_of_a_nonlinear_fit(assert_mean):
    problem = ForwardProblem(
        lambda p: np.exp(p["a"]),
        prior={"a": stats.norm()},
        observed=2.0,
        noise_sd=1.0,
        vectorized=True,
    )
    grid = np.linspace(-7, 4, 5001)
    exact = np.average(grid, weights=np.exp(-(grid**2) / 2 - (np.exp(grid) - 2) ** 2 / 2))
    rough = fit(problem, ESMDA(steps=1), random_seed=1).posterior
    corrected = fit(problem, ExactCorrection(ESMDA(steps=1)), random_seed=1).posterior
    with pytest.raises(AssertionError):
        assert_mean(rough["a"], exact)
    assert_mean(corrected["a"], exact)
    assert "approximate" not in corrected.attrs


@pytest.mark.parametrize("method", [IterativeEnKF, ESMDA])
def test_too_small_an_ensemble_is_refused_before_any_solve(method):
    solves = []
    problem = ForwardProblem(
        solves.append, prior={"x": stats.norm(np.zeros(109))}, observed=0.0, noise_sd=1
    )
    with pytest.raises(SpecificationError, match="200 members is too small for 109.*545"):
        fit(problem, method(members=200))
    assert not solves


def test_bad_settings_are_refused(line):
    with pytest.raises(SpecificationError, match="sum to 1"):
        ESMDA(steps=[2, 3])
    with pytest.raises(SpecificationError, match="inflation"):
        IterativeEnKF(inflation=1)
    with pytest.raises(SpecificationError, match="every direction"):
        fit(line.problem, IterativeEnKF(start={"a": np.ones(200), "b": np.arange(200)}))
    unknown_sd = ForwardProblem(line.forward, **{**line.model, "noise_sd": stats.halfnorm()})
    with pytest.raises(SpecificationError, match="known sd"):
        fit(unknown_sd, ESMDA())


@pytest.mark.parametrize("method", [IterativeEnKF, ESMDA])
def test_members_lost_at_a_priors_bound_do_not_spoil_the_fit(method, rng):
    times = np.linspace(0, 100, 30)

    def logistic(p):
        return p["k"][:, None] / (1 + (p["k"][:, None] / 2 - 1) * np.exp(-np.outer(p["r"], times)))

    problem = ForwardProblem(
        logistic,
        prior={"r": stats.lognorm(0.5, scale=0.1), "k": stats.uniform(20, 60)},
        observed=rng.normal(50 / (1 + 24 * np.exp(-0.1 * times)), 2),
        noise_sd=2,
        vectorized=True,
    )
    exact = fit(problem, effective_draws=10_000, random_seed=1).posterior
    for child in rng.spawn(5):
        rough = fit(problem, method(4000), random_seed=child).posterior
        for name, draws in exact.items():
            assert abs(rough[name].mean() - draws.mean()) < 0.15 * draws.std()
            assert rough[name].std() == pytest.approx(float(draws.std()), rel=0.1)
