"""Run a fitter on a problem, and check what comes back."""

from __future__ import annotations

from concurrent.futures import Executor
from numbers import Integral

import numpy as np
import xarray as xr

from ..convergence import LEAST_ESS, MAX_R_HAT, SHARED_ESS, r_hat
from ..errors import SpecificationError, UnreliableResult
from .chains import effective_sizes
from .failures import require_harmless_failures
from .metropolis import AdaptiveMetropolis
from .problem import Fitter, Problem, Sample, Values, require_fitter

_MOST_REFINEMENTS = 5
_SOLVER_ERROR = 0.05  # in the log likelihood, between draws


def fit(
    problem: Problem,
    fitter: Fitter | None = None,
    *,
    effective_draws: int = SHARED_ESS,
    outputs: bool = False,
    executor: Executor | None = None,
    random_seed: int | np.random.Generator | None = None,
) -> xr.DataTree:
    """Fit a problem on its own, by default with :class:`AdaptiveMetropolis`.

    With ``outputs``, the posterior also holds the prediction and any named outputs. Its attributes
    give ``fitter``, ``solves``, ``failed_solves`` and, for Kalman and ABC fits, ``approximate``.
    """
    fitter = AdaptiveMetropolis() if fitter is None else fitter
    require_fitter(fitter)
    if not isinstance(problem, Problem):
        raise SpecificationError("problem must be a ForwardProblem or a PintsProblem.")
    if not (isinstance(effective_draws, Integral) and 200 <= effective_draws <= 1_000_000):
        raise SpecificationError(
            f"effective_draws must be a whole number from 200 to a million: {effective_draws!r}."
        )
    rng = np.random.default_rng(random_seed)
    problem = problem.through(executor)
    for _ in range(_MOST_REFINEMENTS):
        sample = _checked(fitter.fit(problem, rng, effective_draws), fitter, problem)
        points = sample.points.reshape(-1, problem.size)
        if (finer := _finer_if_needed(problem, rng, points)) is None:
            break
        problem = finer
    parameters = problem.parameters(points)
    values = {**(_outputs(problem, rng, points) if outputs else {}), **parameters}
    tree = _as_tree(values, sample, problem, fitter)
    try:
        if finer is not None:
            raise UnreliableResult(
                "The solver's error still changes the likelihood at a much tighter tolerance. "
                "The system may be chaotic: fit a shorter stretch of time."
            )
        if beyond := problem.beyond_reach(points):
            raise UnreliableResult(
                f"The data put {beyond[0]!r} far beyond the reach of its prior. Check its units, "
                "or widen the prior."
            )
        require_harmless_failures(problem, rng, points)
        if not sample.independent:
            _require_convergence(sample, parameters, type(fitter).__name__)
    except UnreliableResult as error:
        error.fit = tree
        raise
    return tree


def _checked(sample: Sample, fitter: Fitter, problem: Problem) -> Sample:
    if not (
        isinstance(sample, Sample)
        and np.shape(sample.points)[2:] == (problem.size,)
        and np.isfinite(sample.points).all()
    ):
        raise SpecificationError(
            f"{type(fitter).__name__}.fit must return a melding.fitters.Sample of finite points "
            f"shaped (chain, draw, {problem.size})."
        )
    return sample


def _finer_if_needed(
    problem: Problem, rng: np.random.Generator, points: np.ndarray
) -> Problem | None:
    """The problem with a tighter solver, if that changes the likelihood among ``points``."""
    if not problem.has_likelihood or (finer := problem.refined()) is None:
        return None
    some = rng.choice(points, 30)
    errors = finer.log_likelihood(some) - problem.attempt_log_likelihood(some)
    errors = errors[np.isfinite(errors)]
    return None if errors.size and errors.std() < _SOLVER_ERROR else finer


def require_accurate_solver(problem: Problem, rng: np.random.Generator, points: np.ndarray) -> None:
    if _finer_if_needed(problem, rng, points) is not None:
        raise UnreliableResult(
            "The solver's error changes the likelihood where the posterior lies. Give it an rtol "
            "a hundred times smaller."
        )


def _outputs(problem: Problem, rng: np.random.Generator, points: np.ndarray) -> Values:
    """Solve once for each run of repeated draws."""
    fresh = np.r_[True, np.any(points[1:] != points[:-1], axis=1)]
    solved = problem.outputs(points[fresh], rng)
    return {name: value[np.cumsum(fresh) - 1] for name, value in solved.items()}


def _as_tree(values: Values, sample: Sample, problem: Problem, fitter: Fitter) -> xr.DataTree:
    chains, draws = sample.points.shape[:2]
    variables = {
        name: (
            ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(value.ndim - 1))],
            value.reshape(chains, draws, *value.shape[1:]),
        )
        for name, value in values.items()
    }
    attributes = {
        "fitter": type(fitter).__name__,
        "solves": problem.solver.solves,
        "failed_solves": problem.solver.failures,
        **({"approximate": sample.approximate} if sample.approximate else {}),
        **({"independent": 1} if sample.independent else {}),
        **sample.statistics,
    }
    coords = {"chain": np.arange(chains), "draw": np.arange(draws)}
    return xr.DataTree(
        children={"posterior": xr.DataTree(xr.Dataset(variables, coords, attributes))}
    )


def _require_convergence(sample: Sample, parameters: Values, fitter: str) -> None:
    names = [name for name, value in parameters.items() for _ in range(value[0].size)]
    sizes, r_hats = effective_sizes(sample.points), r_hat(sample.points)
    if sizes.min() < LEAST_ESS or r_hats.max() > MAX_R_HAT:
        worst = np.argmax(r_hats) if r_hats.max() > MAX_R_HAT else np.argmin(sizes)
        raise UnreliableResult(
            f"{fitter} did not converge: {names[worst]!r} has R-hat {r_hats[worst]:.2f} and "
            f"{sizes[worst]:.0f} effective draws. Let it run longer, or try another fitter: the "
            "default and SMC() can cross between modes."
        )
