"""Inputs far past each stated limit. Run as a script, it tries them under caps on memory and time.

It prints one line for each: its name, and "refused" or what went wrong instead.
"""

import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import melding
from melding import Meld, Submodel, pooling
from melding.cli.specification import read_specification
from submodels import owls, renewal, seir
from submodels.branching import BellmanHarris

EXTRA_BYTES = 1_500_000_000
CPU_SECONDS = 20
QUIET = {"progressbar": False}


def _estimate(name):
    return Submodel.from_summary(name, ["x"], 0, (-2, 2), prior=stats.norm(0, 5))


def _pair():
    return Meld([_estimate("a"), _estimate("b")])


def _normals(name, size, hierarchical=False, **options):
    with pm.Model(coords={"i": range(size)}) as model:
        x = pm.Normal("x", pm.Normal("mu") if hierarchical else 0, dims="i")
        pm.Normal("y", x, observed=np.zeros(size), dims="i")
    return Submodel.from_pymc(name, model, ["x"], **options)


def _repeated(shape):
    """Draws that take no memory until they are copied."""
    noise = np.random.default_rng(1).standard_normal((*shape[:2], 1))
    return {"x": np.broadcast_to(noise, shape)}


def submodels(_):
    Meld([_estimate(f"m{i}") for i in range(1001)])


def shared_values_of_models(_):
    Meld([_normals("a", 1_000_000), _normals("b", 1_000_000)])


def shared_values_of_draws(_):
    Meld([Submodel.from_draws(n, ["x"], _repeated((4, 250, 100_000)), "flat") for n in "ab"])


def draws_of_a_source(_):
    Submodel.from_draws("a", ["x"], _repeated((4, 250_000, 2000)), "flat")


def estimated_dimensions(_):
    Meld([_normals("a", 2000, hierarchical=True), _normals("b", 2000)], pooling.Logarithmic())


def returned_draws(_):
    _pair().sample(10**10, **QUIET)


def returned_chains(_):
    _pair().sample(chains=10**10, **QUIET)


def sweep_points(_):
    _pair().sweep("a", 10**10, **QUIET)


def plate_members(_):
    _normals("a", 1_000_000, plate="i")


def simulator_parameters(_):
    prior = {"x": stats.norm(np.zeros(1_000_000))}
    Submodel.from_forward_model(
        "a", lambda p: p["x"][:2], ["x"], prior=prior, observed=[0, 0], noise_sd=1
    )


def specification(folder):
    with (path := folder / "meld.toml").open("w") as file:
        file.truncate(10**10)
    read_specification(path)


def index_in_a_file(folder):
    (path := folder / "draws.csv").write_text("x[1],x[99999999999]\n" + "0.1,0.2\n" * 100)
    melding.read_draws(path)


def branching_steps(_):
    BellmanHarris(lambda t: 1.1, stats.gamma(3)).moments(horizon=1e9, step=0.1)


def renewal_days(_):
    renewal.Renewal(renewal.Counts(pd.Series([3, 4, 5], [1, 2, 90_000])), [0, 1]).fit()


def seir_days(_):
    seir.BrownianR(pd.Series([3, 4], pd.to_datetime(["2020-03-01", "2220-03-01"]))).problem()


def owl_years(_):
    owls.simulate(1, n_years=10**9)


CASES = [
    *(submodels, shared_values_of_models, shared_values_of_draws, draws_of_a_source),
    *(estimated_dimensions, returned_draws, returned_chains, sweep_points, plate_members),
    *(simulator_parameters, specification, index_in_a_file),
    *(branching_steps, renewal_days, seir_days, owl_years),
]


def _out_of_time(*_):
    raise TimeoutError(f"over {CPU_SECONDS} s")


if __name__ == "__main__":
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + EXTRA_BYTES, resource.RLIM_INFINITY))
    signal.signal(signal.SIGPROF, _out_of_time)
    for case in CASES:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            case(Path(sys.argv[1]))
            outcome = "accepted"
        except melding.SpecificationError as error:
            outcome = f"refused: {error}"
        except Exception as error:
            outcome = repr(error)
        print(case.__name__, outcome.replace("\n", " "), flush=True)
