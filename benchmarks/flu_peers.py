"""The flu meld written by hand: as joint PyMC models, and the ICU part alone in JAGS."""

import time

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

from benchmarks import jags
from submodels import _real_binomial, flu

# The powers of the two prior marginals and of their sum, which are all that pooling changes.
POWERS = {
    "product": (0, 0, 0),
    "log": (-0.5, -0.5, 0),
    "linear": (-1, -1, 1),
    "icu": (0, -1, 0),
    "severity": (-1, 0, 0),
}
WANTED_ESS = 2500
TRUE_ADMISSIONS = [4.93, 7.71], [0.17, 0.23]


def non_centred(table):
    """The usual way to write the ICU model's random walk."""
    in_icu, positive, tested = flu._read_weekly(table)
    with pm.Model() as model:
        gamma = pm.Uniform("gamma", 0.1, 2.7, shape=2)
        alpha, beta = pm.Normal("alpha", 2.7058, 0.0788), pm.Normal("beta", -0.4696, 0.2048)
        first = pm.Uniform("first", 0, 250, shape=(2, 1))
        steps = gamma[:, None] * pm.Normal("steps", shape=(2, 77))
        log_rate = pt.concatenate([pt.log(first), steps], axis=1).cumsum(axis=1)
        exit_rate = pt.exp(-alpha - beta * np.array([[1], [0]]))
        admitted = pt.exp(log_rate + exit_rate * flu.DAYS) @ (flu.DAYS[:, None] < flu.CENSUS_DAYS)
        pm.Poisson("in_icu", admitted * pt.exp(-exit_rate * flu.CENSUS_DAYS), observed=in_icu)
        positivity = pm.Uniform("positivity", 0, 1, shape=(2, 11))
        pm.Binomial("swabs_positive", tested, positivity, observed=positive)
        share = pm.Uniform("share", positivity, 1)
        pm.Deterministic("admissions", (share * (pt.exp(log_rate) @ flu._SWAB_WEEK)).sum(axis=1))
    return model


FORMS = {"non-centred": non_centred, "whitened": flu.icu_model}


def joint(icu_model):
    """One compiled model serves every pooling, through its data."""
    with icu_model as model:
        admissions, detection = model["admissions"], pm.Beta("detection", 6, 4)
        log_missed = pm.Flat("log_missed", shape=2, initval=np.log([60, 900]))
        true = admissions + pt.exp(log_missed)
        severity = pm.logp(pm.LogNormal.dist(*TRUE_ADMISSIONS), true) + log_missed
        pm.Potential("severity", severity + _real_binomial.log_density(admissions, true, detection))
        x, y = pt.log(admissions[0]), pt.log(admissions[1])
        logs = pm.Data("marginals", np.zeros((2, 6))) @ pt.stack([1, x, y, x * x, x * y, y * y])
        powers = pm.Data("powers", np.zeros(3))
        pm.Potential("pooling", powers[:2] @ logs + powers[2] * pt.logaddexp(logs[0], logs[1]))
    return nutpie.compile_pymc_model(model, var_names=["admissions", "detection"])


def _prior_draws(rng, size):
    """The ICU prior's ages are independent and alike, so one set of walks serves both."""
    steps = rng.standard_normal((size, 78), np.float32) * rng.uniform(0.1, 2.7, (size, 1))
    steps[:, 0] = np.log(rng.uniform(0, 250, size))
    share = rng.uniform(rng.random((size, 11)), 1)
    totals = (share * (np.exp(steps.cumsum(axis=1)) @ flu._SWAB_WEEK)).sum(axis=1)
    true = rng.lognormal(*TRUE_ADMISSIONS, (size, 2))
    found = _real_binomial.draw(true, rng.beta(6, 4, (size, 1)), rng)
    return np.column_stack([np.tile(totals, 4), rng.choice(totals, 4 * size)]), found


def _normal_terms(mean, covariance):
    (a, b), (_, c) = precision = np.linalg.inv(covariance)
    constant = -(mean @ precision @ mean + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    return np.array([constant, *precision @ mean, -a / 2, -b, -c / 2])


def marginals(pilot, rng):
    """Each log prior as a quadratic in log admissions: a normal fit under a wide window."""
    pilot = np.log(pilot.reshape(-1, 2))
    window, rows = _normal_terms(pilot.mean(axis=0), 9 * np.cov(pilot.T)), []
    for draws in _prior_draws(rng, 250_000):
        x, y = points = np.log(draws).T
        weights = np.exp(window @ [x * 0 + 1, x, y, x * x, x * y, y * y])
        fit = _normal_terms(np.average(points, 1, weights), np.cov(points, aweights=weights))
        rows.append(fit - window + [np.log(weights.mean()), -1, -1, 0, 0, 0])
    return np.array(rows)


def fit_jointly(table, form):
    """Seconds to the end of each pooling, with its draws rescaled to 2,500 effective; the means."""
    began, rescaled, ends, means = time.perf_counter(), 0.0, [], {}
    compiled, estimated = joint(FORMS[form](table)), np.zeros((2, 6))
    tune, draws = 400, 4000 if form == "whitened" else 1200
    for name in POWERS:
        model = compiled.with_data(marginals=estimated, powers=np.array(POWERS[name], float))
        start = time.perf_counter()
        fit = nutpie.sample(model, draws=draws, tune=tune, chains=2, seed=1, progress_bar=False)
        drawing = (time.perf_counter() - start) * draws / (draws + tune)
        ess = float(az.ess(fit, var_names="admissions", method="mean")["admissions"].min())
        rescaled += drawing * (WANTED_ESS / ess - 1)
        admissions = fit.posterior["admissions"].values
        means[name] = admissions.mean(axis=(0, 1))
        ends.append(time.perf_counter() - began + rescaled)
        if len(means) == 1:
            estimated = marginals(admissions, np.random.default_rng(1))
    return ends, means


ICU_IN_JAGS = """
model {
  alpha ~ dnorm(2.7058, pow(0.0788, -2))
  beta ~ dnorm(-0.4696, pow(0.2048, -2))
  for (a in 1:2) {
    gamma[a] ~ dunif(0.1, 2.7)
    stay[a] <- exp(-exp(-alpha - beta * (2 - a)))
    rate[a, 1] ~ dunif(0, 250)
    log_rate[a, 1] <- log(rate[a, 1])
    for (t in 2:78) {
      log_rate[a, t] ~ dnorm(log_rate[a, t - 1], pow(gamma[a], -2))
      rate[a, t] <- exp(log_rate[a, t])
    }
    for (lag in 1:7) { staying[a, lag] <- pow(stay[a], 8 - lag) }
    present[a, 1] <- 0
    for (w in 1:11) {
      present[a, w + 1] <- present[a, w] * staying[a, 1]
        + inprod(rate[a, (7 * w - 6):(7 * w)], staying[a, ])
      in_icu[a, w] ~ dpois(present[a, w + 1])
      positivity[a, w] ~ dbeta(1, 1)
      positive[a, w] ~ dbin(positivity[a, w], tested[a, w])
      excess[a, w] ~ dbeta(1, 1)
      confirmed[a, w] <- (positivity[a, w] + excess[a, w] * (1 - positivity[a, w]))
        * sum(rate[a, first[w]:last[w]])
    }
    admissions[a] <- sum(confirmed[a, ])
  }
}
"""


def icu_in_jags(table):
    data = dict(zip(["in_icu", "positive", "tested"], flu._read_weekly(table), strict=True))
    days = [np.flatnonzero(week) + 1 for week in flu._SWAB_WEEK.T]
    data |= {"first": [own[0] for own in days], "last": [own[-1] for own in days]}
    walk = np.log(data["in_icu"] / 12 + 0.1)[:, np.minimum(np.arange(78) // 7, 10)]
    first = np.where(np.arange(78) == 0, np.exp(walk), np.nan)
    start = {"log_rate": np.where(np.isnan(first), walk, np.nan), "rate": first, "gamma": [0.4] * 2}
    return jags.sample(ICU_IN_JAGS, data, start, ["admissions"], 100_000)
