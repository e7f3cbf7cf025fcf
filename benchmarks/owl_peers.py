"""The owls' joint model in JAGS and in nutpie, each on two cores."""

import numpy as np
import nutpie

from benchmarks import jags
from submodels import owls

WATCHED = ["survival_intercept", "survival_adult", "survival_male", "fecundity", "log_immigration"]

# The m-array's multinomials are collapsed to their sufficient statistics: for each sex and year,
# the birds next seen then, and the birds never seen again. That leaves O(years) nodes.
MODEL = """
model {
  survival_intercept ~ dnorm(0, 0.25)
  survival_adult ~ dnorm(0, 0.25)
  survival_male ~ dnorm(0, 0.25)
  recapture_male ~ dnorm(0, 0.25)
  log_immigration ~ dnorm(0, 0.25)
  fecundity ~ dunif(0, 10)
  for (t in 1:(T - 1)) { b[t] ~ dnorm(0, 0.25) }
  for (s in 1:2) {
    for (a in 1:2) {
      logit(delta[a, s]) <- survival_intercept + survival_adult * (a - 1) + survival_male * (s - 1)
      known[a, s] ~ dbin(delta[a, s], known_trials[a, s])
    }
    lost[T, s] <- 1
    for (t in 1:(T - 1)) {
      logit(p[t, s]) <- b[t] + recapture_male * (s - 1)
      seen[t, s] ~ dbin(p[t, s], alive[t, s])
      unseen[t, s] <- (1 - p[t, s]) * lost[t + 1, s]
      lost[t, s] <- 1 - delta[2, s] + delta[2, s] * unseen[t, s]
      young_lost[t, s] <- 1 - delta[1, s] + delta[1, s] * unseen[t, s]
      never[1, t, s] ~ dbin(young_lost[t, s], never_trials[1, t, s])
      never[2, t, s] ~ dbin(lost[t, s], never_trials[2, t, s])
    }
  }
  N[1] ~ dcat(first)
  for (t in 2:T) {
    added[t] ~ dpois(N[t - 1] * (fecundity * delta[1, 1] / 2 + exp(log_immigration)))
    stayed[t] ~ dbin(delta[2, 1], N[t - 1])
    N[t] <- added[t] + stayed[t]
  }
  for (t in 1:T) { count[t] ~ dpois(N[t]) }
  fledglings ~ dpois(females * fecundity)
}
"""


def _data(yearly, m_array):
    years = len(yearly)
    known, seen = np.zeros((2, 2)), np.zeros((years - 1, 2))
    alive, never = np.zeros((years - 1, 2)), np.zeros((2, years - 1, 2))
    for _, row in m_array.iterrows():
        age, sex, start = int(row["age"] == "adult"), int(row["sex"] == "male"), row["release_year"]
        never[age, start - 1, sex] += row["never"]
        for year in range(start + 1, years + 1):
            birds = row[f"year_{year}"]
            known[age, sex] += birds
            known[1, sex] += birds * (year - start - 1)
            seen[year - 2, sex] += birds
            alive[start - 1 : year - 1, sex] += birds
    uniform = np.ones(50)
    return {
        "T": years,
        "known": known,
        "known_trials": known,
        "seen": seen,
        "alive": alive,
        "never": never,
        "never_trials": never,
        "first": np.r_[0, 0, np.convolve(np.convolve(uniform, uniform), uniform)],
        "count": yearly["count"].to_numpy(),
        "fledglings": yearly["fledglings"][:-1].sum(),
        "females": yearly["breeding_females"][:-1].sum(),
    }


def in_jags(yearly, m_array):
    later = np.r_[np.nan, np.ones(len(yearly) - 1)]
    start = {"fecundity": 2, "log_immigration": -1, "survival_adult": 3, "survival_intercept": -2.5}
    start |= {"added": 10 * later, "stayed": 3 * later}
    return jags.sample(MODEL, _data(yearly, m_array), start, WATCHED, 60_000)


def in_nutpie(yearly, m_array):
    compiled = nutpie.compile_pymc_model(owls.joint_model(yearly, m_array))
    return nutpie.sample(compiled, draws=2500, chains=2, seed=1, progress_bar=False)
