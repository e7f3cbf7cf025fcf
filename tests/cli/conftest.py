import numpy as np
import pandas as pd
import pytest

from melding.cli import main

SPECIFICATION = """\
seed = 1
conflict = false

[submodels.trial]
draws = "trial.csv"
shared = ["effect"]
prior = "normal(0, 2)"

[submodels.cohort]
draws = "cohort.csv"
shared = { effect = "beta[2]" }
count_from = 1
prior = "normal(1, 1)"
"""


class Project:
    """A folder with two fits and a meld.toml, which is not the working folder."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.results = folder / "meld-results"

    def run(self, *options, replace=("", ""), add=""):
        assert replace[0] in SPECIFICATION
        text = SPECIFICATION.replace(*replace, 1) + add
        (self.folder / "meld.toml").write_text(text, encoding="utf-8")
        return self.command("run", self.folder / "meld.toml", *options)

    def command(self, *arguments):
        status = main(list(map(str, arguments)))
        self.out, self.err = self.capsys.readouterr()
        return status


@pytest.fixture
def project(tmp_path, capsys, rng, monkeypatch):
    folder = tmp_path / "my [study]"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is restored afterwards
    chain = np.repeat([1, 2, 3, 4], 500)
    trial = {"chain": chain, "effect": rng.normal(0.5, 0.4, 2000), "age": rng.normal(size=2000)}
    cohort = {"chain": chain, "beta[1]": rng.normal(5, 1, 2000)}
    cohort["beta[2]"] = rng.normal(0.9, 0.5, 2000)
    pd.DataFrame(trial).to_csv(folder / "trial.csv", index=False)
    pd.DataFrame(cohort).to_csv(folder / "cohort.csv", index=False)
    return Project(folder, capsys)
