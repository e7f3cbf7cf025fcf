"""Influenza in a boarding school of 763 boys: an SIR model, fitted three ways.

The ODE with overdispersed counts is fitted by the default sampler and by SMC. A stochastic version,
which has no likelihood, is fitted by ABC. By default the outbreak is SIMULATED from that version.
`--data FILE` reads a CSV file with a column in_bed, one row a day, such as the 1978 outbreak
(Anonymous, 1978, BMJ 1:578) in the R package outbreaks.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

from melding.fitters import ABC, SMC, ForwardProblem, fit, noise
from submodels import ode

BOYS = 763
STEPS_A_DAY = 10
PRIOR = {"r0": stats.lognorm(0.5, scale=3), "days_ill": stats.lognorm(0.5, scale=2)}


def sir(t, state, r0, days_ill):
    infections = r0 / days_ill * state[0] * state[1] / BOYS
    return -infections, infections - state[1] / days_ill


def stochastic_sir(days):
    """Like the ODE, it starts from one case on the day before the first count."""

    def simulate(parameters, rng):
        recovery = 1 / (parameters["days_ill"] * STEPS_A_DAY)
        susceptible, ill = np.full(len(recovery), BOYS - 1), np.ones(len(recovery), int)
        counts = []
        for _ in range(days * STEPS_A_DAY):
            risk = np.minimum(parameters["r0"] * recovery * ill / BOYS, 1)
            infections = rng.binomial(susceptible, risk)
            susceptible = susceptible - infections
            ill = ill + infections - rng.binomial(ill, np.minimum(recovery, 1))
            counts.append(ill)
        return np.transpose(counts[STEPS_A_DAY - 1 :: STEPS_A_DAY])

    return simulate


def simulated():
    truth = {"r0": np.full(20, 3.7), "days_ill": np.full(20, 2.0)}
    outbreaks = stochastic_sir(14)(truth, np.random.default_rng(1))
    return next(counts for counts in outbreaks if counts.max() > 50)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("results/boarding_school"))
    options = parser.parse_args()
    in_bed = pd.read_csv(options.data)["in_bed"].to_numpy() if options.data else simulated()
    label = options.data.name if options.data else "SIMULATED, R0 = 3.7"
    days = np.arange(1, len(in_bed) + 1)
    model = {"prior": PRIOR, "observed": in_bed, "vectorized": True}
    smooth = ForwardProblem(
        ode.ODE(sir, initial=[BOYS - 1, 1], times=days, observe=1),
        noise=noise.NegativeBinomial(stats.lognorm(1.5, scale=20)),
        **model,
    )
    random = ForwardProblem(stochastic_sir(len(days)), noise=noise.Poisson(), **model)
    fits = {
        "ODE, default": fit(smooth, outputs=True, random_seed=1),
        "ODE, SMC": fit(smooth, SMC(), random_seed=1),
        "stochastic, ABC (approximate)": fit(random, ABC(np.sqrt, 50_000), random_seed=1),
    }
    table = pd.DataFrame(
        {
            (method, name): np.quantile(result.posterior[name], [0.05, 0.5, 0.95])
            for method, result in fits.items()
            for name in PRIOR
        },
        index=["q05", "q50", "q95"],
    ).T
    print(f"Boarding-school influenza ({label})\n{table.round(2)}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    band = fits["ODE, default"].posterior["prediction"].quantile([0.05, 0.95], ["chain", "draw"])
    left.fill_between(days, *band, alpha=0.4, label="ODE mean, 90%")
    left.plot(days, in_bed, "k.")
    left.set(xlabel="day", ylabel="boys in bed")
    left.legend(frameon=False)
    for method, result in fits.items():
        right.hist(
            result.posterior["r0"].values.ravel(), 40, density=True, histtype="step", label=method
        )
    right.set(xlabel="R0", yticks=[], ylim=(0, 1.4 * right.get_ylim()[1]))
    right.legend(frameon=False, fontsize=8)
    figure.suptitle(f"Boarding-school influenza ({label})")
    options.output.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.output / "summary.csv")
    figure.savefig(options.output / "boarding_school.png", dpi=90)


if __name__ == "__main__":
    main()
