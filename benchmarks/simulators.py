"""Time the simulator fitters beside their peers, on one core, with an empty compile cache.

    python benchmarks/simulators.py [ode] [seir] [esmda] [--data DEATHS.csv]

Imports are not timed. Effective draws are ArviZ's bulk ESS of the worst parameter.
"""

import argparse
import os
import tempfile
import time

CACHE = tempfile.TemporaryDirectory()
os.environ["NUMBA_CACHE_DIR"] = CACHE.name
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from arviz_stats.base import array_stats  # noqa: E402
from scipy import stats  # noqa: E402
from threadpoolctl import threadpool_limits  # noqa: E402

from melding.fitters import (  # noqa: E402
    ESMDA,
    NUTS,
    ExactCorrection,
    ForwardProblem,
    IterativeEnKF,
    fit,
)
from submodels import ode, seir  # noqa: E402


def timed(work, *arguments, **options):
    start = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - start


def least_ess(arrays):
    return min(array_stats.ess(np.asarray(a), chain_axis=0, draw_axis=1).min() for a in arrays)


def against_pints(name, toy, ours, times, truth, bounds, sd, sd_bounds, iterations):
    """PINTS starts within 1% of the truth, as its examples do. Our fitter gets only the prior."""
    import pints

    clean = toy.simulate(list(truth.values()), times)
    observed = np.random.default_rng(1).normal(clean, sd)
    data = (pints.MultiOutputProblem if clean.ndim == 2 else pints.SingleOutputProblem)(
        toy, times, observed
    )
    start, noise_sd = list(truth.values()), sd
    prior = {k: stats.uniform(lo, hi - lo) for k, (lo, hi) in zip(truth, bounds, strict=True)}
    if sd_bounds:
        likelihood, start, bounds = (
            pints.GaussianLogLikelihood(data),
            [*start, sd],
            [*bounds, sd_bounds],
        )
        noise_sd = stats.uniform(sd_bounds[0], np.ptp(sd_bounds))
    else:
        likelihood = pints.GaussianKnownSigmaLogLikelihood(data, sd)
    np.random.seed(1)  # noqa: NPY002
    posterior = pints.LogPosterior(likelihood, pints.UniformLogPrior(*np.transpose(bounds)))
    starts = np.outer([0.99, 1.0, 1.01], start)
    controller = pints.MCMCController(posterior, 3, starts, method=pints.HaarioBardenetACMC)
    controller.set_max_iterations(iterations)
    controller.set_log_to_screen(False)
    chains, seconds = timed(controller.run)
    # Only the iterations after warm-up are charged to PINTS.
    kept, seconds = chains[:, iterations // 2 :], seconds / 2
    theirs = least_ess([kept]) / seconds
    print(
        f"{name}: PINTS {least_ess([kept]):.0f} effective in {seconds:.1f} s, {theirs:.1f} a second"
    )
    problem = ForwardProblem(
        ours, prior=prior, observed=observed, noise_sd=noise_sd, vectorized=True
    )
    for target in 2500, 25_000:
        result, seconds = timed(fit, problem, effective_draws=target, random_seed=1)
        draws = result.posterior
        ess = least_ess(draws.values())
        gap = max(
            abs(draws[key].mean() - kept[..., index].mean()) / draws[key].std()
            for index, key in enumerate(truth)
        )
        print(
            f"  ours, {'first run, compiling' if target == 2500 else 'second run'}: {ess:.0f} in "
            f"{seconds:.2f} s, {ess / seconds:.0f} a second, {ess / seconds / theirs:.0f} times "
            f"PINTS; means within {gap:.2f} sd of theirs"
        )


def odes():
    import pints.toy

    times = np.linspace(0, 100, 200)
    against_pints(
        "Goodwin",
        pints.toy.GoodwinOscillatorModel(),
        ode.goodwin(times),
        times,
        {"k2": 2, "k3": 4, "m1": 0.12, "m2": 0.08, "m3": 0.1},
        [(1, 10)] * 2 + [(0.01, 1)] * 3,
        [0.001, 0.01, 0.1],
        None,
        iterations=6000,
    )
    times = np.linspace(0, 1000, 1000)
    against_pints(
        "Logistic",
        pints.toy.LogisticModel(),
        ode.logistic(times),
        times,
        {"r": 0.015, "k": 500},
        [(0.01, 0.02), (400, 600)],
        10,
        (1, 100),
        iterations=10_000,
    )


def brownian(path, nuts):
    if path:
        deaths = pd.read_csv(path, index_col="date")["deaths_adjusted"]
        _, compiling = timed(seir.BrownianR(deaths).problem().log_density, np.zeros((1, 110)))
    else:
        deaths, compiling = timed(seir.simulate_deaths, random_seed=1)
    problem = seir.BrownianR(deaths).problem()
    result, kalman = timed(fit, problem, IterativeEnKF(1000, 20), random_seed=1)
    print(
        f"Brownian R, {'real' if path else 'simulated'} deaths: compiling {compiling:.2f} s; EnKF "
        f"{kalman:.2f} s ({result.posterior.attrs['iterations']} iterations)"
    )
    for fitter in [ExactCorrection(), NUTS()][: 1 + nuts]:
        result, seconds = timed(fit, problem, fitter, effective_draws=400, random_seed=1)
        ess = least_ess(result.posterior.values())
        print(
            f"  {type(fitter).__name__}: {ess:.0f} effective in {seconds:.1f} s. The EnKF takes "
            f"{kalman / seconds:.3f} of that; {kalman / (seconds * 400 / ess):.3f} if scaled to "
            f"400; {(kalman + compiling) / (seconds + compiling):.3f} with compiling in both"
        )


def esmda():
    import iterative_ensemble_smoother

    rng = np.random.default_rng(1)

    def compare(size, count, members):
        design = rng.standard_normal((count, size)) / np.sqrt(size)
        observed = rng.normal(design @ rng.standard_normal(size))
        covariance = np.linalg.inv(design.T @ design + np.eye(size))
        mean, sd = covariance @ design.T @ observed, np.sqrt(np.diag(covariance))

        prior = {"x": stats.norm(np.zeros(size))}
        problem = ForwardProblem(
            lambda p: p["x"] @ design.T, prior=prior, observed=observed, noise_sd=1, vectorized=True
        )

        def ours():
            """From arrays to an array, as the peer works."""
            return ESMDA(members, steps=4).fit(problem, rng, members).points[0]

        def ours_as_datatree():
            return fit(problem, ESMDA(members, steps=4), random_seed=1).posterior["x"].values[0]

        def theirs():
            smoother = iterative_ensemble_smoother.ESMDA(np.ones(count), observed, alpha=4, seed=1)
            ensemble = rng.standard_normal((size, members))
            for _ in range(4):
                smoother.prepare_assimilation(Y=design @ ensemble)
                ensemble = smoother.assimilate_batch(X=ensemble)
            return ensemble.T

        print(f"ES-MDA, {size} parameters, {count} observations, {members} members:", end="")
        for work in ours, ours_as_datatree, theirs:
            runs = [timed(work) for _ in range(3 if count > 1000 else 15)]
            error = np.abs((runs[0][0].mean(axis=0) - mean) / sd).max()
            seconds = np.median([seconds for _, seconds in runs])
            print(
                f"  {work.__name__} {1000 * seconds:.1f} ms (means off by {error:.2f} sd)", end=""
            )
        print()

    for shape in (2, 3, 1000), (2, 3, 20_000), (10, 100, 500), (109, 72, 1000), (200, 2000, 1000):
        compare(*shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["ode", "seir", "esmda"])
    parser.add_argument("--data", help="UK deaths, with columns date and deaths_adjusted")
    parser.add_argument("--nuts", action="store_true", help="also time NUTS on Brownian R")
    options = parser.parse_args()
    with threadpool_limits(1):
        if "ode" in options.parts:
            odes()
        if "seir" in options.parts:
            brownian(options.data, options.nuts)
        if "esmda" in options.parts:
            esmda()
