"""Time and memory as draws, sub-models and patients grow tenfold, and KDE beside SciPy's.

Run from the checkout's root: python -m benchmarks.scaling [NAME ...]
"""

import resource
import subprocess
import sys

import numpy as np
from scipy import stats

from benchmarks.harness import QUIET, in_new_processes, main, timed
from melding import Meld, Submodel, densities, pooling
from tests import gaussian


def _measured(work):
    """Seconds, and the process's peak memory in MB, imports included."""
    seconds = timed(work)[1]
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _tenfold(what, measure, sizes, *arguments, runs=2):
    small, large = (in_new_processes(measure, size, *arguments, runs=runs) for size in sizes)
    for cache, first, second in zip(["cold", "warm"], small, large, strict=False):
        times, memory = np.transpose([first, second])
        print(
            f"{what}, {cache}: {sizes[0]:,} in {times[0]:.2f} s and {memory[0]:.0f} MB, "
            f"{sizes[1]:,} in {times[1]:.2f} s and {memory[1]:.0f} MB; "
            f"ratios {times[1] / times[0]:.1f} and {memory[1] / memory[0]:.1f}"
        )


def _two_sources(size, parameters):
    rng = np.random.default_rng(1)
    shape = 4, size // 4
    posteriors = {
        name: {"x": rng.normal(mean, 1, shape), "own": rng.standard_normal((*shape, parameters))}
        for mean, name in enumerate("ab")
    }
    submodels = (Submodel.from_draws(n, ["x"], own, "flat") for n, own in posteriors.items())
    return _measured(lambda: Meld(list(submodels)).sample(**QUIET))


def draws(_):
    _tenfold("Draws of 10 parameters, twice", _two_sources, (4000, 40_000), 10, runs=1)
    _tenfold("Draws of 1,000 parameters, twice", _two_sources, (10_000, 100_000), 1000, runs=1)


def _chain(length, live):
    rng, fits = np.random.default_rng(length), []
    parts = gaussian.chain(length, rng)
    if live:
        parts[0].model()  # for its imports
    submodels = (part.live() if live else part.draws(rng) for part in parts)
    cost = _measured(lambda: fits.append(Meld(list(submodels)).sample(**QUIET)))
    gaussian.assert_matches(fits[0], gaussian.exact(parts, pooling.Logarithmic()))
    return cost


def chains(_):
    _tenfold("A chain of draws", _chain, (5, 50), False, runs=1)
    _tenfold("A chain of PyMC models", _chain, (5, 50), True)


def _patients(count):
    from submodels import respiratory

    tables = respiratory.simulate(count, seed=1)
    return _measured(
        lambda: Meld(respiratory.chain(*tables), pooling.ProductOfExperts()).sample(**QUIET)
    )


def patients(_):
    _tenfold("Patients", _patients, (4, 40), runs=1)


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


def command(_):
    line = [sys.executable, "-m", "melding", "--help"]
    print(f"melding --help: {timed(lambda: subprocess.check_output(line))[1]:.2f} s")


if __name__ == "__main__":
    main(__doc__, [draws, kde, command, chains, patients])
