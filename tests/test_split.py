import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import melding
from melding.pymc.compile import batched, stabilised
from melding.pymc.snapshot import Snapshot
from submodels import hiv, owls
from tests.gaussian import assert_matches


def log_density(model, draws):
    """On the variables' own scales, at ``draws``: name -> (draw, ...)."""
    snapshot = Snapshot(model)
    terms = snapshot.value_terms(snapshot.free + snapshot.observed)
    total = stabilised(sum(t.sum() for t in terms + snapshot.of_values(snapshot.potentials)))
    values = [draws[rv.name.split("::")[-1]] for rv in snapshot.free]
    return batched(snapshot.values, [total])(np.column_stack(values))[0]


def assert_same_density(model, meld, draws):
    difference = log_density(meld.to_pymc(), draws) - log_density(model, draws)
    assert np.ptp(difference) < 1e-8


def names(meld):
    return {submodel.name: submodel.shared for submodel in meld.submodels}


def rich_model():
    with pm.Model(coords={"site": ["a", "b", "c"]}) as model:
        x = pm.Data("x", [0.5, 1.0, 2.0], dims="site")
        mu = pm.Normal("mu", initval=0.3)
        tau = pm.HalfNormal("tau", initval=2.0)
        theta = pm.Normal("theta", mu, tau, dims="site")
        pm.Potential("near_one", -((mu - 1) ** 2))
        pm.Normal("y", theta * x, 1, observed=pm.Data("seen", [1.0, 2.0, 0.0]), dims="site")
        rate = pt.exp(theta.sum() / 4)
        pm.Deterministic("rate", rate)
        bias = pm.Beta("bias", 2, 2)
        pm.Poisson("count", rate * bias, observed=[2, 1])
        pm.Normal("spread", tau, pm.Uniform("noise", 0.1, 1), observed=0.7)
    return model


@pytest.mark.parametrize("prior", ["whole", "fractionated"])
@pytest.mark.parametrize("at", [["theta"], ["tau", "rate"], ["mu", "tau", "theta", "rate"]])
def test_the_parts_multiply_back_to_the_model(rng, at, prior):
    model = rich_model()
    draws = {"mu": rng.normal(size=9), "theta": rng.normal(size=(9, 3))}
    draws |= {name: rng.uniform(0.2, 0.9, 9) for name in ("tau", "bias", "noise")}
    assert_same_density(model, melding.split(model, at, prior=prior), draws)


def test_the_model_is_left_as_it_was_and_later_changes_do_not_reach_the_parts(rng):
    model = rich_model()
    before = [(name, variable.name, variable.owner) for name, variable in model.named_vars.items()]
    with model:
        meld = melding.split(model, ["tau", "rate"])
    assert before == [(name, v.name, v.owner) for name, v in model.named_vars.items()]
    assert names(meld) == {"y": ["tau", "rate"], "count": ["rate"], "spread": ["tau"]}
    pm.set_data({"seen": [9.0, 9.0, 9.0]}, model=model)
    draws = {name: rng.uniform(0.2, 0.9, 5) for name in ("mu", "tau", "bias", "noise")}
    assert_same_density(rich_model(), meld, draws | {"theta": rng.normal(size=(5, 3))})


def test_integer_and_simplex_nodes_and_imputed_data(rng):
    with pm.Model() as model:
        w = pm.Dirichlet("w", [1, 2, 3])
        pm.Multinomial("votes", 10, w, observed=[2, 3, 5])
        n = pm.Binomial("n", 50, w[0])
        pm.Poisson("found", n + 1, observed=7)
        with pytest.warns(pm.exceptions.ImputationWarning):
            pm.Normal("z", n / 10, 1, observed=np.array([1.0, np.nan]))
    meld = melding.split(model, ["w", "n"])
    assert names(meld)["votes"] == ["w_unconstrained"] and names(meld)["found"] == ["n"]
    draws = {"w": rng.dirichlet([3, 3, 3], 6), "n": rng.integers(1, 30, 6)}
    assert_same_density(model, meld, draws | {"z_unobserved": rng.normal(size=6)})


def two_sides():
    with pm.Model() as model:
        phi, a, b = pm.Normal("phi"), pm.Normal("a"), pm.Normal("b")
        pm.Normal("y1", phi + a, observed=1.0)
        pm.Normal("y2", phi + b, observed=2.0)
    return model


def test_a_collider_is_refused_by_its_path():
    with two_sides() as model:
        pm.Normal("z", model["a"] + model["b"], observed=0.0)
    with pytest.raises(melding.SpecificationError, match="collider 'z', y1 <- a -> z <- b -> y2"):
        melding.split(model, ["phi"])
    assert melding.split_points(model) == []
    assert melding.split_points(model, together=2) == [("phi", "a"), ("phi", "b"), ("a", "b")]


def test_a_second_path_is_refused_by_its_path():
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Normal("y", pm.Normal("phi", a) + pm.Normal("b", a), observed=1.0)
    with pytest.raises(melding.SpecificationError, match="second path, a -> b -> y"):
        melding.split(model, "phi")


@pytest.mark.parametrize(
    "at, options, message",
    [
        (["pih"], {}, "Did you mean 'phi'"),
        (["y1"], {}, "is data"),
        (["phi[0]"], {}, "the element"),
        (["a"], {}, "only 'y1' depends on it"),
        ([], {}, "Give the names"),
        (None, {}, "Give the names"),
        (["phi"], {"prior": "halved"}, "fractionated"),
        (["phi"], {"support": {"a": (0, 1)}}, "uncut 'a'"),
    ],
)
def test_bad_requests_are_refused(at, options, message):
    with pytest.raises(melding.SpecificationError, match=message):
        melding.split(two_sides(), at, **options)


@settings(max_examples=8)
@given(st.integers(0, 2**32 - 1))
def test_every_listed_cut_of_a_random_graph_keeps_the_density_and_the_rest_are_refused(seed):
    rng, nodes = np.random.default_rng(seed), []
    with pm.Model() as model:
        for number in range(5):
            parents = [node for node in nodes if rng.random() < 0.35]
            make = pm.Deterministic if parents and rng.random() < 0.4 else pm.Normal
            nodes.append(make(f"x{number}", 0.5 * sum(parents) + 0.1))
        for number in range(3):
            pm.Normal(f"y{number}", sum(nodes[i] for i in rng.integers(5, size=2)), observed=1.0)
    points = melding.split_points(model)
    for node in nodes:
        if node.name not in points:
            with pytest.raises(melding.SpecificationError, match=f"Cannot cut at '{node.name}'"):
                melding.split(model, [node.name])
    if points:
        draws = {node.name: rng.normal(size=5) for node in nodes}
        assert_same_density(model, melding.split(model, points), draws)


def test_the_owls_fall_into_their_three_sources():
    model = owls.joint_model(*owls.simulate(1))
    survival = ["survival_intercept", "survival_adult"]
    assert melding.split_points(model, together=2) == ["fecundity", tuple(survival)]
    assert names(melding.split(model, [*survival, "fecundity"])) == {
        "m_array": survival,
        "count": [*survival, "fecundity"],
        "fledglings": ["fecundity"],
    }


def test_a_deterministic_of_both_sides_is_kept():
    with two_sides() as model:
        pm.Deterministic("gap", model["b"] - model["a"])
    meld = melding.split(model, ["phi"], prior="fractionated")
    fit = meld.sample(random_seed=1, progressbar=False)
    assert_matches(fit, {"phi": (0.75, 0.5**0.5), "y1::a": (0.125, 0.625**0.5), "gap": (0.5, 1)})
    assert "gap" in meld.to_pymc().named_vars


def test_hiv_split_at_p12_matches_the_reference(shared):
    import pandas as pd

    model = hiv.joint_model(pd.read_csv(shared / "data/hiv/studies.csv"))
    assert "p12" in melding.split_points(model)
    fit = melding.split(model, at=["p12"]).sample(random_seed=1, progressbar=False)
    rows = pd.read_csv(shared / "reference/hiv.csv").query("pooling == 'dictatorial:studies'")
    assert_matches(
        fit,
        {row.variable.replace("rho", "y::rho"): (row.mean, row.sd) for row in rows.itertuples()},
    )


def test_a_prior_too_heavy_tailed_to_divide_is_kept_whole():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfCauchy("scale", 1))
        pm.Normal("y", theta, 1, observed=[2.0, 3.0])
    meld = melding.split(model, ["theta"], prior="fractionated")
    assert repr(meld.pooling) == "OriginalPrior()"
    theta, scale = np.meshgrid(np.linspace(-2, 7, 400), np.geomspace(1e-3, 1e4, 400))
    weights = np.exp(-((theta - 2.5) ** 2) - theta**2 / scale**2 / 2) / (1 + scale**2)
    mean = np.average(theta, weights=weights)
    sd = np.average((theta - mean) ** 2, weights=weights) ** 0.5
    assert_matches(meld.sample(random_seed=1, progressbar=False), {"theta": (mean, sd)})
