"""Melding benchmarks, each beside its peer in the same run.

Run from the checkout's root: python -m benchmarks.melds [NAME ...] [--shared FOLDER]
With no folder of real data, the flu and owl benchmarks use simulated data.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import melding
from melding import Meld, Submodel, densities, pooling
from melding.staged.overlap import first_region
from melding.staged.run import Outcome
from melding.staged.stage_two import StageTwo
from tests import gaussian

QUIET = {"random_seed": 1, "progressbar": False}
FIVE = {
    "log": pooling.Logarithmic(),
    "linear": pooling.Linear(),
    "product": pooling.ProductOfExperts(),
    "icu": pooling.Dictatorial("icu"),
    "severity": pooling.Dictatorial("severity"),
}


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def flu_meld(data):
    from submodels import flu

    table = pd.read_csv(data / "icu_flu/weekly.csv") if data else flu.simulate(1)
    return Meld([flu.icu(table), flu.severity()])


def poolings(data):
    """One pooling, and then the other four, in one run of `compare`."""
    from melding import meld as module

    began, ends, finish = time.perf_counter(), [], module.finished_fit
    module.finished_fit = lambda *run: (finish(*run), ends.append(time.perf_counter() - began))[0]
    fits = flu_meld(data).compare(FIVE, **QUIET)
    module.finished_fit = finish
    ess = melding.summary(fits["log"], "admissions")["ess"].min()
    print(f"ICU/flu: one pooling {ends[0]:.1f} s ({ess / ends[0]:.0f} effective draws/s), ", end="")
    print(f"five {ends[-1]:.1f} s, ratio {ends[-1] / ends[0]:.2f}")


def update(data):
    """Stage two alone, warm-up included, from the same stage one."""
    meld, rates = flu_meld(data), {}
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


def draws(_):
    rng = np.random.default_rng(1)

    def meld(size, parameters):
        posteriors = [{"x": rng.normal(mean, 1, (4, size // 4))} for mean in (0, 1)]
        for posterior in posteriors:
            posterior["own"] = rng.standard_normal((4, size // 4, parameters))
        tracemalloc.start() if parameters > 100 else None
        _, seconds = timed(
            lambda: Meld(
                [
                    Submodel.from_draws(n, ["x"], p, "flat")
                    for n, p in zip("ab", posteriors, strict=True)
                ]
            ).sample(**QUIET)
        )
        peak = tracemalloc.get_traced_memory()[1] / posteriors[0]["own"].nbytes
        tracemalloc.stop()
        extra = f", peak extra memory {peak:.2f} of one source's size" if peak else ""
        print(f"Two sources of {size:,} draws of {parameters} parameters: {seconds:.2f} s{extra}")

    meld(4000, 10)
    meld(40_000, 10)
    meld(100_000, 1000)


def chains(_):
    for live in (False, True):
        seconds = {}
        for length in (2, 5, 50):  # the first pays for imports
            rng = np.random.default_rng(length)
            parts = gaussian.chain(length, rng)
            began = time.perf_counter()
            fit = Meld([part.live() if live else part.draws(rng) for part in parts]).sample(**QUIET)
            seconds[length] = time.perf_counter() - began
        worst = gaussian.errors(fit, gaussian.exact(parts, pooling.Logarithmic()))["z"].abs().max()
        print(f"Chain of {'PyMC models' if live else 'draws'}: 5 in {seconds[5]:.1f} s, ", end="")
        print(f"50 in {seconds[50]:.1f} s, ratio {seconds[50] / seconds[5]:.1f}, ", end="")
        print(f"worst mean error {worst:.3f} sd")


def kde(_):
    rng = np.random.default_rng(1)
    for size in (10_000, 100_000):
        points, at = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 2]], (2, size))
        sample = densities.Sample.of(points)
        ours, seconds = timed(lambda: densities.KDE().fit(sample, rng).log_density(at))  # noqa: B023
        theirs, peer = timed(lambda: np.log(stats.gaussian_kde(points.T)(at[:1000].T)))  # noqa: B023
        error = np.abs(ours[:1000] - theirs)[theirs > np.quantile(theirs, 0.01)].max()
        print(f"KDE of {size:,} points in 2-D: {seconds:.3f} s, ", end="")
        print(f"{peer * size / 1000 / seconds:.0f} times SciPy, log error {error:.4f}")


def owls(data):
    from benchmarks import owl_peers
    from submodels import owls as models

    names = "yearly", "m_array"
    tables = [pd.read_csv(data / f"owls/{n}.csv") for n in names] if data else models.simulate(1)
    fit, seconds = timed(lambda: Meld(models.chain(*tables)).sample(**QUIET))
    table = melding.summary(fit)
    ours = table[[label.split("::")[-1] in owl_peers.WATCHED for label in table.index]]
    rate = ours["ess"].min() / seconds
    print(f"Owls, staged: {seconds:.1f} s, {rate:.0f} effective draws/s")
    for peer in (owl_peers.jags, owl_peers.nutpie):
        result, seconds = timed(lambda: peer(*tables))  # noqa: B023
        theirs = melding.summary(result, owl_peers.WATCHED)
        peer_rate = theirs["ess"].min() / seconds
        gap = np.abs(np.sort(theirs["mean"]) - np.sort(ours["mean"])).max()
        print(
            f"Owls, joint in {peer.__name__}: {seconds:.1f} s, {peer_rate:.1f} effective ", end=""
        )
        print(f"draws/s, ours {rate / peer_rate:.2f} times that; means within {gap:.3f}")


BENCHMARKS = {run.__name__: run for run in (draws, kde, poolings, update, chains, owls)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    parser.add_argument(
        "--shared", type=Path, help="a folder that holds data/icu_flu and data/owls"
    )
    parser.add_argument("--cold", action="store_true", help="start with an empty compile cache")
    options = parser.parse_args()
    if options.cold:
        with tempfile.TemporaryDirectory() as folder:
            flags = {"PYTENSOR_FLAGS": f"base_compiledir={folder}", "NUMBA_CACHE_DIR": folder}
            rest = [argument for argument in sys.argv[1:] if argument != "--cold"]
            command = [sys.executable, "-m", "benchmarks.melds", *rest]
            sys.exit(subprocess.run(command, env=os.environ | flags).returncode)
    for name in options.names:
        BENCHMARKS[name](options.shared and options.shared / "data")


if __name__ == "__main__":
    main()
