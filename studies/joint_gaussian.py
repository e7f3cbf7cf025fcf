"""The joint method against Gaussian closed forms, on graphs too large for the tests.

Run from the top of the checkout: python -m studies.joint_gaussian [CASE ...]
"""

import argparse
import time

import numpy as np
import pymc as pm
from scipy import stats

from melding import Meld, Submodel, pooling
from tests import gaussian


def chain(rng):
    """Twenty in a row with dependent priors, under each rule. Every fifth is a PyMC model."""
    parts = gaussian.chain(20, rng)
    meld = Meld([part.live() if i % 5 == 4 else part.draws(rng) for i, part in enumerate(parts)])
    rules = {
        "logarithmic": pooling.Logarithmic(),
        "product": pooling.ProductOfExperts(),
        "linear": pooling.Linear(),
        "dictatorial": pooling.Dictatorial({f"x{i}": f"m{i // 2 * 2 + 1}" for i in range(19)}),
        "partial": pooling.Dictatorial("m9", rest=pooling.Logarithmic()),
    }
    for label, rule in rules.items():
        yield label, meld, rule, gaussian.exact(parts, rule)


def graphs(rng):
    """A branching tree and a cycle of PyMC models."""
    tree = [["a", "b", "c"], ["a"], ["b"], ["c", "d"], ["d"]]
    for label, links in (("tree", tree), ("cycle", [["a", "b"], ["b", "c"], ["c", "a"]])):
        parts, rule = gaussian.on_links(links, rng), pooling.Logarithmic()
        yield label, Meld([part.live() for part in parts]), rule, gaussian.exact(parts, rule)


def apart(rng):
    """Two PyMC models whose posterior means are 8 sds apart, free or computed in each."""
    y, rule = 4 / 0.8**0.5, pooling.Logarithmic()
    parts = [gaussian.Gaussian("left", ["x"], 0, 4, -y), gaussian.Gaussian("right", ["x"], 0, 4, y)]
    for label, derived in (("free", False), ("computed", True)):
        meld = Meld([part.live(derived) for part in parts])
        yield label, meld, rule, gaussian.exact(parts, rule)


def hierarchy(rng, count=50):
    """Fifty studies under one hierarchical prior. Every fifth is a PyMC model; the rest, draws."""
    noise = rng.uniform(0.5, 1.5, count)
    y = rng.normal(0.5, np.hypot(1, noise))
    with pm.Model() as model:
        pm.Normal("theta", pm.Normal("mu", 0, 2), 1, shape=count)
    studies = [
        gaussian.Gaussian(f"s{i}", [f"theta[{i}]"], 0, 9, y[i], noise[i]) for i in range(count)
    ]
    submodels = [Submodel.from_pymc("population", model, ["theta"])]
    for i, study in enumerate(studies):
        submodels.append(study.draws(rng) if i % 5 else study.live())
    prior = 4 + np.diag([0.0] + [1.0] * count)
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.diag([0, *noise**-2]))
    labels = ["population::mu", *(f"theta[{i}]" for i in range(count))]
    moments = zip(covariance @ [0, *y / noise**2], np.diag(covariance) ** 0.5, strict=True)
    rule = pooling.Dictatorial("population")
    yield "50 studies", Meld(submodels, rule), rule, dict(zip(labels, moments, strict=True))


def kinks(rng):
    """A stated Laplace prior in five dimensions has no stand-in, so it is called from Python."""
    with pm.Model() as data:
        pm.Normal("y", pm.Laplace("x", 0, 1, shape=5), 1, observed=np.ones(5))
    with pm.Model() as prior:
        pm.Normal("x", shape=5)
    submodels = [
        Submodel.from_pymc("data", data, ["x"], prior=stats.laplace()),
        Submodel.from_pymc("prior", prior, ["x"]),
    ]
    truth = {f"x[{i}]": (0.5, 0.5**0.5) for i in range(5)}
    yield "Laplace", Meld(submodels), pooling.Dictatorial("prior"), truth


CASES = {case.__name__: case for case in (chain, graphs, apart, hierarchy, kinks)}


def report(label, fit, truth, seconds):
    table = gaussian.errors(fit, truth)
    mean, sd = table["z"].abs().max(), table["sd_error"].abs().max()
    scaled = np.sqrt(np.mean((table["z"] * table["sd"] / table["mcse_mean"]) ** 2))
    print(
        f"{label:28} worst mean {mean:.3f} sd, worst sd {sd:.1%}, least ESS "
        f"{table['ess'].min():.0f}, rms error/MCSE {scaled:.2f}, {seconds:.0f} CPU s, "
        f"{'pass' if max(mean, sd) < 0.1 else 'FAIL'}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    for name in parser.parse_args().cases or CASES:
        for label, meld, rule, truth in CASES[name](np.random.default_rng(1)):
            start = time.process_time()
            fit = meld.compare({"": rule}, method="joint", random_seed=1, progressbar=False)[""]
            report(f"{name}: {label}", fit, truth, time.process_time() - start)


if __name__ == "__main__":
    main()
