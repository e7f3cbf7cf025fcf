"""How often mean +- 1.96 mcse_mean covers the truth, with autocorrelated input draws."""

import argparse

import numpy as np
from scipy import signal, stats

import melding

CASES = {"two sources": [0.0, 1.0], "six sources": [-1.5, -1.0, -0.5, 0.5, 1.0, 2.0]}


def autocorrelated(mean, rng, correlation=0.7):
    noise = rng.standard_normal((4, 2100)) * (1 - correlation**2) ** 0.5
    return mean + signal.lfilter([1], [1, -correlation], noise)[:, 100:]


def standardised_error(means, seed):
    rng = np.random.default_rng(seed)
    submodels = [
        melding.Submodel.from_draws(f"s{i}", ["x"], {"x": autocorrelated(mean, rng)}, "flat")
        for i, mean in enumerate(means)
    ]
    row = melding.summary(melding.Meld(submodels).sample(random_seed=seed, progressbar=False))
    return (row.loc["x", "mean"] - np.mean(means)) / row.loc["x", "mcse_mean"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=200)
    count = parser.parse_args().replicates
    low, high = np.divide(stats.binom.interval(0.95, count, 0.95), count)
    print(f"95% of {count} replicates is {low:.1%} to {high:.1%}, within binomial error")
    for name, means in CASES.items():
        errors = np.array([standardised_error(means, seed) for seed in range(count)])
        covered = np.mean(np.abs(errors) < 1.96)
        print(f"{name}: {covered:.1%} covered, error / mcse has sd {errors.std():.2f}", flush=True)


if __name__ == "__main__":
    main()
