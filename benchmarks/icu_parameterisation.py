"""Time nutpie on the ICU model, as shipped and with the plain non-centred walk.

Each form runs in a new process with an empty compilation cache, on two chains.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

TARGET_ESS = 12_000


def non_centred(table):
    import pymc as pm
    import pytensor.tensor as pt

    from submodels import _icu_walk, flu

    in_icu, positive, tested = flu._read_weekly(table)
    with pm.Model() as model:
        gamma = pm.Uniform("gamma", 0.1, 2.7, shape=2)
        alpha, beta = pm.Normal("alpha", 2.7058, 0.0788), pm.Normal("beta", -0.4696, 0.2048)
        first = pm.Uniform("first", 0, 250, shape=(2, 1))
        steps = gamma[:, None] * pm.Normal("steps", shape=(2, 77))
        log_rate = pt.concatenate([pt.log(first), steps], axis=1).cumsum(axis=1)
        expected = _icu_walk.occupancy(log_rate, pt.exp(-alpha - beta * np.array([1, 0])))
        pm.Poisson("in_icu", expected, observed=in_icu)
        positivity = pm.Uniform("positivity", 0, 1, shape=(2, 11))
        pm.Binomial("swabs_positive", tested, positivity, observed=positive)
        share = pm.Uniform("share", positivity, 1)
        pm.Deterministic("admissions", (share * (pt.exp(log_rate) @ flu._SWAB_WEEK)).sum(axis=1))
    return model


def measure(form, draws, data):
    import arviz as az
    import nutpie

    from submodels import flu

    table = pd.read_csv(data) if data else flu.simulate(1)
    start = time.perf_counter()
    model = flu.icu_model(table) if form == "shipped" else non_centred(table)
    compiled = nutpie.compile_pymc_model(
        model, freeze_model=True, var_names=["admissions", "gamma"]
    )
    compiling = time.perf_counter() - start
    fit = nutpie.sample(compiled, draws=draws, tune=500, chains=2, seed=1, progress_bar=False)
    sampling = time.perf_counter() - start - compiling
    ess = az.ess(fit, var_names=["admissions", "gamma"])
    rate = float(ess["admissions"][0]) / sampling
    return {
        "compile (s)": compiling,
        "sample (s)": sampling,
        "steps a draw": float(fit.sample_stats["n_steps"].mean()),
        "divergent (%)": 100 * float(fit.sample_stats["diverging"].mean()),
        "ESS/s, admissions[child]": rate,
        "ESS/s, slower gamma": float(ess["gamma"].min()) / sampling,
        f"projected time to {TARGET_ESS:,} ESS (s)": compiling + TARGET_ESS / rate,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a weekly table (default: simulated)")
    data = parser.parse_args().data
    results = {}
    for form, draws in {"shipped": 15_000, "non-centred": 1_500}.items():
        with tempfile.TemporaryDirectory() as cache:
            os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache}"
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[form] = pool.submit(measure, form, draws, data).result()
    print("Real data" if data else "Simulated data")
    print(pd.DataFrame(results).round(2).to_string())
