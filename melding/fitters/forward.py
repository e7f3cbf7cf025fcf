"""A forward function, its priors, a noise model and the data, as one problem."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import SpecificationError
from .calls import PREDICTION, BatchCall, join, takes_rng
from .noise import Noise, Normal
from .priors import Priors, is_distribution
from .problem import Problem, Values
from .solves import Solver

MOST_PARAMETERS = 2000
_VALUES_AT_ONCE = 2_000_000  # predictions held in memory together
_SEEDED_TOGETHER = 100  # fixed, so that the draws do not depend on the executor


class ForwardProblem(Problem):
    """Infer the inputs of ``forward`` from ``observed``.

    Parameters
    ----------
    forward
        Takes a mapping of parameters and returns an array shaped like ``observed``, or a mapping
        with that array under ``"prediction"`` and any further outputs. A random simulator takes a
        NumPy generator as ``rng`` too.
    prior
        A frozen SciPy distribution for each parameter.
    observed
        The data. NaN marks a missing value.
    noise_sd, noise
        The sd of normal noise (a number, an array, or its prior), or any model from
        :mod:`melding.fitters.noise`. With neither, there is no likelihood and only ABC applies.
    vectorized
        Whether ``forward`` takes and returns arrays with an ensemble on the first axis.
    failure_means_impossible
        Declares that the solver fails only at parameters that cannot be true.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        *,
        prior: Mapping[str, Any],
        observed: ArrayLike,
        noise_sd: Any = None,
        noise: Noise | None = None,
        vectorized: bool = False,
        failure_means_impossible: bool = False,
    ) -> None:
        if not callable(forward):
            raise SpecificationError(f"forward must be a function, not {type(forward).__name__}.")
        if not (isinstance(prior, Mapping) and prior):
            raise SpecificationError("prior must map parameters' names to SciPy distributions.")
        self.observed = _read_observed(observed)
        self.present = ~np.isnan(self.observed)
        self.noise = _read_noise(noise, noise_sd, self.observed[self.present])
        self.random = takes_rng(forward)
        self.has_likelihood = self.noise is not None and not self.random
        self.inputs = list(prior)
        self.known_noise, unknown = _split_settings(self.noise, self.observed.shape)
        if taken := sorted(set(prior) & {*unknown, PREDICTION}):
            raise SpecificationError(f"The name {taken[0]!r} is reserved. Rename that parameter.")
        self.priors = Priors({**prior, **unknown})
        self.size = self.priors.size
        if self.size > MOST_PARAMETERS:
            raise SpecificationError(
                f"There are {self.size:,} parameters, and the fitters take {MOST_PARAMETERS:,}. "
                "Describe the field by fewer basis functions."
            )
        self.failure_means_impossible = failure_means_impossible
        self.call = BatchCall(forward, vectorized, self.observed.shape)
        self.solver = Solver(self.call)

    def draw_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_normal((count, self.size))

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        return -0.5 * np.einsum("ij,ij->i", points, points)

    def parameters(self, points: np.ndarray) -> Values:
        return self.priors.from_normal(points)

    def attempt_log_likelihood(self, points: np.ndarray) -> np.ndarray:
        values = self.parameters(points)
        if (inside := self.priors.inside(values)).all():
            return self.log_likelihood_at(values)
        total = np.full(len(points), -np.inf)
        total[inside] = self.log_likelihood_at({name: v[inside] for name, v in values.items()})
        return total

    def points(self, values: Values) -> np.ndarray:
        return self.priors.to_normal(values)

    def log_prior_at(self, values: Values) -> np.ndarray:
        return self.priors.log_density(values)

    def log_likelihood_at(self, values: Values) -> np.ndarray:
        self.require_likelihood()
        assert self.noise is not None
        count = len(values[self.inputs[0]])
        total = np.empty(count)
        step = max(1, _VALUES_AT_ONCE // self.observed.size)
        for start in range(0, count, step):
            batch = {name: value[start : start + step] for name, value in values.items()}
            outputs, errors = self._solve(batch, None)
            predicted = outputs[PREDICTION]
            with np.errstate(all="ignore"):
                terms = self.noise.log_density(self.observed, predicted, **self._settings(batch))
                part = self.at_data(terms).sum(axis=1)
            part[self._not_finite(predicted)] = np.nan
            self.solver.record(np.isnan(part), errors)
            total[start : start + step] = part
        return total

    def outputs_at(self, values: Values, rng: np.random.Generator | None) -> Values:
        outputs, errors = self._solve(values, rng)
        self.solver.record(self._not_finite(outputs[PREDICTION]), errors)
        return outputs

    def simulate(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One data set for each point, noise included; NaN where the solve failed."""
        values = self.parameters(points)
        outputs, errors = self._solve(values, rng)
        data = outputs[PREDICTION]
        if self.noise is not None:
            if not hasattr(self.noise, "draw"):
                raise SpecificationError(
                    f"ABC simulates data: give {type(self.noise).__name__} a draw method."
                )
            with np.errstate(all="ignore"):
                data = self.noise.draw(rng, data, **self._settings(values))
        failed = self._not_finite(data)
        self.solver.record(failed, errors)
        data[failed] = np.nan
        return data

    def failing(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self.has_likelihood:
            return np.isnan(self.at_data(self.simulate(points, rng))[:, 0])
        return super().failing(points, rng)

    def at_data(self, batch: np.ndarray) -> np.ndarray:
        """Flatten arrays shaped (n, *observed.shape) to the entries that were observed."""
        flat = batch.reshape(len(batch), self.observed.size)
        return flat if self.present.all() else flat[:, self.present.ravel()]

    def beyond_reach(self, points: np.ndarray) -> list[str]:
        # Past 37 sds a normal tail underflows, and a prior's quantile function cannot follow.
        return [
            name
            for name, prior in self.priors.each.items()
            if prior.family not in ("norm", "lognorm")
            and np.abs(points[:, self.priors.columns[name]]).max() > 35
        ]

    def refined(self) -> Self | None:
        if not hasattr(self.call.forward, "refined"):
            return None
        finer = copy.copy(self)
        finer.call = dataclasses.replace(self.call, forward=self.call.forward.refined())
        finer.solver = Solver(finer.call, self.solver.executor)
        return finer

    def _not_finite(self, batch: np.ndarray) -> np.ndarray:
        finite = np.isfinite(self.at_data(batch))
        return np.zeros(len(batch), bool) if finite.all() else ~finite.all(axis=1)

    def _solve(
        self, values: Values, rng: np.random.Generator | None
    ) -> tuple[Values, list[str | None]]:
        count = len(values[self.inputs[0]])
        seeded: list[tuple[slice, Any]]
        if self.random and rng is not None:
            starts = range(0, count, _SEEDED_TOGETHER)
            seeded = [(slice(at, at + _SEEDED_TOGETHER), rng.integers(2**63)) for at in starts]
        else:
            seeded = [(rows, None) for rows in self.solver.pieces(count, longest=50_000)]
        results = self.solver.map(
            [({name: values[name][rows] for name in self.inputs}, seed) for rows, seed in seeded]
        )
        return join([outputs for outputs, _ in results]), [error for _, error in results]

    def _settings(self, values: Values) -> dict[str, np.ndarray]:
        settings = dict(self.known_noise)
        for name, value in values.items():
            if name not in self.inputs:
                padding = (1,) * (self.observed.ndim + 1 - value.ndim)
                settings[name.removeprefix("noise_")] = value.reshape(
                    len(value), *padding, *value.shape[1:]
                )
        return settings


def _read_observed(observed: ArrayLike) -> np.ndarray:
    try:
        data = np.ma.filled(np.ma.array(observed, dtype=float, copy=True), np.nan)
    except (TypeError, ValueError) as error:
        raise SpecificationError(f"observed must be an array of numbers: {error}.") from error
    if np.isinf(data).any() or np.isnan(data).all():
        raise SpecificationError(
            "observed must hold at least one number and no infinity. Mark missing values by NaN."
        )
    return data


def _read_noise(noise: Noise | None, sd: Any, observed: np.ndarray) -> Noise | None:
    if noise is None:
        return None if sd is None else Normal(sd)
    if sd is not None:
        raise SpecificationError("Give noise_sd= or noise=, not both.")
    if isinstance(noise, type) or not isinstance(noise, Noise):
        raise SpecificationError(
            f"noise must be a noise model such as melding.fitters.noise.Poisson(), not {noise!r}."
        )
    if hasattr(noise, "check"):
        noise.check(observed)
    return noise


def _split_settings(noise: Any, shape: tuple[int, ...]) -> tuple[Values, dict[str, Any]]:
    """A noise model's known settings, and the priors of its unknown ones."""
    known, unknown = {}, {}
    for field in dataclasses.fields(noise) if dataclasses.is_dataclass(noise) else ():
        name, setting = f"noise_{field.name}", getattr(noise, field.name)
        if is_distribution(setting):
            unknown[name] = setting
            lowest = Priors({name: setting}).each[name].lower
            valid = bool(np.all(lowest >= 0))
        else:
            lowest = np.array(setting)
            valid = lowest.dtype.kind in "fiu" and bool(np.all((lowest > 0) & np.isfinite(lowest)))
            known[field.name] = lowest.astype(float) if valid else lowest
        if not valid:
            raise SpecificationError(
                f"{name} must be positive: give a number above zero, or a prior on positive "
                "values such as scipy.stats.halfnorm(scale=1)."
            )
        pairs = zip(lowest.shape[::-1], shape[::-1], strict=False)
        if lowest.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in pairs):
            raise SpecificationError(
                f"{name} has shape {lowest.shape}, which does not broadcast to the observations' "
                f"{shape}. Give one value, or one for each observation or column."
            )
    return known, unknown
