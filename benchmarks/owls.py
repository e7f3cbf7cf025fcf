"""The owls' staged meld beside their joint model in JAGS and in nutpie.

Run from the checkout's root: python -m benchmarks.owls [--shared FOLDER]
"""

import numpy as np
import pandas as pd

import melding
from benchmarks import owl_peers
from benchmarks.harness import QUIET, in_new_processes, main, timed
from submodels import owls


def staged(yearly, m_array):
    return melding.Meld(owls.chain(yearly, m_array)).sample(**QUIET)


def _measure(sample, tables):
    fit, seconds = timed(lambda: sample(*tables))
    table = melding.summary(fit).rename(lambda label: label.split("::")[-1]).loc[owl_peers.WATCHED]
    return seconds, table


def small(data):
    names = "yearly", "m_array"
    _rates([pd.read_csv(data / f"owls/{n}.csv") for n in names] if data else owls.simulate(1))


def large(_):
    """Three times the years, always simulated."""
    _rates(owls.simulate(1, n_years=78))


def _rates(tables):
    print(f"{len(tables[0])} years")
    runs = {
        sample.__name__: in_new_processes(_measure, sample, tables)
        for sample in (staged, owl_peers.in_jags, owl_peers.in_nutpie)
    }
    for number, cache in enumerate(["cold", "warm"]):
        seconds, ours = runs["staged"][number]
        rate = ours["ess"].min() / seconds
        for name, results in runs.items():
            seconds, table = results[number]
            own, gap = table["ess"].min() / seconds, (table["mean"] - ours["mean"]) / ours["sd"]
            print(
                f"{cache}, {name}: {seconds:.1f} s, {own:.0f} effective draws/s, ours "
                f"{rate / own:.2f} times that; means within {np.abs(gap).max():.2f} sd"
            )


if __name__ == "__main__":
    main(__doc__, [small, large])
