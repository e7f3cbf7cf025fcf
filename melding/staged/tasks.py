"""Run seeded pieces of work: here or on an executor, and once only."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from functools import partial

import cloudpickle
import numpy as np
from threadpoolctl import threadpool_limits

from melding import progress
from melding.sources.base import Draws, Source
from melding.staged.cache import Cache


@dataclass(frozen=True)
class Task:
    source: Source
    description: str
    inputs: tuple[object, ...]  # with the source and the seed, they determine the result
    work: Callable[[np.random.Generator], Draws]


def digest(*parts: object) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return hasher.hexdigest()


class Runner:
    def __init__(
        self,
        seed: int,
        executor: Executor | None = None,
        cache: Cache | None = None,
        memory: dict[str, Draws] | None = None,
    ) -> None:
        self.seed, self.executor, self.cache = seed, executor, cache
        self.memory = {} if memory is None else memory

    def rng(self, *purpose: object) -> np.random.Generator:
        """A stream that depends on its purpose alone, not on the order in which work is done."""
        return np.random.default_rng(int(digest(self.seed, *purpose), 16))

    def run(self, tasks: Sequence[Task]) -> list[Draws]:
        names = [digest(self.seed, task.source.name, *task.inputs) for task in tasks]
        pending = {}
        for name, task in zip(names, tasks, strict=True):
            if name not in self.memory and self.cache:
                stored = self.cache.load(task.source, name)
                self.memory.update({name: stored} if stored else {})
            if name not in self.memory:
                pending[name] = task
        works = {name: partial(task.work, self.rng(name)) for name, task in pending.items()}
        if self.executor is None:
            for name, task in pending.items():
                progress.step(task.description)
                self._finish(name, task, works[name]())
        elif pending:
            progress.step(f"Running {len(pending)} fits")
            for name, draws in self.finishing(works):
                self._finish(name, pending[name], draws)
        return [self.memory[name] for name in names]

    def finishing[K, T](self, works: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, T]]:
        """Each piece's result, as soon as it is ready. Nothing is remembered."""
        if self.executor is None:
            yield from ((key, work()) for key, work in works.items())
            return
        futures = {}
        try:
            for key, work in works.items():
                futures[self.executor.submit(_run_pickled, cloudpickle.dumps(work))] = key
            for done, future in enumerate(as_completed(futures), 1):
                yield futures[future], cloudpickle.loads(future.result())
                progress.mover()(done / len(futures))
        finally:
            for future in futures:
                future.cancel()

    def _finish(self, name: str, task: Task, draws: Draws) -> None:
        self.memory[name] = draws
        if self.cache:
            self.cache.save(task.source, name, draws)


def _run_pickled(work: bytes) -> bytes:
    # As in the caller, so that the same seed gives the same draws.
    with threadpool_limits(1):
        return cloudpickle.dumps(cloudpickle.loads(work)())
