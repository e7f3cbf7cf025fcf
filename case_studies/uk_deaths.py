"""UK COVID-19 deaths in spring 2020, with an R that changes daily.

It fits the model by the iterative EnKF, measures that fit's error against an exact sampler, then
melds it with an outside estimate of the fatality ratio, about which deaths alone say very little.
By default the deaths are SIMULATED. `--data FILE` reads columns date and deaths_adjusted, as
compiled by Annan and Hargreaves (2020). The default outside estimate is ILLUSTRATIVE, not from a
study: give your own with `--fatality-ratio`.
"""

import argparse
from pathlib import Path

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import melding
from melding import Meld, Submodel, pooling
from melding.fitters import ExactCorrection, IterativeEnKF, fit
from submodels import seir

DRAWS = ("chain", "draw")


def errors(rough, exact):
    """For each parameter, the worst element's error in the mean and range of errors in the sd."""
    shift = abs(rough.mean(DRAWS) - exact.mean(DRAWS)) / exact.std(DRAWS)
    ratio = rough.std(DRAWS) / exact.std(DRAWS)
    columns = {
        "median error of mean, in sds": shift.median(),
        "largest error of mean, in sds": shift.max(),
        "smallest ratio of sds": ratio.min(),
        "largest ratio of sds": ratio.max(),
    }
    return pd.DataFrame(
        {title: values.to_pandas() for title, values in columns.items()}, dtype=float
    )


def interval(draws, form=",.0f"):
    low, middle, high = np.quantile(draws, [0.025, 0.5, 0.975])
    return f"{middle:{form}} (95%: {low:{form}} to {high:{form}})"


def band(axis, values, color, label):
    low, high = values.quantile([0.05, 0.95], DRAWS)
    axis.fill_between(values["date"], low, high, color=color, alpha=0.35, lw=0, label=label)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("results/uk_deaths"))
    parser.add_argument("--exact-draws", type=int, default=400, help="effective draws")
    parser.add_argument(
        "--fatality-ratio",
        type=float,
        nargs=3,
        default=[0.009, 0.0075, 0.0108],
        metavar=("ESTIMATE", "LOWER95", "UPPER95"),
    )
    options = parser.parse_args()
    if options.data:
        deaths = pd.read_csv(options.data, index_col="date")["deaths_adjusted"]
    else:
        deaths = seir.simulate_deaths(random_seed=1)
    label = "UK deaths, spring 2020" if options.data else "SIMULATED deaths"
    print(label)

    two_phase = fit(seir.TwoPhase(deaths).problem(), random_seed=1).posterior
    print("Two-phase model, R after lockdown:", interval(two_phase["r_after"], ".2f"))

    model, kalman = seir.BrownianR(deaths), IterativeEnKF(members=1000, iterations=20)
    rough = fit(model.problem(), kalman, random_seed=1)
    exact = fit(
        model.problem(), ExactCorrection(kalman), effective_draws=options.exact_draws, random_seed=2
    )
    table = errors(rough.posterior.to_dataset(), exact.posterior.to_dataset())
    print(f"\nThe EnKF against {options.exact_draws} effective exact draws:")
    print(table.round(2).to_string())

    estimate, *limits = options.fatality_ratio
    outside = Submodel.from_summary(
        "outside", ["fatality_ratio"], estimate, tuple(limits), scale="log", prior="flat"
    )
    meld = Meld([model.submodel(fitter=kalman), outside], pooling=pooling.Dictatorial("deaths"))
    melded = meld.sample(random_seed=1)
    print("\nApproximate:", melded.posterior.attrs["approximate"])
    for name, result in {"deaths alone": rough, "melded": melded}.items():
        ratio = result.posterior["fatality_ratio"]
        print(
            f"{name}: fatality ratio {interval(ratio, '.2%')}; infections behind the reported "
            f"deaths {interval(deaths.sum() / ratio / 1e6, '.1f')} million"
        )
    actual, earlier = (
        model.project(melded, horizon=28, lockdown_earlier=days, random_seed=1) for days in (0, 7)
    )
    for name, course in {"as it was": actual, "a week earlier": earlier}.items():
        total = course["expected_deaths"].sum("date")
        print(f"Deaths to four weeks past the data, lockdown {name}: {interval(total)}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    band(left, actual["reported_deaths"], "C0", "melded fit and forecast")
    band(left, earlier["reported_deaths"], "C2", "lockdown a week earlier")
    left.plot(model.deaths.clip(lower=0.5), "k.", ms=3)
    left.set(yscale="log", ylim=(0.4, 5000), ylabel="deaths a day")
    band(right, model.project(rough)["reproduction"], "C0", "EnKF")
    limits = model.project(exact)["reproduction"].quantile([0.05, 0.95], DRAWS)
    right.plot(limits["date"], limits.T, "k", lw=0.8, label=["exact", None])
    right.set(ylabel="R")
    for axis in left, right:
        axis.xaxis.set_major_locator(matplotlib.dates.MonthLocator())
        axis.xaxis.set_major_formatter(matplotlib.dates.DateFormatter("%b"))
        axis.legend(frameon=False, fontsize=8)
    figure.suptitle(f"{label}, with 90% bands")
    options.output.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.output / "enkf_error.csv")
    melding.summary(melded).to_csv(options.output / "summary.csv")
    figure.savefig(options.output / "uk_deaths.png", dpi=90)


if __name__ == "__main__":
    main()
