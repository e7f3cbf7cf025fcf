"""Small PyMC models run on NumPy, and must give what PyMC and the compiled code give."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from melding import Meld, Submodel, pooling
from melding.pymc.density import ModelDensity
from melding.pymc.evaluator import Interpreted
from melding.pymc.program import Program
from tests.gaussian import assert_matches

PYTHON = pytensor.compile.Mode("py", "minimum_compile")
GROUP = np.arange(12) % 3
Y = np.random.default_rng(0).normal(1, 1, 12)


def grouped():
    effect = pm.Normal("x") + pm.HalfNormal("sd") * pm.ZeroSumNormal("z", shape=3)
    pm.StudentT("y", 4, effect[GROUP], observed=Y)


def mixed():
    means = pm.Normal("means", [0, 1], transform=pm.distributions.transforms.ordered)
    weights = pm.Dirichlet("weights", [2, 2])
    pm.NormalMixture("y", weights, means, pm.Gamma("x", 2, 2), observed=Y)


def counted():
    rate = pm.Deterministic("rate", pt.exp(pm.Normal("x") + pm.Data("log_size", Y / 4)))
    pm.NegativeBinomial("y", mu=rate, alpha=pm.Exponential("alpha", 1), observed=GROUP)


def censored():
    times = pm.Weibull.dist(pm.LogNormal("x"), pm.Uniform("scale", 0.5, 4))
    pm.Censored("y", times, None, 1.5, observed=np.abs(Y).clip(0.1, 1.5))


def ordinal():
    cuts = pm.Normal("cuts", [-1, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", pm.Normal("x") ** 3 * Y, cuts, observed=GROUP)


def density_of(build):
    with pm.Model() as model:
        build()
    return model, Submodel.from_pymc("m", model, ["x"]).source.density()


@pytest.mark.parametrize("build", [grouped, mixed, counted, censored, ordinal])
def test_the_density_and_gradient_are_pymcs(build, rng):
    model, density = density_of(build)
    assert isinstance(density._evaluator, Interpreted)
    states = density.snapshot.initial_state + rng.normal(0, 0.3, (5, density.size))
    logp, variables = model.logp(), model.value_vars
    reference = pytensor.function(variables, [logp, *pt.grad(logp, variables)], PYTHON)
    shapes = [np.shape(value) for value in model.initial_point().values()]
    values, gradients = density.gradient(states)
    for state, value, gradient in zip(states, values, gradients, strict=True):
        parts = np.split(state, np.cumsum([np.prod(shape, dtype=int) for shape in shapes])[:-1])
        expected, *slopes = reference(*map(np.reshape, parts, shapes))
        assert value == pytest.approx(expected)
        np.testing.assert_allclose(gradient, np.concatenate(list(map(np.ravel, slopes))), 1e-6)
    np.testing.assert_allclose(density.log_density(states), values)


def test_an_index_out_of_range_spoils_only_its_own_row():
    def build():
        means = pt.as_tensor([0.0, 1.0, 5.0])[pm.Poisson("k", 1, shape=2)]
        pm.Normal("y", pm.Normal("x") + means, observed=[1.0, 2.0])

    model, density = density_of(build)
    assert isinstance(density._evaluator, Interpreted)
    expected = model.compile_logp(mode=PYTHON)({"k": np.array([2, 1]), "x": 0.5})
    values = density.log_density(np.array([[2, 1, 0.5], [3, 1, 0.5]]))
    np.testing.assert_allclose(values, [expected, -np.inf])


STEPS = [
    lambda x, y: x * y * 2,
    lambda x, y: pt.switch(x > y, x, np.int8(3)),
    lambda x, y: x + y.sum(axis=1, keepdims=True),
    lambda x, y: x[:, ::-1] - y.T.T,
    lambda x, y: pt.exp((x > 0).astype("int8")) + y,
    lambda x, y: x[:, [0, 0, 2]].inc(y[:, :1]),
    lambda x, y: pt.add(x, y, x, 1),
]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), max_size=8)
)
def test_a_program_computes_what_pytensor_does(steps):
    results = [rows := pt.tensor(shape=(None, 3))]
    for step, first, second in steps:
        results.append(step(results[first % len(results)], results[second % len(results)]))
    values = np.random.default_rng(len(steps)).normal(size=(4, 3))
    untouched, outputs = values.copy(), results[-2:]
    expected = pytensor.function([rows], outputs, PYTHON)(values)
    for ours, theirs in zip(Program([rows], outputs)(values), expected, strict=True):
        np.testing.assert_allclose(ours, theirs)
    np.testing.assert_array_equal(values, untouched)


def test_an_easy_model_is_fitted_without_compiling(rng, monkeypatch):
    def skewed():
        pm.Poisson("y", pm.Gamma("x", 2, 1), observed=[3, 1])

    _, density = density_of(skewed)
    monkeypatch.delattr(ModelDensity, "nuts")
    draws, truth = density.sample(1000, 4, rng), stats.gamma(6, scale=1 / 3)
    assert isinstance(density._evaluator, Interpreted)
    assert abs(draws.shared.mean() - truth.mean()) < 4 * truth.std() / draws.ess**0.5
    assert draws.shared.std() == pytest.approx(truth.std(), rel=4 / draws.ess**0.5)


def test_a_thin_curved_ridge_is_left_to_nuts(rng, monkeypatch):
    def ridge():
        pm.Normal("y", pm.Normal("x", 0, 10) - pm.Normal("z") ** 2, 0.03, observed=0)

    def nuts(*_):
        raise InterruptedError

    monkeypatch.setattr(ModelDensity, "nuts", nuts)
    with pytest.raises(InterruptedError):
        density_of(ridge)[1].sample(1000, 4, rng)


@pytest.mark.parametrize(("light", "sd", "centre"), [(0.05, 1, 3), (0.1, 2, 12)])
def test_a_light_distant_mode_keeps_its_weight(light, sd, centre):
    with pm.Model() as model:
        x = pm.Normal("x", 0, 100)
        parts = pm.Normal.dist([0, centre], [0.05, sd])
        pm.Potential("p", pm.math.logsumexp(pm.logp(parts, x) + np.log([1 - light, light])))
        pm.Normal("y", x, 1000, observed=0)
    submodels = [
        Submodel.from_pymc("modes", model, ["x"], prior_potentials=[]),
        Submodel.from_summary("vague", ["x"], 0, (-200, 200), prior="flat"),
    ]
    fit = Meld(submodels, pooling.ProductOfExperts()).sample(random_seed=1, progressbar=False)
    mean, square = light * centre, light * (centre**2 + sd**2) + (1 - light) * 0.05**2
    assert_matches(fit, {"x": (mean, np.sqrt(square - mean**2))})
