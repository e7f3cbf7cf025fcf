"""Closed forms for assessing the Gaussian graphs of tests/gaussian.py."""

import numpy as np
from scipy import stats

import melding
from tests.gaussian import Gaussian


def pair():
    return [Gaussian("a", ["x"], 0, 1, 1.0), Gaussian("b", ["x"], 1, 4, 2.0)]


def as_draws(parts, rng, size=20_000):
    return [part.draws(rng, size) for part in parts]


class Quadratic:
    """A product of powers of normal densities over named quantities."""

    def __init__(self, parts):
        self.names = list(dict.fromkeys(name for part in parts for name in part.shared))
        size = len(self.names)
        self.precision, self.pull, self.height = np.zeros((size, size)), np.zeros(size), 0.0

    def times(self, among, mean, covariance, power=1.0):
        places = [self.names.index(name) for name in among]
        self.precision[np.ix_(places, places)] += power * np.linalg.inv(covariance)
        self.pull[places] += power * np.linalg.solve(covariance, mean)
        self.height += power * stats.multivariate_normal(mean, covariance).logpdf(0 * mean)
        return self

    def priors(self, parts, weights):
        for part in parts:
            self.times(part.shared, part.mean, part.covariance, weights[part.name])
        return self

    def data(self, parts):
        for part in parts:
            self.times(part.shared, part.y, part.noise**2 * np.eye(len(part.y)))
        return self

    @property
    def covariance(self):
        return np.linalg.inv(self.precision)

    @property
    def mean(self):
        return self.covariance @ self.pull

    @property
    def log_mass(self):
        volume = np.linalg.slogdet(2 * np.pi * self.covariance)[1] / 2
        return self.height + self.pull @ self.mean / 2 + volume

    def given(self, among, mean, covariance):
        """The mean and covariance once these quantities are forced to follow another normal."""
        places = [self.names.index(name) for name in among]
        own = self.covariance[np.ix_(places, places)]
        slope = self.covariance[:, places] @ np.linalg.inv(own)
        moved = self.mean + slope @ (mean - self.mean[places])
        return moved, self.covariance + slope @ (covariance - own) @ slope.T


def log_evidence(parts, weights):
    prior = Quadratic(parts).priors(parts, weights).log_mass
    return Quadratic(parts).priors(parts, weights).data(parts).log_mass - prior


def by_label(names, mean, covariance, owners=()):
    sds = np.sqrt(np.diag(covariance).clip(0))
    truth = {name: (mean[i], sds[i]) for i, name in enumerate(names)}
    for part in owners:
        total = np.isin(names, part.shared) * 1.0
        truth[f"{part.name}::own"] = total @ mean, (total @ covariance @ total + 0.5) ** 0.5
    return truth


def assert_close(fit, truth):
    """Means within four of their own standard errors, which must be small, and sds within 6%."""
    table = fit if hasattr(fit, "loc") else melding.summary(fit)
    for label, (mean, sd) in truth.items():
        row = table.loc[label]
        assert row["mcse_mean"] <= 0.045 * sd + 1e-6, (label, row)
        assert abs(row["mean"] - mean) <= 4 * row["mcse_mean"] + 1e-6, (label, mean, row)
        assert abs(row["sd"] - sd) <= 0.06 * sd + 1e-6, (label, sd, row)
