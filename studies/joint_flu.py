"""The joint method on the toy flu model, whose link is an integer, against reference answers.

Run from the top of the checkout: python -m studies.joint_flu REFERENCE.csv
"""

import argparse
import time

import pandas as pd

from melding import Meld, pooling
from studies.joint_gaussian import report
from submodels import flu

RULES = {
    "product": pooling.ProductOfExperts(),
    "log": pooling.Logarithmic(),
    "linear": pooling.Linear(),
    "dictatorial:hospital": pooling.Dictatorial("hospital"),
    "dictatorial:survey": pooling.Dictatorial("survey"),
}
LABELS = {"n": "n", "p": "hospital::p", "q": "survey::q"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="a table of pooling, variable, mean and sd")
    parser.add_argument("--stratified", action="store_true", help="the hospital's n is a sum")
    options = parser.parse_args()
    meld = Meld(flu.toy(options.stratified))
    for label, rows in pd.read_csv(options.reference).groupby("pooling", sort=False):
        start = time.process_time()
        fits = meld.compare({"": RULES[label]}, method="joint", random_seed=1, progressbar=False)
        truth = {LABELS[row.variable]: (row.mean, row.sd) for row in rows.itertuples()}
        report(label, fits[""], truth, time.process_time() - start)


if __name__ == "__main__":
    main()
