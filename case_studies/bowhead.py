"""Bowhead whales: a deterministic population model, with priors on its inputs and on its output.

This is Bayesian melding (Poole and Raftery 2000). By default the catches are SIMULATED. `--data`
takes a table with the columns year and kills, or a folder that holds it as catches.csv.
"""

from common import five_poolings, read_table, report, run, start

from melding import Meld
from submodels import bowhead


def main() -> None:
    options = start(__doc__, "bowhead")
    catches = read_table(options.data, "catches.csv") if options.data else bowhead.simulate(1)
    meld = Meld([bowhead.dynamics(catches), bowhead.census()])
    fits = meld.compare(five_poolings("dynamics", "census"), random_seed=options.seed)
    report(fits, ["p1993", "dynamics::p0", "dynamics::msyr"], options)


if __name__ == "__main__":
    run(main)
