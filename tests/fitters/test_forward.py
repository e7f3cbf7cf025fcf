from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from threading import current_thread, main_thread

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from melding import SpecificationError, UnreliableResult
from melding.fitters import ABC, ESMDA, ForwardProblem, fit, noise
from melding.fitters.priors import Priors

POSITIVE = st.floats(0.2, 30)


@given(st.integers(1, 60), POSITIVE, POSITIVE, POSITIVE)
def test_noise_models_match_scipy(y, mean, scale, shape):
    for model, settings, expected in [
        (noise.Normal, [scale], stats.norm(mean, scale).logpdf(y)),
        (noise.LogNormal, [scale], stats.lognorm(scale, scale=mean).logpdf(y)),
        (noise.StudentT, [scale, shape], stats.t(shape, mean, scale).logpdf(y)),
        (noise.Poisson, [], stats.poisson(mean).logpmf(y)),
        (noise.NegativeBinomial, [shape], stats.nbinom(shape, shape / (shape + mean)).logpmf(y)),
    ]:
        problem = ForwardProblem(
            lambda p: np.full(2, p["mean"]),
            prior={"mean": stats.expon()},
            observed=[y, np.nan],
            noise=model(*settings),
        )
        assert problem.log_likelihood_at({"mean": np.array([mean])})[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "exact"),
    [
        (noise.Normal(2), stats.norm(5, 2)),
        (noise.LogNormal(0.5), stats.lognorm(0.5, scale=5)),
        (noise.StudentT(2, 3), stats.t(3, 5, 2)),
        (noise.Poisson(), stats.poisson(5)),
        (noise.NegativeBinomial(2), stats.nbinom(2, 2 / 7)),
    ],
)
def test_noise_models_draw_from_their_densities(model, exact, rng):
    draws = model.draw(rng, np.full(10_000, 5.0), **vars(model))
    for point in 2, 5, 8:
        assert abs(np.mean(draws <= point) - exact.cdf(point)) < 4 * 0.5 / 100


@given(st.floats(-6, 6), st.floats(-3, 3), st.floats(0.1, 3))
def test_priors_map_normal_coordinates_to_their_quantiles(z, location, scale):
    for family in stats.norm, stats.uniform, stats.halfnorm, stats.cauchy:
        for prior in family(location, scale), stats.lognorm(scale, location, 2):
            priors = Priors({"x": prior})
            values = priors.from_normal(np.array([[z]]))
            assert prior.cdf(values["x"][0]) == pytest.approx(stats.norm.cdf(z), rel=1e-4)
            assert priors.to_normal(values)[0, 0] == pytest.approx(z, abs=1e-4)


def test_an_unknown_sd_for_each_column(rng, assert_mean):
    observed = rng.normal(0, [1, 10], (20, 2))
    problem = ForwardProblem(
        lambda p: np.zeros((20, 2)),
        prior={"unused": stats.norm()},
        observed=observed,
        noise_sd=stats.loguniform([1e-3, 1e-3], 1e3),
    )
    sd = fit(problem, effective_draws=1000, random_seed=1).posterior["noise_sd"]
    for column in 0, 1:
        assert_mean(sd[..., column] ** -2, 20 / np.sum(observed[:, column] ** 2))


def failing_below(cut, vectorized=True, **options):
    """The posterior would be N(2.93, 0.3^2)."""

    def forward(p):
        if np.any(p["a"] < cut):
            raise FloatingPointError("step size underflow")
        return p["a"]

    return ForwardProblem(
        forward,
        prior={"a": stats.norm(0, 2)},
        observed=3.0,
        noise_sd=0.3,
        vectorized=vectorized,
        **options,
    )


@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize("fitter", [None, ESMDA()])
def test_failures_far_from_the_posterior_are_reported_and_harmless(fitter, vectorized, assert_mean):
    with pytest.warns(UserWarning, match="solves failed.*step size underflow"):
        posterior = fit(failing_below(0.5, vectorized), fitter, random_seed=1).posterior
    assert 100 < posterior.attrs["failed_solves"] < posterior.attrs["solves"]
    assert_mean(posterior["a"], 3 * 4 / 4.09)


def test_failures_within_the_posterior_are_refused_unless_declared_impossible(assert_mean):
    with pytest.raises(UnreliableResult, match="fails where the posterior lies") as refusal:
        fit(failing_below(2.4), random_seed=1)
    assert refusal.value.fit is not None
    posterior = fit(failing_below(2.8, failure_means_impossible=True), random_seed=1).posterior
    mean, sd = 12 / 4.09, np.sqrt(0.36 / 4.09)
    assert_mean(posterior["a"], stats.truncnorm((2.8 - mean) / sd, np.inf, mean, sd).mean())


def test_failures_that_strike_at_random_do_not_stop_the_fit(rng, assert_mean):
    problem = ForwardProblem(
        lambda p: np.where(rng.random(len(p["a"])) < 0.05, np.nan, p["a"]),
        prior={"a": stats.norm()},
        observed=2.0,
        noise_sd=1,
        vectorized=True,
    )
    with pytest.warns(UserWarning, match="solves failed"):
        assert_mean(fit(problem, random_seed=1).posterior["a"], 1)


def test_a_solver_that_reuses_its_buffer_or_edits_its_input(line):
    buffer = np.empty(3)

    def forward(p):
        buffer[:] = p["x"][0] + p["x"][1] * np.arange(3)
        p["x"][:] = 0
        return buffer

    problem = ForwardProblem(forward, **{**line.model, "prior": {"x": stats.norm([0, 0])}})
    draws = fit(problem, ESMDA(200), random_seed=1).posterior["x"].values[0]
    np.testing.assert_allclose(draws.mean(axis=0), line.mean)


def test_executors_run_every_solve_and_leave_the_draws_unchanged(line):
    threads = set()

    def forward(p, rng):
        threads.add(current_thread())
        return rng.normal(line.forward(p))

    problem = ForwardProblem(forward, prior=line.model["prior"], observed=[1, 3, 4])
    with ThreadPoolExecutor(2) as pool:
        threaded = fit(problem, ABC(simulations=10_000), executor=pool, random_seed=1)
    assert threads and main_thread() not in threads
    assert threaded.identical(fit(problem, ABC(simulations=10_000), random_seed=1))


def test_a_closure_reaches_another_process(line):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        apart = fit(line.problem, ESMDA(), executor=pool, random_seed=1)
    assert apart.identical(fit(line.problem, ESMDA(), random_seed=1))


def test_outputs_are_joint_with_the_parameters(line):
    problem = ForwardProblem(
        lambda p: {"prediction": line.forward(p), "total": p["a"] + p["b"]}, **line.model
    )
    posterior = fit(problem, outputs=True, effective_draws=400, random_seed=1).posterior
    np.testing.assert_allclose(posterior["total"], posterior["a"] + posterior["b"])
    np.testing.assert_allclose(posterior["prediction"][..., 0], posterior["a"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"forward": lambda p: np.zeros((3, 1))}, r"shape \(3, 1\).*need \(3,\)"),
        ({"forward": lambda p: p["typo"]}, "KeyError: 'typo'"),
        ({"forward": lambda p: {"mean": np.zeros(3)}}, "'prediction'"),
        ({"prior": {"a": stats.norm, "b": stats.norm()}}, "'a' must be a frozen"),
        ({"prior": {"a": stats.poisson(3), "b": stats.norm()}}, "continuous"),
        ({"prior": {"a": stats.norm(0, -1), "b": stats.norm()}}, "invalid"),
        ({"observed": [1, np.inf, 2]}, "infinity"),
        ({"observed": ["one", "two", "three"]}, "numbers"),
        ({"noise_sd": 0}, "positive"),
        ({"noise_sd": "wide"}, "positive"),
        ({"noise_sd": stats.norm(1, 1)}, "positive"),
        ({"noise_sd": [1, 2]}, "broadcast"),
        ({"noise_sd": None}, "noise_sd="),
        ({"noise": noise.Poisson()}, "not both"),
        ({"noise_sd": None, "noise": noise.Poisson(), "observed": [1, 2.5, 3]}, "2.5"),
        ({"noise_sd": None, "noise": noise.LogNormal(1), "observed": [0, 2, 3]}, "positive"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message, line):
    with pytest.raises(SpecificationError, match=message):
        fit(ForwardProblem(**{"forward": line.forward, **line.model, **change}))
