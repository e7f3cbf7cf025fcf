"""Sequential Monte Carlo: temper a population from the prior to the posterior.

PyMC's SMC evaluates one particle at a time, so it can use neither a vectorised simulator nor an
executor.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..arrays import normalised, resample
from ..errors import UnreliableResult
from .mixture import Mixture
from .moves import LogDensity, MixtureMove, Walkers
from .problem import Problem, Sample, require_count
from .starts import require_a_possible_point
from .tempering import temperature_step

_RUNS = 4
_MOST_STAGES = 300
_MOST_SWEEPS = 200


@dataclass(frozen=True)
class SMC:
    """Four independent populations of ``particles`` each. Suits posteriors with many modes.

    The populations are the fit's chains, so R-hat shows whether they agree.
    """

    particles: int | None = None

    def __post_init__(self) -> None:
        require_count(self, "particles", 100, 1_000_000)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        count = self.particles or max(600, 30 * problem.size, effective_draws // (_RUNS - 1))
        runs = [temper(problem, rng, count) for _ in range(_RUNS)]
        log_evidence = np.logaddexp.reduce([run[1] for run in runs]) - np.log(_RUNS)
        points = np.stack([run[0] for run in runs])
        return Sample(points, statistics={"log_evidence": float(log_evidence)})


def survey(problem: Problem, rng: np.random.Generator) -> tuple[np.ndarray, Mixture]:
    """Rough posterior draws, and a mixture that reaches well into the posterior's tails.

    It tempers to a flattened posterior, whose bulk covers those tails.
    """
    flatten, count = problem.size / (problem.size + 3), max(1600, 100 * problem.size)
    points = temper(problem, rng, count, flatten)[0]
    tiles = int(np.clip(count / (problem.size + 3) ** 2, 1, 64))
    chosen = resample(normalised((1 - flatten) * problem.log_density(points)), 200, rng)
    return points[chosen], Mixture.tiling(points, tiles).refit(points, count)


def temper(
    problem: Problem, rng: np.random.Generator, count: int, flatten: float = 1.0
) -> tuple[np.ndarray, float]:
    """Particles from the posterior to the power ``flatten``, and the log evidence if that is 1."""
    points = problem.draw_prior(rng, count)
    wider = points / np.sqrt(flatten)
    points = np.where(np.isfinite(problem.log_prior(wider))[:, None], wider, points)
    likelihood = problem.log_likelihood(points)
    require_a_possible_point(problem, np.isfinite(likelihood))
    moves = [MixtureMove(Mixture.around(points))] * 2
    power = log_evidence = 0.0
    for _ in range(_MOST_STAGES):
        rise = temperature_step(flatten * likelihood, 1 - power)
        power = 1.0 if rise == 1 - power else power + rise
        log_evidence += np.logaddexp.reduce(rise * likelihood) - np.log(count)
        chosen = resample(normalised(rise * flatten * likelihood), count, rng)
        points = points[chosen]

        def target(points: np.ndarray, power: float = power) -> np.ndarray:
            return flatten * problem.log_density(points, power)

        density = flatten * (problem.log_prior(points) + power * likelihood[chosen])
        # A move learnt from the particles that it moves would empty the tails, so each half of
        # the population learns from the other.
        halves = [Walkers(points[rows], density[rows]) for rows in np.array_split(range(count), 2)]
        worth = len(np.unique(chosen)) / 2
        moves = [
            move.learnt(rng, half, worth) for move, half in zip(moves, halves[::-1], strict=True)
        ]
        for side in (0, 1):
            halves[side], moves[side] = _decorrelate(
                target, rng, halves[side], moves[side], 0.1 if power == 1 else 0.3
            )
        walkers = Walkers(*(np.concatenate(part) for part in zip(*halves, strict=True)))
        points = walkers.points
        if power == 1:
            return points, log_evidence
        # At a tiny power, the subtraction would lose every digit of the likelihood.
        if power < 1e-8:
            likelihood = problem.log_likelihood(points)
        else:
            likelihood = (walkers.log_density / flatten - problem.log_prior(points)) / power
    raise UnreliableResult(
        f"SMC reached only the power {power:.2g} of the likelihood in {_MOST_STAGES} stages. "
        "Narrow the priors, or use the default fitter."
    )


def _decorrelate(
    target: LogDensity,
    rng: np.random.Generator,
    walkers: Walkers,
    move: MixtureMove,
    correlation: float,
) -> tuple[Walkers, MixtureMove]:
    """Move until no coordinate is correlated much with where it began."""
    origin = walkers.points - walkers.points.mean(axis=0)
    limit = correlation + 2 / np.sqrt(len(origin))
    for _ in range(_MOST_SWEEPS):
        walkers, move = move.advance(target, rng, walkers)
        now = walkers.points - walkers.points.mean(axis=0)
        if np.all((origin * now).mean(axis=0) < limit * origin.std(axis=0) * now.std(axis=0)):
            break
    return walkers, move
