"""How well each member of an ensemble fits, and whether the ensemble can be trusted."""

from __future__ import annotations

import numpy as np

from ..errors import SpecificationError, UnreliableResult
from .calls import PREDICTION
from .forward import ForwardProblem
from .noise import LogNormal, Normal
from .problem import Problem
from .starts import require_a_possible_point

DOUBTFUL_EXCESS, _LARGEST_EXCESS = 2.5, 8.0
_REMEMBERED = 10_000_000  # values, from the first steps on


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


class Misfit:
    """Residuals are data minus prediction, in noise sds. A *depth* is -2 log density."""

    def __init__(self, problem: Problem, method: str) -> None:
        if not (
            isinstance(problem, ForwardProblem)
            and type(problem.noise) in (Normal, LogNormal)
            and "sd" in problem.known_noise
            and not problem.random
        ):
            raise SpecificationError(
                f"{method} needs a deterministic forward function with normal or lognormal noise "
                "of known sd. Give noise_sd a number, or use the default fitter."
            )
        self.problem, self.method = problem, method
        self._seen: list[tuple[np.ndarray, np.ndarray]] = []

    def evaluate(
        self, ensemble: np.ndarray, rng: np.random.Generator, power: float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ensemble, with strays replaced by copies of other members, and its residuals.

        A member lost where the model is flat, as at a prior's bound, is never pulled back, and
        would come to dominate the covariance. ``power`` is the share of the data assimilated.
        """
        residuals = self._residuals(ensemble, rng)
        misfits = _squares(residuals)
        if len(self._seen) * (some := ensemble[:4000]).size < _REMEMBERED:
            self._seen.append((some, misfits[:4000] + _squares(some)))
        if not (solved := np.isfinite(misfits)).all():
            self._impute(ensemble, residuals, solved)
            misfits = _squares(residuals)
        low, typical = np.sort(misfits)[[len(misfits) // 100, len(misfits) // 2]]
        # For a normal ensemble, either limit is beyond five sds.
        stray = power * (misfits - typical) > max(60 * power * (typical - low), 40)
        if not stray.any():
            return ensemble, residuals
        rows = np.arange(len(stray))
        rows[stray] = rng.choice(rows[~stray], stray.sum())
        return ensemble[rows], residuals[rows]

    def _residuals(self, ensemble: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        problem = self.problem
        predicted, observed = problem.outputs(ensemble, rng)[PREDICTION], problem.observed
        with np.errstate(all="ignore"):
            if isinstance(problem.noise, LogNormal):
                problem.solver.failures += int((problem.at_data(predicted) <= 0).any(axis=1).sum())
                predicted, observed = np.log(predicted), np.log(observed)
            residuals = np.subtract(observed, predicted, out=predicted)
            residuals /= problem.known_noise["sd"]
        return problem.at_data(residuals)

    def _impute(self, ensemble: np.ndarray, residuals: np.ndarray, solved: np.ndarray) -> None:
        require_a_possible_point(self.problem, solved)
        if solved.sum() < max(0.25 * len(solved), 2 * self.problem.size):
            raise UnreliableResult(
                f"{self.method} lost most of its ensemble: "
                f"{self.problem.solver.describe_failures()}. Mend the solver or narrow the priors."
            )
        # Dropping failed members would truncate the prior, even far from the posterior. They
        # take the prediction of a linear fit to the others instead.
        design = np.column_stack([np.ones(len(ensemble)), ensemble - ensemble.mean(axis=0)])
        slopes = np.linalg.lstsq(design[solved], residuals[solved])[0]
        residuals[~solved] = design[~solved] @ slopes

    def judge(self, ensemble: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
        """A final ensemble's typical depth, and its *excess*: how far that is below the best few.

        A normal posterior's depths are a constant plus chi-squared, which gives an excess under 2.
        """
        some = ensemble[:100]
        depths = _squares(self._residuals(some, rng)) + _squares(some)
        depths = np.sort(depths[np.isfinite(depths)])
        if len(depths) < 10:
            return -np.inf, 0.0  # the check of failed solves will have more to say
        typical = depths[len(depths) // 2]
        return typical, (typical - depths[2]) / (np.sqrt(2 * self.problem.size) + 1)

    def require_a_fit(self, ensemble: np.ndarray, typical: float, excess: float) -> None:
        low, middle, high = np.sort(ensemble[:100], axis=0)[[16, 50, 84]]
        rivals = np.concatenate(
            [points.compress(depths < typical + 6, axis=0) for points, depths in self._seen]
        )
        if excess > _LARGEST_EXCESS:
            cause = "most members fit the data far worse than the best few"
        elif np.any(np.abs(rivals - middle) > 6 * (high - low)):
            cause = "it passed by parameters, far from where it ended, that fit just as well"
        else:
            return
        raise UnreliableResult(
            f"{self.method} did not find the posterior: {cause}. The model is too far from "
            "linear, or has several modes. Use the default fitter."
        )
