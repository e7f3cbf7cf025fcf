import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import melding
from melding import Meld, Submodel, pooling
from melding.joint import stand_in
from melding.joint.callback import Callback
from melding.joint.exact import is_symbolic, symbolic_factor
from melding.joint.model import JointModel
from melding.joint.roles import entrants
from melding.pymc.compile import function, stabilised
from melding.staged.terms import BoundFactor
from melding.support import Support
from submodels import flu
from tests import gaussian
from tests.gaussian import Gaussian, assert_matches

QUIET = {"random_seed": 1, "progressbar": False}
RULES = {
    "log": pooling.Logarithmic(),
    "product": pooling.ProductOfExperts(),
    "linear": pooling.Linear(),
    "dictatorial": pooling.Dictatorial({"x0": "m1", "x1": "m1", "x2": "m2"}),
}


@pytest.fixture(scope="module")
def chain():
    rng = np.random.default_rng(1)
    parts = gaussian.chain(4, rng)
    submodels = [part.live() if part.name == "m2" else part.draws(rng) for part in parts]
    return parts, Meld(submodels).compare(RULES, method="joint", **QUIET)


@pytest.mark.parametrize("label", RULES)
def test_a_chain_with_dependent_priors_matches_its_closed_form(chain, label):
    parts, fits = chain
    assert_matches(fits[label], gaussian.exact(parts, RULES[label]))
    assert melding.summary(fits[label], ["x0", "x1", "x2"])["ess"].min() > 2000


def test_the_fit_is_stored_as_a_staged_one_is(chain, tmp_path):
    fit = chain[1]["linear"]
    assert (fit.attrs["method"], fit.attrs["sampler"]) == ("joint", "NUTS")
    assert fit.posterior["x0"].shape == (4, 2500)
    assert "approximate" in fit.posterior["m0::own"].attrs
    assert {"mcse_mean", "stages", "densities", "pooled_prior"} <= set(fit.children)
    fit.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as stored:
        pd.testing.assert_frame_equal(melding.summary(stored), melding.summary(fit))


@pytest.mark.parametrize(
    "links",
    [
        [["a", "b", "c"], ["a"], ["b"], ["c", "d"], ["d"]],
        [["a", "b"], ["b", "c"], ["c", "a"]],
    ],
    ids=["tree", "cycle"],
)
def test_other_graphs_match_their_closed_forms(rng, links):
    parts = gaussian.on_links(links, rng)
    fit = Meld([part.draws(rng) for part in parts]).sample(method="joint", **QUIET)
    assert_matches(fit, gaussian.exact(parts, pooling.Logarithmic()))


def test_pm_sample_runs_two_models_that_lie_eight_sds_apart():
    gap = 4 * 0.8**0.5 / 0.8
    parts = [Gaussian("left", ["x"], 0, 4, -gap), Gaussian("right", ["x"], 0, 4, gap)]
    model = Meld([parts[0].live(), parts[1].live()]).to_pymc()
    assert [rv.name for rv in model.free_RVs] == ["x", "left::own", "right::own"]
    fit = pm.sample(2000, model=model, chains=2, cores=1, **QUIET)
    assert_matches(fit, gaussian.exact(parts, pooling.Logarithmic()))


def test_one_model_computes_a_quantity_and_the_other_sends_a_message():
    parts = [Gaussian("a", ["x"], 0, 1, 1), Gaussian("b", ["x"], 1, 2, -1)]
    fit = Meld([part.live(derived=True) for part in parts]).sample(method="joint", **QUIET)
    assert list(fit["stages"]["role"].values[:2]) == ["evaluated", "message"]
    assert_matches(fit, gaussian.exact(parts, pooling.Logarithmic()))


def test_models_that_wait_on_each_other_cannot_both_enter():
    def computing(output, given):
        with pm.Model() as model:
            pm.Deterministic(output, pm.Normal(given) + pm.Normal("noise"))
        return Submodel.from_pymc(output, model, ["x", "y"])

    plan = Meld([computing("x", "y"), computing("y", "x")]).plan()
    assert list(entrants(plan)) == ["x"]


def test_the_error_counts_the_draws_behind_a_message_and_too_few_are_refused(rng):
    parts = [Gaussian("few", ["x"], 0, 4, 0.3, 0.3), Gaussian("many", ["x"], 0, 4, 0)]
    meld = Meld([parts[0].draws(rng, 400), parts[1].draws(rng)])
    assert 150 < melding.summary(meld.sample(method="joint", **QUIET), "x")["ess"].item() < 900
    meld = Meld([Gaussian("far", ["x"], 0, 4, 12).draws(rng, 400), parts[1].draws(rng, 400)])
    with pytest.raises(melding.UnreliableResult, match="beyond the draws") as refusal:
        meld.sample(method="joint", **QUIET)
    assert refusal.value.fit.attrs["method"] == "joint"
    with pytest.raises(melding.UnreliableResult, match="beyond the draws"):
        meld.to_pymc(**QUIET)


def test_modes_that_nuts_cannot_cross_keep_their_weights(rng):
    draws = rng.normal(np.where(rng.random((4, 10_000)) < 0.85, -8, 8))
    other = {"x": rng.normal(0, 20, (4, 10_000))}
    sources = [
        Submodel.from_draws(n, ["x"], d, "flat") for n, d in (("a", {"x": draws}), ("b", other))
    ]
    fit = Meld(sources).sample(method="joint", **QUIET)
    assert abs((fit.posterior["x"] > 0).mean() - 0.15) < 4 * (0.15 * 0.85 / 2500) ** 0.5


def test_a_stand_in_fitted_in_the_wrong_place_is_noticed(rng):
    plan = Meld([part.draws(rng, 400) for part in gaussian.chain(2, rng)]).plan()
    key = plan.correction[0].key
    bound = BoundFactor(plan.correction[0], {key: plan.graph.sources["m0"].exact_prior([0])})
    joint, points = JointModel(plan), rng.normal(size=(1000, 1))
    joint.add_numerical([bound], 0.05 * points)
    assert joint.misfit(0.05 * points) is None
    assert joint.misfit(points) == "x0"


def test_an_integer_link_matches_the_reference(shared):
    fit = Meld(flu.toy(), pooling.Linear()).sample(method="joint", **QUIET)
    assert fit.attrs["sampler"] == "Metropolis-within-Gibbs"
    assert fit.posterior["n"].dtype.kind == "i"
    rows = pd.read_csv(shared / "reference/toy_flu.csv").query("pooling == 'linear'")
    labels = {"n": "n", "p": "hospital::p", "q": "survey::q"}
    assert_matches(fit, {labels[row.variable]: (row.mean, row.sd) for row in rows.itertuples()})


def test_a_density_with_no_stand_in_is_called_exactly(rng):
    prior = stats.laplace(0, 0.5)
    op = Callback(lambda x: prior.logpdf(x).sum(axis=1), Support.of(5), rng.normal(size=(99, 5)))
    assert stand_in.fit(op.function, op.support, rng.normal(size=(999, 5))) is None
    with pm.Model() as joint:
        pm.Potential("prior", op.log_density(pm.Flat("x", shape=5)))
    point = {"x": rng.normal(size=5)}
    value, slope = joint.compile_fn([joint.logp(), joint.dlogp()])(point)
    assert value == pytest.approx(prior.logpdf(point["x"]).sum())
    assert slope == pytest.approx(-2 * np.sign(point["x"]))


def test_elements_labels_and_mixed_bounds_are_aligned(rng):
    with pm.Model(coords={"age": ["young", "old"], "site": [5, 6, 7]}) as first:
        pm.Gamma("rate", [2, 3], 1, dims="age")
        pm.Normal("y", pm.Normal("theta", [0, 1, 2], dims="site"), observed=[1, 2, 3], dims="site")
    with pm.Model(coords={"age": ["old", "young"], "site": [1, 2]}) as second:
        rate = pm.TruncatedNormal("rate", [4, 1], lower=0.5, upper=[9, np.inf], dims="age")
        pm.Normal("y", rate * pm.HalfNormal("effect"), observed=[1, 2], dims="site")
    submodels = [
        Submodel.from_pymc("a", first, {"rate": "rate", "effect": "theta[1]"}),
        Submodel.from_pymc("b", second, ["rate", "effect"]),
    ]
    meld = Meld(submodels, pooling.ProductOfExperts())
    model = meld.to_pymc()
    assert model.coords == {"age": ("young", "old"), "site": (5, 6, 7), "b::site": (1, 2)}
    assert model.named_vars_to_dims["a::theta"] == ("site",)

    def expected(real):
        young, old, effect = (
            0.5 + np.exp(real[0]),
            0.5 + 8.5 / (1 + np.exp(-real[1])),
            np.exp(real[2]),
        )
        theta, normal = np.array([real[3], effect, real[4]]), stats.norm.logpdf
        total = stats.gamma.logpdf([young, old], [2, 3]).sum() + normal([old - 4, young - 1]).sum()
        total += normal([*theta - [0, 1, 2], *theta - [1, 2, 3], effect]).sum()
        total += normal([old * effect - 1, young * effect - 2]).sum()
        return total + real[0] + real[2] + stats.logistic.logpdf(real[1])

    evaluate = function(model.value_vars, [model.logp(), model.dlogp()])
    gaps = []
    for real in rng.normal(size=(4, 5)):
        value, slope = evaluate(real[:2], np.array(real[2]), real[3:])
        gaps.append(value - expected(real))
        steps = [(expected(real + h) - expected(real - h)) / 2e-6 for h in 1e-6 * np.eye(5)]
        assert slope == pytest.approx(steps, abs=1e-4)
    assert np.ptp(gaps) < 1e-9

    for rule in (pooling.Linear({"a": 1, "b": 3}), pooling.Logarithmic(0.3)):
        plan, columns = Meld(submodels, rule).plan(), pt.vector(shape=(3,))
        for factor in plan.factors:
            assert is_symbolic(plan, factor)
            marginals = {
                key: plan.graph.sources[key.submodel].exact_prior(plan.graph.local(*key[:2]))
                for key in factor.keys
            }
            ours = stabilised(symbolic_factor(plan, factor, lambda own, c=columns: c[list(own)]))
            point = rng.uniform(1, 3, 3)
            theirs = BoundFactor(factor, marginals)(point[None])[0]
            assert function([columns], ours)(point) == pytest.approx(theirs)


@settings(max_examples=8)
@given(st.integers(1, 3), st.booleans(), st.integers(0, 1000))
def test_a_stand_in_follows_its_density_in_numpy_and_in_pytensor(size, integer, seed):
    rng = np.random.default_rng(seed)
    whole = (np.arange(size) == 0) & integer
    support = Support.of(size, 0, np.inf, whole)

    def density(values):
        return stats.gamma.logpdf(values + whole, 6).sum(axis=1) + np.tanh(values.sum(axis=1) / 9)

    region, fresh = np.where(
        whole, rng.poisson(2, (2, 3000, size)), rng.gamma(40, 0.1, (2, 3000, size))
    )
    fitted = stand_in.fit(density, support, region)
    assert np.std(fitted(support.to_real(fresh)) - density(fresh)) < 2 * stand_in.TOLERANCE
    rows = pt.matrix(shape=(2, size))
    symbolic = function([rows], stand_in.log_density([fitted, fitted], rows))
    real = support.to_real(fresh[:2]) + [[0], [100]]
    assert symbolic(real) == pytest.approx(fitted(real).sum())
    assert fitted(real)[1] < fitted(real)[0] - 30
