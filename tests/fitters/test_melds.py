"""Simulators inside melds. The line's slope is N(4/3, 4/15) given its own data."""

from concurrent.futures import ThreadPoolExecutor
from threading import current_thread, main_thread

import numpy as np
import pytest
from scipy import stats

import melding
from melding import Meld, SpecificationError, Submodel, UnreliableResult, fitters, pooling

EXPERTS = pooling.ProductOfExperts()


def outside(name, mean, sd):
    draws = np.random.default_rng(0).normal(mean, sd, (4, 20_000))
    return Submodel.from_draws("outside", [name], {name: draws}, prior=stats.norm(0, 100))


def run(*submodels, rule=EXPERTS, **options):
    return Meld(submodels, pooling=rule).sample(random_seed=1, progressbar=False, **options)


def assert_normal(fit, name, mean, variance):
    row = melding.summary(fit).loc[name]
    assert row["ess"] > 400
    assert abs(row["mean"] - mean) < 4 * row["mcse_mean"]
    assert row["sd"] == pytest.approx(np.sqrt(variance), rel=4 / np.sqrt(2 * row["ess"]))


def updated(line, direction, value, variance):
    """The line's posterior after one more normal observation of ``direction @ (a, b)``."""
    gain = line.covariance @ direction / (direction @ line.covariance @ direction + variance)
    mean = line.mean + gain * (value - direction @ line.mean)
    return mean, line.covariance - np.outer(gain, direction @ line.covariance)


@pytest.mark.parametrize("fitter", [None, fitters.IterativeEnKF(), fitters.ESMDA(), fitters.ABC()])
def test_a_fit_supplies_a_meld_and_an_approximate_one_is_marked(fitter, line):
    ours = Submodel.from_forward_model(
        "line", line.forward, ["b"], **line.model, vectorized=True, fitter=fitter
    )
    fit = run(ours, outside("b", 1.0, 0.5))
    mean, covariance = updated(line, np.array([0, 1]), 1.0, 0.25)
    assert_normal(fit, "b", mean[1], covariance[1, 1])
    assert_normal(fit, "line::a", mean[0], covariance[0, 0])
    assert ("'line'" in fit.posterior.attrs.get("approximate", "")) == (fitter is not None)


def test_it_is_evaluated_when_the_meld_lies_beyond_its_own_draws(line):
    threads = set()

    def forward(p):
        threads.add(current_thread())
        return line.forward(p)

    with ThreadPoolExecutor(1) as pool:
        ours = Submodel.from_forward_model(
            "line", forward, ["b"], **line.model, vectorized=True, executor=pool
        )
        threads.clear()
        fit = run(ours, outside("b", 4.0, 0.05))
    mean, covariance = updated(line, np.array([0, 1]), 4.0, 0.05**2)
    assert_normal(fit, "line::a", mean[0], covariance[0, 0])
    assert threads and main_thread() not in threads


def test_failures_met_only_in_the_later_stage_are_refused(line):
    def forward(p):
        return np.where(p["b"][:, None] > 4, np.nan, line.forward(p))

    ours = Submodel.from_forward_model("line", forward, ["b"], **line.model, vectorized=True)
    with pytest.raises(UnreliableResult, match="'line'.*solver fails"):
        run(ours, outside("b", 4.0, 0.05))


@pytest.mark.parametrize("local", ["prediction[2]", "end", lambda v: v["a"] + 2 * v["b"]])
def test_an_output_is_shared_and_its_prior_divided_out(local, line):
    def forward(p):
        return {"prediction": line.forward(p), "end": p["a"] + 2 * p["b"]}

    ours = Submodel.from_forward_model("line", forward, {"x": local}, **line.model, vectorized=True)
    fit = run(ours, outside("x", 3.0, 1.0), rule=pooling.Dictatorial("outside"))
    # Alone, x is N(11/3, 2/3) from a prior of N(0, 5).
    precision = 3 / 2 - 1 / 5 + 1
    assert_normal(fit, "x", (11 / 2 + 3) / precision, 1 / precision)


def test_a_saved_fit_is_melded_without_another_solve_and_stays_marked(line, tmp_path):
    fitters.fit(line.problem, fitters.ESMDA(5000), random_seed=1).to_netcdf(tmp_path / "line.nc")
    solves = []

    def forward(p):
        solves.append(p)
        return line.forward(p)

    ours = Submodel.from_forward_model(
        "line", forward, ["b"], **line.model, posterior=tmp_path / "line.nc"
    )
    solves.clear()
    fit = run(ours, outside("b", 1.0, 0.5))
    mean, covariance = updated(line, np.array([0, 1]), 1.0, 0.25)
    assert_normal(fit, "b", mean[1], covariance[1, 1])
    assert not solves
    assert "ES-MDA" in fit.posterior.attrs["approximate"]


def test_mistakes_show_when_the_submodel_is_made(line):
    def make(forward=line.forward, shared=("b",), **changes):
        return Submodel.from_forward_model("line", forward, shared, **{**line.model, **changes})

    with pytest.raises(SpecificationError, match="'line'.*KeyError: 'slope'"):
        make(lambda p: p["slope"])
    with pytest.raises(SpecificationError, match="'line'.*no variable 'c'"):
        make(shared=["c"])
    with pytest.raises(SpecificationError, match="'line'.*too small"):
        make(fitter=fitters.IterativeEnKF(members=5))
    with pytest.raises(SpecificationError, match="'line'.*no noise model"):
        make(noise_sd=None)
    with pytest.raises(SpecificationError, match="only its parameters"):
        make(lambda p, rng: rng.normal(size=3), ["prediction"], fitter=fitters.ABC())
