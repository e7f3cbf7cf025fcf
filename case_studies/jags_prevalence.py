"""Prevalence from an imperfect test: a survey fitted in JAGS, melded with a PyMC validation study.

The survey counts positive tests in districts. Alone it cannot tell disease from false positives,
so it says little about prevalence. The validation study tests known cases and known non-cases. The
two share the test's sensitivity and specificity, and the `melding` command joins them from JAGS's
CODA files. JAGS then fits all the data at once, to check the answer.

By default the data are SIMULATED, with a typical prevalence of 6%, sensitivity 85% and specificity
95%. `--data FOLDER` reads survey.csv (tested, positive; a row for each district) and validation.csv
(cases, cases_positive, controls, controls_negative; a row for each laboratory). Needs `jags`.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit, logit

import melding
from melding.cli import main as melding_command

SURVEY = """
  centre ~ dnorm(-2.5, 1)
  spread ~ dnorm(0, 4) T(0, )
  typical_prevalence <- ilogit(centre)
  for (d in 1:length(tested)) {
    effect[d] ~ dnorm(0, 1)
    prevalence[d] <- ilogit(centre + spread * effect[d])
    positive[d] ~ dbin(prevalence[d] * sens + (1 - prevalence[d]) * (1 - spec), tested[d])
  }
  sens ~ dbeta(8, 2)
  spec ~ dbeta(18, 1.5)
"""
VALIDATION = """
  for (l in 1:length(cases)) {
    cases_positive[l] ~ dbin(sens, cases[l])
    controls_negative[l] ~ dbin(spec, controls[l])
  }
"""
SPECIFICATION = """\
title = "Prevalence from an imperfect test ({kind} data)"
seed = 1
output = "melded"

[submodels.survey]
draws = "survey/CODAindex.txt"
shared = {{ sensitivity = "sens", specificity = "spec" }}
prior = {{ sensitivity = "beta(8, 2)", specificity = "beta(18, 1.5)" }}

[submodels.validation]
model = "jags_prevalence.py:validation_model"
arguments = {{ path = "validation.csv" }}
shared = ["sensitivity", "specificity"]

[poolings.survey]
rule = "dictatorial"
owner = "survey"

[poolings.equal]
rule = "logarithmic"
"""
CHAINS = 4


def validation_model(path):
    table = pd.read_csv(path)
    with pm.Model() as model:
        sensitivity = pm.Beta("sensitivity", 2, 1)
        specificity = pm.Beta("specificity", 2, 1)
        pm.Binomial("cases", table["cases"], sensitivity, observed=table["cases_positive"])
        pm.Binomial("controls", table["controls"], specificity, observed=table["controls_negative"])
    return model


def simulated():
    rng = np.random.default_rng(1)
    prevalence = expit(rng.normal(logit(0.06), 0.5, 8))
    positive = rng.binomial(150, 0.85 * prevalence + 0.05 * (1 - prevalence))
    cases, controls = np.array([40, 60]), np.array([150, 200])
    validation = {"cases": cases, "cases_positive": rng.binomial(cases, 0.85)}
    validation |= {"controls": controls, "controls_negative": rng.binomial(controls, 0.95)}
    return pd.DataFrame({"tested": 150, "positive": positive}), pd.DataFrame(validation)


def run_jags(folder, model, data, first_seed):
    """Write the files that a JAGS user would, and run it. It leaves CODA files in the folder."""
    folder.mkdir()
    (folder / "model.bug").write_text(f"model {{{model}}}\n")
    dump = [f'"{name}" <- c({", ".join(map(str, values))})\n' for name, values in data.items()]
    (folder / "data.R").write_text("".join(dump))
    script = ['model in "model.bug"', 'data in "data.R"', f"compile, nchains({CHAINS})"]
    for chain in range(1, CHAINS + 1):
        seeding = f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {first_seed + chain}\n'
        (folder / f"start{chain}.R").write_text(seeding)
        script.append(f'parameters in "start{chain}.R", chain({chain})')
    script += ["initialize", "update 2000"]
    script += [
        f"monitor {v}, thin(5)" for v in ("sens", "spec", "typical_prevalence", "prevalence")
    ]
    (folder / "run.cmd").write_text("\n".join([*script, "update 15000", "coda *", ""]))
    done = subprocess.run(["jags", "run.cmd"], cwd=folder, capture_output=True, text=True)
    if not (folder / "CODAindex.txt").exists():
        sys.exit(f"JAGS failed:\n{done.stdout}{done.stderr}")
    return melding.read_draws(folder / "CODAindex.txt")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("results/jags_prevalence"))
    options = parser.parse_args()
    output = options.output
    if not shutil.which("jags"):
        parser.error("JAGS is not installed. On Debian: apt-get install jags")
    if output.exists() and any(output.iterdir()):
        parser.error(f"{output} already holds results. Name a new folder with --output.")
    if options.data:
        survey, validation = (
            pd.read_csv(options.data / f"{n}.csv") for n in ("survey", "validation")
        )
    else:
        print("The data are SIMULATED.")
        survey, validation = simulated()
    survey_data = dict(survey[["tested", "positive"]])
    validation_data = dict(validation[["cases", "cases_positive", "controls", "controls_negative"]])

    output.mkdir(parents=True, exist_ok=True)
    alone = run_jags(output / "survey", SURVEY, survey_data, 10)
    validation.to_csv(output / "validation.csv", index=False)
    shutil.copy(__file__, output)  # so that the folder runs by itself: melding run meld.toml
    kind = "real" if options.data else "simulated"
    (output / "meld.toml").write_text(SPECIFICATION.format(kind=kind))
    if status := melding_command(["run", str(output / "meld.toml")]):
        sys.exit(status)

    # With the survey as dictator, the meld is the model that holds both likelihoods.
    joint = run_jags(output / "joint", SURVEY + VALIDATION, survey_data | validation_data, 20)
    melded = melding.read_draws(output / "melded/fit-survey.nc")
    local = ["sens", "spec", "typical_prevalence"]
    tables = {
        "survey alone": melding.summary(alone, local),
        "melded": melding.summary(melded, ["sensitivity", "specificity", f"survey::{local[2]}"]),
        "joint, in JAGS": melding.summary(joint, local),
    }
    table = pd.concat({k: t.set_axis(local) for k, t in tables.items()}, names=["fit", "variable"])
    table.to_csv(output / "comparison.csv")
    print(f"\n{table.swaplevel().loc[local].round(4).to_string()}")


if __name__ == "__main__":
    main()
