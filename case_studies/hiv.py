"""HIV in prenatal clinics: split one model at p12, and meld its two parts again.

The posterior of p12 lies in the tail of the prior that eleven of the studies imply for it, so this
also compares estimators of that prior on few draws (Manderson and Goudie 2022).

By default the data are SIMULATED. `--data` takes a table with the columns study, y and n, or a
folder that holds it as studies.csv.
"""

import numpy as np
import pandas as pd
from common import five_poolings, read_table, report, run, start
from scipy.special import logit

import melding
from melding import densities
from submodels import hiv

FEW, MANY, REPEATS = 3000, 2_000_000, 30


def estimator_errors(studies: melding.Submodel, melded: np.ndarray, seed: int) -> pd.Series:
    """How far off the log prior's rise across the melded 90% interval is, from few prior draws."""
    rng, region = np.random.default_rng(seed), logit(melded).reshape(-1, 1)
    ends = np.quantile(region, [0.05, 0.95], axis=0)

    def rise(estimator: densities.Estimator, size: int) -> float:
        draws = studies.source.sample_prior([0], size, rng)
        sample = densities.Sample.of(
            logit(draws.shared.clip(1e-12, 1 - 1e-12)), region, draws.weights
        )
        return float(np.diff(estimator.fit(sample, rng).log_density(ends))[0])

    truth = rise(densities.Automatic(), MANY)
    estimators = {
        "plain KDE": densities.KDE(),
        "weighted KDE": densities.WeightedKDE(),
        "default": densities.Automatic(),
    }
    errors = {n: [rise(e, FEW) - truth for _ in range(REPEATS)] for n, e in estimators.items()}
    return (pd.DataFrame(errors) ** 2).mean() ** 0.5


def main() -> None:
    options = start(__doc__, "hiv")
    table = read_table(options.data, "studies.csv") if options.data else hiv.simulate(1)
    studies = hiv.studies(table)
    meld = melding.Meld([studies, hiv.serotype(table)])
    fits = meld.compare(five_poolings("studies", "serotype"), random_seed=options.seed)
    fits["split"] = melding.split(hiv.joint_model(table), at=["p12"]).sample(
        random_seed=options.seed
    )
    report(fits, ["p12"], options)
    errors = estimator_errors(studies, fits["logarithmic"].posterior["p12"].values, options.seed)
    print(f"\nRoot mean square error in the log prior's rise, from {FEW:,} prior draws")
    print(errors.round(3).to_string())


if __name__ == "__main__":
    run(main)
