"""COVID-19 in England, 2020-21: a prevalence survey alone, then melded with cases and deaths.

By default the data are SIMULATED, with case ascertainment that rises by half in December.
`--data FOLDER` reads three files instead:
  ons_positivity_england_fortnightly.csv  start_date, end_date, positivity, lower95, upper95 (ONS)
  england_daily.csv                       date, cases, deaths (UK coronavirus dashboard)
  pcr_positivity_posterior_draws.csv      beta1, beta2, beta3, cutpoint (Hellewell et al., 2021)
The generation interval, delays and priors below are round, illustrative choices.
"""

import argparse
from itertools import combinations
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

import melding
from melding import Meld, Submodel, pooling
from melding.densities import Normal
from submodels import renewal

POPULATION = 56_550_138
GENERATION = stats.gamma(4, scale=5 / 4)
TO_TEST = renewal.UncertainDelay(mean=7, sd=3.5, mean_error=1, sd_error=0.5)
TO_DEATH = renewal.UncertainDelay(mean=23, sd=9, mean_error=2, sd_error=1)
# Testing was widespread by the first date, and vaccines had not yet cut fatality by the second.
FIRST, LAST = "2020-09-06", "2021-02-06"
EPIDEMIC = ["log_reproduction", "log_initial_infections"]
DRAWS = ("chain", "draw")


def simulated(december_rise=1.5):
    rng = np.random.default_rng(1)
    dates = pd.date_range("2020-03-01", "2021-03-20")
    days = np.arange(len(dates))
    truth = np.interp(days, [90, 140, 200, 255, 290, 320], [0.8, 1.05, 1.3, 0.85, 1.25, 0.75])
    infections = renewal.simulate_infections(truth, GENERATION, 400_000)
    centre, spread = [1.5, 2.2, -1.1, 3.2], [0.3, 0.4, 0.02, 0.4]
    pcr = pd.DataFrame(rng.normal(centre, spread, (4000, 4)), columns=renewal.PcrPositivity.columns)

    def lagged(curve):
        return pd.Series(np.convolve(infections, curve)[days], dates)

    share = np.where(dates < "2020-12-01", 0.3, 0.3 * december_rise)
    means = {
        "cases": share * lagged(TO_TEST.typical) * np.where(dates.day_of_week < 5, 1.1, 0.75),
        "deaths": 0.01 * lagged(TO_DEATH.typical),
    }
    daily = pd.DataFrame(
        {name: rng.negative_binomial(100, 100 / (100 + mean)) for name, mean in means.items()},
        dates,
    )
    starts = pd.date_range("2020-05-03", periods=23, freq="14D")
    ends = starts + pd.Timedelta(days=13)
    prevalence = lagged(renewal.PcrPositivity(pcr).typical).rolling(14).mean()[ends] / POPULATION
    positive = rng.binomial(150_000, prevalence)
    low, middle, high = stats.beta(positive, 150_000 - positive).ppf([[0.025], [0.5], [0.975]])
    survey = {"positivity": middle, "lower95": low, "upper95": high}
    return pd.DataFrame({"start_date": starts, "end_date": ends, **survey}), daily, pcr


def real(folder):
    return (
        pd.read_csv(
            folder / "ons_positivity_england_fortnightly.csv",
            parse_dates=["start_date", "end_date"],
        ),
        pd.read_csv(folder / "england_daily.csv", parse_dates=["date"], index_col="date"),
        pd.read_csv(folder / "pcr_positivity_posterior_draws.csv"),
    )


def survey_alone(survey, daily, pcr, output):
    stream = renewal.SurveyEstimates(survey, positivity=renewal.PcrPositivity(pcr))
    fit = renewal.Renewal(stream, GENERATION, population=POPULATION).fit(random_seed=1)
    infections = fit.posterior["infections"]
    reported = daily["cases"].rolling(7, center=True).mean().shift(-TO_TEST.mean)
    ascertainment = reported.rename_axis("date").to_xarray() / infections
    monthly = {
        "infections a day": infections.resample(date="MS").mean(),
        "cases per infection": ascertainment.resample(date="MS").mean(),
    }
    table = pd.concat(
        {name: x.quantile([0.05, 0.5, 0.95], DRAWS).to_pandas().T for name, x in monthly.items()},
        axis=1,
    )
    table.to_csv(output / "survey_monthly.csv")
    print(f"The survey alone, {describe(fit)}\n{table.round(2).to_string()}\n", flush=True)

    figure, axes = plt.subplots(4, sharex=True, figsize=(8, 8), layout="constrained")
    renewal.plot_fit(fit, ax=axes[0]).set_ylabel("share testing positive")
    renewal.plot_curve(infections, axes[1])
    renewal.plot_curve(ascertainment.rename("cases per infection"), axes[2])
    renewal.plot_reproduction(fit, axes[3])
    return figure


def describe(fit):
    checks = fit.sample_stats.attrs
    return f"R-hat {checks['r_hat']:.3f}, {checks['divergent_share']:.2%} divergent"


def three_streams(survey, daily, pcr):
    daily = daily[FIRST:LAST]
    survey = survey[survey.start_date.between(FIRST, LAST)]
    streams = [
        renewal.SurveyEstimates(survey, positivity=renewal.PcrPositivity(pcr)),
        renewal.Counts(daily, "cases", delay=TO_TEST, ascertainment=renewal.Uncertain(0.4, 0.5)),
        renewal.Counts(
            daily,
            "deaths",
            delay=TO_DEATH,
            ascertainment=renewal.Uncertain(0.01, 0.5),
            weekday=False,
        ),
    ]
    return renewal.Renewal(streams, GENERATION, population=POPULATION)


def melded(model, output):
    """Meld the three streams on weekly R and the seeds, and chain the survey to the PCR study."""
    parts = {stream.name: model.only(stream.name) for stream in model.streams}
    alone = {name: part.fit(random_seed=1) for name, part in parts.items()}
    for name, fit in alone.items():
        print(f"Stage one, {name}: {describe(fit)}", flush=True)
    pcr = model.streams[0].curve.draws[None]
    streams = [
        part.submodel(name, EPIDEMIC + ["survey_positivity"] * (name == "survey"), alone[name])
        for name, part in parts.items()
    ]
    # The streams have one prior for the epidemic. The PCR study rules its curve, so its own prior
    # cancels, whatever it was.
    study = Submodel.from_draws("pcr", ["survey_positivity"], {"survey_positivity": pcr}, "flat")
    rule = pooling.Dictatorial(dict.fromkeys(EPIDEMIC, "survey") | {"survey_positivity": "pcr"})
    # The real streams pull the curve to where under a tenth of its draws lie, too few for the
    # automatic estimator, which refuses. On this scale the draws are close to normal, so say so.
    meld = Meld([*streams, study], rule, estimator={"pcr": Normal()})
    fit = meld.sample(random_seed=1)
    free = [variable.name for variable in model.to_pymc().free_RVs]
    summary = melding.summary(fit)
    summary = summary[summary.index.str.replace(r".*::|\[.*", "", regex=True).isin(free)]
    summary.to_csv(output / "melded.csv")
    print(f"\n{fit.attrs['plan']}\n{summary.round(3).to_string()}", flush=True)

    conflict = meld.conflict(random_seed=1)
    conflict.to_csv(output / "conflict.csv")
    print(f"\nEach sub-model against the rest:\n{conflict.to_string()}")
    gaps = weekly_gaps(alone)
    gaps.to_csv(output / "weekly_gaps.csv")
    print("\nWeeks in which two streams, each alone, differ in log R by over 2 sd:")
    print(gaps[gaps.abs().max(axis=1) > 2].round(1).to_string())

    together = model.predict(fit, random_seed=1)
    figure, axes = plt.subplots(3, 2, sharex=True, figsize=(11, 7), layout="constrained")
    for (left, right), (name, own) in zip(axes, alone.items(), strict=True):
        renewal.plot_reproduction(own, left, color="C1", label=f"{name} alone")
        renewal.plot_reproduction(together, left, label="melded").legend(frameon=False)
        renewal.plot_fit(together, name, right)
    return figure


def weekly_gaps(fits):
    log_r = {name: fit.posterior["log_reproduction"] for name, fit in fits.items()}
    return pd.DataFrame(
        {
            f"{a} - {b}": (
                (log_r[a].mean(DRAWS) - log_r[b].mean(DRAWS))
                / np.sqrt(log_r[a].var(DRAWS) + log_r[b].var(DRAWS))
            ).to_pandas()
            for a, b in combinations(fits, 2)
        }
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("results/england"))
    parser.add_argument("--part", choices=["survey", "meld"], help="run only this half")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    data = real(options.data) if options.data else simulated()
    title = "England" if options.data else "SIMULATED data"
    print(title)

    def save(figure, name):
        figure.suptitle(title)
        figure.savefig(options.output / f"{name}.png", dpi=80)

    if options.part != "meld":
        save(survey_alone(*data, options.output), "survey")
    if options.part != "survey":
        save(melded(three_streams(*data), options.output), "melded")


if __name__ == "__main__":
    main()
