"""Timing that counts compilation: each run has a new process, and a cache of its own."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

QUIET = {"random_seed": 1, "progressbar": False}


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def in_new_processes(work, *arguments, runs=2):
    """The first run starts with an empty compile cache, and later ones with what it left."""
    results = []
    with tempfile.TemporaryDirectory() as folder:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={folder}", "NUMBA_CACHE_DIR": folder}
        for _ in range(runs):
            spawn = multiprocessing.get_context("spawn")
            with mock.patch.dict(os.environ, caches), ProcessPoolExecutor(1, spawn) as pool:
                results.append(pool.submit(work, *arguments).result())
    return results


def main(description, benchmarks):
    """Run the named benchmarks. Each takes the folder of real data, or None to simulate."""
    named = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(named), help=", ".join(named))
    parser.add_argument("--shared", type=Path, help="a folder with data/icu_flu and data/owls")
    options = parser.parse_args()
    print("Real data" if options.shared else "Simulated data")
    for name in options.names:
        named[name](options.shared and options.shared / "data")
