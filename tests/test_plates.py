import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import melding
from melding import Meld, SpecificationError, Submodel, pooling

SIZE = 12
LABELS = list(range(SIZE, 0, -1))  # numbers that are not positions
Y = np.random.default_rng(5).normal(1.0, 1.2, SIZE)


def studies_model():
    with pm.Model(coords={"site": LABELS}) as model:
        effect = pm.Normal("effect", 0, 2, dims="site")
        level = pm.Normal("level", effect, 0.6, dims="site")
        pm.Normal("y", level, 0.8, observed=Y, dims="site")
    return model


@pytest.fixture(scope="module")
def studies():
    return Submodel.from_pymc("studies", studies_model(), ["effect"], plate="site")


@pytest.fixture(scope="module")
def population():
    with pm.Model(coords={"site": LABELS[::-1]}) as model:
        pm.Normal("effect", pm.Normal("centre", 0, 3), 1.2, dims="site")
    return Submodel.from_pymc("population", model, ["effect"], plate="site")


def as_draws(values):
    chains = values.reshape(4, -1, values.shape[1])
    return xr.Dataset({"effect": (("chain", "draw", "site"), chains)})


def drawn(name, y, rng):
    values = rng.normal(0.8 * y, 0.8**0.5, (8000, len(y)))
    return Submodel.from_draws(name, ["effect"], as_draws(values), stats.norm(0, 2), plate="site")


def assert_matches(fit, name, mean, variance):
    draws, error = fit.posterior[name], fit["mcse_mean"][name]
    if "site" in draws.dims and set(draws["site"].values) == set(LABELS):
        draws, error = draws.sel(site=LABELS), error.sel(site=LABELS)
    assert (error < 0.05 * np.sqrt(variance)).all()
    assert (abs(draws.mean(("chain", "draw")) - mean) < 4.5 * error).all()
    np.testing.assert_allclose(draws.std(("chain", "draw")), np.sqrt(variance), rtol=0.07)


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        (pooling.Logarithmic(), (0.5, 0.5)),
        (pooling.Logarithmic({"studies": 0.2, "population": 1.0}), (0.2, 1.0)),
        (pooling.Dictatorial("studies"), (1.0, 0.0)),
    ],
)
def test_members_under_a_hierarchy_match_the_closed_form(studies, population, rule, weights):
    fit = Meld([studies, population], rule).sample(random_seed=1, progressbar=False)
    prior = np.linalg.inv(9 + 1.2**2 * np.eye(SIZE))
    covariance = np.linalg.inv((1 + weights[0] / 4) * np.eye(SIZE) + weights[1] * prior)
    mean, variance = covariance @ Y, np.diag(covariance)
    assert_matches(fit, "effect", mean, variance)
    assert_matches(fit, "studies::level", 0.64 * mean + 0.36 * Y, 0.64**2 * variance + 0.48**2)
    slope = 9 * prior.sum(axis=0)
    spread = 9 * (1 - slope.sum()) + slope @ covariance @ slope
    assert_matches(fit, "population::centre", slope @ mean, spread)


def test_the_averaged_prior_matches_the_closed_form(population, rng):
    points = rng.normal(7.0, 0.8, (200, SIZE))  # far out in the prior of the centre
    marginal = population.source.common.average(points, rng).marginal
    exact = stats.multivariate_normal(np.zeros(SIZE), 9 + 1.2**2 * np.eye(SIZE)).logpdf(points)
    error = np.linalg.norm(marginal.errors(points), axis=0)
    assert error.max() < 0.1
    assert (abs(marginal.log_density(points) - exact) < 5 * error).all()
    assert marginal.covers(points).all() and not marginal.covers(points - 8).any()


def test_two_plates_of_draws_meld_member_by_member(rng):
    plates = [drawn("first", Y, rng), drawn("second", Y + 0.5, rng)]
    fit = Meld(plates).sample(random_seed=1, progressbar=False)
    assert_matches(fit, "effect", (2 * Y + 0.5) / 2.25, np.full(SIZE, 1 / 2.25))


def test_a_plate_is_fitted_once_for_all_its_members(studies, population, monkeypatch):
    calls, sample = [], studies.source.sample
    monkeypatch.setattr(
        studies.source, "sample", lambda *a, **k: calls.append(a) or sample(*a, **k)
    )
    with Meld([studies, population]).stage_one(1, progressbar=False) as one:
        assert len(calls) == 1 and one.fit("studies[12]").shared.shape[1] == 1


@given(st.integers(2, 30), st.integers(0, 2**32), st.booleans())
def test_draws_are_refused_exactly_when_members_share_a_cause(size, seed, tied):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(2000, size)) + tied * 0.7 * rng.normal(size=(2000, 1))
    arguments = "a", ["effect"], as_draws(values), "flat"
    if tied:
        with pytest.raises(SpecificationError, match="not independent"):
            Submodel.from_draws(*arguments, plate="site")
    else:
        assert len(Submodel.from_draws(*arguments, plate="site").source.members) == size


@pytest.mark.parametrize(
    ("addition", "shared", "plate", "message"),
    [
        (lambda x: pm.Potential("tie", -((x[3] - x[7]) ** 2)), "x", "site", "not a sum"),
        (lambda x: pm.Deterministic("z", x.cumsum(), dims="site"), "z", "site", "another's"),
        (
            lambda x: pm.Deterministic("z", x**3 + pm.Normal("m"), dims="site"),
            "z",
            "site",
            "centred",
        ),
        (lambda x: None, "x", "sight", "Did you mean 'site'"),
    ],
)
def test_false_plates_are_refused(addition, shared, plate, message):
    with pm.Model(coords={"site": LABELS}) as model:
        addition(pm.Normal("x", dims="site"))
    with pytest.raises(melding.SpecificationError, match=message):
        Submodel.from_pymc("a", model, [shared], plate=plate)


def test_a_linear_pool_mixes_the_plates_whole_prior(rng):
    y = np.array([0.1, 0.9, -0.6, 1.5])
    with pm.Model(coords={"site": range(4)}) as model:
        pm.Normal("effect", pm.Normal("centre", 0, 1), 0.5, dims="site")
    meld = Meld([drawn("studies", y, rng), Submodel.from_pymc("all", model, ["effect"])])
    effects = rng.normal(y, 1, (1_000_000, 4))
    together = stats.multivariate_normal.pdf(effects, cov=1 + np.eye(4) / 4)
    weights = stats.norm.pdf(effects, 0, 2).prod(axis=1) + together
    mean = np.average(effects, 0, weights)
    rules = {
        "linear": pooling.Linear(),
        "own": pooling.Pointwise(lambda logs: np.logaddexp(logs["studies"], logs["all"])),
    }
    for fit in meld.compare(rules, random_seed=1, progressbar=False).values():
        assert_matches(fit, "effect", mean, np.average((effects - mean) ** 2, 0, weights))
    with pytest.raises(SpecificationError, match="Give the plate one weight"):
        Meld(meld.submodels, pooling.Linear({"studies": 1, "studies[0]": 2, "all": 1}))
