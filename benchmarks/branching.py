"""Time the mean solver beside the published cubic scheme (Pakkanen et al., Algorithm 2)."""

import time

import numpy as np
from scipy import stats

from submodels.branching import BellmanHarris


def reproduction(t):
    return 1.15 + np.sin(0.15 * t)


def published_prevalence(reproduction, lifetime, horizon, step):
    """F[n, i] for all n at once: a right-endpoint sum for a case infected i steps before t_n."""
    times = step * np.arange(round(horizon / step) + 1)
    size = len(times)
    law = lifetime(times[:, None]) if callable(lifetime) else lifetime
    survival = np.broadcast_to(law.sf(times), (size, size))
    rate = step * reproduction(times[:, None] + times) * law.pdf(times)
    f = np.zeros((size, size))
    for i in range(size):
        later = np.einsum("nj,nj->n", f[i:, :i], rate[: size - i, i:0:-1])
        f[i:, i] = survival[: size - i, i] + later
    return f.diagonal()


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main():
    print("First calls, so all set-up is counted. Errors are in the prevalence at t = 100.")
    print("lifetimes  steps   ours (s)  error    published (s)  error    ratio")
    for name, lifetime, exact in [
        ("fixed", stats.gamma(3), 15.5023),
        ("changing", lambda born: stats.gamma(3, scale=1 / (1 + 0.01 * born)), 47.887),
    ]:
        for steps in (500, 2000):
            ours, our_time = timed(BellmanHarris(reproduction, lifetime).means, 100, 100 / steps)
            theirs, their_time = timed(
                published_prevalence, reproduction, lifetime, 100, 100 / steps
            )
            our_error = ours.prevalence[-1].item() / exact - 1
            print(
                f"{name:9}  {steps:5}  {our_time:9.4f}  {our_error:+.0e}"
                f"  {their_time:14.3f}  {theirs[-1] / exact - 1:+.0e}  {their_time / our_time:6.0f}"
            )


if __name__ == "__main__":
    main()
