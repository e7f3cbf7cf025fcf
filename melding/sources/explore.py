"""Fit any ``StateDensity`` with the population sampler."""

from collections.abc import Sequence

import numpy as np

from melding.arrays import Array
from melding.densities.normals import NormalMixture
from melding.errors import SpecificationError
from melding.kernels import CHAINS, Population, Sampler, Term, free_moves
from melding.kernels.hamiltonian import MAX_STEPS
from melding.kernels.jumps import Leap
from melding.kernels.population import LONGEST_WINDOW, efficiency
from melding.sources.base import Draws, StateDensity

EASY_DRAWS = 8192  # cost no more than the warm-up before them
SUPPLY_DRAWS = 16_384  # with half as many, a supply brings more error than all of stage two
MODAL_DRAWS = 32_768  # for a light mode to hold enough of them
EASY_STEPS, ROUGH_STEPS = 12, 4  # in a trajectory, at most
EASY_DIVERGENT = 0.001
ROUGH_DRAWS = 1000  # a fit of fewer only has to show where the posterior lies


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
    modes: NormalMixture | None = None,
) -> Draws:
    """About ``size`` draws from the terms, which are the density or a tilted form of it.

    ``modes`` has a component at each mode that is known.
    """
    if modes is not None:
        starts, size = np.vstack([starts, modes.sample(len(starts), rng)]), max(size, MODAL_DRAWS)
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
    moves = free_moves(np.arange(density.size), density.bounds, jumping, steps, density.hierarchy)
    if modes is not None:
        moves.append(Leap(continuous, modes))
    sampler = Sampler(population, moves, rng)
    # Python's overhead is per sweep, so long runs take more chains.
    chains = CHAINS * int(np.clip(size // (128 * CHAINS), 1, 4))
    sampler.warm_up(chains, cull=rough_starts, longest=LONGEST_WINDOW if rough_starts else 64)
    sampler.draw_until(max(size // chains, 64), worth=0.25, most_thin=most_thin)
    states = sampler.states
    shared = density.shared(states.reshape(-1, density.size))
    return Draws.from_chains(shared.reshape(*states.shape[:2], -1), states, sampler.divergent)


def explore_if_easy(
    density: StateDensity, starts: Array, size: int, rng: np.random.Generator
) -> tuple[Array, float] | None:
    """At least ``size`` states, shaped (chain, draw, coordinate), and the share that diverged.

    None, after little work, unless short trajectories mix quickly and hardly ever diverge.
    """
    rough = size < ROUGH_DRAWS
    steps = ROUGH_STEPS if rough else EASY_STEPS
    moves = free_moves(np.arange(density.size), density.bounds, [], steps, density.hierarchy)
    sampler = Sampler(Population([density_term(density)], starts), moves, rng)
    chains = CHAINS // (1 + rough)
    sampler.warm_up(chains, branch=True, longest=32 if rough else 64)
    if sampler.walkers > 1:
        least = EASY_DRAWS if rough else SUPPLY_DRAWS
        sampler.draw_until(-(-max(size, least) // chains), worth=0.25, most_thin=2)
        spreads = np.abs(sampler.states - np.median(sampler.states, axis=(0, 1)))
        mixed = min(efficiency(sampler.states), efficiency(spreads)) > 0.15
        if mixed and sampler.divergent <= EASY_DIVERGENT:
            return sampler.states, sampler.divergent
    if not rough:
        return None
    sampler.draw(-(-size // chains))
    heights = density.log_density(sampler.states[:, [0, -1]].reshape(-1, density.size))
    first, last = heights.reshape(-1, 2).T
    level = abs(np.median(last) - np.median(first)) < 1 + density.size**0.5 / 2
    close = np.ptp(np.quantile(last, [0.1, 0.9])) < 4 + 3 * density.size**0.5
    return (sampler.states, sampler.divergent) if level and close else None
