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
    """How far off the log prior's rise across the melded 90% interval is, from few draws.

    The plain estimate takes them from the prior, and the weighted one from under its window.
    """
    rng, region = np.random.default_rng(seed), logit(melded).reshape(-1, 1)
    ends = np.quantile(region, [0.05, 0.95], axis=0)
    draws = studies.source.sample_prior([0], MANY, rng)
    points = logit(draws.shared.clip(1e-12, 1 - 1e-12))
    whole = densities.Sample.of(points, region, draws.weights)

    def rise(estimator: densities.Estimator, sample: densities.Sample) -> float:
        return float(np.diff(estimator.fit(sample, rng).log_density(ends))[0])

    def error(estimator: densities.Estimator, tilt: np.ndarray) -> float:
        chances = whole.weights * tilt
        picks = rng.choice(len(points), (REPEATS, FEW), p=chances / chances.sum())
        samples = [densities.Sample.of(points[few], region, 1 / tilt[few]) for few in picks]
        return np.mean([(rise(estimator, sample) - truth) ** 2 for sample in samples]) ** 0.5

    truth, window = rise(densities.Automatic(), whole), np.exp(whole.window.log_density(points))
    return pd.Series(
        {
            "plain KDE": error(densities.KDE(), np.ones(len(points))),
            "weighted KDE": error(densities.WeightedKDE(), window),
        }
    )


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
    print(f"\nRoot mean square error in the log prior's rise, from {FEW:,} draws")
    print(errors.round(3).to_string())


if __name__ == "__main__":
    run(main)
