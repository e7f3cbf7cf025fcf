"""Integers whose likely values lie far apart, against enumeration."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from melding import Meld, Submodel
from melding.arrays import slopes
from melding.kernels import Population, Term
from melding.kernels.integers import IntegerMoves
from melding.support import Support
from tests.gaussian import assert_matches

QUIET = {"random_seed": 1, "progressbar": False}


def moments(values, weights):
    mean = np.average(values, weights=weights)
    return mean, np.average((values - mean) ** 2, weights=weights) ** 0.5


def drawn(mean, sd, rng):
    return Submodel.from_draws("a", ["x"], {"x": rng.normal(mean, sd, (4, 5000))}, stats.norm(0, 3))


@pytest.mark.parametrize("method", ["staged", "joint"])
def test_a_shared_class_is_found_whatever_its_label(method):
    means = np.array([0, 9, 9, 0.3])

    def source(name, y):
        with pm.Model() as model:
            pm.Normal("y", pt.as_tensor(means)[pm.Categorical("k", [0.25] * 4)], 0.5, observed=y)
        return Submodel.from_pymc(name, model, ["k"])

    fit = Meld([source("a", 0.5), source("b", 0.7)]).sample(method=method, **QUIET)
    weights = stats.norm.pdf(0.5, means, 0.5) * stats.norm.pdf(0.7, means, 0.5)
    assert_matches(fit, {"k": moments(np.arange(4), weights)})


def test_an_own_change_point_visits_both_candidates(rng):
    days = np.arange(60)
    y = np.where((days >= 15) & (days < 30) | (days >= 45), 2.0, 0) + 0.7 * (days == 20)
    with pm.Model() as model:
        pm.Normal("y", 2 * pm.math.ge(days, pm.DiscreteUniform("k", 0, 59)), 1, observed=y)
        pm.Normal("w", pm.Normal("x", 0, 3), 1, observed=2)
    fit = Meld([drawn(2, 0.3, rng), Submodel.from_pymc("b", model, ["x"])]).sample(**QUIET)
    weights = stats.norm.pdf(y, 2 * (days >= days[:, None])).prod(axis=1)
    assert_matches(fit, {"b::k": moments(days, weights)})


def test_a_supply_gives_way_to_an_indicator_that_must_move_it(rng):
    with pm.Model() as model:
        offset = pm.Normal("offset", 3 * pm.Bernoulli("z", 0.5), 0.2)
        pm.Normal("y", pm.Normal("x", 0, 3) + offset, 0.2, observed=2)
    fit = Meld([drawn(0, 1.2, rng), Submodel.from_pymc("b", model, ["x"])]).sample(**QUIET)
    z, x = np.meshgrid([0, 1], np.linspace(-6, 6, 3000))
    weights = stats.norm.pdf(x, 0, 1.2) * stats.norm.pdf(2, x + 3 * z, 0.08**0.5)
    assert_matches(fit, {"x": moments(x, weights), "b::z": moments(z, weights)})
    assert "held an integer still" in fit.attrs["repairs"]


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.sampled_from([3, 25]), st.booleans())
def test_the_moves_keep_any_target_whatever_they_learnt_from(seed, count, bounded):
    rng, size = np.random.default_rng(seed), 20_000
    masses, means = rng.dirichlet(np.full(count, 3.0)), rng.normal(0, 2, count)

    def log_density(states):
        k = states[:, 0].astype(int).clip(0, count - 1)
        height = np.log(masses[k]) - (states[:, 1] - means[k]) ** 2 / 2
        return np.where(k == states[:, 0], height, -np.inf)

    k = rng.choice(count, size, p=masses)
    population = Population([Term(np.arange(2), log_density)], np.c_[k, rng.normal(means[k])])
    bounds = Support.of(1, 0, count - 1, True) if bounded else Support.of(1, integer=True)
    moves = IntegerMoves(np.array([0]), bounds, np.array([1]))
    moves.adapt(population, np.c_[rng.integers(0, count // 2 + 1, 99), rng.normal(size=99)], rng)
    with np.errstate(all="ignore"):
        for _ in range(10):
            moves.step(population, rng, tuning=False)
    moved = population.states[:, 0].astype(int)
    assert (moved != k).mean() > 0.1
    assert stats.chisquare(np.bincount(moved, minlength=count), size * masses).pvalue > 1e-5
    assert stats.kstest(population.states[:, 1] - means[moved], "norm").pvalue > 1e-5


@given(st.integers(20, 2000))
def test_an_integer_that_has_not_moved_yet_carries_nothing(count):
    other = np.random.default_rng(count).normal(size=count)
    fitted = slopes(np.c_[np.ones(count), other], 2 * other[:, None])
    np.testing.assert_allclose(fitted, [[0], [2]], atol=1e-6)
