"""Chains, trees and cycles of Gaussian sub-models, against their closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import melding
from melding import Meld, pooling
from tests import gaussian
from tests.gaussian import assert_matches

TREE = [["a"], ["a", "b", "c"], ["b"], ["c", "d"], ["c"], ["d"]]
CYCLE = [["a", "b"], ["b", "c"], ["c", "d"], ["d", "a"]]


def chain_rules(length):
    return {
        "log": pooling.Logarithmic(),
        "uneven": pooling.Logarithmic({f"m{i}": 0.3 + 0.5 * (i % 2) for i in range(length)}),
        "product": pooling.ProductOfExperts(),
        "linear": pooling.Linear(),
        "owners": pooling.Dictatorial({f"x{j}": f"m{j + 1 - j % 2}" for j in range(length - 1)}),
        "partial": pooling.Dictatorial("m1", rest=pooling.Logarithmic(0.5)),
    }


@pytest.mark.parametrize(("length", "live"), [(20, False), (4, True)])
def test_a_chain_with_dependent_priors_under_each_rule(length, live, rng):
    parts, rules = gaussian.chain(length, rng), chain_rules(length)
    meld = Meld([part.live() if live else part.draws(rng) for part in parts])
    for label, fit in meld.compare(rules, random_seed=1, progressbar=False).items():
        assert_matches(fit, gaussian.exact(parts, rules[label]))


@pytest.mark.parametrize("links", [TREE, CYCLE], ids=["tree", "cycle"])
def test_live_models_and_draws_mix_in_any_order(links, rng):
    parts, rule = gaussian.on_links(links, rng), pooling.Logarithmic(0.6)
    submodels = [part.draws(rng) if i % 2 else part.live() for i, part in enumerate(parts)]
    for listed in (submodels, submodels[::-1]):
        fit = Meld(listed, rule).sample(random_seed=1, progressbar=False)
        assert_matches(fit, gaussian.exact(parts, rule))


@st.composite
def graphs(draw):
    links = [["q0"]]
    for number in range(1, draw(st.integers(2, 5))):
        links.append([])
        for other in draw(st.sets(st.integers(0, number - 1), min_size=1, max_size=2)):
            name = "q0" if other == 0 and "q0" not in links[-1] else f"q{other}_{number}"
            links[other] = list(dict.fromkeys([*links[other], name]))
            links[-1].append(name)
    return draw(st.permutations(links))


@given(graphs(), st.floats(0.2, 1.2), st.integers(0, 2**32))
def test_random_graphs_are_within_their_stated_error(links, weight, seed):
    rng = np.random.default_rng(seed)
    parts, rule = gaussian.on_links(links, rng, rng.uniform(0, 0.7)), pooling.Logarithmic(weight)
    meld = Meld([part.draws(rng, 8000) for part in parts], rule)
    table = gaussian.errors(
        meld.sample(random_seed=1, progressbar=False), gaussian.exact(parts, rule)
    )
    assert (table["z"].abs() * table["ess"] ** 0.5 < 4.5).all(), table.to_string()
    assert (table["sd_error"].abs() < 0.1).all(), table.to_string()


def test_a_rule_of_the_users_own(rng):
    parts = gaussian.on_links([["x"], ["x"]], rng)
    rule = pooling.Pointwise(lambda log_priors: 0.9 * log_priors["m0"] + 0.4 * log_priors["m1"])
    fit = Meld([part.draws(rng) for part in parts], rule).sample(random_seed=1, progressbar=False)
    assert_matches(fit, gaussian.exact(parts, pooling.Logarithmic({"m0": 0.9, "m1": 0.4})))


def test_the_plan_requests_only_the_marginals_that_do_not_cancel(rng):
    submodels = [part.draws(rng, 400) for part in gaussian.on_links([["x"], ["x"]], rng)]
    assert "prior of" not in str(Meld(submodels, pooling.ProductOfExperts()).plan())
    plan = str(Meld(submodels, pooling.Dictatorial("m0")).plan())
    assert "m1: prior of x, exact" in plan and "m0: prior of" not in plan
    assert set(Meld(submodels).graph) >= {"m0", "m1"}


def test_a_summary_of_several_fits_is_indexed_by_key_and_label(rng):
    meld = Meld([part.draws(rng, 2000) for part in gaussian.on_links([["x"], ["x"]], rng)])
    rules = {"a": pooling.Linear(), "b": pooling.ProductOfExperts()}
    table = melding.summary(meld.compare(rules, random_seed=1, progressbar=False))
    assert list(table) == ["mean", "sd", "q05", "q50", "q95", "mcse_mean", "ess", "r_hat"]
    assert list(table.index) == [
        (key, label) for key in "ab" for label in ("x", "m0::own", "m1::own")
    ]


def test_small_models_inside_a_long_chain_are_evaluated(rng):
    parts = gaussian.chain(11, rng)
    fit = Meld([part.live() for part in parts]).sample(random_seed=1, progressbar=False)
    assert set(fit["stages"]["role"].values[1:10]) == {"evaluated"}
    gaussian.assert_matches(fit, gaussian.exact(parts, pooling.Logarithmic()))
