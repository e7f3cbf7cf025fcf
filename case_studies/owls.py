"""Little owls: recaptures, counts and nests, melded as a chain and by splitting the joint model.

The model is that of Abadi et al. (2010). By default the data are SIMULATED. `--data` takes a folder
that holds yearly.csv and m_array.csv.
"""

from common import read_table, report, run, start

import melding
from submodels import owls

SHARED = ["survival_intercept", "survival_adult", "fecundity"]


def main() -> None:
    options = start(__doc__, "owls")
    names = "yearly.csv", "m_array.csv"
    tables = (
        [read_table(options.data, name) for name in names] if options.data else owls.simulate(1)
    )
    melds = {
        "chain": melding.Meld(owls.chain(*tables)),
        "split": melding.split(owls.joint_model(*tables), at=SHARED),
    }
    print(melds["chain"].plan())
    report(
        {label: m.sample(random_seed=options.seed) for label, m in melds.items()}, SHARED, options
    )


if __name__ == "__main__":
    run(main)
