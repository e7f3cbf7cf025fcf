"""Hierarchies with an unknown scale, whose posteriors are funnels, against quadrature."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import melding
from melding import Meld, Submodel, pooling
from melding.kernels.hierarchy import MOST_PARENTS
from tests.gaussian import assert_matches

Y, SE = np.array([1.3, 0.2, -0.1, 0.9, 0.4, 1.4]), np.array([0.6, 0.5, 0.9, 0.7, 0.4, 1.0])
QUIET = {"random_seed": 1, "progressbar": False}


def population(centred):
    mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1)
    if centred:
        return pm.Normal("theta", mu, tau, shape=len(Y))
    return pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=len(Y)))


def assert_right(fit, owner):
    mu, tau = np.meshgrid(np.linspace(-5, 6, 400), np.arange(0.0025, 5, 0.005))
    fits = stats.norm.logpdf(Y, mu[..., None], np.hypot(SE, tau[..., None])).sum(axis=-1)
    weights = np.exp(fits - mu**2 / 8 - tau**2 / 2)
    mean = np.average(tau, weights=weights)
    sd = np.average((tau - mean) ** 2, weights=weights) ** 0.5
    assert_matches(fit, {f"{owner}::tau": (mean, sd)})
    neck, ess = np.average(tau < 0.1, weights=weights), melding.summary(fit)["ess"].min()
    found = (fit.posterior[f"{owner}::tau"] < 0.1).mean().item()
    assert found == pytest.approx(neck, abs=4 * np.sqrt(neck * (1 - neck) / ess))


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("method", ["staged", "joint"])
def test_a_split_at_the_members_reaches_the_neck(centred, method):
    with pm.Model() as model:
        pm.Normal("y", population(centred), SE, observed=Y)
    fit = melding.split(model, at=["theta"]).sample(method=method, **QUIET)
    assert_right(fit, "theta_prior")
    assert fit.attrs.get("sampler") != "NUTS", "which enters a neck only by luck"


def test_studies_as_draws_meet_a_non_centred_population(rng):
    with pm.Model() as model:
        population(centred=False)
    studies = [
        Submodel.from_draws(f"s{i}", {f"theta[{i}]": "x"}, {"x": draws}, "flat")
        for i, draws in enumerate(rng.normal(Y, SE, (5000, 4, len(Y))).T)
    ]
    submodels = [Submodel.from_pymc("all", model, ["theta"]), *studies]
    fit = Meld(submodels, pooling.Dictatorial("all")).sample(**QUIET)
    assert_right(fit, "all")
    mu, tau, z = (fit.posterior[f"all::{name}"].values for name in ("mu", "tau", "z"))
    np.testing.assert_allclose(
        mu[..., None] + tau[..., None] * z, fit.posterior["theta"], atol=1e-9
    )


def test_a_centred_model_supplies_from_its_whole_funnel():
    with pm.Model() as model:
        pm.Normal("y", population(centred=True), SE, observed=Y)
    vague = Submodel.from_summary("vague", ["mu"], 0.5, (-60, 61), prior="flat")
    meld = Meld([Submodel.from_pymc("all", model, ["mu"]), vague], pooling.Dictatorial("all"))
    assert_right(meld.sample(**QUIET), "all")


FORMS = {
    "scaled": (lambda mu, tau, z: (mu - z * tau * 2) / 3, True),
    "regression": (lambda mu, tau, z: mu * np.arange(3.0) + z / tau, True),
    "log": (lambda mu, tau, z: pm.math.exp(mu + tau * z), True),
    "logit": (lambda mu, tau, z: pm.math.invlogit(mu + tau * z), True),
    "clipped": (lambda mu, tau, z: mu + pm.math.maximum(tau - 0.3, 0) * z, False),
    "square": (lambda mu, tau, z: mu + tau * z * z, False),
    "inverse": (lambda mu, tau, z: mu + tau / z, False),
    "sum": (lambda mu, tau, z: mu + tau * z.cumsum(), False),
}


@pytest.mark.parametrize("form", FORMS)
def test_centring_keeps_the_prior(form, rng):
    function, linear = FORMS[form]
    with pm.Model() as model:
        z = pm.Normal("z", 0.5, 2, shape=3)
        theta = pm.Deterministic("theta", function(pm.Normal("mu"), pm.Gamma("tau", 4, 8), z))
    source = Submodel.from_pymc("m", model, ["theta"]).source
    assert source.evaluable == linear
    assert (source.support.upper == 1).all() == (form == "logit")
    draws = source.sample(1000, 4, rng)
    variables = {name: values for name, (_, values) in source.variables(draws.state).items()}
    expected = pm.draw([theta, z], 2000, random_seed=1, mode="FAST_COMPILE")
    for name, theirs in zip(["theta", "z"], expected, strict=True):
        assert stats.ks_2samp(variables[name][:, 2], theirs[:, 2]).pvalue > 1e-3


@pytest.mark.parametrize("coefficients", [10, MOST_PARENTS + 2])
def test_a_meta_regression_with_many_coefficients(coefficients, rng):
    design = rng.normal(size=(40, coefficients)) / coefficients**0.5
    y = rng.normal(design @ rng.normal(size=coefficients), 1.0)
    with pm.Model() as model:
        location = design @ pm.Normal("b", shape=coefficients)
        pm.Normal("y", pm.Normal("theta", location, pm.HalfNormal("tau")), 0.5, observed=y)
    tau = np.arange(0.005, 3, 0.01)
    spreads = [design @ design.T + (scale**2 + 0.25) * np.eye(len(y)) for scale in tau]
    weights = [stats.multivariate_normal(cov=s).pdf(y) for s in spreads] * stats.norm.pdf(tau)
    mean = np.average(tau, weights=weights)
    truth = mean, np.average((tau - mean) ** 2, weights=weights) ** 0.5
    assert_matches(melding.split(model, at=["theta"]).sample(**QUIET), {"theta_prior::tau": truth})
