"""Time a renewal fit beside the same model in NumPyro, and the growth of its cost with the days.

Both samplers run four chains in turn on one core, with empty compile caches. NumPyro is tried with
a dense mass matrix, which suits this model, and with `--diagonal` its much slower default.
"""

import argparse
import os
import tempfile
import time
import timeit
from functools import partial

CACHE = tempfile.TemporaryDirectory()
os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={CACHE.name}"
os.environ["NUMBA_CACHE_DIR"] = CACHE.name
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import arviz_stats  # noqa: E402
import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from scipy import linalg, stats  # noqa: E402

from submodels import renewal  # noqa: E402
from submodels.renewal import sampling  # noqa: E402

GENERATION = np.r_[0, np.diff(stats.gamma(4, scale=1.25).cdf(np.arange(21)))]
GENERATION /= GENERATION.sum()
DELAY = renewal.discretise(stats.gamma(3, scale=2))


def simulated_model(days):
    time = np.arange(days + 30)
    infections = renewal.simulate_infections(np.exp(0.25 * np.cos(time / 12)), GENERATION, 300)
    mean = np.convolve(infections, DELAY)[30 : days + 30]
    counts = np.random.default_rng(1).negative_binomial(50, 50 / (50 + mean))
    cases = pd.Series(counts, pd.date_range("2011-01-01", periods=days))
    return renewal.Renewal(renewal.Counts(cases, delay=DELAY), GENERATION)


def numpyro_draws(model, dense):
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.enable_x64()
    rows, seed = model.streams[0].rows, model.initial_infections
    days = np.arange(model.end - model.start + 1)
    knots = 7.0 * np.arange(-(-days[-1] // 7) + 1)
    lags, lead = np.arange(len(GENERATION)), len(DELAY) - 1
    mean = lags @ GENERATION
    shape = mean**2 / ((lags - mean) ** 2 @ GENERATION)

    def step(recent, reproduction):
        new = reproduction * (recent @ GENERATION[:0:-1])
        return jnp.append(recent[1:], new), new

    def program():
        log_r = numpyro.sample(
            "log_r", dist.ImproperUniform(dist.constraints.real, (), knots.shape)
        )
        squares = jnp.sum((jnp.diff(log_r) / 0.15) ** 2)
        numpyro.factor("walk", -2 * log_r[0] ** 2 - (3 + len(knots)) / 2 * jnp.log1p(squares / 4))
        level = numpyro.sample("level", dist.Normal(np.log(seed.median), seed.log_sd))
        contrasts = numpyro.sample("contrasts", dist.Normal(0, 0.5).expand([6]))
        variation = numpyro.sample("variation", dist.LogNormal(np.log(0.15), 1))
        growth = jnp.expm1(log_r[0] / shape) * shape / mean
        seeds = jnp.exp(level + growth * np.arange(-lead, 0))
        reproduction = jnp.exp(jnp.interp(days, knots, log_r))
        infections = jax.lax.scan(step, seeds[1 - len(GENERATION) :], reproduction)[1]
        daily = jnp.convolve(jnp.concatenate([seeds, infections]), DELAY, "valid")
        weekday = jnp.exp(contrasts @ linalg.helmert(7))
        expected = daily[rows.last - model.start] * (weekday / weekday.mean())[rows.last % 7]
        numpyro.sample("y", dist.NegativeBinomial2(expected, variation**-2), obs=rows.values[:, 0])

    start = {"log_r": 0 * knots, "level": np.log(seed.median), "contrasts": np.zeros(6)}
    kernel = NUTS(
        program, dense_mass=dense, init_strategy=init_to_value(values=start | {"variation": 0.25})
    )
    mcmc = MCMC(
        kernel,
        num_warmup=600,
        num_samples=1000,
        num_chains=4,
        chain_method="sequential",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(1))
    return np.asarray(mcmc.get_samples(group_by_chain=True)["log_r"])


def report(name, sample):
    start = time.perf_counter()
    draws = sample()
    seconds = time.perf_counter() - start
    ess = arviz_stats.ess(draws, chain_axis=0, draw_axis=1).min()
    print(
        f"  {name:22} {seconds:6.1f} s, least ESS {ess:5.0f}, {ess / seconds:6.1f} a second",
        flush=True,
    )
    return draws, ess / seconds


def compare(days, dense):
    model = simulated_model(days)
    print(f"{days} days")

    def fit():
        return model.fit(random_seed=1).posterior["log_reproduction"].to_numpy()

    ours, our_rate = report("ours", fit)
    report("ours again, cache warm", fit)
    theirs, their_rate = report("NumPyro", lambda: numpyro_draws(model, dense))
    gap = np.abs(ours.mean((0, 1)) - theirs.mean((0, 1))) / ours.std((0, 1))
    print(f"  ratio {our_rate / their_rate:.1f}; the means differ by at most {gap.max():.2f} sd")


def scaling():
    for days in (365, 1095, 3650):
        start = time.perf_counter()
        compiled = sampling.compile_model(simulated_model(days).to_pymc(), GENERATION)
        point = compiled.initial_point_func(1)
        gradient = (
            min(timeit.repeat(partial(sampling.log_density, compiled, point), number=100)) / 100
        )
        middle = time.perf_counter()
        fit = sampling.sample(compiled, 1000, 4, np.random.default_rng(1))
        print(
            f"{days:5} days: gradient {gradient * 1e6:4.0f} us, compiling {middle - start:.0f} s, "
            f"sampling {time.perf_counter() - middle:.0f} s, "
            f"{fit.sample_stats['n_steps'].mean().item():.0f} steps a draw",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--diagonal", action="store_true")
    parser.add_argument("--scaling", action="store_true", help="time 365 to 3,650 days instead")
    options = parser.parse_args()
    scaling() if options.scaling else compare(options.days, not options.diagonal)
