"""Metropolis-Hastings fitters. Many chains advance together, so each step is one batch."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ..errors import UnreliableResult
from .chains import effective_sizes, run_until
from .kalman import IterativeEnKF
from .mixture import Mixture
from .moves import MixtureMove, Move, RandomWalkMove, Walkers
from .problem import Fitter, Problem, Sample, require_count, require_fitter
from .smc import survey
from .starts import find_modes, starts_at

_WALKERS = 32
_CHAINS = 4
_FIRST_LOOK = 200  # steps
_MOST_TEMPERED = 20  # parameters


@dataclass(frozen=True)
class AdaptiveMetropolis:
    """The default: optimised starts, then proposals from a mixture fitted to the posterior.

    It needs no gradients, and its chains jump between the modes that the search finds. If they
    are slow to mix, it learns the shape from a population tempered from the prior.
    """

    max_solves: int = 3_000_000

    def __post_init__(self) -> None:
        require_count(self, "max_solves", 10_000, 10**10)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        modes = find_modes(problem, rng)
        starts = starts_at(problem, rng, modes, _WALKERS)
        shape = Mixture.at_modes(modes)
        move: Move = MixtureMove(shape, shape)
        walkers, move, settled = _warm_up(problem, rng, starts, move, _FIRST_LOOK)
        if settled:
            quick = min(self.max_solves, 30 * effective_draws)
            sample = _draw(problem, rng, walkers, move, effective_draws, quick)
            points = sample.points.reshape(-1, problem.size)
            near_modes = np.quantile(shape.reach(points), 0.99) < 8 * (problem.size + 4)
            if near_modes and effective_sizes(sample.points).min() > 0.7 * effective_draws:
                return sample
        starts = walkers.points
        if problem.size <= _MOST_TEMPERED:
            # Walkers only creep along a curved ridge. Tempering closes in on all of it.
            particles, scout = survey(problem, rng)
            if problem.log_density(particles).max() > walkers.log_density.max() - 3 - problem.size:
                starts = np.vstack([starts[::4], rng.permutation(particles)])[:_WALKERS]
                move = MixtureMove(scout, Mixture.blend([scout, shape], [0.9, 0.1]), reserve=0.5)
        return _sample(problem, rng, starts, move, effective_draws, self.max_solves)


@dataclass(frozen=True)
class RandomWalk:
    """Random-walk Metropolis from optimised starts, with a covariance learnt in warm-up.

    It cannot cross between modes. If there are several, the chains disagree and the fit is refused.
    """

    max_solves: int = 3_000_000

    def __post_init__(self) -> None:
        require_count(self, "max_solves", 10_000, 10**10)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        modes = find_modes(problem, rng)
        starts = starts_at(problem, rng, modes, _WALKERS)
        move = RandomWalkMove(Mixture.at_modes(modes[:1]), 2.38 / np.sqrt(problem.size))
        return _sample(problem, rng, starts, move, effective_draws, self.max_solves)


@dataclass(frozen=True)
class ExactCorrection:
    """Make an approximate fit exact, by MCMC that starts from it and proposes from its shape."""

    start: Fitter = field(default_factory=IterativeEnKF)
    max_solves: int = 10_000_000

    def __post_init__(self) -> None:
        require_count(self, "max_solves", 10_000, 10**10)
        require_fitter(self.start)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        ensemble = self.start.fit(problem, rng, 1).points.reshape(-1, problem.size)
        candidates = rng.permutation(ensemble)[: 4 * _WALKERS]
        density = problem.log_density(candidates)
        starts = candidates[np.isfinite(density) & (density >= np.sort(density)[-2 * _WALKERS])]
        if not len(starts):
            raise UnreliableResult(
                "No member of the approximate fit is possible under the exact model. "
                "Use the default fitter."
            )
        starts = np.resize(starts, (_WALKERS, problem.size))
        move = MixtureMove(Mixture.around(ensemble))
        return _sample(problem, rng, starts, move, effective_draws, self.max_solves)


def _sample(
    problem: Problem,
    rng: np.random.Generator,
    starts: np.ndarray,
    move: Move,
    effective_draws: int,
    solves: int,
) -> Sample:
    walkers, move, _ = _warm_up(problem, rng, starts, move, min(solves // (3 * _WALKERS), 15_000))
    return _draw(problem, rng, walkers, move, effective_draws, solves * 2 // 3)


def _warm_up(
    problem: Problem, rng: np.random.Generator, starts: np.ndarray, move: Move, steps_left: int
) -> tuple[Walkers, Move, bool]:
    """Learn the move in windows of growing length, until the walkers mix or the steps run out."""
    walkers = Walkers(starts, problem.log_density(starts))
    window, learnt = 24, False
    while window <= steps_left:
        visited = []
        for index in range(window):
            walkers, move = move.advance(problem.log_density, rng, walkers)
            if index % (1 + window // 400) == 0:
                visited.append(walkers)
        chains, heights = (np.stack(part, axis=1) for part in zip(*visited, strict=True))
        sizes = effective_sizes(chains)
        # Every walker has forgotten its start many times over.
        if learnt and sizes.min() > 10 * _WALKERS:
            return walkers, move, True
        seen = Walkers(chains.reshape(-1, problem.size), heights.ravel())
        move, learnt = move.learnt(rng, seen, max(np.median(sizes), _WALKERS)), True
        steps_left -= window
        window = window * 3 // 2
    return walkers, move, False


def _draw(
    problem: Problem,
    rng: np.random.Generator,
    walkers: Walkers,
    move: Move,
    effective_draws: int,
    solves: int,
) -> Sample:
    def step() -> np.ndarray:
        nonlocal walkers
        walkers, _ = move.advance(problem.log_density, rng, walkers)
        return walkers.points

    first_steps = max(40, effective_draws // _WALKERS)
    chains = run_until(step, effective_draws, first_steps, solves // _WALKERS)
    # Laid end to end, walkers that disagree could pass for one well-mixed chain.
    mixed = effective_sizes(chains).min() >= min(effective_draws, 10 * _WALKERS)
    return Sample(chains.reshape(_CHAINS, -1, problem.size) if mixed else chains)
