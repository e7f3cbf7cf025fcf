"""Stage one with plates: one fit serves all of a plate's members."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from melding.arrays import Array
from melding.graph import Graph
from melding.plates.members import IndependentPlate, Member
from melding.pooling.rule import Key
from melding.sources.base import Draws, Marginal
from melding.staged.estimates import Estimators
from melding.staged.stage_one import CHAINS, MOST_VALUES, StageOne
from melding.staged.tasks import Runner, Task

# The worst of many members would otherwise have the whole plate refitted without end.
MOST_MEMBER_DRAWS = 48_000


class PlatedStageOne(StageOne):
    def __init__(self, *arguments: Any) -> None:
        self._wanted: dict[Key, int] = {}
        self._serial: Counter[tuple[str, bool]] = Counter()
        self._averaged: dict[Key, Any] = {}
        super().__init__(*arguments)

    def _fresh(self, key: Key, size: int) -> Task:
        self._wanted[key] = size
        return super()._fresh(key, size)

    def _most(self, key: Key) -> int:
        source, most = self._source(key), super()._most(key)
        if not isinstance(source, Member):
            return most
        return min(MOST_MEMBER_DRAWS if key.posterior else most, MOST_VALUES // source.whole.width)

    def _run(self, tasks: dict[Key, Task], add: bool = False) -> None:
        groups: dict[tuple[IndependentPlate, bool], list[Key]] = {}
        others = {}
        for key, task in tasks.items():
            if isinstance(task.source, Member):
                groups.setdefault((task.source.whole, key.posterior), []).append(key)
            else:
                others[key] = task
        wholes = [self._whole_task(*group, keys) for group, keys in groups.items()]
        results = self.runner.run([*wholes, *others.values()])
        for ((plate, posterior), keys), draws in zip(groups.items(), results, strict=False):
            self._share_out(plate, plate.split(draws, posterior), keys, add)
        for key, draws in zip(others, results[len(wholes) :], strict=True):
            self._store(key, draws, add)

    def _whole_task(self, plate: IndependentPlate, posterior: bool, keys: list[Key]) -> Task:
        source, size = plate.source, max(self._wanted[key] for key in keys)
        self._serial[source.name, posterior] += 1
        inputs = "plate", posterior, size, self._serial[source.name, posterior]
        if not posterior:
            work = partial(source.sample_prior, range(len(source.support)), size)
            return Task(source, f"Drawing {source.name}'s prior", inputs, work)
        # A refit for one member is not to undo the caution that another needed.
        caution = max(self._caution[self.key(m.name)] for m in self._present(plate))
        work = partial(source.sample, size // CHAINS, CHAINS, caution=caution)
        return Task(source, f"Fitting {source.name}", (*inputs, caution), work)

    def _present(self, plate: IndependentPlate) -> list[Member]:
        return [member for member in plate.members if self.graph.sources[member.name] is member]

    def _share_out(
        self, plate: IndependentPlate, parts: list[Draws], keys: list[Key], add: bool
    ) -> None:
        for member in self._present(plate):
            part, fit = parts[member.number], self.key(member.name)
            for key in (key for key in keys if key.submodel == member.name):
                self._store(key, replace(part, shared=part.shared[:, self._local(key)]), add)
            # The draws are paid for, so the members that did not ask take them too.
            spare = keys[0].posterior and fit not in keys and not self.is_given(fit)
            if spare and len(self.draws[fit]) + len(part) <= self._most(fit):
                self._store(fit, part, add=True)

    def serves(self, key: Key, region: Array) -> bool:
        if key in self._averaged:
            return bool(self._averaged[key].serves(region[:, key.columns]))
        return super().serves(key, region)

    def marginals(
        self, keys: Iterable[Key], region: Array, rough: bool = False
    ) -> dict[Key, Marginal]:
        keys, found = list(keys), {}
        for key in keys:
            source, local = self._source(key), self._local(key)
            if key.posterior or source.common is None or not source.common.averages(local):
                continue
            if key not in self._averaged or not self.serves(key, region):
                rng = self.runner.rng("average", key.submodel, region[:9])
                self._averaged[key] = source.common.average(region[:, key.columns], rng)
            found[key] = self._averaged[key].marginal
        found |= super().marginals([key for key in keys if key not in found], region, rough)
        return {key: found[key] for key in keys}


def stage_one_for(
    graph: Graph, runner: Runner, estimators: Estimators, brief: Collection[str]
) -> StageOne:
    plated = any(source.plate for source in graph.sources.values())
    return (PlatedStageOne if plated else StageOne)(graph, runner, estimators, brief)
