"""The owls' staged meld beside their joint model in JAGS and in nutpie.

Run from the checkout's root: python -m benchmarks.owls [--shared FOLDER]
"""

import numpy as np
import pandas as pd

import melding
from benchmarks import owl_peers
from benchmarks.harness import in_new_processes, main, timed
from submodels import owls

SEEDS = range(1, 6)  # for ours, whose least effective number is itself noisy


def staged(yearly, m_array, seed):
    return melding.Meld(owls.chain(yearly, m_array)).sample(random_seed=seed, progressbar=False)


def _measure(sample, *arguments):
    fit, seconds = timed(lambda: sample(*arguments))
    table = melding.summary(fit).rename(lambda label: label.split("::")[-1]).loc[owl_peers.WATCHED]
    return seconds, table["ess"].min() / seconds, table


def small(data):
    names = "yearly", "m_array"
    _rates([pd.read_csv(data / f"owls/{n}.csv") for n in names] if data else owls.simulate(1))


def large(_):
    """Three times the years, always simulated."""
    _rates(owls.simulate(1, n_years=78))


def _rates(tables):
    print(f"{len(tables[0])} years")
    ours = [in_new_processes(_measure, staged, *tables, seed) for seed in SEEDS]
    peers = {
        sample.__name__: in_new_processes(_measure, sample, *tables)
        for sample in (owl_peers.in_jags, owl_peers.in_nutpie)
    }
    for number, cache in enumerate(["cold", "warm"]):
        times, rates, (first, *_) = zip(*(runs[number] for runs in ours), strict=True)
        print(
            f"{cache}, staged: {np.median(times):.1f} s, {np.median(rates):.0f} effective draws/s"
        )
        for name, runs in peers.items():
            seconds, rate, table = runs[number]
            least, median, most = np.quantile(rates, [0, 0.5, 1]) / rate
            gap = np.abs((table["mean"] - first["mean"]) / first["sd"]).max()
            print(
                f"{cache}, {name}: {seconds:.1f} s, {rate:.0f} effective draws/s, "
                f"ours {median:.1f} times that ({least:.1f} to {most:.1f} by seed); "
                f"means within {gap:.2f} sd"
            )


if __name__ == "__main__":
    main(__doc__, [small, large])
