import numpy as np
import pymc as pm
import pytest
from scipy import stats

import melding
from melding import Meld, SpecificationError, Submodel, UnreliableResult
from tests.assess.closed_forms import Quadratic, as_draws, assert_close, by_label, pair
from tests.gaussian import Gaussian, chain

QUIET = {"random_seed": 1, "progressbar": False}


def check_all_three(parts, submodels):
    upstream, *rest = parts
    fits = Meld(submodels).shortcuts(upstream.name, **QUIET)
    assert list(fits) == ["plug-in", "normal", "cut"]
    alone = Quadratic([upstream]).priors([upstream], {upstream.name: 1}).data([upstream])
    names = [part.name for part in parts]
    melded = Quadratic(parts).priors(parts, dict.fromkeys(names, 0.5)).data(parts)
    cut = melded.given(upstream.shared, alone.mean, alone.covariance)
    assert_close(fits["cut"], by_label(melded.names, *cut, parts))

    point = melding.summary(fits["plug-in"]).loc[upstream.shared, "mean"].to_numpy()
    assert np.abs(point - alone.mean).max() < 4 * alone.covariance.max() ** 0.5 / 2500**0.5
    plugged = melded.given(upstream.shared, point, 0 * alone.covariance)
    assert_close(fits["plug-in"], by_label(melded.names, *plugged, rest))

    product = Quadratic(parts).priors(parts, dict.fromkeys(names, 1)).data(parts)
    assert_close(fits["normal"], by_label(product.names, product.mean, product.covariance, rest))
    return fits


def test_shortcuts_of_draws_match_the_closed_forms(rng, tmp_path):
    fits = check_all_three(pair(), as_draws(pair(), rng))
    assert melding.summary(fits).loc[("plug-in", "x"), "sd"] < 1e-9
    for name, fit in fits.items():
        fit.to_netcdf(tmp_path / f"{name}.nc")
        with pytest.raises(SpecificationError, match="prior"):
            Submodel.from_draws("again", ["x"], fit)


def test_shortcuts_along_a_chain_of_draws_match_the_closed_forms(rng):
    parts = chain(3, rng)
    check_all_three(parts, as_draws(parts, rng))


def test_shortcuts_into_a_live_model_match_the_closed_forms(rng):
    parts = chain(3, rng)
    check_all_three(parts, [parts[0].draws(rng), parts[1].live(), parts[2].draws(rng)])


def test_the_cut_follows_a_conditional_that_bends_and_narrows(rng):
    with pm.Model() as model:
        exposure = pm.LogNormal("exposure", 0, 2)
        pm.Poisson("cases", exposure * pm.Gamma("rate", 2, 1), observed=4)
    upstream = Submodel.from_summary("up", ["exposure"], 1, (0.1, 10), scale="log", prior="flat")
    meld = Meld([upstream, Submodel.from_pymc("down", model, ["exposure"])])
    cut = meld.shortcuts("up", "cut", **QUIET)["cut"]["posterior"]
    levels = stats.gamma(6).cdf(cut["down::rate"] * (1 + cut["exposure"]))
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 0.001


def test_draws_that_do_not_reach_the_upstream_values_are_refused(rng):
    parts = [Gaussian("a", ["x"], 0, 100, 0.0, 3.0), Gaussian("b", ["x"], 0, 100, 0.0, 0.3)]
    meld = Meld(as_draws(parts, rng))
    with pytest.raises(UnreliableResult, match=r"'cut'.*beyond the draws.*'b'.*which="):
        meld.shortcuts("a", **QUIET)
    assert list(meld.shortcuts("a", ["plug-in"], **QUIET)) == ["plug-in"]


def test_a_cut_outside_the_downstream_support_is_refused():
    wide = Submodel.from_summary("wide", ["x"], 1, (-1, 3), prior="flat")
    positive = Submodel.from_summary("positive", ["x"], 1, (0.5, 2), scale="log", prior="flat")
    with pytest.raises(UnreliableResult, match="outside the other sub-models' support"):
        Meld([wide, positive]).shortcuts("wide", ["cut"], **QUIET)


@pytest.mark.parametrize("arguments", [("c",), ("a", ["cutt"]), ("a", [])])
def test_unknown_names_are_refused(rng, arguments):
    with pytest.raises(SpecificationError, match="Choose from"):
        Meld(as_draws(pair(), rng, 400)).shortcuts(*arguments)


def test_a_cut_whose_chains_cannot_cross_between_modes_is_refused(monkeypatch):
    monkeypatch.setattr("melding.kernels.jumps.ModeJumps.step", lambda *_: None)
    with pm.Model() as model:
        x = pm.Normal("x", 0, 10)
        pm.Normal("y", pm.Normal("root", 0, 3) ** 2 + x, 0.1, observed=4.0)
    upstream = Submodel.from_summary("up", ["x"], 0, (-0.2, 0.2), prior="flat")
    meld = Meld([upstream, Submodel.from_pymc("down", model, ["x"])])
    with pytest.raises(UnreliableResult, match="several modes"):
        meld.shortcuts("up", "cut", **QUIET)
