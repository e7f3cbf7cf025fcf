import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import melding
from melding.cli import outputs
from melding.cli.folder import all_or_nothing

POOLINGS = """
[submodels.paper]
estimate = 0.6
interval = [-0.38, 1.58]
shared = "effect"
prior = "flat"

[poolings]
"trial only" = { rule = "dictatorial", owner = "trial" }
experts = { rule = "product_of_experts" }
tilted = { rule = "logarithmic", weights = { trial = 0.2, cohort = 0.8, paper = 0 } }
"""
FAR_AWAY = """
[submodels.paper]
estimate = 9
interval = [8.9, 9.1]
shared = "effect"
prior = "normal(0, 10)"
"""


def test_every_pooling_matches_its_closed_form_in_every_file(project):
    assert project.run(add=POOLINGS) == 0
    table = pd.read_csv(project.results / "summary.csv", index_col=["pooling", "variable"])
    # Three posteriors, then the two priors, to the power of their weight less one.
    means, precisions = np.array([0.5, 0.9, 0.6, 0, 1]), 1 / np.array([0.4, 0.5, 0.5, 2, 1]) ** 2
    for label, weights in {"trial only": (1, 0), "experts": (1, 1), "tilted": (0.2, 0.8)}.items():
        precision = precisions * [1, 1, 1, weights[0] - 1, weights[1] - 1]
        row = table.loc[label, "effect"]
        assert abs(row["mean"] - means @ precision / precision.sum()) < 4 * row["mcse_mean"]
        assert abs(row["sd"] * precision.sum() ** 0.5 - 1) < 4 / row["ess"] ** 0.5
        stem = label.replace(" ", "-")
        saved = melding.read_draws(project.results / f"fit-{stem}.nc")
        tidy = melding.read_draws(project.results / f"draws-{stem}.csv")
        assert saved.attrs["melding_format"] >= 1
        assert saved.posterior["effect"].mean() == pytest.approx(row["mean"])
        for name in ("effect", "cohort::beta"):
            np.testing.assert_allclose(tidy.posterior[name], saved.posterior[name], rtol=1e-12)
    assert project.command("inspect", project.results / "fit-experts.nc") == 0
    assert "Stage two" in project.out


def test_an_unseeded_run_can_be_repeated_from_the_seed_it_prints(project):
    assert project.run(replace=("seed = 1", "")) == 0
    seed = project.out.split("Seed ")[1].split(".")[0]
    assert project.run("-q", "-o", "again", replace=("seed = 1", f"seed = {seed}")) == 0
    assert project.out == ""
    again = project.folder.parent / "again/summary.csv"
    assert again.read_text() == (project.results / "summary.csv").read_text()


@pytest.mark.parametrize("output", ["taken", "taken/notes.txt", "taken/notes.txt/inside", "."])
def test_an_unusable_output_is_found_before_any_file_is_read(project, tmp_path, output):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").write_text("mine")
    assert project.run("-o", output, replace=("trial.csv", "absent.csv")) == 2
    assert "--output" in project.err
    assert (tmp_path / "taken/notes.txt").read_text() == "mine"


def test_a_failure_while_writing_leaves_nothing(project, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(outputs, "write_table", full_disk)
    assert project.run() == 3
    assert "No space left" in project.err
    assert {path.name for path in project.folder.iterdir()} == {
        "trial.csv",
        "cohort.csv",
        "meld.toml",
    }


def test_a_folder_taken_during_the_run_loses_neither_side(tmp_path):
    final = tmp_path / "out"
    with pytest.raises(melding.SpecificationError, match="taken"), all_or_nothing(final) as staging:
        (staging / "report.html").write_text("ours")
        final.mkdir()
        (final / "report.html").write_text("theirs")
    found = {path.parent == final: path.read_text() for path in tmp_path.glob("*/report.html")}
    assert found == {True: "theirs", False: "ours"}


def test_a_refusal_exits_non_zero_and_publishes_no_numbers(project):
    assert project.run(add=FAR_AWAY) == 1
    assert "refused" in project.err and not project.results.exists()
    assert project.run("--keep-refused", add=FAR_AWAY) == 1
    assert {p.name for p in project.results.iterdir()} == {"report.html", "refused-logarithmic.nc"}
    page = (project.results / "report.html").read_text(encoding="utf-8")
    assert "Why it was refused" in page and "Error of mean" not in page


def test_a_function_builds_a_submodel_from_files_beside_the_specification(project):
    (project.folder / "third_source.py").write_text(
        "from melding import Submodel\n"
        "from scipy import stats\n"
        "def build(path):\n"
        "    return Submodel.from_draws('third', ['effect'], path, stats.norm())\n"
        "def broken():\n"
        "    return 1 / 0\n"
    )
    table = '[submodels.third]\nmodel = "{}"\n'
    working = table.format("third_source:build") + 'arguments = { path = "trial.csv" }'
    assert project.run("--check", add=working) == 0
    assert "third: use the given draws" in project.out and not project.results.exists()
    assert project.run(add=table.format("third_source.py:broken")) == 2
    assert "submodels.third.model" in project.err and "third_source.py, line 6" in project.err


def test_a_specification_saved_on_windows_reads_the_same(project):
    assert project.run("--check", add=POOLINGS) == 0
    path, plans = project.folder / "meld.toml", project.out
    path.write_text(path.read_text().replace("logar", "Logar"), "utf-8-sig", newline="\r\n")
    assert project.command("run", path, "--check") == 0 and project.out == plans


def test_inspect_shows_shapes_and_faults(project):
    stuck = pd.read_csv(project.folder / "trial.csv").assign(age=lambda t: t.age + 3 * t.chain)
    stuck.to_csv(project.folder / "stuck.csv", index=False)
    assert (
        project.command("inspect", project.folder / "cohort.csv", project.folder / "stuck.csv") == 0
    )
    assert "beta (2,)" in project.out and "Chains: 4, of 500 draws" in project.out
    assert "Not converged, so they cannot be shared: age\n" in project.out
    assert project.command("inspect", "absent.csv") == 2


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "melding", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "[submodels.trial]" in done.stdout and "numpy" not in done.stderr


def test_file_stems_are_distinct_on_any_file_system():
    stems = outputs.file_stems(["A", "a", "a-2", "../a", "", "日本"])
    assert len(set(stems)) == 6 and all(stem.replace("-", "").isalnum() for stem in stems)


def test_the_documented_specification_is_accepted(project, rng):
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text(encoding="utf-8")
    (project.folder / "meld.toml").write_text(page.split("```toml")[1].split("```")[0])
    for name in ("trial", "cohort"):
        (project.folder / name).mkdir()
    (project.folder / "trial.csv").rename(project.folder / "trial/1.csv")
    (project.folder / "cohort/CODAindex.txt").write_text("beta[1] 1 500\nbeta[2] 501 1000\n")
    lines = [f"{row % 500 + 1} {value}\n" for row, value in enumerate(rng.normal(size=1000))]
    (project.folder / "cohort/CODAchain1.txt").write_text("".join(lines))
    assert project.command("run", project.folder / "meld.toml", "--check") == 0, project.err
