"""How many people reached intensive care with A/H1N1, under five ways of pooling two priors.

`icu` estimates confirmed admissions from weekly counts and swabs. `severity` knows roughly how many
admissions there were in truth, and what share of them gets confirmed (Goudie et al. 2019).

By default the data are SIMULATED. `--data` takes a table with the columns week, age, in_icu,
swabs_positive and swabs_tested, or a folder that holds it as weekly.csv.
"""

from common import five_poolings, read_table, report, run, start

from melding import Meld
from submodels import flu

NAMES = ["admissions", "severity::detection", "severity::true_admissions"]


def main() -> None:
    options = start(__doc__, "icu_flu")
    table = read_table(options.data, "weekly.csv") if options.data else flu.simulate(1)
    meld = Meld([flu.icu(table), flu.severity()])
    print(meld.plan())
    report(meld.compare(five_poolings("icu", "severity"), random_seed=options.seed), NAMES, options)


if __name__ == "__main__":
    run(main)
