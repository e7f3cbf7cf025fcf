"""Both methods against Gaussian closed forms, on graphs too large or many for the tests.

Run from the checkout's root: python -m studies.gaussian_graphs [CASE ...] [--method joint]
"""

import argparse
import sys
import time

import numpy as np
import pymc as pm
from scipy import stats

from melding import Meld, Submodel, UnreliableResult, pooling
from tests import gaussian


def _both_kinds(parts, rng):
    """All as PyMC models, and then as draws but for every fifth."""
    yield "models", [part.live() for part in parts]
    yield "mixed", [part.live() if i % 5 == 4 else part.draws(rng) for i, part in enumerate(parts)]


def chain(rng):
    """Twenty in a row with dependent priors, under each rule."""
    parts = gaussian.chain(20, rng)
    rules = {
        "logarithmic": pooling.Logarithmic(),
        "product": pooling.ProductOfExperts(),
        "linear": pooling.Linear(),
        "dictatorial": pooling.Dictatorial({f"x{i}": f"m{i // 2 * 2 + 1}" for i in range(19)}),
        "partial": pooling.Dictatorial("m9", rest=pooling.Logarithmic()),
    }
    for kind, submodels in _both_kinds(parts, rng):
        meld = Meld(submodels)
        for label, rule in rules.items():
            yield f"{kind}, {label}", meld, rule, gaussian.exact(parts, rule)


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
    """Fifty studies under one hierarchical prior."""
    noise = rng.uniform(0.5, 1.5, count)
    y = rng.normal(0.5, np.hypot(1, noise))
    with pm.Model() as model:
        pm.Normal("theta", pm.Normal("mu", 0, 2), 1, shape=count)
    studies = [
        gaussian.Gaussian(f"s{i}", [f"theta[{i}]"], 0, 9, y[i], noise[i]) for i in range(count)
    ]
    population = Submodel.from_pymc("population", model, ["theta"])
    prior = 4 + np.diag([0.0] + [1.0] * count)
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.diag([0, *noise**-2]))
    labels = ["population::mu", *(f"theta[{i}]" for i in range(count))]
    moments = zip(covariance @ [0, *y / noise**2], np.diag(covariance) ** 0.5, strict=True)
    rule, truth = pooling.Dictatorial("population"), dict(zip(labels, moments, strict=True))
    for kind, submodels in _both_kinds(studies, rng):
        yield f"50 studies, {kind}", Meld([population, *submodels], rule), rule, truth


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


def _random_links(rng):
    """A tree, perhaps with a cycle, in which a quantity may have more than two holders."""
    count = rng.integers(2, 7)
    links = [[] for _ in range(count)]
    pairs = [(rng.integers(later), later) for later in range(1, count)]
    pairs += [rng.choice(count, 2, replace=False) for _ in range(rng.integers(2))]
    for number, (first, second) in enumerate(pairs):
        reused = [name for name in links[first] if name not in links[second]]
        name = reused[0] if reused and rng.random() < 0.3 else f"q{number}"
        for holder in (first, second):
            links[holder] = list(dict.fromkeys([*links[holder], name]))
    return links


def _random_rule(parts, rng):
    holders = {n: [p.name for p in parts if n in p.shared] for part in parts for n in part.shared}
    rules = [
        pooling.Logarithmic({part.name: float(rng.uniform(0.1, 1)) for part in parts}),
        pooling.ProductOfExperts(),
        pooling.Dictatorial({name: str(rng.choice(own)) for name, own in holders.items()}),
    ]
    # The closed form of the linear pool needs links of one quantity each.
    if len({tuple(own) for own in holders.values()}) == len(holders):
        rules.append(pooling.Linear({part.name: float(rng.uniform(0.1, 1)) for part in parts}))
    return rules[rng.integers(len(rules))]


def random(rng, count=60):
    """Random shapes, sources, poolings and orders. In half of them the data conflict."""
    for number in range(count):
        parts = gaussian.on_links(_random_links(rng), rng, rng.uniform(0, 0.8))
        submodels = []
        for part in parts:
            part.y *= 1 + 3 * (number % 2)
            kind = rng.choice(["draws", "free", "derived"], p=[0.6, 0.25, 0.15])
            size = rng.choice([4000, 20_000])
            submodels.append(
                part.draws(rng, size) if kind == "draws" else part.live(kind != "free")
            )
        rule = _random_rule(parts, rng)
        meld = Meld([submodels[i] for i in rng.permutation(len(parts))])
        yield f"{number}, {type(rule).__name__}", meld, rule, gaussian.exact(parts, rule)


CASES = {case.__name__: case for case in (chain, graphs, apart, hierarchy, kinks, random)}


def is_right(label, fit, truth, seconds, limited=False):
    """Within 0.1 sd and 10%, or if the input draws are ``limited``, within the stated error."""
    table = gaussian.errors(fit, truth)
    slack = np.maximum(0.1, 4 / np.sqrt(table["ess"]) * limited)
    right = bool((table[["z", "sd_error"]].abs().max(axis=1) < slack).all())
    scaled = np.sqrt(np.mean((table["z"] * table["sd"] / table["mcse_mean"]) ** 2))
    print(
        f"{label:32} worst mean {table['z'].abs().max():.3f} sd, worst sd "
        f"{table['sd_error'].abs().max():.1%}, least ESS {table['ess'].min():.0f}, rms error/MCSE "
        f"{scaled:.2f}, {seconds:.0f} s, {'pass' if right else 'FAIL'}",
        flush=True,
    )
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--method", default="staged", choices=["staged", "joint"])
    parser.add_argument("--seed", type=int, default=1)
    options, passed = parser.parse_args(), True
    run = {"method": options.method, "random_seed": options.seed, "progressbar": False}
    for name in options.cases or CASES:
        for label, meld, rule, truth in CASES[name](np.random.default_rng(options.seed)):
            start, limited = time.perf_counter(), name == "random"
            try:
                fit = meld.compare({"": rule}, **run)[""]
            except UnreliableResult as refusal:
                print(f"{name}: {label} refused: {str(refusal).splitlines()[0]}")
                passed &= limited
                continue
            passed &= is_right(f"{name}: {label}", fit, truth, time.perf_counter() - start, limited)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
