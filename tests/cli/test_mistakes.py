import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from melding import SpecificationError
from melding.cli.entries import Entry
from melding.cli.priors import FAMILIES, parse_prior

PRIOR = 'prior = "normal(0, 2)"'


@pytest.mark.parametrize(
    ("old", "new", "key", "words"),
    [
        ("seed = 1", "sead = 1", "sead", "Did you mean 'seed'"),
        ("seed = 1", "seed = true", "seed", "whole number"),
        ("seed = 1", "seed = ", "", "line 1"),
        ("seed = 1", "seed =\xa01", "", r"'seed =\xa01'"),
        ("seed = 1", 'sweep = "trail"', "sweep", "Did you mean 'trial'"),
        (PRIOR, f"{PRIOR}\nseed = 2", "submodels.trial.seed", "at the top"),
        (PRIOR, "", "submodels.trial.prior", "divide it out"),
        (PRIOR, 'prior = "dnorm(0, 0.01)"', "submodels.trial.prior", "precision"),
        (PRIOR, 'prior = "normal(0, -2)"', "submodels.trial.prior", "normal(mean, sd)"),
        (PRIOR, 'prior = "normal(0,5, 2)"', "submodels.trial.prior", "normal(mean, sd)"),
        (PRIOR, 'prior = "normal(0, len([1]))"', "submodels.trial.prior", "plain numbers"),
        (PRIOR, 'prior = { effect = "norml(0, 2)" }', "submodels.trial.prior.effect", "'normal'"),
        (PRIOR, 'prior = "beta(1, 1)"', "submodels.trial", "outside the support"),
        (PRIOR, f"{PRIOR}\nsupport = {{ effect = [0] }}", "submodels.trial.support.effect", "inf"),
        ("trial.csv", "trail.csv", "submodels.trial.draws", "trail.csv"),
        ('["effect"]', '["efect"]', "submodels.trial", "Did you mean 'effect'"),
        ('["effect"]', '["age"]', "submodels", "only one to share"),
        ("count_from = 1", "", "submodels.cohort.count_from", "R, Stan and JAGS"),
        ("beta[2]", "beta[0]", "submodels.cohort.shared.effect", "from 1 to 2"),
        ("seed = 1", 'poolings.a.rule = "log"', "poolings.a.rule", "logarithmic"),
        (
            "seed = 1",
            'poolings."a b" = { rule = "dictatorial", owner = "x" }',
            'poolings."a b"',
            "'x'",
        ),
        (
            "seed = 1",
            'poolings.a = { rule = "linear", weights = -1 }',
            "poolings.a.weights",
            "negative",
        ),
    ],
)
def test_a_mistake_is_reported_by_its_key(project, old, new, key, words):
    assert project.run(replace=(old, new)) == 2
    assert f"meld.toml: {key}" + ": " * bool(key) in project.err and words in project.err
    assert not project.results.exists()


@pytest.mark.parametrize(
    ("text", "mean", "variance"),
    [
        ("normal(sd=3, mean=-1)", -1, 9),
        ("half_normal(2)", 2 * (2 / np.pi) ** 0.5, 4 * (1 - 2 / np.pi)),
        ("lognormal(1, 2)", np.exp(3), np.expm1(4) * np.exp(6)),
        ("student_t(4, 1, 3)", 1, 18),
        ("logistic(1, 3)", 1, 3 * np.pi**2),
        ("double_exponential(1, 3)", 1, 18),
        ("exponential(4)", 1 / 4, 1 / 16),
        ("Gamma(3, 2)", 3 / 2, 3 / 4),
        ("inv_gamma(3, 4)", 2, 4),
        ("weibull(1, 3)", 3, 9),
        ("beta(1, 3)", 1 / 4, 3 / 80),
        ("uniform(2, 8)", 5, 3),
        ("poisson(3)", 3, 3),
        ("binomial(8, 0.25)", 2, 1.5),
        ("discrete_range(1, 6)", 3.5, 35 / 12),
        ("normal([0, 1], [2, 3])", [0, 1], [4, 9]),
    ],
)
def test_priors_take_their_parameters_as_stan_does(text, mean, variance):
    np.testing.assert_allclose(parse_prior(Entry(text, "")).stats(), [mean, variance])


NUMBERS = st.sampled_from([0, 1, -1, 2, 0.5, 1e308, 10**30, 1e-320])
VALUES = st.recursive(
    NUMBERS
    | st.booleans()
    | st.sampled_from(["", "effect", "trial", "flat", "linear", "log", "trial.csv", "a:b", "x[1]"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["effect", "trial", "rule", ""]), inner, max_size=2)
    ),
    max_leaves=4,
)
VALID = {
    "submodels.a.draws": "trial.csv",
    "submodels.a.shared": ["effect"],
    "submodels.a.prior": "normal(0, 2)",
    "submodels.trial.estimate": 1,
    "submodels.trial.interval": [0, 2],
    "submodels.trial.shared": "effect",
    "submodels.trial.prior": "normal(0, 3)",
    "poolings.p.rule": "linear",
    "poolings.q.rule": "dictatorial",
    "poolings.q.owner": "a",
}
OPTIONAL = [
    *("title", "seed", "output", "chains", "draws_per_chain", "conflict", "sweep", "shortcuts"),
    *(f"submodels.a.{key}" for key in ("support", "count_from", "prior_draws", "model")),
    *("submodels.trial.level", "submodels.trial.scale", "submodels.c", "poolings.r"),
    *("poolings.p.weights", "poolings.q.rest"),
]


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {toml(own)}' for key, own in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(key=st.sampled_from([*VALID, *OPTIONAL]), value=VALUES)
def test_any_value_is_accepted_or_reported_as_a_mistake(project, key, value):
    path = project.folder / "fuzzed.toml"
    path.write_text("\n".join(f"{k} = {toml(v)}" for k, v in (VALID | {key: value}).items()))
    status = project.command("run", path, "--check")
    assert status == 0 or (status == 2 and str(project.folder) in project.err), project.err


CALLS = st.builds(
    lambda name, arguments: f"{name}({', '.join(map(str, arguments))})",
    st.sampled_from(list(FAMILIES)),
    st.lists(NUMBERS | st.lists(NUMBERS | st.lists(NUMBERS, max_size=2), max_size=3), max_size=3),
)


@settings(max_examples=200)
@given(CALLS | st.text())
def test_any_prior_text_gives_a_distribution_or_a_mistake(text):
    try:
        prior = parse_prior(Entry(text, "meld.toml", ("prior",)))
    except SpecificationError as error:
        assert str(error).startswith("meld.toml: prior: ")
    else:
        assert prior == "flat" or hasattr(prior, "rvs")
