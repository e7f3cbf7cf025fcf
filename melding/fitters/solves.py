"""Run a simulator over a batch, through an executor, and count the solves that fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import cloudpickle
import numpy as np

_unpack = lru_cache(maxsize=8)(cloudpickle.loads)


@dataclass
class _Portable:
    """Lets a lambda or closure reach another process, which unpacks (and compiles) it once."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @cached_property
    def _packed(self) -> bytes:
        return cloudpickle.dumps(self.function)

    def __reduce__(self) -> tuple:
        return _arrive, (self._packed,)


def _arrive(packed: bytes) -> _Portable:
    return _Portable(_unpack(packed))


class Solver:
    """Calls ``function`` on pieces of a batch, and keeps the tally of one run."""

    def __init__(self, function: Callable[..., Any], executor: Executor | None = None) -> None:
        self.function = function
        self.executor = executor
        self.solves = 0
        self.failures = 0
        self.first_error: str | None = None
        self._portable = _Portable(function)

    def __reduce__(self) -> tuple:
        # An executor cannot travel; inside a worker the solves run where they are.
        return Solver, (self.function,)

    def pieces(self, count: int, longest: int) -> list[slice]:
        """Cut a batch so that every worker has something to do."""
        workers = 1 if self.executor is None else getattr(self.executor, "_max_workers", 32)
        length = max(1, min(-(-count // workers), longest))
        return [slice(start, start + length) for start in range(0, count, length)]

    def map(self, jobs: Sequence[tuple]) -> list:
        if self.executor is None:
            return [self.function(*job) for job in jobs]
        futures = [self.executor.submit(self._portable, *job) for job in jobs]
        return [future.result() for future in futures]

    def record(self, failed: np.ndarray, errors: Sequence[str | None]) -> None:
        self.solves += failed.size
        self.failures += int(np.count_nonzero(failed))
        self.first_error = self.first_error or next(filter(None, errors), None)

    def describe_failures(self) -> str:
        cause = self.first_error or "NaN, infinity or a value that the noise model does not allow"
        return f"{self.failures:,} of {self.solves:,} solves failed (first cause: {cause})"
