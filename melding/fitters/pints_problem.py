"""A PINTS log posterior as a problem."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import SpecificationError
from .calls import PREDICTION, BatchCall
from .problem import Problem, Values
from .solves import Solver

_GLOBAL_GENERATOR = threading.RLock()


@contextmanager
def seeded_globally(rng: np.random.Generator) -> Iterator[None]:
    """PINTS draws from NumPy's global generator: seed it, and put the user's state back."""
    with _GLOBAL_GENERATOR:
        state = np.random.get_state()  # noqa: NPY002
        np.random.seed(rng.integers(2**32))  # noqa: NPY002
        try:
            yield
        finally:
            np.random.set_state(state)  # noqa: NPY002


class PintsProblem(Problem):
    """A ``pints.LogPosterior``, with one name for each of its parameters, in order."""

    def __init__(
        self, log_posterior: Any, names: Sequence[str], *, failure_means_impossible: bool = False
    ) -> None:
        if not hasattr(log_posterior, "log_prior"):
            raise SpecificationError(
                "Give a pints.LogPosterior(log_likelihood, log_prior), "
                f"not a {type(log_posterior).__name__}."
            )
        self.size = log_posterior.n_parameters()
        self.names = list(names)
        if isinstance(names, str) or not len(set(self.names)) == len(self.names) == self.size:
            raise SpecificationError(
                f"The log posterior has {self.size} parameters, noise included. Give a list of "
                f"that many different names, not {names!r}."
            )
        self.prior = log_posterior.log_prior()
        self.failure_means_impossible = failure_means_impossible
        likelihood = log_posterior.log_likelihood()
        self.solver = Solver(BatchCall(lambda values: likelihood(values["x"]), False, ()))
        try:
            draws = self.draw_prior_values(np.random.default_rng(0), 1000)
        except NotImplementedError as error:
            raise SpecificationError(
                f"Give the prior {type(self.prior).__name__} a sample method: "
                "starting points are drawn from it."
            ) from error
        low, self.centre, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
        self.scale = (high - low) / 2

    def draw_prior_values(self, rng: np.random.Generator, count: int) -> np.ndarray:
        with seeded_globally(rng):
            return np.reshape(self.prior.sample(count), (count, self.size))

    def draw_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return (self.draw_prior_values(rng, count) - self.centre) / self.scale

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        return self.log_prior_at(self.parameters(points))

    def log_prior_at(self, values: Values) -> np.ndarray:
        return np.array([self.prior(row) for row in self._rows(values)], float).reshape(-1)

    def points(self, values: Values) -> np.ndarray:
        return (self._rows(values) - self.centre) / self.scale

    def log_likelihood_at(self, values: Values) -> np.ndarray:
        rows = self._rows(values)
        pieces = self.solver.pieces(len(rows), longest=2000)
        results = self.solver.map([({"x": rows[piece]}, None) for piece in pieces])
        total = np.concatenate([[], *(outputs[PREDICTION] for outputs, _ in results)])
        self.solver.record(np.isnan(total), [error for _, error in results])
        return total

    def parameters(self, points: np.ndarray) -> Values:
        return dict(zip(self.names, (self.centre + self.scale * points).T, strict=True))

    def _rows(self, values: Values) -> np.ndarray:
        return np.column_stack([values[name] for name in self.names])
