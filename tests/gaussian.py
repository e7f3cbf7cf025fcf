"""Gaussian sub-models, as PyMC models or as draws, with the closed form of their meld."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

import melding
from melding import Submodel, pooling


@dataclass
class Gaussian:
    """Shared x ~ N(mean, covariance) and own ~ N(sum of x, 1).

    The data are y ~ N(x, noise), and 0 ~ N(own - sum of x, 1), which leaves x as it is.
    """

    name: str
    shared: list[str]
    mean: np.ndarray
    covariance: np.ndarray
    y: np.ndarray
    noise: float = 1.0

    def __post_init__(self):
        self.mean, self.y = np.atleast_1d(self.mean) * 1.0, np.atleast_1d(self.y) * 1.0
        self.covariance = np.atleast_2d(self.covariance) * 1.0

    def model(self, derived=False):
        import pymc as pm

        root = np.linalg.cholesky(self.covariance)
        with pm.Model() as model:
            xs, shocks = [], []
            for i, name in enumerate(self.shared):
                centre = self.mean[i] + sum(root[i, j] * shocks[j] for j in range(i))
                if derived:
                    parts = pm.Normal(f"{name}_parts", 0, root[i, i] / 2**0.5, shape=2)
                    xs.append(pm.Deterministic(name, centre + parts.sum()))
                else:
                    xs.append(pm.Normal(name, centre, root[i, i]))
                shocks.append((xs[i] - centre) / root[i, i])
                pm.Normal(f"y_{name}", xs[i], self.noise, observed=self.y[i])
            own = pm.Normal("own", sum(xs), 1)
            pm.Normal("check", own - sum(xs), 1, observed=0.0)
        return model

    def live(self, derived=False):
        return Submodel.from_pymc(self.name, self.model(derived), self.shared)

    def draws(self, rng, size=20_000):
        precision = np.linalg.inv(self.covariance)
        covariance = np.linalg.inv(precision + np.eye(len(self.y)) / self.noise**2)
        mean = covariance @ (precision @ self.mean + self.y / self.noise**2)
        x = rng.multivariate_normal(mean, covariance, (4, size // 4))
        posterior = {name: x[..., i] for i, name in enumerate(self.shared)}
        posterior["own"] = rng.normal(x.sum(axis=-1), 0.5**0.5)
        prior = stats.multivariate_normal(self.mean, self.covariance)
        return Submodel.from_draws(self.name, self.shared, posterior, prior)

    def prior(self, names):
        places = [self.shared.index(name) for name in names]
        return self.mean[places], self.covariance[np.ix_(places, places)]


def chain(length, rng, correlation=0.5):
    """Each inner sub-model has a dependent prior on the quantities to its left and right."""
    links = [[f"x{j}" for j in (i - 1, i) if 0 <= j < length - 1] for i in range(length)]
    return on_links(links, rng, correlation)


def on_links(links, rng, correlation=0.5):
    """A sub-model "m0", "m1", ... for each list of shared names."""
    parts = []
    for i, shared in enumerate(links):
        sd = rng.uniform(0.7, 2, len(shared))
        covariance = np.outer(sd, sd) * (correlation + (1 - correlation) * np.eye(len(sd)))
        mean, y = rng.normal(0, 0.7, (2, len(sd)))
        parts.append(Gaussian(f"m{i}", list(shared), mean, covariance, y))
    return parts


def exact(parts, rule):
    """The melded mean and sd of every shared quantity and every ``own``, by label."""
    names = list(dict.fromkeys(name for part in parts for name in part.shared))
    precision, pull = np.zeros((len(names), len(names))), np.zeros(len(names))

    def multiply(among, mean, covariance, power=1.0):
        places = [names.index(name) for name in among]
        precision[np.ix_(places, places)] += power * np.linalg.inv(covariance)
        pull[places] += power * np.linalg.solve(covariance, mean)

    for part in parts:
        multiply(part.shared, part.y, part.noise**2 * np.eye(len(part.y)))
    if isinstance(rule, pooling.Linear):
        mean, covariance = _linear(parts, rule, names, pull / np.diag(precision), precision)
    else:
        for part, among, power in _powers(parts, rule, names):
            multiply(among, *part.prior(among), power)
        covariance = np.linalg.inv(precision)
        mean = covariance @ pull
    result = {name: (mean[i], covariance[i, i] ** 0.5) for i, name in enumerate(names)}
    for part in parts:
        total = np.isin(names, part.shared) * 1.0
        result[f"{part.name}::own"] = total @ mean, (total @ covariance @ total + 0.5) ** 0.5
    return result


def _powers(parts, rule, names):
    mine = [(part, [name for name in part.shared if name in names]) for part in parts]
    mine = [(part, among) for part, among in mine if among]
    if isinstance(rule, pooling.Dictatorial):
        owners = rule.owner
        if isinstance(owners, str):
            owners = {n: owners for part, among in mine if part.name == owners for n in among}
        owned = [(part, [n for n in among if owners.get(n) == part.name]) for part, among in mine]
        left = [name for name in names if name not in owners]
        rest = _powers(parts, rule.rest, left) if left else []
        return [(part, among, 1.0) for part, among in owned if among] + rest
    weights = 1.0 if isinstance(rule, pooling.ProductOfExperts) else rule.weights
    if weights is None:
        weights = {p.name: 1 / sum(among[0] in q.shared for q in parts) for p, among in mine}
    return [
        (p, among, weights[p.name] if isinstance(weights, dict) else weights) for p, among in mine
    ]


def _linear(parts, rule, names, centre, precision):
    """For links of one quantity each, which the linear pool leaves independent."""
    means, variances = [], []
    for i, name in enumerate(names):
        x = centre[i] + np.linspace(-14, 14, 4001) / precision[i, i] ** 0.5
        pool = sum(
            (rule.weights[part.name] if rule.weights else 1)
            * stats.multivariate_normal(*part.prior([name])).pdf(x)
            for part in parts
            if name in part.shared
        )
        density = pool * np.exp(-precision[i, i] * (x - centre[i]) ** 2 / 2)
        means.append(np.average(x, weights=density))
        variances.append(np.average((x - means[-1]) ** 2, weights=density))
    return np.array(means), np.diag(variances)


def errors(fit, truth):
    """The summary, with each mean's error in true sds (``z``) and each sd's relative error."""
    table = melding.summary(fit, list({label.split("[")[0] for label in truth})).loc[list(truth)]
    mean, sd = np.array(list(truth.values()), float).T
    return table.assign(z=(table["mean"] - mean) / sd, sd_error=table["sd"] / sd - 1)


def assert_matches(fit, truth):
    """Means within 0.1 sd, and sds within 10%, of ``truth``: label -> (mean, sd)."""
    table = errors(fit, truth)
    assert (table["z"].abs() < 0.1).all(), table.to_string()
    assert (table["sd_error"].abs() < 0.1).all(), table.to_string()
