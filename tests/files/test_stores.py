import json
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

from melding import SpecificationError, read_draws

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def fit(rng):
    posterior = xr.Dataset(
        {"theta": (("chain", "draw", "school"), rng.normal(size=(2, 5, 2)))},
        {"chain": [0, 1], "draw": range(5), "school": ["a", "b"]},
        {"made_by": "a test"},
    )
    groups = {
        "/": xr.Dataset(attrs={"version": 1}),
        "posterior": posterior,
        "observed_data": xr.Dataset({"y": ("row", [1, 2])}),
    }
    return xr.DataTree.from_dict(groups)


def test_netcdf_is_kept_whole_and_closed(tmp_path, fit):
    fit.to_netcdf(tmp_path / "fit")
    read = read_draws(tmp_path / "fit")
    xr.Dataset().to_netcdf(tmp_path / "fit")  # HDF5 refuses to overwrite an open file
    xr.testing.assert_identical(read, fit)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_is_kept_whole(tmp_path, fit, zarr_format):
    fit.to_zarr(tmp_path / "fit.zarr", zarr_format=zarr_format)
    xr.testing.assert_identical(read_draws(tmp_path / "fit.zarr"), fit)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_a_flat_dataset_is_the_posterior(tmp_path, fit, engine):
    fit.posterior.to_dataset().transpose().to_netcdf(tmp_path / "flat.nc", engine=engine)
    np.testing.assert_array_equal(read_draws(tmp_path).posterior["theta"], fit.posterior["theta"])


def test_a_prior_alone_is_read(tmp_path, fit):
    xr.DataTree.from_dict({"prior": fit.posterior.to_dataset()}).to_netcdf(tmp_path / "prior.nc")
    assert list(read_draws(tmp_path).children) == ["prior"]


def test_files_are_further_chains(tmp_path, fit):
    for chain in range(2):
        fit.isel(chain=[chain]).to_netcdf(tmp_path / f"{chain}.nc")
    xr.testing.assert_identical(read_draws(tmp_path), fit)
    fit.isel(chain=[0]).to_netcdf(tmp_path / "2.nc")
    with pytest.raises(SpecificationError, match="same draws"):
        read_draws(tmp_path)
    fit.isel(school=[1, 0]).to_netcdf(tmp_path / "2.nc")
    with pytest.raises(SpecificationError, match="not chains of one fit"):
        read_draws(tmp_path)


def test_damaged_and_foreign_netcdf_is_refused(tmp_path, fit):
    path = tmp_path / "fit.nc"
    fit.observed_data.to_dataset().to_netcdf(path)
    with pytest.raises(SpecificationError, match="'chain' and 'draw'"):
        read_draws(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(SpecificationError, match="fit.nc: damaged"):
        read_draws(path)


@pytest.mark.parametrize(
    ("zarr_format", "file", "codecs"),
    [
        (2, ".zarray", {"filters": [{"id": "pickle"}]}),
        (2, ".zarray", {"compressor": {"id": "pickle"}}),
        (3, "zarr.json", {"codecs": [{"name": "numcodecs.pickle"}]}),
    ],
)
def test_zarr_that_asks_for_pickle_is_refused(tmp_path, fit, zarr_format, file, codecs):
    fit.to_zarr(tmp_path, mode="w", zarr_format=zarr_format)
    metadata = tmp_path / "posterior/theta" / file
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | codecs))
    with pytest.raises(SpecificationError, match="'pickle', which could run code"):
        read_draws(tmp_path)


def test_reading_imports_no_sampler(tmp_path, fit):
    fit.to_netcdf(tmp_path / "fit.nc")
    code = (
        "import sys, melding; melding.read_draws(sys.argv[1]);"
        "assert not {'pymc', 'pytensor', 'arviz'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
