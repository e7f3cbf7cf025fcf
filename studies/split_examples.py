"""Split the joint HIV and owl models, and hold the melds against reference answers.

Run from the top of the checkout: python -m studies.split_examples DATA REFERENCE
"""

import argparse
import time
from pathlib import Path

import pandas as pd

import melding
from studies.joint_gaussian import report
from submodels import hiv, owls


def check(label, model, at, rows, prior="whole", method="staged"):
    start = time.process_time()
    meld = melding.split(model, at, prior=prior)
    fit = meld.sample(method=method, random_seed=1, progressbar=False)
    labels = {label.split("::")[-1]: label for label in melding.summary(fit).index}
    truth = {labels[row.variable]: (row.mean, row.sd) for row in rows.itertuples()}
    report(f"{label}, {prior}, {method}", fit, truth, time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds hiv/studies.csv and the two owls/ tables")
    parser.add_argument("reference", type=Path, help="holds hiv.csv and owls.csv")
    folders = parser.parse_args()

    model = hiv.joint_model(pd.read_csv(folders.data / "hiv/studies.csv"))
    rows = pd.read_csv(folders.reference / "hiv.csv").query("pooling == 'dictatorial:studies'")
    for prior, method in (("whole", "staged"), ("fractionated", "staged"), ("whole", "joint")):
        check("HIV", model, ["p12"], rows, prior, method)

    tables = (pd.read_csv(folders.data / f"owls/{name}.csv") for name in ("yearly", "m_array"))
    at = ["survival_intercept", "survival_adult", "fecundity"]
    check("owls", owls.joint_model(*tables), at, pd.read_csv(folders.reference / "owls.csv"))


if __name__ == "__main__":
    main()
