"""Bacterial growth: two experiments that share a growth rate and nothing else.

Optical density is read for a day in a plate reader, with normal noise. Colonies are counted from
a flask for a few hours, as overdispersed counts. By default both are SIMULATED, with a rate of 0.6
an hour. `--data FOLDER` reads density.csv (hours, density) and colonies.csv (hours, colonies).
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

import melding
from melding import Meld, Submodel
from melding.fitters import ForwardProblem, fit, noise
from submodels import ode


def simulated():
    rng = np.random.default_rng(1)
    hours = np.arange(0, 25.0)
    density = rng.normal(ode.logistic(hours, 0.01)({"r": 0.6, "k": 1.2}), 0.05)
    plate = pd.DataFrame({"hours": hours, "density": density})
    hours = np.repeat(np.arange(0, 7.0), 2)
    mean = ode.logistic(hours, 20)({"r": 0.6, "k": 5000})
    colonies = rng.negative_binomial(20, 20 / (20 + mean))
    return plate, pd.DataFrame({"hours": hours, "colonies": colonies})


def experiments(plate, flask):
    rate = stats.lognorm(1, scale=0.5)
    return {
        "plate": {
            "forward": ode.logistic(plate["hours"], "inoculum"),
            "prior": {"r": rate, "k": stats.lognorm(1), "inoculum": stats.lognorm(1.5, scale=0.01)},
            "observed": plate["density"],
            "noise_sd": stats.halfnorm(scale=0.2),
            "vectorized": True,
        },
        "flask": {
            "forward": ode.logistic(flask["hours"], "inoculum"),
            "prior": {
                "r": rate,
                "k": stats.lognorm(1, scale=5000),
                "inoculum": stats.lognorm(2, scale=20),
            },
            "observed": flask["colonies"],
            "noise": noise.NegativeBinomial(stats.lognorm(1, scale=20)),
            "vectorized": True,
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("results/bacterial_growth"))
    options = parser.parse_args()
    if options.data:
        tables = [pd.read_csv(options.data / name) for name in ("density.csv", "colonies.csv")]
    else:
        tables = simulated()
    label = "data from " + options.data.name if options.data else "SIMULATED data"
    models = experiments(*tables)
    alone = {name: fit(ForwardProblem(**model), random_seed=1) for name, model in models.items()}
    submodels = [
        Submodel.from_forward_model(name, shared=["r"], posterior=alone[name], **model)
        for name, model in models.items()
    ]
    melded = Meld(submodels).sample(random_seed=1)
    summary = melding.summary(melded)
    print(f"Bacterial growth, {label}\n{summary.round(3)}")

    figure, axes = plt.subplots(1, 3, figsize=(9, 2.8), layout="constrained")
    for axis, (name, model), table in zip(axes, models.items(), tables, strict=False):
        hours = np.linspace(0, table["hours"].max())
        draws = {
            key: melded.posterior[key if key == "r" else f"{name}::{key}"].values.ravel()
            for key in model["prior"]
        }
        band = np.quantile(ode.logistic(hours, "inoculum")(draws), [0.05, 0.95], axis=0)
        axis.fill_between(hours, *band, color="C2", alpha=0.4)
        axis.plot(table["hours"], model["observed"], "k.")
        axis.set(xlabel="hours", ylabel=model["observed"].name, title=name)
    for name, result in {**alone, "melded": melded}.items():
        rate = result.posterior["r"].values.ravel()
        print(f"Growth rate, {name}: {rate.mean():.3f} (sd {rate.std():.3f})")
        axes[2].hist(rate, 40, density=True, histtype="step", label=name)
    axes[2].set(xlabel="growth rate an hour", yticks=[])
    axes[2].legend(frameon=False)
    figure.suptitle(f"Bacterial growth with 90% bands, {label}")
    options.output.mkdir(parents=True, exist_ok=True)
    summary.to_csv(options.output / "summary.csv")
    figure.savefig(options.output / "bacterial_growth.png", dpi=90)


if __name__ == "__main__":
    main()
