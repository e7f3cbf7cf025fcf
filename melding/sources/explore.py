"""Fit any ``StateDensity`` with the population sampler."""

from collections.abc import Sequence

import numpy as np

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.kernels import CHAINS, Population, Sampler, Term, free_moves
from melding.kernels.hamiltonian import MAX_STEPS
from melding.kernels.population import LONGEST_WINDOW
from melding.sources.base import Draws, StateDensity


def density_term(density: StateDensity, costly: bool = False) -> Term:
    gradient = density.gradient if density.differentiable else None
    return Term(np.arange(density.size), density.log_density, gradient, costly)


def explore(
    submodel: str,
    density: StateDensity,
    terms: Term | Sequence[Term],
    starts: Array,
    size: int,
    rng: np.random.Generator,
    rough_starts: bool = True,
) -> Draws:
    """About ``size`` draws from the terms, which are the density or a tilted form of it."""
    population = Population([terms] if isinstance(terms, Term) else terms, starts)
    if not np.isfinite(population.values.sum(axis=0)).any():
        raise SpecificationError(
            f"Sub-model {submodel!r}: its log density is not finite at any of {len(starts)} "
            "starting points. Check its bounds and data, or give it initial values."
        )
    continuous = np.flatnonzero(~density.integer)
    jumping = [continuous] if 0 < len(continuous) <= 10 else []
    # A tilt can make a corner that no step size suits, so its work is capped.
    steps, most_thin = (MAX_STEPS, 16) if rough_starts else (24, 4)
    moves = free_moves(continuous, np.flatnonzero(density.integer), jumping, steps)
    sampler = Sampler(population, moves, rng)
    # Python's overhead is per sweep, so long runs take more chains.
    chains = CHAINS * int(np.clip(size // (128 * CHAINS), 1, 4))
    sampler.warm_up(chains, cull=rough_starts, longest=LONGEST_WINDOW if rough_starts else 64)
    sampler.draw_until(max(size // chains, 64), efficiency=0.25, most_thin=most_thin)
    states = sampler.states
    shared = density.shared(states.reshape(-1, density.size))
    return Draws.from_chains(shared.reshape(*states.shape[:2], -1), states, sampler.divergent)
