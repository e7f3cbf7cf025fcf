"""Run Markov chains until they hold enough effective draws."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..convergence import ess


def effective_sizes(chains: np.ndarray) -> np.ndarray:
    """For each coordinate of (chain, draw, size): the lesser ESS of its mean and of its spread."""
    centred = chains - chains.mean(axis=(0, 1))
    sizes = np.minimum(ess(centred), ess(np.abs(centred)))
    return np.where(np.ptp(chains, axis=(0, 1)) > 0, sizes, 0.0)


def run_until(
    step: Callable[[], np.ndarray], effective_draws: int, first_steps: int, most_steps: int
) -> np.ndarray:
    """Collect the states (chain, size) from ``step``, thinning so that memory stays bounded."""
    states = [step()]
    most_kept = max(100, 12 * effective_draws // len(states[0]))
    taken, thin, planned = 1, 1, first_steps
    while True:
        while taken < min(planned, max(most_steps, 20)):
            for _ in range(thin):
                state = step()
            states.append(state)
            taken += thin
            if len(states) > most_kept:
                states, thin = states[::2], 2 * thin
        chains = np.stack(states, axis=1)
        least = effective_sizes(chains).min()
        stuck = taken > 10_000 and least < 2 * len(chains)
        if least >= effective_draws or taken >= most_steps or stuck:
            return chains
        planned = int(taken * np.clip(1.1 * effective_draws / max(least, 1), 1.2, 3))
