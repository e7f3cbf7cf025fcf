"""Find a posterior's modes and their shapes, without gradients from the user."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize

from ..errors import SpecificationError
from .problem import Problem

_NEGLIGIBLE = 12.0  # a mode with this much less log mass than the best is dropped
_MOST_MODES = 12
_MOST_STARTS = 60
_FEWEST_STARTS = 12
_CONFIRMATIONS = 4
_STEP = 0.3  # of a posterior sd: wide enough to see past a solver's rounding


@dataclass(frozen=True)
class Mode:
    """A normal approximation with covariance ``factor @ factor.T``."""

    point: np.ndarray
    factor: np.ndarray
    log_density: float

    @property
    def log_mass(self) -> float:
        return self.log_density + np.linalg.slogdet(self.factor)[1]

    def covers(self, point: np.ndarray) -> bool:
        return bool(np.sum(linalg.solve(self.factor, point - self.point) ** 2) < 4)


def require_a_possible_point(problem: Problem, possible: np.ndarray) -> None:
    if possible.any():
        return
    if problem.solver.failures:
        cause = f"{problem.solver.describe_failures()}. Mend the function or narrow the priors"
    else:
        cause = "the data have zero likelihood. Check the noise model and the priors"
    raise SpecificationError(f"None of {possible.size:,} draws from the prior is usable: {cause}.")


def find_modes(problem: Problem, rng: np.random.Generator) -> list[Mode]:
    """Climb from many prior draws, until the best summit has been reached several times.

    Returns the modes that matter, heaviest first.
    """
    candidates = problem.draw_prior(rng, 500)
    heights = problem.log_density(candidates)
    require_a_possible_point(problem, np.isfinite(heights))
    possible = np.flatnonzero(np.isfinite(heights))
    # The highest draws find narrow peaks; the others find peaks whose foothills are low.
    mixed = np.column_stack([possible[np.argsort(-heights[possible])], possible]).ravel()
    summits: list[tuple[np.ndarray, float]] = []
    for index in list(dict.fromkeys(mixed))[:_MOST_STARTS]:
        summits.append(_climb(problem, candidates[index], np.eye(problem.size), step=1e-5))
        reached = np.array([height for _, height in summits])
        best = reached > reached.max() - 1
        if (best.all() and len(summits) >= _FEWEST_STARTS) or (
            best.sum() >= _CONFIRMATIONS and len(summits) >= 2 * _FEWEST_STARTS
        ):
            break

    modes: list[Mode] = []
    for point, height in sorted(summits, key=lambda summit: -summit[1]):
        # No mode is much wider than the prior, so its height bounds its mass.
        if modes and height < max(mode.log_mass for mode in modes) - _NEGLIGIBLE:
            break
        if len(modes) < _MOST_MODES and not any(mode.covers(point) for mode in modes):
            factor = _shape(problem, point, _axis_scales(problem, point))
            point, height = _climb(problem, point, factor, step=1e-2)
            if not any(mode.covers(point) for mode in modes):
                modes.append(Mode(point, _shape(problem, point, factor), height))
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]


def _climb(
    problem: Problem, start: np.ndarray, basis: np.ndarray, step: float
) -> tuple[np.ndarray, float]:
    """L-BFGS along the columns of ``basis``; each gradient is one batch of differences."""
    size = problem.size
    offsets = step * np.vstack([np.zeros(size), basis.T, -basis.T])
    best_point, best_height = start, -np.inf

    def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best_point, best_height
        point = start + basis @ shift
        heights = problem.log_density(point + offsets)
        if not np.isfinite(heights[0]):
            return -best_height + 1 + abs(best_height), np.zeros(size)  # sends the search back
        if heights[0] > best_height:
            best_point, best_height = point, heights[0]
        heights = np.where(np.isfinite(heights), heights, heights[0])
        return -heights[0], (heights[size + 1 :] - heights[1 : size + 1]) / (2 * step)

    options = {"maxfun": 150 + 2 * size, "maxcor": 30, "ftol": 1e-8, "gtol": 1e-2}
    with np.errstate(all="ignore"):
        optimize.minimize(objective, np.zeros(size), jac=True, method="L-BFGS-B", options=options)
    return best_point, best_height


def _axis_scales(problem: Problem, point: np.ndarray) -> np.ndarray:
    """A diagonal factor: about how far each coordinate moves before the density drops."""
    scales = np.full(problem.size, 0.1)
    for _ in range(6):
        steps = np.diag(_STEP * scales)
        heights = problem.log_density(np.vstack([point, point + steps, point - steps]))
        with np.errstate(invalid="ignore"):
            drops = heights[0] - heights[1:].reshape(2, -1)
        # At a wall, only the open side has something to say.
        drop = np.where(np.isfinite(drops).all(axis=0), drops.mean(axis=0), drops.min(axis=0))
        curvature = np.clip(np.nan_to_num(2 * np.abs(drop) / _STEP**2, nan=1e4), 0.01, 1e4)
        scales = np.minimum(scales / np.sqrt(curvature), 1.0)
    return np.diag(scales)


def _shape(problem: Problem, point: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Improve a covariance factor by second differences along its own columns."""
    rows, columns = np.triu_indices(problem.size)
    for _ in range(2):
        steps = _STEP * factor.T
        single = problem.log_density(np.vstack([point, point + steps, point - steps]))
        hessian = np.zeros((problem.size, problem.size))
        with np.errstate(invalid="ignore"):
            along = single[1:].reshape(2, -1).sum(axis=0)
            for block in np.array_split(np.arange(len(rows)), 1 + len(rows) // 2000):
                i, j = rows[block], columns[block]
                both = steps[i] + steps[j]
                pair = problem.log_density(np.vstack([point + both, point - both]))
                second = along[i] + along[j] - pair.reshape(2, -1).sum(axis=0) - 2 * single[0]
                hessian[i, j] = np.where(np.isfinite(second), second / (2 * _STEP**2), i == j)
        curvatures, axes = np.linalg.eigh(hessian, UPLO="U")
        factor = factor @ axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-3))
        axes, spreads, _ = np.linalg.svd(factor)
        factor = axes * np.clip(spreads, 1e-7 * spreads[0], 1.5)
    return factor


def starts_at(
    problem: Problem, rng: np.random.Generator, modes: list[Mode], count: int
) -> np.ndarray:
    """Starting points scattered about the modes, every mode that holds 1% of the mass in turn."""
    heavy = [mode for mode in modes if mode.log_mass > modes[0].log_mass + np.log(0.01)]
    homes = [heavy[index % len(heavy)] for index in range(count)]
    centres = np.array([mode.point for mode in homes])
    floors = np.array([mode.log_density for mode in homes]) - 2 * problem.size - 5
    offsets = np.array([mode.factor @ rng.standard_normal(problem.size) for mode in homes])
    for _ in range(8):
        stray = problem.log_density(centres + offsets) < floors
        if not stray.any():
            break
        offsets[stray] /= 2
    offsets[stray] = 0
    return centres + offsets
