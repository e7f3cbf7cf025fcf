"""Call a user's forward function on a batch, whichever way it was written."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import SpecificationError
from .problem import Values

PREDICTION = "prediction"


def takes_rng(forward: Callable[..., Any]) -> bool:
    return "rng" in inspect.signature(forward).parameters


def join(parts: list[Values]) -> Values:
    """Concatenate batches. A batch that failed has only a prediction; NaN stands for the rest."""
    if len(parts) == 1:
        return parts[0]
    shapes = {name: value.shape[1:] for part in parts for name, value in part.items()}
    joined = {}
    for name, shape in shapes.items():
        if any(name in part and part[name].shape[1:] != shape for part in parts):
            raise SpecificationError(
                f"The output {name!r} changes shape from one solve to the next. Give it one shape."
            )
        joined[name] = np.concatenate(
            [
                part[name] if name in part else np.full((len(part[PREDICTION]), *shape), np.nan)
                for part in parts
            ]
        )
    return joined


@dataclass(frozen=True)
class BatchCall:
    """Maps parameters shaped (n, ...) to outputs shaped (n, ...) and the first error raised."""

    forward: Callable[..., Any]
    vectorized: bool
    shape: tuple[int, ...]

    def __call__(self, values: Values, seed: int | None) -> tuple[Values, str | None]:
        options = {} if seed is None else {"rng": np.random.default_rng(seed)}
        count = len(next(iter(values.values())))
        errors: list[str] = []
        with np.errstate(all="ignore"):
            if self.vectorized:
                parts = self._together(values, count, options, errors)
            else:
                parts = [self._alone(values, row, options, errors) for row in range(count)]
        return join(parts), next(iter(errors), None)

    def _alone(self, values: Values, row: int, options: dict, errors: list[str]) -> Values:
        try:
            result = self.forward({name: v[row].copy() for name, v in values.items()}, **options)
        except Exception as error:
            return self._failed(error, errors)
        return {name: value[None] for name, value in self._read(result, ()).items()}

    def _together(
        self, values: Values, count: int, options: dict, errors: list[str]
    ) -> list[Values]:
        try:
            result = self.forward({name: v.copy() for name, v in values.items()}, **options)
        except Exception as error:
            if count == 1:
                return [self._failed(error, errors)]
            # Bisect, so that one bad member does not take the others with it.
            half = count // 2
            first = {name: value[:half] for name, value in values.items()}
            second = {name: value[half:] for name, value in values.items()}
            return self._together(first, half, options, errors) + self._together(
                second, count - half, options, errors
            )
        return [self._read(result, (count,))]

    def _failed(self, error: Exception, errors: list[str]) -> Values:
        if isinstance(error, SpecificationError):
            raise error
        errors.append(f"{type(error).__name__}: {error}")
        return {PREDICTION: np.full((1, *self.shape), np.nan)}

    def _read(self, result: Any, members: tuple[int, ...]) -> Values:
        named = result if isinstance(result, Mapping) else {PREDICTION: result}
        if PREDICTION not in named:
            raise SpecificationError(
                f"The forward function returned a mapping of {list(named)}. Put the array to "
                f"compare with the observations under {PREDICTION!r}."
            )
        # Copied, because a solver may return the same buffer every time.
        outputs = {name: np.array(value, float) for name, value in named.items()}
        prediction, expected = outputs[PREDICTION], (*members, *self.shape)
        if prediction.shape != expected:
            if prediction.shape != () or np.isfinite(prediction):
                raise SpecificationError(
                    f"The forward function returned shape {prediction.shape}, but the "
                    f"observations need {expected}. Return one value for each observation"
                    + (", with the ensemble on the first axis." if members else ".")
                )
            outputs[PREDICTION] = np.full(expected, np.nan)  # a bare NaN or None means failure
        for name, value in outputs.items():
            if value.shape[: len(members)] != members:
                raise SpecificationError(
                    f"The output {name!r} has shape {value.shape}. A vectorised function must "
                    f"put the ensemble of {members[0]} on the first axis."
                )
        return outputs
