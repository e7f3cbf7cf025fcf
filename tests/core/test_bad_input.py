"""Each mistake gets a SpecificationError that names it, before any fit."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

from melding import Meld, SpecificationError, Submodel, pooling
from melding.staged.stage_one import StageOne

NOISE = np.random.default_rng(0).normal(size=(4, 100, 3))
X = NOISE[..., 0]


@pytest.fixture(autouse=True)
def no_sampling(monkeypatch):
    monkeypatch.setattr(StageOne, "__init__", lambda *_: pytest.fail("sampling began"))


def draws(name, shared=("x",), values=X, prior=None, **options):
    prior = stats.norm(0, 100) if prior is None else prior
    return Submodel.from_draws(name, list(shared), dict.fromkeys(shared, values), prior, **options)


def live(name, distribution, shared=("x",), **parameters):
    with pm.Model() as model:
        pm.Normal("y", distribution("x", **parameters).sum(), observed=0.0)
    return Submodel.from_pymc(name, model, shared)


def labelled(name, labels):
    return draws(name, values=xr.DataArray(NOISE, {"age": labels}, ("chain", "draw", "age")))


def run(*submodels, rule=None, **options):
    Meld(submodels, rule).sample(**options)


def pair(rule=None, **options):
    run(draws("a"), draws("b"), rule=rule, **options)


def chain(rule=None, extra=()):
    run(draws("a"), draws("b", "xy"), draws("c", "y"), *extra, rule=rule)


def summary(estimate, interval, **options):
    Submodel.from_summary("a", ["x"], estimate, interval, **{"prior": "flat"} | options)


MISTAKES = {
    r"column of that name is 'x\[0\]'": lambda: live("a", pm.Normal, ["x.1"]),
    "'a' has no variable 'xx'. Did you mean 'x'": lambda: live("a", pm.Normal, ["xx"]),
    "'y' is observed": lambda: live("a", pm.Normal, ["y"]),
    "no element 3.*0 to 2": lambda: live("a", pm.Normal, {"x": "x[3]"}, shape=3),
    "function failed": lambda: live("a", pm.Normal, {"x": lambda v: v["z"]}),
    "same element twice": lambda: run(live("a", pm.Normal, {"x": "x", "y": "x"}), draws("b", "xy")),
    "needs a pm.Model": lambda: Submodel.from_pymc("a", None, ["x"]),
    "shares nothing": lambda: Submodel.from_draws("a", [], {"x": X}, "flat"),
    "'b' is the only one to share 'y'": lambda: run(draws("a"), draws("b", "xy")),
    "'a' and 'b', 'x': the shapes": lambda: run(draws("a"), draws("b", values=NOISE)),
    "labels.*differ": lambda: run(labelled("a", list("pqr")), labelled("b", list("pqs"))),
    "'x' has disjoint": lambda: run(
        live("a", pm.HalfNormal), live("b", pm.Uniform, lower=-2, upper=-1)
    ),
    "'x' is an integer in 'a'": lambda: run(live("a", pm.Poisson, mu=3), draws("b")),
    "disconnected": lambda: run(draws("a"), draws("b"), draws("c", "y"), draws("d", "y")),
    "named 'a'": lambda: run(draws("a"), draws("a")),
    "from 2 to": lambda: run(draws("a")),
    "list of Submodels": lambda: run(draws("a"), "b"),
    "cannot name a sub-model": lambda: draws("a::b"),
    "weight of 'a' is -1": lambda: pooling.Logarithmic({"a": -1, "b": 2}),
    "weight of 'a' is nan": lambda: pooling.Linear({"a": np.nan, "b": 2}),
    "no weight for \\['b'\\]": lambda: pair(pooling.Logarithmic({"a": 1})),
    "are all 0": lambda: pair(pooling.Linear({"a": 0, "b": 0})),
    "no sub-model 'c'": lambda: pair(pooling.Dictatorial("c")),
    "not a pooling rule": lambda: pair("linear"),
    "leaves 'y' with no owner": lambda: chain(pooling.Dictatorial("a")),
    "'a' does not share 'y'": lambda: chain(pooling.Dictatorial({"x": "a", "y": "a"})),
    "'b' has no default weight": lambda: chain(extra=[draws("d", "y")]),
    "flat prior in 'a'.*Dictatorial\\('b'\\)": lambda: run(draws("a", prior="flat"), draws("b")),
    "flat prior in 'b'": lambda: run(draws("a"), live("b", pm.Flat)),
    "is flat.*normalised": lambda: run(draws("a", prior="flat"), draws("b"), rule=pooling.Linear()),
    "prior of \\['x'\\] is not stored": lambda: Submodel.from_draws("a", ["x"], {"x": X}),
    "frozen SciPy": lambda: draws("a", prior=stats.norm),
    "does not fit its shape": lambda: draws("a", values=NOISE, prior=stats.norm([0, 1])),
    "no entry for 'y'": lambda: draws("a", "xy", prior={"x": stats.norm()}),
    "outside the support": lambda: draws("a", prior=stats.expon()),
    "are not bounds": lambda: draws("a", support={"x": (1, 0)}),
    "not finite": lambda: draws("a", values=np.where(X > 2, np.nan, X)),
    "not converged for 'x'": lambda: draws("a", values=X + np.arange(4)[:, None]),
    "one and the same value": lambda: draws("a", values=X * 0 + 0.5),
    "chain, draw": lambda: draws("a", values=X.reshape(-1, 2)),
    "one for each draw": lambda: draws("a", weights=-np.ones(400)),
    "from 2 to 1000 sub-models": lambda: Meld(
        [Submodel.from_summary(f"s{i}", ["x"], 0, (-1, 1), prior="flat") for i in range(1001)]
    ),
    "Ask for fewer": lambda: Meld([live(n, pm.Normal) for n in "ab"]).sample(draws=10**9),
    "past the limit of 2,000": lambda: run(*(live(n, pm.Normal, shape=2001) for n in "ab")),
    "stored values": lambda: pair(draws=10**9),
    "draws is 0": lambda: pair(draws=0),
    "no method 'fast'": lambda: pair(method="fast"),
    "random_seed": lambda: pair(random_seed="one"),
    "lower < estimate < upper": lambda: summary(5, (1, 2)),
    "not symmetric": lambda: summary(2, (0.5, 8)),
    "needs one shared name.*prior=": lambda: summary(2, (1, 3), prior=None),
    "log density failed": lambda: Submodel.from_logp(
        "a", lambda v: v["z"], {"x": (0, 1)}, ["x"], prior="flat"
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_message_names_the_mistake(message):
    with pytest.raises(SpecificationError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(
    ("folder", "name", "message"),
    [("cmdstan_2.14_mixture", "mu", "not converged"), ("cmdstan_2.23_optimize", "theta", "optim")],
)
def test_unfit_stan_output_is_refused(shared, folder, name, message):
    with pytest.raises(SpecificationError, match=message):
        Submodel.from_draws("stan", [name], shared / "draw_files" / folder, "flat")


def test_variational_draws_are_marked(shared):
    folder = shared / "draw_files" / "cmdstan_2.23_variational"
    source = Submodel.from_draws("stan", ["theta"], folder, stats.beta(1, 1)).source
    assert "variational" in source.given.approximate
