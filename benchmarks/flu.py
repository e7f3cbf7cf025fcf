"""The ICU/flu meld beside joint fits in PyMC and the ICU model in JAGS.

Run from the checkout's root: python -m benchmarks.flu [NAME ...] [--shared FOLDER]
"""

import tempfile
import time
from functools import lru_cache
from pathlib import Path
from unittest import mock

import numpy as np
import nutpie
import pandas as pd

import melding
from benchmarks import flu_peers
from benchmarks.harness import QUIET, in_new_processes, main, timed
from melding import Meld, Submodel, pooling
from melding.results.tree import finished_fit
from melding.staged.outcome import Outcome
from melding.staged.overlap import first_region
from melding.staged.stage_two import StageTwo
from submodels import flu

FIVE = {
    "log": pooling.Logarithmic(),
    "linear": pooling.Linear(),
    "product": pooling.ProductOfExperts(),
    "icu": pooling.Dictatorial("icu"),
    "severity": pooling.Dictatorial("severity"),
}


def weekly(data):
    return pd.read_csv(data / "icu_flu/weekly.csv") if data else flu.simulate(1)


def meld_of(table):
    return Meld([flu.icu(table), flu.severity()])


def _compare(table):
    began, ends = time.perf_counter(), []

    def finish(*run):
        fit = finished_fit(*run)
        ends.append(time.perf_counter() - began)
        return fit

    with mock.patch("melding.meld.finished_fit", finish):
        fits = meld_of(table).compare(FIVE, **QUIET)
    return ends, melding.summary(fits, "admissions")


@lru_cache
def _our_five(data):
    return in_new_processes(_compare, weekly(data))


@lru_cache
def _their_five(data, form):
    """The first of them is under the product of experts."""
    return in_new_processes(flu_peers.fit_jointly, weekly(data), form)


def poolings(data):
    """One pooling and five, and the same five as joint models."""
    table, ours = weekly(data), _our_five(data)
    jags, seconds = timed(lambda: flu_peers.icu_in_jags(table))
    jags_rate = melding.summary(jags)["ess"].iloc[0] / seconds
    print(f"JAGS, the ICU model alone: {jags_rate:.1f} effective draws/s")
    for cache, (ends, found) in zip(["cold", "warm"], ours, strict=True):
        rate = found.loc["log", "ess"].min() / ends[0]
        print(
            f"{cache}: one pooling {ends[0]:.1f} s, five {ends[-1]:.1f} s, ratio "
            f"{ends[-1] / ends[0]:.2f}; {rate:.0f} effective draws/s, {rate / jags_rate:.1f} x JAGS"
        )
    for form in flu_peers.FORMS:
        for cache, (ends, found), ((*_, seconds), means) in zip(
            ["cold", "warm"], ours, _their_five(data, form), strict=True
        ):
            gaps = [(means[n] - found.loc[n, "mean"]) / found.loc[n, "sd"] for n in means]
            print(
                f"{cache}: five {form} joint fits {seconds:.1f} s, {seconds / ends[-1]:.2f} times "
                f"ours; means within {np.abs(gaps).max():.2f} sd"
            )


def _add_severity(table, path):
    model, existing = flu.icu_model(table), melding.read_draws(path)

    def meld():
        icu = Submodel.from_pymc("icu", model, ["admissions"], posterior=existing)
        return Meld([icu, flu.severity()], pooling.ProductOfExperts()).sample(**QUIET)

    fit, seconds = timed(meld)
    return seconds, melding.summary(fit, "admissions")["ess"].min()


def existing(data):
    """Add severity to a fit that exists, or refit the joint model. Neither needs a marginal."""
    table = weekly(data)
    compiled = nutpie.compile_pymc_model(flu.icu_model(table))
    for draws in (16_000, 80_000):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "icu.nc")
            fit = nutpie.sample(compiled, draws=draws // 4, chains=4, seed=1, progress_bar=False)
            fit["posterior"].to_dataset().drop_attrs().to_netcdf(path, group="posterior")
            ours = in_new_processes(_add_severity, table, path)
        for form in flu_peers.FORMS:
            for cache, (seconds, ess), ((refit, *_), _) in zip(
                ["cold", "warm"], ours, _their_five(data, form), strict=True
            ):
                print(
                    f"{cache}: adding severity to {draws:,} draws {seconds:.1f} s ({ess:.0f} "
                    f"effective), a {form} refit {refit:.1f} s, ratio {refit / seconds:.1f}"
                )


def sweep(data):
    swept = in_new_processes(_sweep, weekly(data))
    for cache, ((one, *_), _), whole in zip(["cold", "warm"], _our_five(data), swept, strict=True):
        print(f"{cache}: one run {one:.1f} s, a sweep {whole:.1f} s, ratio {whole / one:.2f}")


def _sweep(table):
    return timed(lambda: meld_of(table).sweep(**QUIET))[1]


def update(data):
    """Stage two alone, warm-up included, from the same stage one."""
    meld, rates = meld_of(weekly(data)), {}
    with meld.stage_one(**QUIET) as stage_one:
        rng = np.random.default_rng(1)
        region = first_region(meld.structure, stage_one.first, rng)
        for plain, doublings in ((False, 5), (True, 8)):
            stage = StageTwo(meld.plan(), stage_one, region, plain, rng)
            began = time.perf_counter()
            stage.sampler.warm_up()
            stage.sampler.draw(640)
            for _ in range(doublings - 2):
                stage.sampler.lengthen()
            seconds, budget = time.perf_counter() - began, Outcome(stage).shared
            ess = budget.ess(budget.stage_two).min()
            rates[plain] = ess / seconds
            print(
                f"Stage two, {'plain' if plain else 'carried'}: {ess:.0f} effective draws in ",
                end="",
            )
            print(f"{seconds:.1f} s, {1000 * ess / stage.sampler.sweeps:.1f} per 1,000 sweeps")
    print(f"Carried over plain, effective draws a second: {rates[False] / rates[True]:.0f}")


if __name__ == "__main__":
    main(__doc__, [poolings, existing, sweep, update])
