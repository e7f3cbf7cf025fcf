from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from melding import Meld, SpecificationError, Submodel, pooling
from tests.assess.closed_forms import Quadratic, as_draws, assert_close, by_label, pair
from tests.gaussian import Gaussian, chain, on_links

QUIET = {"random_seed": 1, "progressbar": False}


def assert_same_p(found, expected):
    """As normal scores. Means and sds of 4,000 draws are each good to about 2%."""
    score = stats.norm.isf(np.asarray(expected) / 2)
    assert np.all(np.abs(stats.norm.isf(np.asarray(found) / 2) - score) < 0.1 + 0.06 * score)


def exact_p_values(parts):
    """Of each part's data, and of its prior, against the data of the rest."""
    rows = []
    for part in parts:
        others = [other for other in parts if other is not part]
        rest = Quadratic(others).data(others)
        places = [rest.names.index(name) for name in part.shared]
        row, noise = [], part.noise**2 * np.eye(len(places))
        for mean, covariance in (part.y, noise), (part.mean, part.covariance):
            gap = mean - rest.mean[places]
            total = covariance + rest.covariance[np.ix_(places, places)]
            row.append(stats.chi2.sf(gap @ np.linalg.solve(total, gap), len(gap)))
        rows.append(row)
    return np.array(rows)


def estimate(name, y, sd=1.0, prior="flat"):
    half = stats.norm.ppf(0.975) * sd
    return Submodel.from_summary(name, ["x"], y, (y - half, y + half), prior=prior)


@pytest.mark.parametrize(
    "links",
    [[["x"]] * 3, [["x", "y"]] * 3, [["x"], ["x", "y"], ["y"]], [["x", "y"], ["y", "x"]]],
    ids=["scalar", "vector", "chain", "reordered"],
)
def test_p_values_match_the_closed_forms(rng, links):
    parts = on_links(links, rng)
    parts[0].y += 2
    table = Meld(as_draws(parts, rng)).conflict(**QUIET)
    assert list(table.index) == [part.name for part in parts]
    assert list(table["dimensions"]) == list(map(len, links))
    assert_same_p(table[["p_value", "prior_p_value"]], exact_p_values(parts))


def test_a_live_model_with_an_estimated_prior(rng):
    parts = pair()
    table = Meld([parts[0].live(derived=True), parts[1].draws(rng)]).conflict(**QUIET)
    assert_same_p(table[["p_value", "prior_p_value"]], exact_p_values(parts))


@given(st.floats(-3, 3), st.floats(0.2, 5), st.sampled_from([1e-8, 1.0, 1e8]))
def test_two_estimates_get_the_z_test_in_any_units(score, sd, unit):
    y = score * np.hypot(1, sd)
    meld = Meld([estimate("a", 0, unit), estimate("b", y * unit, sd * unit)])
    assert_same_p(meld.conflict(**QUIET)["p_value"], 2 * stats.norm.sf(abs(score)))


@pytest.mark.parametrize("low", [-4.0, -60.0])
def test_the_low_source_among_five_is_named(low):
    values = {"a": 0.3, "b": -0.4, "low": low, "c": 0.8, "d": 0.0}
    table = Meld([estimate(*item) for item in values.items()]).conflict(**QUIET)
    assert list(table.index[table["flagged"]]) == ["low"]
    assert table["z"].idxmin() == "low" and table.loc["low", "p_value"] < 0.001
    assert table["prior_p_value"].isna().all()


def test_a_wrong_prior_shows_apart_from_the_data(rng):
    parts = [Gaussian("a", ["x"], 5, 1, 0.0), Gaussian("b", ["x"], 0, 9, 0.1, 0.5)]
    table = Meld(as_draws(parts, rng)).conflict(**QUIET)
    assert table.loc["a", "prior_p_value"] < 0.001 < 0.5 < table["p_value"].min()


def test_a_source_that_sees_only_a_sum_is_tested_on_that(rng):
    covariance = np.linalg.inv(np.eye(2) / 9 + np.ones((2, 2)))
    x = rng.multivariate_normal(covariance @ [4.0, 4.0], covariance, (4, 5000))
    total = Submodel.from_draws(
        "sum", ["x", "y"], {"x": x[..., 0], "y": x[..., 1]}, stats.norm(0, 3)
    )
    ends = [Gaussian("a", ["x"], 0, 9, 1.0), Gaussian("b", ["y"], 0, 9, -1.0)]
    table = Meld([total, *as_draws(ends, rng)]).conflict(**QUIET)
    assert list(table["dimensions"]) == [1, 1, 1]
    assert_same_p(table["p_value"], 2 * stats.norm.sf(4 / 3**0.5))


def test_skewed_likelihoods_get_their_own_tails(rng):
    counts = {"few": 3, "many": 11}
    submodels = [
        Submodel.from_draws(
            name, ["x"], {"x": rng.gamma(1 + n, 1 / 1.1, (4, 5000))}, stats.expon(0, 10)
        )
        for name, n in counts.items()
    ]
    # Flat on the log scale, each rate is gamma, and the first's share of the two is beta.
    assert_same_p(Meld(submodels).conflict(**QUIET)["p_value"], 2 * stats.beta(3, 11).sf(0.5))


def test_a_source_whose_data_say_nothing_speaks_through_its_prior(rng):
    silent = Submodel.from_draws("a", ["x"], {"x": rng.normal(size=(4, 2000))}, stats.norm(0, 1))
    table = Meld([silent, estimate("b", 3.0)]).conflict(**QUIET)
    assert list(table["evidence"]) == ["prior", "data"]
    assert_same_p(table["p_value"], 2 * stats.norm.sf(3 / 2**0.5))


def test_leaving_out_each_source_of_a_chain(rng):
    parts = chain(3, rng)
    submodels = [parts[0].draws(rng), parts[1].live(), parts[2].draws(rng)]
    fits = Meld(submodels).leave_one_out(**QUIET)
    for part in parts:
        others = [other for other in parts if other is not part]
        form = Quadratic(parts).priors(parts, dict.fromkeys(fits, 0.5)).data(others)
        assert_close(fits[part.name], by_label(form.names, form.mean, form.covariance, others))
        assert f"{part.name}::own" not in fits[part.name]["posterior"]


def test_leaving_out_one_of_three_estimates_averages_the_others():
    meld = Meld([estimate("a", 0), estimate("b", 1), estimate("c", 9, 0.1)])
    assert_close(meld.leave_one_out("c", **QUIET)["c"], {"x": (0.5, 0.5**0.5)})
    with pytest.raises(SpecificationError, match="no sub-model 'd'"):
        meld.leave_one_out("d")


def test_information_shares_are_shares_of_the_precision(rng):
    parts = [pair()[0], replace(pair()[1], noise=0.5)]
    rule = pooling.Logarithmic({"a": 0.8, "b": 0.2})
    shares = Meld(as_draws(parts, rng), rule).information(**QUIET)["x"]
    precisions = np.array([1, 0.8, 4, 0.2 / 4])
    assert list(shares.index) == [("a", "data"), ("a", "prior"), ("b", "data"), ("b", "prior")]
    np.testing.assert_allclose(shares, precisions / precisions.sum(), atol=0.015)


@pytest.mark.parametrize("rule", [pooling.Logarithmic(), pooling.Linear()])
def test_information_shares_along_a_chain_add_up(rng, rule):
    shares = Meld(as_draws(chain(3, rng), rng), rule).information(**QUIET)
    np.testing.assert_allclose(shares.sum(), 1)
    assert shares.loc[("m0", "data"), "x0"] > 0.2 > 0.02 > shares.loc[("m0", "data"), "x1"] >= 0


def test_elements_that_nobody_else_shares_are_left_out(rng):
    x = rng.normal([5.0, 0.5], 0.5**0.5, (4, 5000, 2))
    whole = Submodel.from_draws("whole", ["x"], {"x": x}, stats.norm([10, 0], 1))
    one = Submodel.from_summary("one", ["x[1]"], 3, (3 - 1.96, 3 + 1.96), prior="flat")
    row = Meld([whole, one]).conflict(**QUIET).loc["whole"]
    assert (row["quantity"], row["dimensions"]) == ("x[1]", 1)
    expected = 2 * stats.norm.sf(np.array([2, 3]) / 2**0.5)
    assert_same_p([row["p_value"], row["prior_p_value"]], expected)


def test_an_earlier_meld_is_tested_but_has_no_evidence(rng):
    parts = on_links([["x", "y"]] * 3, rng)
    fit = Meld(as_draws(parts[:2], rng)).sample(**QUIET)
    meld = Meld([Submodel.from_draws("both", ["x", "y"], fit), parts[2].draws(rng)])
    assert_same_p(meld.conflict(**QUIET)["p_value"], exact_p_values(parts)[2, 0])
    with pytest.raises(SpecificationError, match="known only near the posterior"):
        meld.sweep(evidence=True)
