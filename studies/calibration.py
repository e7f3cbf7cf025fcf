"""Simulation-based calibration of the whole pipeline, for each pooling and kind of source.

Each replicate draws the truth from the pooled prior, simulates both data sets, melds, and ranks
the truth among the draws. The control counts one prior twice, and must fail.
"""

import argparse
import time
from functools import cache

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

from melding import Meld, Submodel, UnreliableResult, pooling

SURVEY_PRIOR, SURVEY_NOISE = stats.norm(-0.5, 0.8), 1.5
TRIAL_PRIOR, SITE_SD, PATIENTS = stats.logistic(0.5, 0.7), 0.5, 5
GRID = np.linspace(-15, 15, 30_001)
RANKED_DRAWS = 1000
LEVEL = 0.05  # for each group of tests together
CONTROL = "prior counted twice"
RULES = {
    "logarithmic": pooling.Logarithmic(),
    "product of experts": pooling.ProductOfExperts(),
    "linear": pooling.Linear(),
    "dictatorial": pooling.Dictatorial("survey"),
    "uncertain weights": pooling.UncertainWeights("survey"),
    CONTROL: pooling.Logarithmic({"survey": 2, "trial": 0}),
}


def draw_effect(rule, rng):
    """From the pooled prior, worked out on a grid without the library."""
    survey, trial = SURVEY_PRIOR.logpdf(GRID), TRIAL_PRIOR.logpdf(GRID)
    weight = rng.random()
    powers = {
        "logarithmic": (0.5, 0.5),
        "product of experts": (1, 1),
        "linear": (weight < 0.5, weight >= 0.5),
        "uncertain weights": (weight, 1 - weight),
    }.get(rule, (1, 0))
    density = np.exp(powers[0] * survey + powers[1] * trial)
    return rng.choice(GRID, p=density / density.sum())


@cache
def live_trial(successes):
    """There are few possible data sets, so each model is compiled once. It is always refitted."""
    import pymc as pm

    with pm.Model() as model:
        effect = pm.Logistic("effect", *TRIAL_PRIOR.args)
        site = pm.Normal("site", effect, SITE_SD)
        pm.Binomial("successes", PATIENTS, logit_p=site, observed=successes)
    return Submodel.from_pymc("trial", model, ["effect"])


def drawn_trial(successes, rng):
    """Exact posterior draws by rejection, and a prior that is known only by its draws."""
    effect = TRIAL_PRIOR.rvs(120_000, random_state=rng)
    site = rng.normal(effect, SITE_SD)
    kept = np.flatnonzero(rng.binomial(PATIENTS, expit(site)) == successes)[:8000]
    posterior = {"effect": effect[None, kept], "site": site[None, kept]}
    prior = {"effect": TRIAL_PRIOR.rvs((1, 20_000), random_state=rng)}
    return Submodel.from_draws("trial", ["effect"], posterior, prior)


def survey(y, live, rng):
    variance = 1 / (1 / SURVEY_PRIOR.var() + SURVEY_NOISE**-2)
    mean = variance * (SURVEY_PRIOR.mean() / SURVEY_PRIOR.var() + y / SURVEY_NOISE**2)
    posterior = stats.norm(mean, variance**0.5)
    if live:
        interval = posterior.interval(0.95)
        return Submodel.from_summary("survey", ["effect"], mean, interval, prior=SURVEY_PRIOR)
    draws = {"effect": posterior.rvs((4, 2000), random_state=rng)}
    return Submodel.from_draws("survey", ["effect"], draws, SURVEY_PRIOR)


def replicate(rule, live, rng):
    """The ranks of the truth, as fractions, or NaN if the meld was refused."""
    effect = draw_effect(rule, rng)
    site = rng.normal(effect, SITE_SD)
    successes = int(rng.binomial(PATIENTS, expit(site)))
    trial = live_trial(successes) if live else drawn_trial(successes, rng)
    meld = Meld([survey(rng.normal(effect, SURVEY_NOISE), live, rng), trial], RULES[rule])
    truth = {"effect": effect, "trial::site": site}
    try:
        fit = meld.sample(RANKED_DRAWS // 4, random_seed=rng, progressbar=False)
    except UnreliableResult:
        return dict.fromkeys(truth, np.nan)
    return {
        name: ((fit["posterior"][name].values < value).sum() + 0.5) / (RANKED_DRAWS + 1)
        for name, value in truth.items()
    }


def uniformity(ranks):
    """Neyman's smooth test on normal scores, which looks for a shift and for a wrong spread."""

    def statistic(ranks, axis):
        scores = stats.norm.ppf(ranks)
        return scores.mean(axis) ** 2 + ((scores**2).mean(axis) - 1) ** 2 / 2

    def uniform(size):
        return (np.random.default_rng(0).integers(RANKED_DRAWS + 1, size=size) + 0.5) / (
            RANKED_DRAWS + 1
        )

    test = stats.monte_carlo_test(ranks, uniform, statistic, alternative="greater")
    return float(test.pvalue)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--sources", nargs="+", choices=["draws", "live"], default=["draws", "live"]
    )
    options = parser.parse_args()
    rows = {}
    for sources in options.sources:
        for number, rule in enumerate(RULES):
            start, live = time.process_time(), sources == "live"
            count = options.replicates * (2 if rule == CONTROL else 1)  # for a power near 98%
            streams = np.random.default_rng([options.seed, live, number]).spawn(count)
            ranks = pd.DataFrame([replicate(rule, live, rng) for rng in streams])
            kept = ranks.dropna()
            rows[sources, rule] = {
                **{f"p {name}": uniformity(kept[name].to_numpy()) for name in kept},
                "in 90%": kept["effect"].between(0.05, 0.95).mean(),
                "refused": len(ranks) - len(kept),
                "seconds": round(time.process_time() - start),
            }
            print(f"Finished {sources}, {rule}", flush=True)
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.to_string(float_format="{:.4f}".format))
    control = table.index.get_level_values(1) == CONTROL
    p_values = table.filter(like="p ")
    threshold = LEVEL / p_values[~control].size
    calibrated = (p_values[~control] > threshold).all(axis=None)
    caught = (p_values[control].min(axis=1) < threshold).all()
    print(f"At p < {threshold:.4f}: every rule passes: {calibrated}; the control fails: {caught}")
    raise SystemExit(not (calibrated and caught))


if __name__ == "__main__":
    main()
