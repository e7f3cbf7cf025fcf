"""Melds of live PyMC models."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import melding
from melding import Meld, SpecificationError, Submodel, UnreliableResult, pooling
from tests import gaussian
from tests.gaussian import Gaussian, assert_matches

RULES = {
    "log": pooling.Logarithmic(),
    "heavy": pooling.Logarithmic({"a": 1.5, "b": 0.2}),
    "product": pooling.ProductOfExperts(),
    "linear": pooling.Linear({"a": 0.3, "b": 0.7}),
    "a": pooling.Dictatorial("a"),
    "b": pooling.Dictatorial("b"),
}


def sample(submodels, rule=None, **options):
    return Meld(submodels, rule).sample(random_seed=1, progressbar=False, **options)


def observation(value=1.0, sd=1.0, name="b"):
    """A likelihood for x, under a flat prior."""
    return Submodel.from_summary(
        name, ["x"], value, stats.norm(value, sd).interval(0.95), prior="flat"
    )


def moments(values, weights):
    mean = np.average(values, weights=weights)
    return mean, np.average((values - mean) ** 2, weights=weights) ** 0.5


@pytest.mark.parametrize("derived", [(0, 0), (1, 0), (1, 1)], ids=["free", "one derived", "both"])
def test_poolings_that_differ_widely_reach_their_targets(derived):
    parts = [Gaussian("a", ["x"], -1.5, 0.5, 0.5, 1.5), Gaussian("b", ["x"], 2, 2.0, 0.0, 1.5)]
    meld = Meld([part.live(kind) for part, kind in zip(parts, derived, strict=True)])
    for label, fit in meld.compare(RULES, random_seed=1, progressbar=False).items():
        assert_matches(fit, gaussian.exact(parts, RULES[label]))
        table = melding.summary(fit)
        assert table.loc["x", "ess"] >= 2500
        assert table.loc[["a::own", "b::own"], "ess"].min() >= 1000


@pytest.mark.parametrize("derived", [False, True])
def test_posteriors_eight_sds_apart_are_repaired(derived):
    parts = [Gaussian("a", ["x"], 0, 100.0, -4), Gaussian("b", ["x"], 0, 100.0, 4)]
    fit = sample([part.live(derived) for part in parts])
    assert_matches(fit, gaussian.exact(parts, pooling.Logarithmic()))


def test_the_plain_update_has_the_same_target():
    parts = [Gaussian("a", ["x"], 0, 1.0, 0.5), Gaussian("b", ["x"], 1, 2.0, 0.0)]
    fit = sample([part.live() for part in parts], update="plain")
    assert_matches(fit, gaussian.exact(parts, pooling.Logarithmic()))


def test_bounded_quantities_carry_their_jacobians_when_weights_do_not_sum_to_one():
    with pm.Model() as first:
        pm.Binomial("y", 10, pm.Beta("x", 2, 3), observed=1)
    with pm.Model() as second:
        pm.Poisson("y", 5 * pm.Gamma("rate", 2, 4), observed=3)
    submodels = [
        Submodel.from_pymc("a", first, ["x"]),
        Submodel.from_pymc("b", second, {"x": "rate"}),
    ]
    x = np.linspace(1e-4, 1 - 1e-4, 5000)
    likelihood = stats.binom.pmf(1, 10, x) * stats.poisson.pmf(3, 5 * x)
    prior = stats.beta.pdf(x, 2, 3) ** 0.3 * stats.gamma.pdf(x, 2, scale=0.25) ** 1.4
    fit = sample(submodels, pooling.Logarithmic({"a": 0.3, "b": 1.4}))
    assert_matches(fit, {"x": moments(x, likelihood * prior)})


def test_a_bound_that_moves_with_another_parameter():
    with pm.Model() as model:
        pm.Uniform("x", 0, pm.Gamma("ceiling", 6, 2))
    rng = np.random.default_rng(0)
    ceiling = rng.gamma(6, 0.5, 1_000_000)
    x = rng.uniform(0, ceiling)
    weights = stats.norm.pdf(x, 2.5, 0.5)
    fit = sample([Submodel.from_pymc("a", model, ["x"]), observation(2.5, 0.5)], RULES["a"])
    assert_matches(fit, {"x": moments(x, weights), "a::ceiling": moments(ceiling, weights)})
    assert (fit.posterior["x"] < fit.posterior["a::ceiling"]).all()


def test_a_later_sub_model_with_a_discrete_and_many_continuous_parameters():
    with pm.Model() as model:
        x, side = pm.Normal("x", 0, 2), pm.Bernoulli("side", 0.3)
        pm.Normal("effects", x, 1, shape=150)
        pm.Normal("y", x + side, 1, observed=2.0)
    rng = np.random.default_rng(0)
    draws = Submodel.from_draws("b", ["x"], {"x": rng.normal(0.5, 0.7, (4, 5000))}, "flat")
    fit = sample([Submodel.from_pymc("a", model, ["x"]), draws], RULES["a"])
    x, side = (grid.ravel() for grid in np.meshgrid(np.linspace(-5, 6, 2000), [0, 1]))
    weights = stats.norm.pdf(x, 0, 2) * stats.norm.pdf(x, 0.5, 0.7) * stats.norm.pdf(2, x + side)
    weights *= stats.bernoulli.pmf(side, 0.3)
    mean, sd = moments(x, weights)
    truth = {
        "x": (mean, sd),
        "a::side": moments(side, weights),
        "a::effects[7]": (mean, np.hypot(sd, 1)),
    }
    assert_matches(fit, truth)
    assert fit.stages["role"].sel(stage="a") == "evaluated"


def test_studies_feed_the_elements_of_a_hierarchical_model(rng):
    count, sd = 50, 0.7
    y = rng.normal(1, 1.2, count)
    with pm.Model() as model:
        pm.Normal("theta", pm.Normal("mu", 0, 3), 1, shape=count)
    top = Submodel.from_pymc("top", model, {f"t{j}": f"theta[{j}]" for j in range(count)})
    studies = [
        Submodel.from_draws(f"s{j}", {f"t{j}": "x"}, {"x": rng.normal(y[j], sd, (4, 2000))}, "flat")
        for j in range(count)
    ]
    with pytest.raises(SpecificationError, match="gathers.*Dictatorial\\('top'\\)"):
        sample([top, *studies])
    covariance = np.linalg.inv(np.linalg.inv(np.eye(count) + 9) + np.eye(count) / sd**2)
    mean = covariance @ y / sd**2
    truth = {f"t{j}": (mean[j], covariance[j, j] ** 0.5) for j in range(count)}
    precision = 1 / 9 + count / (1 + sd**2)
    truth["top::mu"] = y.sum() / (1 + sd**2) / precision, precision**-0.5
    assert_matches(sample([top, *studies], pooling.Dictatorial("top")), truth)


@pytest.mark.parametrize("role", ["prior", "likelihood"])
def test_a_potential_counts_as_the_user_says(role):
    with pm.Model() as model:
        parent = pm.Normal("parent")
        pm.Normal("x", parent)
        pm.Potential("nudge", -((parent - 2) ** 2) / 2)
    rule = pooling.Logarithmic({"a": 0.2, "b": 1})
    with pytest.raises(SpecificationError, match="'a'.*'x'.*nudge.*prior_potentials"):
        sample([Submodel.from_pymc("a", model, ["x"]), observation()], rule)
    told = Submodel.from_pymc("a", model, ["x"], prior_potentials=["nudge"] * (role == "prior"))
    x = np.linspace(-10, 12, 4000)
    posterior = stats.norm.pdf(x, 1, 1.5**0.5)
    prior = posterior if role == "prior" else stats.norm.pdf(x, 0, 2**0.5)
    exact = moments(x, posterior * prior**-0.8 * stats.norm.pdf(x, 3, 1.5))
    assert_matches(sample([told, observation(3, 1.5)], rule), {"x": exact})


def _ordered():
    pair = pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1])
    pm.Deterministic("x", pair[1])
    return stats.skewnorm(1)


def _density_only():
    pm.Normal("x", pm.CustomDist("parent", logp=lambda value: -(value**2) / 2), 1)
    return stats.norm(0, 2**0.5)


def _random_walk():
    walk = pm.GaussianRandomWalk("walk", 0.5, init_dist=pm.Normal.dist(), steps=3)
    pm.Deterministic("x", walk[-1])
    return stats.norm(1.5, 2)


def _multivariate():
    pm.Deterministic("x", pm.MvNormal("v", pm.Normal("m", shape=2), [[1, 0.5], [0.5, 1]]).sum())
    return stats.norm(0, 5**0.5)


def _simplex():
    pm.Deterministic("x", pm.Dirichlet("p", [2.0, 3, 4])[:2].sum())
    return stats.beta(5, 4)


def _truncated():
    pm.Truncated("x", pm.Normal.dist(), lower=-0.5)
    return stats.truncnorm(-0.5, np.inf)


def _mixture():
    pm.NormalMixture("x", [0.5, 0.5], pm.Normal("m", 0, [1e-3, 1e-3]) + [0, 1e-3], [1, 1])
    return stats.norm()


@pytest.mark.parametrize(
    "build", [_ordered, _density_only, _random_walk, _multivariate, _simplex, _truncated, _mixture]
)
def test_prior_marginals_leave_all_the_data_out(build):
    with pm.Model() as model:
        exact = build()
        pm.Normal("y", model["x"], pm.HalfFlat("noise"), observed=[50.0, 60.0, 70.0])
    source = Submodel.from_pymc("a", model, ["x"]).source
    if marginal := source.exact_prior([0]):
        points = exact.ppf([[0.1], [0.5], [0.9]])
        assert marginal.log_density(points) == pytest.approx(exact.logpdf(points[:, 0]))
    else:
        draws = source.sample_prior([0], 40_000, np.random.default_rng(0))
        mean, sd = moments(draws.shared[:, 0], draws.weights)
        error = exact.std() / draws.ess**0.5
        assert abs(mean - exact.mean()) < 4 * error and abs(sd - exact.std()) < 4 * error


@pytest.mark.parametrize(
    ("expression", "bounds"),
    [
        (lambda v: pt.exp(v["a"]).sum() * v["s"], (0, np.inf)),
        (lambda v: 1 - pm.math.sigmoid(v["a"][0]) * v["p"], (0, 1)),
        (lambda v: v["s"] - v["p"], (-1, np.inf)),
        (lambda v: np.log(v["p"]), (-np.inf, 0)),
        (lambda v: v["a"][0] / v["s"], (-np.inf, np.inf)),
    ],
)
def test_bounds_are_read_off_the_arithmetic(expression, bounds):
    with pm.Model() as model:
        pm.Normal("a", shape=2), pm.HalfNormal("s"), pm.Beta("p", 2, 2)
    support = Submodel.from_pymc("a", model, {"x": expression}).source.support
    assert (support.lower[0], support.upper[0]) == bounds


@pytest.fixture
def fitted(rng):
    """A model with an exact fit of it."""
    with pm.Model(coords={"group": ["u", "v"]}) as model:
        x = pm.Normal("x", dims="group")
        pm.Deterministic("total", x.sum())
        pm.Normal("y", x, observed=pm.Data("data", [1.0, -1.0]))
    values = rng.normal([0.5, -0.5], 0.5**0.5, (4, 2500, 2))
    posterior = xr.Dataset({"x": (("chain", "draw", "group"), values)}, {"group": ["u", "v"]})
    posterior["total"] = posterior["x"].sum("group")
    return model, xr.DataTree.from_dict({"posterior": posterior})


def test_a_given_fit_is_used_and_neither_it_nor_the_model_changes(fitted):
    model, fit = fitted
    before = fit.copy(deep=True), dict(model.named_vars), dict(model.rvs_to_transforms)
    rng_state = model["x"].owner.inputs[0].get_value().bit_generator.state
    shuffled = fit.sel(group=["v", "u"])
    submodel = Submodel.from_pymc("a", model, {"x": "total"}, posterior=shuffled)
    pm.set_data({"data": [30.0, 30.0]}, model)
    melded = sample([submodel, observation()], RULES["a"])
    assert_matches(melded, {"x": (0.5, 0.5**0.5), "a::x[u]": (0.75, 0.375**0.5)})
    assert melded.stages["draws"].sel(stage="a") == 10_000
    assert fit.identical(before[0])
    assert (dict(model.named_vars), dict(model.rvs_to_transforms)) == before[1:]
    assert model["x"].owner.inputs[0].get_value().bit_generator.state == rng_state


def test_the_data_are_those_at_the_time_of_wrapping(fitted):
    model, _ = fitted
    first = Submodel.from_pymc("a", model, {"x": "x[u]"})
    pm.set_data({"data": [3.0, 0.0]}, model)
    fit = sample([first, Submodel.from_pymc("b", model, {"x": "x[0]"})])
    assert_matches(fit, {"x": (4 / 3, 3**-0.5), "a::x[v]": (-0.5, 0.5**0.5)})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda draws: draws.drop_vars("x"), "no draws of 'x'"),
        (lambda draws: draws.isel(group=[0]), "shape"),
        (lambda draws: draws.assign_coords(group=["p", "q"]), "labels"),
        (lambda draws: draws.assign(total=draws["total"] * 2), "'total' is not what"),
        (lambda draws: draws[["x"]] + 1.5, "do not follow"),
        (lambda draws: draws[["x"]] * 3, "do not follow"),
    ],
)
def test_a_fit_that_does_not_match_its_model_is_refused(fitted, spoil, cause):
    model, fit = fitted
    with pytest.raises(SpecificationError, match=f"'a'.*does not match.*{cause}"):
        Submodel.from_pymc("a", model, ["x"], posterior=spoil(fit["posterior"].to_dataset()))


def test_a_fit_to_other_data_is_refused(fitted):
    model, fit = fitted
    fit["observed_data"] = xr.Dataset({"y": ("n", [1.0, -1.1])})
    with pytest.raises(SpecificationError, match="other values of 'y'"):
        Submodel.from_pymc("a", model, ["x"], posterior=fit)


def test_a_supplier_that_cannot_be_made_to_converge_is_refused():
    with pm.Model() as model:
        parts = pm.Normal("parts", 0, 10, shape=3)
        pm.Normal("y", parts**2, 0.1, observed=[25.0, 25.0, 25.0])
        pm.Deterministic("x", (parts * [1, 2, 4]).sum())
    with pytest.raises(UnreliableResult, match="'a'.*'x'.*R-hat") as refusal:
        sample([Submodel.from_pymc("a", model, ["x"]), observation(0, 50)], RULES["a"])
    assert refusal.value.fit.stages["r_hat"].sel(stage="a") > 1.05


def on_grid(values, density):
    mean = np.average(values, weights=density)
    return mean, np.average((values - mean) ** 2, weights=density) ** 0.5


@pytest.mark.parametrize("derived", [False, True])
def test_a_mode_that_no_chain_starts_in_is_found(derived):
    with pm.Model() as squared:
        parts = pm.Normal("parts", 0.5, 4.5**0.5, shape=2) if derived else None
        x = pm.Deterministic("x", parts.sum()) if derived else pm.Normal("x", 1, 3)
        pm.Normal("y", x**2, 0.5, observed=9.0)
    paper = Submodel.from_summary("paper", ["x"], -1, (-8.84, 6.84), prior="flat")
    meld = Meld([Submodel.from_pymc("a", squared, ["x"]), paper], pooling.Dictatorial("a"))
    x, normal = np.linspace(-6, 6, 8000), stats.norm.pdf
    truth = on_grid(x, normal(x, 1, 3) * normal(9, x**2, 0.5) * normal(x, -1, 4))
    for seed in (1, 2):
        assert_matches(meld.sample(random_seed=seed, progressbar=False), {"x": truth})


def test_an_own_parameter_that_the_meld_makes_bimodal_keeps_its_weights():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", 1, 2) ** 2 - pm.Normal("x", 0, 3), 0.3, observed=1.0)
    paper = Submodel.from_summary("paper", ["x"], 4, (3.02, 4.98), prior="flat")
    meld = Meld([Submodel.from_pymc("b", model, ["x"]), paper], pooling.Dictatorial("b"))
    (x, u), normal = np.meshgrid(np.linspace(0, 8, 400), np.linspace(-5, 5, 2000)), stats.norm.pdf
    density = normal(x, 0, 3) * normal(x, 4, 0.5) * normal(u, 1, 2) * normal(u**2 - x, 1, 0.3)
    truth = {"x": on_grid(x, density), "b::u": on_grid(u, density)}
    assert_matches(meld.sample(random_seed=1, progressbar=False), truth)


def test_a_probability_piled_near_zero_and_derived_on_both_sides():
    with pm.Model() as ratio:
        u, v = pm.Gamma("u", 1, 1), pm.Gamma("v", 3, 1)
        pm.Binomial("y", 10, pm.Deterministic("x", u / (u + v)), observed=0)
    with pm.Model() as probit:
        pm.Binomial("y", 5, pm.Deterministic("x", pm.math.invprobit(pm.Normal("z"))), observed=0)
    models = {"ratio": ratio, "probit": probit}
    meld = Meld([Submodel.from_pymc(n, m, ["x"], support=(0, 1)) for n, m in models.items()])
    exact = stats.beta(1, 17)
    assert_matches(
        meld.sample(random_seed=1, progressbar=False), {"x": (exact.mean(), exact.std())}
    )


def test_an_elementwise_function_keeps_its_labels():
    with pm.Model(coords={"age": ["young", "old"]}) as model:
        pm.LogNormal("rate", dims="age")
    shared = {"kept": lambda v: 2 * pm.math.log(v["rate"]), "lost": lambda v: v["rate"][::-1]}
    kept, lost = Submodel.from_pymc("a", model, shared).source.quantities
    assert kept.layout.labels(0) == ["young", "old"] and lost.layout.labels(0) is None
