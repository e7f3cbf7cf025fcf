"""The respiratory meld of three patients against importance sampling written out in NumPy.

Independent, long fits of the two ends are paired at random with draws of the survival prior, and
weighted. The prior marginals come from plain averages and histograms of forward draws.
"""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logsumexp

import melding
from melding import pooling
from submodels import respiratory

NAMES = ["shape", "association", "baseline", "effects"]


def common_prior(size, rng):
    return np.array(
        [
            rng.gamma(9.05, 1 / 8.72, size),
            stats.skewnorm.rvs(-2, 0, 0.5, size, random_state=rng),
            rng.normal(np.log(0.2), 0.5, size),
            stats.skewnorm.rvs(-1, 0, 0.5, size, random_state=rng),
        ]
    )


def log_likelihood(patients, shared, common):
    """Shaped (draw of the shared values, draw of the common parameters)."""
    shape, association, baseline, effect = common
    total = 0.0
    for number, (stay, age) in enumerate(zip(patients["stay"], patients["age"], strict=True)):
        time, event, early, late, bend = shared[:, :, number].T[..., None]
        bend, risk = bend * stay, baseline + effect * age
        slope = np.where(time < bend, early, late)
        hazard = np.log(shape) + (shape - 1) * np.log(time) + risk + association * slope
        before = np.minimum(time, bend) ** shape
        exposure = np.exp(risk + association * early) * before
        exposure += np.exp(risk + association * late) * (time**shape - before)
        total = total + event * hazard - exposure
    return total


def oxygen_log_prior(shares, events, rng, size=400_000):
    """Of one patient's time as a share of the stay, in which all patients have the same prior."""
    grid = np.linspace(0, 1, 33)
    curves = rng.normal(0, respiratory.STEP_SD, (size, 10)) @ respiratory._basis(grid).T
    curves += rng.lognormal(np.log(100), 0.6, (size, 1))
    curves = curves[(curves <= 0).any(axis=1)]
    after = (curves <= 0).argmax(axis=1)
    high, low = np.take_along_axis(curves, np.column_stack([after - 1, after]), 1).T
    counts, edges = np.histogram((after - 1 + high / (high - low)) / 32, 50, (0, 1))
    density = np.interp(shares, edges[1:] - 0.01, (counts + 0.5) * 50 / size)
    return density, 1 - len(curves) / size


def brute_force(patients, chain, weights, rng, size=12_000, inner=2000):
    """Means and sds by name, for each pooling weight that the three sub-models all have."""
    times = chain[0].source.sample(size * 2, 4, rng).shared
    slopes = chain[2].source.sample(size // 2, 4, rng, caution=1).shared
    # Rare patterns of censoring are picked more often, and weighted back.
    patterns = times[:, len(patients) :] @ 2 ** np.arange(len(patients))
    rarity = np.bincount(patterns.astype(int))[patterns.astype(int)] ** -0.5
    picked = rng.choice(len(times), size, p=rarity / rarity.sum())
    shared = np.hstack([times[picked], rng.permutation(slopes)[:size]]).reshape(size, 5, -1)
    stay, events = patients["stay"].to_numpy(), shared[:, 1]
    density, atom = oxygen_log_prior(shared[:, 0] / stay, events, rng)
    oxygen = np.log(np.where(events, density / stay, atom)).sum(axis=1)
    fluid = stats.gamma.logpdf(shared[:, 2:4], 1.53, scale=1 / 0.24).sum(axis=(1, 2))
    fluid += stats.beta.logpdf(shared[:, 4], 5, 5).sum(axis=1)
    survival, moments = [], []
    for rows in np.array_split(shared, size // 50):
        common = common_prior(inner, rng)
        with np.errstate(all="ignore"):
            heights = np.nan_to_num(log_likelihood(patients, rows, common), nan=-np.inf)
        survival.append(logsumexp(heights, axis=1))
        moments.append(np.exp(heights - survival[-1][:, None]) @ np.vstack([common, common**2]).T)
    survival, flat = np.concatenate(survival) + fluid, shared.reshape(size, -1)
    first, second = np.hsplit(np.concatenate(moments), 2)
    first, second = np.hstack([flat, first]), np.hstack([flat**2, second])
    names = [f"{n}[{p}]" for n in respiratory.OXYGEN + respiratory.FLUID for p in patients.patient]
    names += [f"survival::{name}" for name in NAMES[:3]] + ["survival::effects[age]"]
    answers = {}
    for weight in weights:
        log_weight = weight * survival + (weight - 1) * (oxygen + fluid) - np.log(rarity[picked])
        chances = np.exp(log_weight - logsumexp(log_weight))
        mean = chances @ first
        sd = np.sqrt(np.maximum(chances @ second - mean**2, 0))
        error = np.sqrt(chances**2 @ (first - mean) ** 2)
        answers[weight] = pd.DataFrame({"mean": mean, "sd": sd, "error": error}, names)
        answers[weight].attrs["effective"] = 1 / (chances @ chances)
    return answers


def gaps(fit, answer):
    """In sds of the answer. A value that is all but certain has no sd to speak of."""
    answer = answer[answer["sd"] > 0.025]
    ours = melding.summary(fit).loc[answer.index]
    mean = (ours["mean"] - answer["mean"]) / answer["sd"]
    return pd.DataFrame({"mean": mean, "sd": ours["sd"] / answer["sd"] - 1})


def main():
    tables = respiratory.simulate(3, seed=1)
    chain = respiratory.chain(*tables)
    rules = {"1.0": pooling.ProductOfExperts(), "0.8": pooling.Logarithmic(0.8)}
    fits = melding.Meld(chain).compare(rules, random_seed=1, progressbar=False)
    answers = brute_force(tables[0], chain, [1.0, 0.8], np.random.default_rng(2))
    for weight, answer in answers.items():
        found = gaps(fits[str(weight)], answer)
        print(f"\nWeights {weight}: {answer.attrs['effective']:.0f} effective brute-force draws")
        print(answer.join(found.add_suffix(" gap")).round(3).to_string())
        print("Largest gaps:", found.abs().max().round(3).to_dict())


if __name__ == "__main__":
    main()
