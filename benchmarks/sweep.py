"""Time a 21-point sweep on ICU/flu beside one run, and a sweep's ends against references.

Each runs in a new process with an empty compilation cache. The data are simulated unless given.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import pandas as pd

ENDS = {0.0: "dictatorial:severity", 1.0: "dictatorial:icu"}


def timed(task, data, seed):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={folder}"
        os.environ["NUMBA_CACHE_DIR"] = folder
        from melding import Meld
        from submodels import flu

        table = pd.read_csv(data) if data else flu.simulate(seed)
        start = time.perf_counter()
        meld = Meld([flu.icu(table), flu.severity()])
        result = getattr(meld, task)(random_seed=seed, progressbar=False)
        return time.perf_counter() - start, result if task == "sweep" else None


def errors_at_the_ends(sweep, path):
    """``path`` is a table with the columns pooling, variable, mean and sd."""
    reference, rows = pd.read_csv(path).set_index(["pooling", "variable"]).sort_index(), {}
    for weight, name in ENDS.items():
        ours = sweep.table.loc[weight].rename(lambda label: label.split("::")[-1])
        theirs = reference.loc[name]
        rows[name] = pd.DataFrame(
            {
                "mean error, in sds": (ours["mean"] - theirs["mean"]) / theirs["sd"],
                "mcse, in sds": ours["mcse_mean"] / theirs["sd"],
                "sd ratio": ours["sd"] / theirs["sd"],
            }
        ).dropna()
    return pd.concat(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the weekly table, as for submodels.flu.icu")
    parser.add_argument("--reference", help="posterior means and sds under each dictator")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    seconds = {}
    for task in ("sample", "sweep"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds[task], sweep = pool.submit(timed, task, options.data, options.seed).result()
    print("Real data" if options.data else "Simulated data", sweep, sweep.points, sep="\n")
    print(
        f"One run: {seconds['sample']:.1f} s. The sweep: {seconds['sweep']:.1f} s, or "
        f"{seconds['sweep'] / seconds['sample']:.2f} times as long."
    )
    if options.reference:
        print(errors_at_the_ends(sweep, options.reference).round(3).to_string())


if __name__ == "__main__":
    main()
