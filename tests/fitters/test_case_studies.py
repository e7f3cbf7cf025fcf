"""Each case study, on its simulated data, recovers the truth behind them."""

import runpy
import sys
from pathlib import Path

import matplotlib
import pandas as pd
import pytest


@pytest.fixture
def run(tmp_path, monkeypatch):
    def script(name):
        matplotlib.use("agg")
        monkeypatch.setattr(sys, "argv", [name, "--output", str(tmp_path)])
        path = Path(__file__).parents[2] / "case_studies" / f"{name}.py"
        runpy.run_path(str(path), run_name="__main__")
        assert (tmp_path / f"{name}.png").exists()
        return tmp_path

    return script


def test_bacterial_growth(run):
    rate = pd.read_csv(run("bacterial_growth") / "summary.csv", index_col=0).loc["r"]
    assert abs(rate["mean"] - 0.6) < 3 * rate["sd"] < 0.1


def test_boarding_school(run):
    table = pd.read_csv(run("boarding_school") / "summary.csv", index_col=[0, 1])
    r0 = table.loc["stochastic, ABC (approximate)"].loc["r0"]
    assert 3 < r0["q05"] < 3.7 < r0["q95"] < 5


def test_uk_deaths(run):
    folder = run("uk_deaths")
    assert pd.read_csv(folder / "enkf_error.csv")["largest error of mean, in sds"].max() < 0.5
    ratio = pd.read_csv(folder / "summary.csv", index_col=0).loc["fatality_ratio"]
    assert 0.0075 < ratio["mean"] < 0.009  # between the prior and the outside estimate
