import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from melding import SpecificationError, UnreliableResult, fitters
from melding.fitters import ForwardProblem, fit

EXACT = [None, fitters.RandomWalk(), fitters.SMC(), fitters.NUTS(), fitters.ExactCorrection()]
APPROXIMATE = [fitters.IterativeEnKF(), fitters.ESMDA(), fitters.ABC()]


def scalar_problem(function, prior, observed, sd):
    return ForwardProblem(function, prior=prior, observed=observed, noise_sd=sd, vectorized=True)


@pytest.mark.parametrize("fitter", EXACT + APPROXIMATE, ids=lambda fitter: type(fitter).__name__)
def test_every_fitter_recovers_the_linear_gaussian_posterior(fitter, line, assert_mean):
    posterior = fit(line.problem, fitter, effective_draws=1000, random_seed=1).posterior
    a, b = posterior["a"] - line.mean[0], posterior["b"] - line.mean[1]
    for values, expected in [(a, 0), (b, 0), (a * a, 6 / 15), (a * b, -3 / 15), (b * b, 4 / 15)]:
        assert_mean(values, expected)
    assert ("approximate" in posterior.attrs) == (fitter in APPROXIMATE)


@pytest.fixture
def two_modes():
    # Modes at 2 and -2, with masses in the ratio e to 1.
    return scalar_problem(lambda p: p["a"] ** 2, {"a": stats.norm(0.25)}, 4.0, 0.05)


@pytest.mark.parametrize("fitter", [None, fitters.SMC()])
def test_modes_get_their_own_mass(fitter, two_modes, assert_mean):
    assert_mean(fit(two_modes, fitter, random_seed=1).posterior["a"] > 0, np.e / (1 + np.e))


@pytest.mark.parametrize(
    "fitter", [fitters.RandomWalk(50_000), fitters.IterativeEnKF(), fitters.ESMDA()]
)
def test_fitters_that_cannot_cross_between_modes_refuse(fitter, two_modes):
    with pytest.raises(UnreliableResult, match="default"):
        fit(two_modes, fitter, random_seed=1)


def test_the_default_reaches_the_ends_of_a_thin_curved_ridge(assert_mean):
    prior = {"a": stats.norm(), "b": stats.norm(0, 10)}
    problem = scalar_problem(lambda p: p["b"] - p["a"] ** 2, prior, 0.0, 0.05)
    a = fit(problem, effective_draws=6000, random_seed=1).posterior["a"]
    grid = np.linspace(-6, 6, 10_001)
    density = np.exp(-(grid**2) / 2 - grid**4 / 200)
    assert_mean(a**2, np.average(grid**2, weights=density))
    assert_mean(abs(a) > 2.5, np.average(abs(grid) > 2.5, weights=density))


def test_the_default_finds_a_narrow_peak_among_many(rng):
    times = np.linspace(0, 20, 60)
    problem = scalar_problem(
        lambda p: np.sin(np.outer(p["frequency"], times)),
        {"frequency": stats.uniform(0, 8)},
        rng.normal(np.sin(5.3 * times), 0.2),
        stats.halfnorm(),
    )
    frequency = fit(problem, random_seed=1).posterior["frequency"]
    assert abs(frequency.mean() - 5.3) < 4 * frequency.std() < 0.02


def test_priors_a_billion_times_wider_than_the_posterior(assert_mean):
    problem = scalar_problem(lambda p: p["a"], {"a": stats.norm(0, 1e6)}, 3.0, 1e-3)
    assert_mean((fit(problem, random_seed=1).posterior["a"] - 3) ** 2, 1e-6)


def test_data_beyond_the_reach_of_the_prior_are_refused():
    problem = scalar_problem(lambda p: p["a"], {"a": stats.expon()}, 3000.0, 0.3)
    with pytest.raises(UnreliableResult, match="'a' far beyond"):
        fit(problem, fitters.RandomWalk(10_000), random_seed=1)


def test_smc_gives_the_evidence(line):
    design = np.column_stack([np.ones(3), np.arange(3)])
    exact = stats.multivariate_normal(cov=design @ design.T + np.eye(3)).logpdf([1, 3, 4])
    estimates = [
        fit(line.problem, fitters.SMC(), random_seed=seed).posterior.attrs["log_evidence"]
        for seed in range(8)
    ]
    assert abs(np.mean(estimates) - exact) < 4 * stats.sem(estimates) < 0.1


def test_a_users_fitter_plugs_in_and_is_checked(line):
    class Prior:
        def fit(self, problem, rng, effective_draws):
            return fitters.Sample(problem.draw_prior(rng, 800)[None], approximate="it is the prior")

    class Stuck:
        def fit(self, problem, rng, effective_draws):
            return fitters.Sample(np.zeros((4, 500, problem.size)))

    assert fit(line.problem, Prior()).posterior.attrs["approximate"] == "it is the prior"
    with pytest.raises(UnreliableResult, match="did not converge") as refusal:
        fit(line.problem, Stuck())
    assert refusal.value.fit.posterior.sizes["draw"] == 500
    with pytest.raises(SpecificationError, match="brackets"):
        fit(line.problem, fitters.SMC)


def test_fitting_imports_neither_pymc_nor_pints():
    script = """
import sys, scipy.stats, melding
melding.Submodel.from_forward_model(
    "s", lambda p: p["a"], ["a"], prior={"a": scipy.stats.norm()}, observed=1.0, noise_sd=1.0
).source.sample(200, 4, __import__("numpy").random.default_rng(1))
assert not {"pymc", "pytensor", "pints", "nutpie"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
