"""Does the rate of fluid intake bear on respiratory failure, when the failure times are uncertain?

Melds three sub-models under the two poolings of Manderson and Goudie (2023), and compares them
with plugging in medians. By default the 37 patients are SIMULATED, with an association of -0.2.
`--data FOLDER` reads patients.csv, readings.csv and balances.csv: see submodels.respiratory.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from common import read_table, run, start

import melding
from melding import pooling
from submodels import respiratory

POOLINGS = {
    "product of experts": pooling.ProductOfExperts(),
    "logarithmic, 0.8": pooling.Logarithmic(0.8),
}
SHOWN = ["association", "baseline", "shape"]


def plug_in_medians(patients, fit):
    """The survival model, given each shared value's median in its own end of the chain."""
    own = fit["stage_one"].to_dataset()
    own = own.isel(entry=(own["submodel"] != "survival").values)
    medians = pd.Series(own["value"].median("sample").values, own["column"].values)
    names = respiratory.OXYGEN + respiratory.FLUID
    known = {name: medians[medians.index.str.startswith(f"{name}[")] for name in names}
    with respiratory.survival_model(patients, known=known):
        return pm.sample(random_seed=1, progressbar=False)


def plot(draws, path, title):
    figure, axes = plt.subplots(1, len(SHOWN), figsize=(9, 3), layout="constrained")
    for ax, name in zip(axes, SHOWN, strict=True):
        bins = np.histogram_bin_edges(np.concatenate([own[name] for own in draws.values()]), 30)
        for label, own in draws.items():
            ax.hist(own[name], bins, density=True, histtype="step", label=label)
        ax.set(xlabel=name, yticks=[])
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main():
    options = start(__doc__, "respiratory")
    if options.data:
        names = "patients", "readings", "balances"
        tables = [read_table(options.data, f"{name}.csv") for name in names]
    else:
        tables = respiratory.simulate(37, seed=1)
    title = f"{len(tables[0])} {'' if options.data else 'SIMULATED '}patients"
    fits = melding.Meld(respiratory.chain(*tables)).compare(POOLINGS, random_seed=options.seed)

    draws = {}
    for label, fit in fits.items():
        table = melding.summary(fit)
        table.to_csv(options.output / f"{label.replace(',', '').replace(' ', '_')}.csv")
        shared = table[~table.index.str.contains("::")]
        print(
            f"{label}: largest R-hat {table['r_hat'].max():.4f}, fewest effective draws of a "
            f"shared value {shared['ess'].min():.0f}"
        )
        draws[label] = {n: fit.posterior[f"survival::{n}"].values.ravel() for n in SHOWN}
    plugged = plug_in_medians(tables[0], fit).posterior
    draws["plugging in medians"] = {name: plugged[name].values.ravel() for name in SHOWN}
    table = pd.concat(
        {label: pd.DataFrame(own).agg(["mean", "std"]) for label, own in draws.items()}
    )
    table.to_csv(options.output / "comparison.csv")
    print(table.round(3).to_string())
    plot(draws, options.output / "comparison.png", title)


if __name__ == "__main__":
    run(main)
