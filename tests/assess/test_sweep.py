import numpy as np
import pytest
from scipy import stats
from scipy.integrate import simpson
from scipy.special import betaln, logsumexp

from melding import Meld, SpecificationError, Submodel, pooling
from melding.pooling.uncertain import weights_around
from tests.assess.closed_forms import as_draws, assert_close, log_evidence, pair
from tests.gaussian import Gaussian, chain, exact

QUIET = {"random_seed": 1, "progressbar": False}


def check_sweep(parts, meld, name, rule=pooling.Logarithmic, **options):
    sweep = meld.sweep(name, evidence=rule is pooling.Logarithmic, **options, **QUIET)
    priors = pooling.Priors(meld.structure)
    for w, point in sweep.points.iterrows():
        weights = weights_around(priors, name, w)
        assert_close(sweep.table.loc[w], exact(parts, rule(weights)))
        if "log_evidence" in point:
            middle = weights_around(priors, name, 0.5)
            truth = log_evidence(parts, weights) - log_evidence(parts, middle)
            assert point["log_evidence_mcse"] < 0.15
            assert abs(point["log_evidence"] - truth) <= 4 * point["log_evidence_mcse"] + 1e-9
    return sweep


def test_one_run_serves_a_whole_sweep(rng):
    sweep = check_sweep(pair(), Meld(as_draws(pair(), rng)), "a")
    assert len(sweep.points) == 21 and sweep.points["run"].nunique() == 1
    ends = [exact(pair(), pooling.Dictatorial(name))["x"][0] for name in "ab"]
    shift = (ends[1] - ends[0]) / exact(pair(), pooling.Logarithmic())["x"][1]
    moved = sweep.movement.loc["x"]
    assert abs(moved["shift"] - shift) < 4 * moved["shift_mcse"] + 0.02 * shift  # the sd's error
    assert moved["beyond_error"] and (moved["lowest_at"], moved["highest_at"]) == (1, 0)
    row = sweep.table.loc[(0.0, "x")]
    quantiles = stats.norm(*exact(pair(), pooling.Dictatorial("b"))["x"]).ppf([0.05, 0.5, 0.95])
    assert np.abs(row[["q05", "q50", "q95"]] - quantiles).max() < 4 * 2.2 * row["mcse_mean"]


def test_a_linear_sweep_matches_quadrature(rng):
    meld = Meld(as_draws(pair(), rng), pooling.Linear())
    assert "linear" in check_sweep(pair(), meld, "a", pooling.Linear, weights=5).label


def test_a_sweep_along_a_chain_with_a_live_model(rng):
    parts = chain(3, rng)
    meld = Meld([parts[0].draws(rng), parts[1].live(), parts[2].draws(rng)])
    check_sweep(parts, meld, "m1", weights=5)


def published(name, mean, sd, y):
    variance = 1 / (1 + sd**-2)
    centre, half = variance * (y + mean / sd**2), stats.norm.ppf(0.975) * variance**0.5
    interval = centre - half, centre + half
    return Submodel.from_summary(name, ["x"], centre, interval, prior=stats.norm(mean, sd))


def test_it_samples_again_where_the_weights_fail_and_bridges_the_evidence():
    parts = [Gaussian("a", ["x"], -1, 0.09, 0.5), Gaussian("b", ["x"], 1.5, 0.16, 0.0)]
    meld = Meld([published("a", -1, 0.3, 0.5), published("b", 1.5, 0.4, 0.0)])
    sweep = meld.sweep(weights=11, evidence=True, **QUIET)
    assert 1 < sweep.points["run"].nunique() < 8 and sweep.points["k_hat"].max() <= 0.7
    for w, point in sweep.points.iterrows():
        weights = {"a": w, "b": 1 - w}
        assert_close(sweep.table.loc[w], {"x": exact(parts, pooling.Logarithmic(weights))["x"]})
        truth = log_evidence(parts, weights) - log_evidence(parts, {"a": 0.5, "b": 0.5})
        assert abs(point["log_evidence"] - truth) <= 4 * point["log_evidence_mcse"] + 1e-9


def test_equal_priors_give_no_movement():
    sweep = Meld([published("a", 0, 2, 1), published("b", 0, 2, 0)]).sweep(weights=5, **QUIET)
    assert sweep.movement.loc["x", "shift"] < 1e-9 and not sweep.movement["beyond_error"].any()


@pytest.mark.parametrize("estimated", [False, True])
def test_evidence_ratios_of_every_rule_match_the_closed_forms(rng, estimated):
    parts, submodels = pair(), as_draws(pair(), rng)
    if estimated:
        posterior = {"x": rng.normal(0.5, 0.5**0.5, (4, 5000))}
        submodels[0] = Submodel.from_draws(
            "a", ["x"], posterior, {"x": rng.normal(size=(1, 40_000))}
        )
    rules = {
        "log": pooling.Logarithmic(),
        "product": pooling.ProductOfExperts(),
        "b": pooling.Dictatorial("b"),
        "linear": pooling.Linear(),
        "uncertain": pooling.UncertainWeights("a"),
    }
    grid = np.linspace(0, 1, 41)
    along = np.array([log_evidence(parts, {"a": w, "b": 1 - w}) for w in grid])
    product = log_evidence(parts, {"a": 1, "b": 1})
    linear = logsumexp(along[[0, -1]]) - np.log(2)
    truth = np.array([along[20], product, along[0], linear, np.log(simpson(np.exp(along), x=grid))])
    table = Meld(submodels).evidence(rules, **QUIET)
    assert (table["log_evidence_mcse"] < 0.03).all()
    error = np.abs(table["log_evidence"] - (truth - truth[0]))
    assert (error <= 4 * table["log_evidence_mcse"] + 1e-9).all(), table


def test_a_prior_on_the_weight_mixes_the_melds_by_their_evidence(rng):
    parts = [Gaussian("a", ["x"], -1, 0.5, 1.0), Gaussian("b", ["x"], 1, 4, 2.0)]
    prior, grid = stats.beta(2, 2), np.linspace(0, 1, 201)
    pools = [{"a": w, "b": 1 - w} for w in grid]
    chances = prior.pdf(grid) * np.exp([log_evidence(parts, weights) for weights in pools])
    means, sds = np.array([exact(parts, pooling.Logarithmic(w))["x"] for w in pools]).T
    mean = np.average(means, weights=chances)
    sd = np.average(sds**2 + (means - mean) ** 2, weights=chances) ** 0.5
    fit = Meld(as_draws(parts, rng, 100_000), pooling.UncertainWeights("a", prior)).sample(**QUIET)
    assert_close(fit, {"x": (mean, sd)})


def test_a_flat_pool_has_no_evidence():
    flat = Submodel.from_summary("flat", ["x"], 1, (-1, 3), prior="flat")
    with pytest.raises(SpecificationError, match="cannot be normalised"):
        Meld([flat, published("b", 0, 2, 0)]).sweep(evidence=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"submodel": "c"}, "no weight to vary"),
        ({"weights": 1}, "number of points"),
        ({"weights": 10**9}, "number of points"),
        ({"weights": [0.5, np.nan]}, "number of points"),
        ({"weights": [0.5, 1.5]}, "none negative"),
        ({"rule": "log"}, "no rule"),
        ({"var_names": "y"}, "no variable"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(SpecificationError, match=message):
        Meld([published("a", 0, 2, 1), published("b", 0, 2, 0)]).sweep(**options, **QUIET)


def test_the_prior_of_a_weight_must_lie_between_0_and_1():
    with pytest.raises(SpecificationError, match="between 0 and 1"):
        pooling.UncertainWeights("a", stats.norm(0.5, 1))


def test_evidence_for_a_proportion_counts_the_jacobian_and_a_bounded_flat_prior(rng):
    # 3 in 10 under a uniform prior, and 6 in 10 under Beta(8, 2).
    first = Submodel.from_draws(
        "a", ["p"], {"p": rng.beta(4, 8, (4, 9000))}, "flat", support=(0, 1)
    )
    second = Submodel.from_draws("b", ["p"], {"p": rng.beta(14, 6, (4, 9000))}, stats.beta(8, 2))
    points = Meld([first, second]).sweep("b", 5, evidence=True, **QUIET).points
    w = points.index.to_numpy()
    truth = betaln(10 + 7 * w, 12 + w) - betaln(1 + 7 * w, 1 + w)
    assert (points["log_evidence_mcse"] < 0.1).all()
    error = np.abs(points["log_evidence"] - (truth - truth[2]))
    assert (error <= 4 * points["log_evidence_mcse"] + 1e-9).all()
