import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import melding
from melding import Meld, SpecificationError, Submodel, plots, pooling
from melding.plots.posteriors import density

PRIORS = {"first": stats.norm(-1, 1.5), "second": stats.norm(1, 1)}
POSTERIORS = {"first": stats.norm(0, 0.6), "second": stats.norm(0.5, 0.5)}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def meld():
    rng = np.random.default_rng(1)
    draws = {name: {"x": POSTERIORS[name].rvs((4, 1000), rng)} for name in PRIORS}
    return Meld([Submodel.from_draws(name, ["x"], draws[name], PRIORS[name]) for name in PRIORS])


@pytest.fixture(scope="module")
def fit(meld, tmp_path_factory):
    path = tmp_path_factory.mktemp("plots") / "fit.nc"
    meld.sample(random_seed=1, progressbar=False).to_netcdf(path)
    return melding.read_draws(path)


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_forest_draws_each_fit_s_quantiles_and_skips_what_a_fit_lacks(fit):
    other = xr.DataTree.from_dict({"posterior": fit.posterior.to_dataset().rename(x="y")})
    x, y = plots.forest({"one": fit, "two": other}).axes
    (intervals,) = x.collections
    ends = np.array(intervals.get_segments())[..., 0].ravel()
    np.testing.assert_allclose(ends, np.quantile(fit.posterior["x"], [0.05, 0.95, 0.25, 0.75]))
    assert y.lines[0].get_ydata() == [1]
    with pytest.raises(SpecificationError, match="nothing to plot called 'z'"):
        plots.forest({"one": fit}, "z")


def test_sources_are_drawn_under_their_own_names(fit):
    figure = plots.sources(fit)
    assert legend(figure) == ["first alone", "second alone", "melded"]
    for line, posterior in zip(figure.axes[0].lines, POSTERIORS.values(), strict=False):
        centre = np.average(line.get_xdata(), weights=line.get_ydata())
        assert abs(centre - posterior.mean()) < 4 * posterior.std() / 1000**0.5


def test_separate_modes_are_not_smoothed_away(rng):
    values = rng.normal(rng.choice([-3, 3], 4000), 0.3)
    x, height = density(plt.gca(), values, (-5, 5)).get_data()
    assert np.interp([-3, 3], x, height) == pytest.approx(stats.norm.pdf(0, 0, 0.3) / 2, rel=0.25)


def test_priors_and_pools_are_the_exact_curves(meld):
    rules = {"log": pooling.Logarithmic(), "linear": pooling.Linear({"first": 3, "second": 1})}
    lines = plots.priors(meld, poolings=rules, random_seed=1).axes[0].lines
    x = lines[0].get_xdata()
    first, second = (prior.pdf(x) for prior in PRIORS.values())
    exact = [first, second, (first * second) ** 0.5, 3 * first + second]
    for line, curve in zip(lines, exact, strict=True):
        np.testing.assert_allclose(line.get_ydata(), curve / curve.sum() / (x[1] - x[0]))


def test_contours_hold_the_stated_share_of_a_prior(rng):
    prior = {"a": stats.norm(0, 1), "b": stats.norm(5, 2)}
    draws = {"a": rng.normal(0, 0.7, (4, 500)), "b": rng.normal(5, 1.4, (4, 500))}
    meld = Meld([Submodel.from_draws(name, ["a", "b"], draws, prior) for name in "pq"])
    axes = plots.prior_contours(meld, "a", "b", random_seed=1).axes[0]
    a, b = axes.collections[-1].get_paths()[1].vertices.T
    # The view leaves out about 2% of the mass, so the contour holds 49% of the whole.
    np.testing.assert_allclose(stats.chi2.cdf(a**2 + (b - 5) ** 2 / 4, 2), 0.49, atol=0.015)


def test_an_estimate_s_band_is_on_the_scale_of_its_true_error(meld, fit):
    axes = plots.marginals(meld, fit).axes[0]
    x, estimate = axes.lines[0].get_data()
    band = axes.collections[0].get_paths()[0].vertices
    half_width = np.array([np.ptp(band[band[:, 0] == each, 1]) / 2 for each in x])
    truth = POSTERIORS[axes.get_title().removeprefix("posterior in ")].logpdf(x)
    assert (abs(estimate - truth) < 2 * half_width).all() and np.median(half_width) < 0.2


def test_integers_bounds_and_flat_priors_are_drawn_where_they_exist(rng):
    def counts(name, prior):
        draws = {"n": rng.poisson(6, (4, 500)), "p": rng.beta(2, 9, (4, 500))}
        return Submodel.from_draws(name, ["n", "p"], draws, prior, support={"p": (0, 1)})

    proper = {"n": stats.nbinom(2, 0.2), "p": stats.beta(1, 2)}
    meld = Meld([counts("a", proper), counts("b", "flat")], pooling.Dictatorial("a"))
    fit = meld.sample(random_seed=1, progressbar=False)
    for figure in (plots.sources(fit), plots.priors(meld), plots.marginals(meld, fit)):
        n, p = (axes.lines[0].get_xdata() for axes in figure.axes[:2])
        assert not (n % 1).any() and n.min() >= 0 and 0 <= p.min() < p.max() <= 1


def test_the_graph_of_a_fit_shows_the_roles_it_used(meld, fit):
    figure = plots.graph(fit)
    assert {"first", "second", "x"} <= {text.get_text() for text in figure.axes[0].texts}
    assert sorted(legend(figure)) == ["sends an estimated density", "supplies its draws"]


def test_a_notebook_shows_a_meld_and_leaves_no_figure_open(meld):
    html = meld._repr_html_()
    assert "data:image/svg+xml" in html and "Stage two" in html and not plt.get_fignums()


def test_sweep_and_conflict_show_their_tables(meld):
    sweep = meld.sweep("first", 5, random_seed=1, progressbar=False)
    weights, means = plots.sweep(sweep).axes[0].lines[0].get_data()
    assert list(weights) == [0, 0.25, 0.5, 0.75, 1] and list(means) == list(sweep.table["mean"])
    table = meld.conflict(random_seed=1, progressbar=False)
    table.loc["second", ["p_value", "flagged"]] = 0.0, True
    axes = plots.conflict(table).axes[0]
    assert list(axes.lines[0].get_xdata()) == [table["p_value"].iloc[0], 1e-6]
    assert axes.get_yticklabels()[1].get_text() == "second (flagged)"


@pytest.mark.filterwarnings("ignore:Dataset.to_array")
def test_arviz_reads_a_fit(fit):
    table = az.summary(fit, round_to="none")
    assert table.loc["x", "mean"] == pytest.approx(melding.summary(fit).loc["x", "mean"])
    for plot in (az.plot_trace, az.plot_forest):
        assert plot(fit).viz["figure"].item().axes[-1].has_data()


@settings(max_examples=10)
@given(st.text("$\\^_{x<\n\0", min_size=1, max_size=8))
def test_any_label_can_be_drawn(fit, label):
    figure = plots.forest({f"${label}$": fit})
    figure.draw_without_rendering()
    assert figure.axes[0].get_yticklabels()[0].get_window_extent().width > 0
    plt.close(figure)
