import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

SCRIPT = Path(__file__).parents[2] / "case_studies/jags_prevalence.py"


@pytest.mark.skipif(not shutil.which("jags"), reason="JAGS is not installed")
def test_jags_output_melded_with_pymc_matches_the_joint_model_in_jags(tmp_path):
    subprocess.run([sys.executable, SCRIPT, "--output", tmp_path], check=True)
    table = pd.read_csv(tmp_path / "comparison.csv", index_col=["fit", "variable"])
    melded, joint = table.loc["melded"], table.loc["joint, in JAGS"]
    error = np.hypot(melded["mcse_mean"], joint["mcse_mean"])
    assert ((melded["mean"] - joint["mean"]).abs() < 4 * error).all()
    assert ((melded["sd"] - joint["sd"]).abs() < 4 * error).all()
    assert "could not be drawn" not in (tmp_path / "melded/report.html").read_text(encoding="utf-8")
