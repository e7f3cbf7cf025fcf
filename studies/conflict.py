"""How often meld.conflict raises a false alarm, and how often it names a source that is low."""

import argparse

import numpy as np
import pandas as pd
from scipy import stats

from melding import Meld, Submodel

DRAWS = (4, 1000)


def estimates(rng, bias=0.0):
    """Five published estimates. The first is off by ``bias`` of its own standard errors."""
    sds = np.array([1.0, 0.6, 0.8, 1.2, 1.5])
    values = rng.normal(2.0, sds) + bias * sds * (np.arange(5) == 0)
    return [
        Submodel.from_summary(f"m{i}", ["x"], y, stats.norm(y, sd).interval(0.95), prior="flat")
        for i, (y, sd) in enumerate(zip(values, sds, strict=True))
    ]


def gaussian(links, rng):
    """Draws under priors that differ, are as strong as the data, and miss the truth."""
    truth, submodels = {"x": 1.0, "y": -0.5, "z": 0.0}, []
    for i, shared in enumerate(links):
        size = len(shared)
        prior = stats.multivariate_normal(np.full(size, i - 1.0), (1 + i) * (np.eye(size) + 1) / 2)
        y, precision = rng.normal([truth[name] for name in shared]), np.linalg.inv(prior.cov)
        covariance = np.linalg.inv(precision + np.eye(size))
        x = rng.multivariate_normal(covariance @ (precision @ prior.mean + y), covariance, DRAWS)
        posterior = {name: x[..., j] for j, name in enumerate(shared)}
        submodels.append(Submodel.from_draws(f"m{i}", list(shared), posterior, prior))
    return submodels


def counts(rng):
    """Small Poisson counts, whose likelihoods are skewed."""
    return [
        Submodel.from_draws(
            f"m{i}",
            ["rate"],
            {"rate": rng.gamma(2 + rng.poisson(4 * exposure), 1 / (0.3 + exposure), DRAWS)},
            stats.gamma(2, scale=1 / 0.3),
        )
        for i, exposure in enumerate([2, 3, 5])
    ]


AGREEING = {
    "five estimates": estimates,
    "scalar link, strong priors": lambda rng: gaussian(["x"] * 3, rng),
    "vector link, strong priors": lambda rng: gaussian(["xyz"] * 2, rng),
    "chain, strong priors": lambda rng: gaussian(["xy", "x", "y"], rng),
    "small counts": counts,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)

    def tables(make, count):
        return [Meld(make(r)).conflict(random_seed=r, progressbar=False) for r in rng.spawn(count)]

    rows = {}
    for name, make in AGREEING.items():
        found = tables(make, options.replicates)
        rows[name] = {
            "first source, p < 0.05": np.mean([t["p_value"].iloc[0] < 0.05 for t in found]),
            "all sources, p < 0.05": np.mean([t["p_value"] < 0.05 for t in found]),
            "any flagged": np.mean([t["flagged"].any() for t in found]),
        }
        print(name, {key: f"{rate:.1%}" for key, rate in rows[name].items()}, flush=True)
    table = pd.DataFrame.from_dict(rows, orient="index")
    found = tables(lambda r: estimates(r, bias=-6), options.replicates // 4)
    smallest = np.mean([t["p_value"].idxmin() == "m0" for t in found])
    named = np.mean([t["flagged"].iloc[0] for t in found])
    wrongly = np.mean([t["flagged"].iloc[1:].any() for t in found])
    print(
        f"One of five is 6 standard errors low: its p-value is the smallest in {smallest:.0%}, it "
        f"is flagged in {named:.0%}, and another is in {wrongly:.0%}."
    )
    raise SystemExit(not table.iloc[:, 0].between(0.02, 0.08).all())


if __name__ == "__main__":
    main()
