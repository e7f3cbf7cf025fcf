"""Melds of fits that already exist, against closed forms."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import melding
from melding import Meld, Submodel, UnreliableResult, pooling
from tests import gaussian
from tests.gaussian import assert_matches


def sample(submodels, rule=None, **options):
    return Meld(submodels, rule).sample(random_seed=1, progressbar=False, **options)


def source(name, distribution, prior, rng, size=4000, **options):
    draws = distribution.rvs(size=size, random_state=rng)
    posterior = {"x": draws.reshape(4, size // 4, *draws.shape[1:])}
    return Submodel.from_draws(name, ["x"], posterior, prior, **options)


def on_grid(grid, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    return {"x": (mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5)}


def vector_truth(mean, covariance):
    return {f"x[{i}]": (mean[i], covariance[i, i] ** 0.5) for i in range(len(mean))}


def test_regression_in_two_batches_keeps_its_strong_correlation(rng):
    prior = stats.multivariate_normal(np.zeros(2), 100 * np.eye(2))
    submodels, precision, pull = [], np.eye(2) / 100, np.zeros(2)
    for name in "ab":
        design = np.column_stack([np.ones(50), rng.normal(10, 1, 50)])
        y = design @ [1, 0.5] + rng.normal(size=50)
        covariance = np.linalg.inv(design.T @ design + np.eye(2) / 100)
        posterior = stats.multivariate_normal(covariance @ design.T @ y, covariance)
        submodels.append(source(name, posterior, prior, rng, 8000))
        precision, pull = precision + design.T @ design, pull + design.T @ y
    fit, covariance = sample(submodels), np.linalg.inv(precision)
    assert_matches(fit, vector_truth(covariance @ pull, covariance))
    correlation = np.corrcoef(fit.posterior["x"].values.reshape(-1, 2).T)[0, 1]
    assert correlation == pytest.approx(covariance[0, 1] / np.diag(covariance).prod() ** 0.5, 2e-3)


@pytest.mark.parametrize("prior", [stats.lognorm(2), "flat"], ids=["lognormal", "flat"])
def test_lognormal_posteriors(prior, rng):
    first, second = stats.lognorm(0.8), stats.lognorm(0.6, scale=2)
    fit = sample([source("a", first, prior, rng, 8000), source("b", second, prior, rng, 8000)])
    grid = np.linspace(1e-3, 60, 60_000)
    log_prior = 0 if prior == "flat" else prior.logpdf(grid)
    assert_matches(fit, on_grid(grid, first.logpdf(grid) + second.logpdf(grid) - log_prior))
    assert fit.posterior["x"].min() > 0


@pytest.mark.parametrize("sources", [2, 6])
def test_modes_at_minus_three_and_three_keep_their_weights(sources, rng):
    grid, log_density, submodels = np.linspace(-8, 8, 4000), 0, []
    for number in range(sources):
        share = 0.7 if number == 0 else 0.5
        draws = rng.normal(np.where(rng.random((4, 5000)) < share, 3, -3), 0.5)
        submodels.append(Submodel.from_draws(f"s{number}", ["x"], {"x": draws}, "flat"))
        modes = stats.norm([[3], [-3]], 0.5).pdf(grid)
        log_density += np.log([share, 1 - share] @ modes)
    assert_matches(sample(submodels), on_grid(grid, log_density))


def test_ten_batches_melded_in_turn_through_saved_files(rng, tmp_path):
    prior, successes = stats.beta(2, 5), rng.binomial(40, 0.3, 10)
    batches = [
        source(f"batch{i}", stats.beta(2 + y, 45 - y), prior, rng, 20_000)
        for i, y in enumerate(successes)
    ]
    so_far, errors = batches[0], []
    for number, batch in enumerate(batches[1:]):
        fit = Meld([so_far, batch]).sample(random_seed=number, progressbar=False)
        fit.to_netcdf(path := tmp_path / f"{number}.nc")
        so_far = Submodel.from_draws("earlier", ["x"], path)
        errors.append(melding.summary(fit).loc["x", "ess"])
    exact = stats.beta(2 + successes.sum(), 405 - successes.sum())
    assert_matches(fit, {"x": (exact.mean(), exact.std())})
    assert errors[-1] < errors[0], "each meld's error must carry over to the next"


def test_skew_that_no_single_source_shows_does_not_add_up_to_a_bias(rng):
    successes, errors = np.tile([10, 12, 14], 10), []
    exact = stats.beta(1 + successes.sum(), 1201 - successes.sum())
    for _ in range(4):
        sources = [
            source(f"s{i}", stats.beta(1 + y, 41 - y), stats.beta(1, 1), rng, 4000)
            for i, y in enumerate(successes)
        ]
        row = melding.summary(Meld(sources).sample(random_seed=1, progressbar=False)).loc["x"]
        errors.append((row["mean"] - exact.mean()) / row["mcse_mean"])
    assert abs(np.mean(errors)) < 3 / 4**0.5


def test_unequal_sizes_and_different_priors(rng):
    parts = [
        gaussian.Gaussian("small", ["x"], 2, 4.0, 0.5),
        gaussian.Gaussian("large", ["x"], -1, 2.0, 1.0),
    ]
    submodels = [parts[0].draws(rng, 1000), parts[1].draws(rng, 20_000)]
    rules = {
        "log": pooling.Logarithmic({"small": 0.8, "large": 0.2}),
        "linear": pooling.Linear(),
        "product": pooling.ProductOfExperts(),
        "small": pooling.Dictatorial("small"),
    }
    for label, fit in Meld(submodels).compare(rules, random_seed=1, progressbar=False).items():
        assert_matches(fit, gaussian.exact(parts, rules[label]))


@pytest.mark.parametrize(("sources", "size", "draws"), [(30, 5, 20_000), (2, 50, 40_000)])
def test_many_sources_or_dimensions_are_sampled_directly(sources, size, draws, rng):
    submodels, precision, pull = [], np.eye(size) / 25, np.zeros(size)
    for number in range(sources):
        design = rng.normal(size=(4 * size, size))
        y = rng.normal(size=4 * size)
        covariance = np.linalg.inv(design.T @ design + np.eye(size) / 25)
        posterior = stats.multivariate_normal(covariance @ design.T @ y, covariance)
        submodels.append(source(f"s{number}", posterior, stats.norm(0, 5), rng, draws))
        precision, pull = precision + design.T @ design, pull + design.T @ y
    fit, covariance = sample(submodels), np.linalg.inv(precision)
    assert "sampled directly" in fit.attrs["plan"]
    assert_matches(fit, vector_truth(covariance @ pull, covariance))


def test_a_message_brings_its_own_parameters_back_updated_in_ten_dimensions(rng):
    names = [f"x{i}" for i in range(10)]
    parts = gaussian.on_links([names] * 3, rng, correlation=0.2)
    fit = sample([part.draws(rng) for part in parts])
    assert_matches(fit, gaussian.exact(parts, pooling.Logarithmic()))
    assert "approximate" in fit.posterior["m0::own"].attrs
    assert fit.stages["attachment"].max() < 0.1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("first", "second", "exact"),
    [
        (stats.beta(1, 1000), stats.beta(11, 991), stats.beta(11, 1990)),
        (stats.norm(0, 1), stats.norm(8, 1), stats.norm(4, 0.5**0.5)),
    ],
    ids=["beta", "eight sds apart"],
)
def test_poor_overlap_is_right_or_refused(first, second, exact, seed):
    rng = np.random.default_rng(seed)
    try:
        fit = sample([source("a", first, "flat", rng), source("b", second, "flat", rng)])
    except UnreliableResult as refusal:
        assert "'x'" in str(refusal) and "more draws" in str(refusal)
        assert "x" in refusal.fit.posterior
    else:
        assert_matches(fit, {"x": (exact.mean(), exact.std())})


def test_weighted_draws(rng):
    draws = rng.normal(0, 2, (4, 5000))
    weights = stats.norm(1, 1).pdf(draws) / stats.norm(0, 2).pdf(draws)
    weighted = Submodel.from_draws("a", ["x"], {"x": draws}, "flat", weights=weights)
    for other_sd in (0.5, 3):
        fit = sample([weighted, source("b", stats.norm(0, other_sd), "flat", rng)])
        precision = 1 + other_sd**-2
        assert_matches(fit, {"x": (1 / precision, precision**-0.5)})


def test_prior_draws_are_taken_from_the_fit_itself(rng):
    parts = gaussian.on_links([["x"], ["x"]], rng)
    given = parts[0].draws(rng).source.given.shared.reshape(4, -1)
    prior = rng.normal(parts[0].mean, parts[0].covariance[0] ** 0.5, (1, 20_000))
    groups = {"posterior": given, "prior": prior}
    tree = xr.DataTree.from_dict(
        {name: xr.Dataset({"x": (("chain", "draw"), values)}) for name, values in groups.items()}
    )
    fit = sample([Submodel.from_draws("m0", ["x"], tree), parts[1].draws(rng)], pooling.Linear())
    assert_matches(fit, {"x": gaussian.exact(parts, pooling.Linear())["x"]})


@pytest.mark.parametrize("rate", [2, 300])
def test_integers_get_a_mass_function(rate, rng):
    first, second, prior = stats.poisson(rate), stats.poisson(rate + 1), stats.geom(0.5 / rate, -1)
    fit = sample([source("a", first, prior, rng, 8000), source("b", second, prior, rng, 8000)])
    grid = np.arange(3 * rate + 20)
    log_mass = first.logpmf(grid) + second.logpmf(grid) - prior.logpmf(grid)
    assert_matches(fit, on_grid(grid, log_mass))
    assert fit.posterior["x"].dtype.kind == "i"


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_count_that_is_seldom_drawn_keeps_a_density_beside_it(unit, rng):
    def group(shape, size):
        x = rng.gamma(shape, 2 * unit / shape, (4, size))
        return {"x": x, "n": rng.poisson(1, x.shape)}

    parts = [Submodel.from_draws(n, ["x", "n"], group(8, 2000), group(2, 10_000)) for n in "abc"]
    # Three Gamma(8, 4) posteriors over two Gamma(2, 1) priors leave Gamma(20, 10).
    assert_matches(sample(parts), {"x": (2 * unit, 20**0.5 / 10 * unit), "n": (1, 1)})


def test_a_censored_time_is_an_atom_and_a_density(rng):
    def censored(name, rate, shared):
        time = rng.exponential(1 / rate, (4, 5000))
        posterior = {"time": np.minimum(time, 1), "seen": (time < 1).astype(int)}
        return Submodel.from_draws(name, shared, posterior, "flat", support={"time": (0, 1)})

    fit = sample([censored("a", 1, ["time", "seen"]), censored("b", 2, ["time", "seen"])])
    seen, unseen = 2 / 3 * (1 - np.exp(-3)), np.exp(-3)
    share = seen / (seen + unseen)
    assert_matches(fit, {"seen": (share, (share * (1 - share)) ** 0.5)})
    with pytest.raises(UnreliableResult, match="indicator of censoring"):
        sample([censored("a", 1, ["time"]), censored("b", 2, ["time"])])


def test_labels_align_and_functions_and_elements_select(rng):
    def labelled(name, labels, means):
        values = rng.normal(means, 1, (4, 2000, 2))
        data = xr.DataArray(values, {"age": labels}, ("chain", "draw", "age"))
        return Submodel.from_draws(name, ["x"], {"x": data}, "flat")

    logs = {"log_x": np.log(rng.normal(10, 1, (4, 2000)))}
    third = Submodel.from_draws("c", {"x[old]": lambda v: np.exp(v["log_x"])}, logs, "flat")
    submodels = [labelled("a", ["young", "old"], [0, 10]), labelled("b", ["old", "young"], [11, 1])]
    fit = sample([*submodels, third], pooling.ProductOfExperts())
    assert_matches(fit, {"x[young]": (0.5, 2**-0.5), "x[old]": (31 / 3, 3**-0.5)})


def test_a_published_interval_and_a_python_density(rng):
    interval = np.exp(0.4 + 0.3 * stats.norm.ppf([0.025, 0.975]))
    paper = Submodel.from_summary("paper", ["x"], np.exp(0.4), interval, scale="log", prior="flat")

    def logp(v):
        return -(np.log(v["x"]) ** 2) / 0.5 - np.log(v["x"]) - (v["z"] - v["x"]) ** 2 / 2

    bounds = {"x": (0, None), "z": (None, None)}
    ours = Submodel.from_logp("ours", logp, bounds, ["x"], prior=stats.lognorm(0.5))
    precision = 4 + 0.3**-2
    exact = stats.lognorm(precision**-0.5, scale=np.exp(0.4 / 0.09 / precision))
    truth = {"x": (exact.mean(), exact.std()), "ours::z": (exact.mean(), np.hypot(exact.std(), 1))}
    assert_matches(sample([paper, ours], pooling.Dictatorial("ours")), truth)


def test_mass_against_a_bound_that_the_pooled_prior_lacks_is_refused(rng):
    free = source("free", stats.norm(0.2, 1), stats.norm(0, 5), rng)
    bounded = source("bounded", stats.halfnorm(), stats.halfnorm(scale=5), rng)
    with pytest.raises(UnreliableResult, match="bound at 0.*'bounded'"):
        sample([free, bounded], pooling.Dictatorial("free"))
    grid = np.linspace(0, 8, 4000)
    exact = on_grid(grid, stats.norm(0.2).logpdf(grid) - grid**2 / 2 + grid**2 / 50)
    assert_matches(sample([free, bounded], pooling.Dictatorial("bounded")), exact)


def test_the_error_counts_stage_one_however_many_draws_are_returned(rng):
    few = [source(name, stats.norm(), "flat", rng, 400) for name in "ab"]
    table = melding.summary(sample(few, draws=5000))
    assert 100 < table.loc["x", "ess"] < 1000
    short = sample([source(name, stats.norm(), "flat", rng) for name in "ab"], draws=50, chains=3)
    assert short.posterior["x"].shape == (3, 50)
    assert melding.summary(short).loc["x", "mcse_mean"] == pytest.approx((0.5 / 150) ** 0.5, 0.1)


def test_the_same_seed_gives_the_same_draws_and_saved_fits_open_whole(rng, tmp_path):
    submodels = [part.draws(rng, 4000) for part in gaussian.chain(3, rng)]
    fit = sample(submodels)
    assert fit.identical(sample(submodels))
    other = Meld(submodels).sample(random_seed=2, progressbar=False)
    assert not fit.posterior.equals(other.posterior)
    fit.to_netcdf(tmp_path / "fit.nc")
    assert melding.summary(melding.read_draws(tmp_path / "fit.nc")).equals(melding.summary(fit))
    assert fit.attrs["melding_format"] == 1


def test_draws_alone_never_import_pymc():
    script = """
import sys, numpy as np, melding
draws = np.random.default_rng(0).normal(size=(2, 4, 1000))
parts = [melding.Submodel.from_draws(n, ["x"], {"x": x}, "flat") for n, x in zip("ab", draws)]
melding.summary(melding.Meld(parts).sample(random_seed=0))
assert not {"pymc", "pytensor"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def labelled(labels, means, sd, rng):
    values = rng.normal(means, sd, (4, 2000, len(labels)))
    return xr.DataArray(values, dims=["chain", "draw", "place"], coords={"place": list(labels)})


def melded(submodels, rule=None):
    return Meld(submodels, rule).sample(random_seed=1, progressbar=False)


def test_a_prior_with_a_lighter_tail_than_the_estimate_can_be_divided_out(rng):
    pair = [source(name, stats.halfnorm(0, 0.7), stats.halfnorm(), rng, 8000) for name in "ab"]
    exact = stats.halfnorm(0, (2 / 0.49 - 1) ** -0.5)
    fit = melded(pair)
    assert_matches(fit, {"x": (exact.mean(), exact.std())})
    stored = Submodel.from_draws("again", ["x"], fit).source.exact_prior([0])
    assert np.diff(stored.log_density(np.array([[0.1], [1.5]]))) == pytest.approx(-1.12, abs=0.01)


def test_prior_draws_get_the_function_and_their_weights(rng):
    wide = rng.normal(0, 2, 40_000)
    log_weight = stats.norm.logpdf(wide, -0.5, 0.5) - stats.norm.logpdf(wide, 0, 2)
    posterior = {"x": rng.normal(-0.6, 0.3, (4, 5000))}
    prior = pd.DataFrame({"x": wide, ".log_weight": log_weight})
    flipped = Submodel.from_draws("a", {"x": lambda v: -v["x"]}, posterior, prior)
    other = source("b", stats.norm(0.4, 0.3), "flat", rng, 20_000)
    precision = 2 / 0.09 - 4
    truth = {"x": ((1 / 0.09 - 2) / precision, precision**-0.5)}
    assert_matches(melded([flipped, other], pooling.Dictatorial("b")), truth)


def test_an_elementwise_function_keeps_its_labels(rng):
    plain = Submodel.from_draws("a", ["x"], {"x": labelled("nse", [0, 1, 2], 0.5, rng)}, "flat")
    logged = {"y": np.exp(labelled("ens", [2, 0, 1], 0.5, rng))}
    other = Submodel.from_draws("b", {"x": lambda v: np.log(v["y"])}, logged, "flat")
    truth = {f"x[{label}]": (mean, 0.125**0.5) for mean, label in enumerate("nse")}
    assert_matches(melded([plain, other]), truth)


def test_weights_stay_with_their_draws(rng):
    x = rng.normal(size=(4, 500))
    rows = {"chain": np.tile([1, 2, 3, 4], 500), "draw": np.repeat(np.arange(500), 4)}
    for posterior, weights in [
        (pd.DataFrame(rows | {"x": x.ravel()}), x.ravel() > 0),
        ({"x": x}, xr.DataArray(x.T > 0, dims=["draw", "chain"])),
    ]:
        draws = Submodel.from_draws("a", ["x"], posterior, "flat", weights=weights).source.given
        assert draws.weights @ draws.shared == pytest.approx(x[x > 0].mean())
    with pytest.raises(melding.SpecificationError, match="one for each draw"):
        Submodel.from_draws("a", ["x"], {"x": x}, "flat", weights=np.ones((500, 4)))


def test_a_rare_mode_that_the_others_favour_is_refused(rng):
    x = rng.normal(size=(4, 1000))
    x[:, ::300] = rng.normal(6, 0.5, (4, 4))
    rare = Submodel.from_draws("rare", ["x"], {"x": x}, "flat")
    with pytest.raises(melding.UnreliableResult, match="'x' in 'rare'"):
        melded([rare, source("other", stats.norm(5, 1.5), "flat", rng, 4000)])


def test_a_whole_simplex_is_refused_with_the_mend(rng):
    posteriors = {name: {"w": rng.dirichlet([2, 3, 4], (4, 1000))} for name in "ab"}
    with pytest.raises(melding.UnreliableResult, match="Share all but one"):
        melded([Submodel.from_draws(n, ["w"], own, "flat") for n, own in posteriors.items()])
