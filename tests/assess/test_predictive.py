import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import melding
from melding import Meld, SpecificationError, Submodel


@pytest.fixture(scope="module")
def melded():
    """The other source lists the ages in the opposite order, and the data change afterwards."""
    with pm.Model(coords={"age": ["child", "adult"]}) as model:
        dose = pm.Data("dose", [1.0, 2.0], dims="age")
        mean = pm.Normal("theta", 0, 10, dims="age") * dose + pm.Normal("bias", 0, 1)
        pm.Normal("y", mean, 0.5, observed=[1.0, 10.0], dims="age")
    draws = np.random.default_rng(1).normal([5.0, 1.0], 0.5, (4, 2000, 2))
    effect = xr.DataArray(draws, {"age": ["adult", "child"]}, ["chain", "draw", "age"])
    trial = Submodel.from_draws("trial", ["effect"], {"effect": effect}, stats.norm(0, 10))
    meld = Meld([trial, Submodel.from_pymc("cohort", model, {"effect": "theta"})])
    pm.set_data({"dose": [100.0, 100.0]}, model=model)
    return meld, meld.sample(500, random_seed=1, progressbar=False)


def test_each_draw_is_simulated_from_its_own_parameters(melded):
    meld, fit = melded
    result = meld.posterior_predictive(fit, "cohort", random_seed=1)
    dose = xr.DataArray([1, 2], {"age": ["child", "adult"]})
    mean = fit["posterior"]["effect"] * dose + fit["posterior"]["cohort::bias"]
    noise = result["posterior_predictive"]["y"] - mean
    assert noise.shape == (4, 500, 2)
    assert stats.kstest(noise.values.ravel(), stats.norm(0, 0.5).cdf).pvalue > 0.001
    assert result["observed_data"]["y"].sel(age="adult") == 10


def test_a_saved_fit_gives_the_same_draws(melded, tmp_path):
    meld, fit = melded
    fit.to_netcdf(tmp_path / "fit.nc")
    first, second = (
        meld.posterior_predictive(one, "cohort", random_seed=2)
        for one in (fit, melding.read_draws(tmp_path / "fit.nc"))
    )
    assert first.equals(second)


def test_what_cannot_be_predicted_is_refused(melded):
    meld, fit = melded
    with pytest.raises(SpecificationError, match="'trial' has no observed PyMC variable"):
        meld.posterior_predictive(fit, "trial")
    with pytest.raises(SpecificationError, match="no 'cohort::bias'"):
        meld.posterior_predictive(fit["posterior"].to_dataset()[["effect"]], "cohort")
