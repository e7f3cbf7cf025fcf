"""How often do 90% intervals hold the true daily R(t)?"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
from scipy import stats

from melding import UnreliableResult
from submodels import renewal
from submodels.renewal import sampling

DAYS = np.arange(126)
FIRST_REPORT = 21
GENERATION = stats.gamma(4, scale=1.25)
DELAY = renewal.discretise(stats.gamma(3, scale=2))
WEEKDAY = np.array([1.2, 1.1, 1.1, 1.05, 1.0, 0.8, 0.75])


def daily_walk(rng):
    return np.exp(np.cumsum(rng.normal(0, 0.1 / np.sqrt(7), len(DAYS))))


def weekly_walk(rng, sd=0.1):
    knots = np.arange(FIRST_REPORT - 6 - 21, len(DAYS) + 7, 7)  # where the model has its own
    return np.exp(np.interp(DAYS, knots, np.cumsum(rng.normal(0, sd, len(knots)))))


def prior_walk(rng):
    return weekly_walk(rng, sd=0.15 * np.sqrt(4 / rng.chisquare(4)))


def waves(rng):
    return np.exp(0.3 * np.sin(2 * np.pi * (DAYS / rng.uniform(40, 80) + rng.random())))


def lockdown(rng):
    return np.where(rng.integers(45, 75) > DAYS, 1.3, 0.75)


# The shape of R(t), the dispersion of offspring, and the days between the model's knots.
SCENARIOS = {
    "weekly random walk": (weekly_walk, None, 7),
    "sudden lockdown": (lockdown, None, 7),
    "waves, superspreading": (waves, 0.5, 7),
    "waves": (waves, None, 7),
    "daily random walk": (daily_walk, None, 7),
    "the same, with every=2": (daily_walk, None, 2),
    "walk from the prior": (prior_walk, None, 7),
}


def simulate(shape, dispersion, rng):
    while True:
        truth = shape(rng)
        infections = renewal.simulate_infections(
            truth, GENERATION, 300, offspring_dispersion=dispersion, random_seed=rng
        )
        if infections.min() > 3 and infections.max() < 1e6:
            mean = 0.4 * np.convolve(infections, DELAY)[DAYS] * WEEKDAY[DAYS % 7]
            return truth, rng.negative_binomial(50, 50 / (50 + mean[FIRST_REPORT:]))


@cache
def compiled_model(every):
    counts = pd.Series(100, pd.date_range("2021-01-01", periods=len(DAYS))[FIRST_REPORT:])
    model = renewal.Renewal(
        renewal.Counts(counts, delay=DELAY, ascertainment=0.4),
        GENERATION,
        renewal.RandomWalk(every),
    )
    compiled = sampling.compile_model(model.to_pymc(), model.generation.typical)
    return compiled, len(DAYS) - (model.end - model.start + 1)


def one_epidemic(shape, dispersion, every, rng):
    truth, counts = simulate(shape, dispersion, rng)
    compiled, start = compiled_model(every)
    try:
        fit = sampling.sample(compiled.with_data(cases_data=counts), 1000, 4, rng)
    except UnreliableResult:
        return {"refused": 1}
    knots = fit.posterior["log_reproduction"].to_numpy().reshape(4000, -1)
    daily = [np.interp(DAYS[start:], start + every * np.arange(len(x)), x) for x in knots]
    low, high = np.exp(np.quantile(daily, [0.05, 0.95], axis=0))
    covered = (low < truth[start:]) & (truth[start:] < high)
    return {"refused": 0, "covered": covered.mean(), **fit.sample_stats.attrs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epidemics", type=int, default=20)
    epidemics = parser.parse_args().epidemics
    rng = np.random.default_rng(1)
    for name, scenario in SCENARIOS.items():
        runs = pd.DataFrame(one_epidemic(*scenario, child) for child in rng.spawn(epidemics))
        print(
            f"{name:22} covers {runs.covered.mean():.1%} (se {runs.covered.sem():.1%}); "
            f"largest R-hat {runs.r_hat.max():.4f}, most divergent "
            f"{runs.divergent_share.max():.2%}, refused {runs.refused.sum()} of {epidemics}",
            flush=True,
        )


if __name__ == "__main__":
    main()
