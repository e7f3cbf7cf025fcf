"""Each sub-model's own draws, and the densities estimated from them. Every pooling shares these."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from melding import convergence
from melding.arrays import Array, normalised
from melding.densities import KDE
from melding.densities.estimate import Estimate, spread_to_real
from melding.densities.sample import window_over
from melding.densities.strata import atom_columns, coarse_columns
from melding.graph import Graph
from melding.pooling.rule import Key
from melding.sources.base import Draws, Marginal, Source
from melding.staged.estimates import Estimates, Estimators, describe
from melding.staged.tasks import Runner, Task
from melding.staged.tilt import tilted_draws

CHAINS = 4
FIRST_DRAWS = 1000  # per chain
BRIEF_DRAWS = 125
FIRST_PRIOR_DRAWS = 50_000
FIRST_TILTED_DRAWS = 40_000
WANTED_NEARBY = 12_000  # effective prior draws near the meld
MOST_DRAWS = 500_000
MOST_PRIOR_DRAWS = 2_000_000
MOST_VALUES = 40_000_000  # held for one sub-model
MOST_TILTS = 5
MOST_BRIEF = 20  # columns, few enough for a brief fit to show their spread
RETRY_DIVERGENT = 0.01


class StageOne:
    def __init__(
        self,
        graph: Graph,
        runner: Runner,
        estimators: Estimators = None,
        brief: Collection[str] = (),
    ) -> None:
        """``brief`` names sub-models whose fits will probably give only starting points."""
        self.graph, self.runner, self.estimators = graph, runner, estimators
        self.draws: dict[Key, Draws] = {}
        self.first: dict[str, Draws] = {}
        self._estimates = Estimates(graph, runner, estimators, self.first)
        self._caution: Counter[Key] = Counter()
        self.tilts: Counter[Key] = Counter()  # in the current run
        self._given: set[Key] = set()
        self._sized: set[Key] = set()
        missing = []
        for name, source in graph.sources.items():
            if source.given is None:
                missing.append(self.key(name))
            else:
                self.draws[self.key(name)] = source.given
                self._given.add(self.key(name))
        self._brief = {k for k in missing if k.submodel in brief and len(k.columns) <= MOST_BRIEF}
        sizes = {key: BRIEF_DRAWS if key in self._brief else FIRST_DRAWS for key in missing}
        self._run({key: self._fresh(key, CHAINS * size) for key, size in sizes.items()})
        self._brief = {key for key in self._brief if len(self.draws[key]) < CHAINS * FIRST_DRAWS}
        self.first |= {name: self.fit(name) for name in graph.sources}

    def key(self, name: str) -> Key:
        return Key(name, tuple(self.graph.columns[name].tolist()), posterior=True)

    def fit(self, name: str) -> Draws:
        return self.draws[self.key(name)]

    def _source(self, key: Key) -> Source:
        return self.graph.sources[key.submodel]

    def _local(self, key: Key) -> list[int]:
        return self.graph.local(key.submodel, key.columns)

    def describe(self, key: Key) -> str:
        return describe(self.graph, key)

    def is_given(self, key: Key) -> bool:
        return key in self._given

    def atoms(self, name: str) -> Array:
        """The columns in which its fit has an atom. No density can stand in for those."""
        columns, draws = self.graph.columns[name], self.first[name]
        return columns[
            atom_columns(self.graph.support.integer[columns], draws.shared, draws.blocks)
        ]

    def is_brief(self, key: Key) -> bool:
        return key in self._brief

    def is_fixed(self, key: Key) -> bool:
        """Whether no more draws can be had."""
        return key in self._given and not (key.posterior and self._source(key).live)

    def _run(self, tasks: dict[Key, Task], add: bool = False) -> None:
        for key, draws in zip(tasks, self.runner.run(list(tasks.values())), strict=True):
            self._store(key, draws, add)

    def _store(self, key: Key, draws: Draws, add: bool) -> None:
        before = self.draws.get(key)
        same_tilt = before and (before.base is None) == (draws.base is None)
        extends = add and same_tilt and key not in self._given
        self.draws[key] = self.draws[key] + draws if extends else draws
        self._given.discard(key)
        self._estimates.fitted.pop(key, None)

    def _fresh(self, key: Key, size: int) -> Task:
        source, local, caution = self._source(key), self._local(key), self._caution[key]
        held = len(self.draws.get(key, ()))
        if key.posterior:
            work = partial(source.sample, size // CHAINS, CHAINS, caution=caution)
            return Task(source, f"Fitting {source.name}", ("fit", size, caution, held), work)
        work = partial(source.sample_prior, local, size)
        return Task(source, f"Drawing {source.name}'s prior", ("prior", local, size, held), work)

    def _tilted(self, key: Key, region: Array | None, size: int) -> Task:
        source, local, draws = self._source(key), self._local(key), self.draws[key]
        start = draws if draws.state.size else None
        points = None if region is None else region[:, key.columns]
        work = partial(tilted_draws, source, local, not key.posterior, start, points, size)
        inputs = "tilt", local, key.posterior, size, points, draws.shared
        return Task(source, f"Refitting {source.name} under a tilt", inputs, work)

    def settle(self, names: Iterable[str]) -> None:
        """Refit, with smaller steps and longer chains, those fits of ours that went badly."""
        keys = [self.key(name) for name in names]
        brief = [key for key in keys if key in self._brief]
        self._run({key: self._fresh(key, CHAINS * FIRST_DRAWS) for key in brief})
        self.first |= {key.submodel: self.draws[key] for key in brief}
        self._brief.difference_update(brief)
        while True:
            tasks = {}
            for key in keys:
                draws, caution = self.draws[key], self._caution[key]
                unmixed = draws.r_hat.max() > 1.02 or draws.ess < convergence.LEAST_ESS
                limit = convergence.MAX_DIVERGENT if caution else RETRY_DIVERGENT
                ours = key not in self._given and draws.base is None
                if ours and caution < 2 and (unmixed or draws.divergent > limit):
                    self._caution[key] += 1
                    tasks[key] = self._fresh(
                        key, CHAINS * FIRST_DRAWS * (2 + 2 * caution) ** unmixed
                    )
            if not tasks:
                return
            self._run(tasks)

    def can_tilt(self, key: Key) -> bool:
        source = self._source(key)
        coarse = coarse_columns(source.support.integer[self._local(key)], self.draws[key].shared)
        able = source.tiltable and (key.posterior or source.prior_tiltable)
        return able and not coarse.any() and self.tilts[key] < MOST_TILTS

    def tilt(self, keys: Iterable[Key], region: Array) -> bool:
        """Refit over the region. Returns whether anything could be."""
        tasks = {
            key: self._tilted(key, region, FIRST_TILTED_DRAWS) for key in keys if self.can_tilt(key)
        }
        self.tilts.update(tasks.keys())
        self._run(tasks)
        return bool(tasks)

    def _most(self, key: Key) -> int:
        draws = self.draws[key]
        most = MOST_DRAWS if key.posterior or draws.ess < len(draws) else MOST_PRIOR_DRAWS
        return min(most, MOST_VALUES // (draws.state[0].size + draws.shared.shape[1]))

    def can_grow(self, key: Key) -> bool:
        draws = self.draws[key]
        return not self.is_fixed(key) and draws.base is None and 3 * len(draws) < self._most(key)

    def _is_small(self, key: Key) -> bool:
        return self._source(key).is_small(not key.posterior)

    def grows_cheaply(self, key: Key) -> bool:
        """Whether a few times more draws would cost less than a tilted refit."""
        return len(self.draws[key]) < (10_000 if self._is_small(key) else 80_000)

    def grow(self, factors: Mapping[Key, float], region: Array, may_tilt: bool = True) -> bool:
        """Multiply the number of draws, within limits. Returns whether any could be added."""
        tasks = {}
        for key, factor in factors.items():
            draws = self.draws[key]
            most = self._most(key)
            size = min(int(len(draws) * np.clip(factor, 1.5, 40)), most)
            if self.is_fixed(key):
                continue
            if (
                may_tilt
                and draws.base is None
                and self.can_tilt(key)
                and self._gains_by_tilt(key, factor)
            ):
                self.tilts[key] += 1
                tasks[key] = self._tilted(key, region, FIRST_TILTED_DRAWS)
            elif size < 1.2 * len(draws):
                continue
            elif draws.base is not None:
                tasks[key] = self._tilted(key, None, max(size - len(draws), 16_000))
            else:
                more = size if key in self._given else size - len(draws)
                tasks[key] = self._fresh(key, max(more, CHAINS * 500))
        self._run(tasks, add=True)
        return bool(tasks)

    def _gains_by_tilt(self, key: Key, factor: float) -> bool:
        """Whether a tilted refit would beat drawing that many times more."""
        estimate = self._estimates.fitted.get(key)
        exhausted = factor * len(self.draws[key]) > self._most(key)
        if not isinstance(estimate, Estimate):
            dear = factor > 3 and factor * len(self.draws[key]) > 100_000 and self._is_small(key)
            return key.posterior and (exhausted or dear)
        nearby = estimate.sample.in_window[0].effective
        if self._is_small(key):
            # With plenty of draws nearby, what is lacking is reach into the tails.
            smooth = not isinstance(getattr(estimate.estimator, "inner", estimate.estimator), KDE)
            plenty = nearby > WANTED_NEARBY / 2
            return smooth and factor >= 8 if plenty else exhausted
        return exhausted and nearby < 1e-3 * len(self.draws[key])

    def marginals(
        self, keys: Iterable[Key], region: Array, rough: bool = False
    ) -> dict[Key, Marginal]:
        """Each density, exact or else fitted to be accurate at the points of ``region``.

        ``rough`` makes do with a first batch of prior draws.
        """
        found = {
            key: None if key.posterior else self._source(key).exact_prior(self._local(key))
            for key in keys
        }
        missing = {}
        for key in (key for key, exact in found.items() if not exact and key not in self.draws):
            if given := self._source(key).given_prior():
                self.draws[key] = replace(given, shared=given.shared[:, self._local(key)])
                self._given.add(key)
            else:
                missing[key] = self._fresh(key, FIRST_PRIOR_DRAWS)
        self._run(missing)
        if not rough:
            # Drawing more now is cheaper than after a run of stage two has shown the lack.
            unsized = [
                k for k in found if k in self.draws and not k.posterior and k not in self._sized
            ]
            self._sized.update(unsized)
            lacks = {key: self._lack(key, region) for key in unsized}
            self.grow({key: lack for key, lack in lacks.items() if lack > 1.5}, region, False)
        inexact = {key: self.draws[key] for key, exact in found.items() if not exact}
        estimated = self._estimates.marginals(inexact, region)
        marginals = {key: exact or estimated[key] for key, exact in found.items()}
        for key in (key for key in found if key.posterior):
            if prior := found.get(key._replace(posterior=False)):
                marginals[key] = marginals[key].no_wider_than(prior, self.draws[key].shared)
        return marginals

    def _lack(self, key: Key, region: Array) -> float:
        """How many times more prior draws an estimate over the region will want."""
        draws, support = self.draws[key], self._source(key).support[self._local(key)]
        rng = self.runner.rng("nearby")
        window = window_over(spread_to_real(support, region[:, key.columns], rng))
        closeness = window.log_density(spread_to_real(support, draws.shared, rng))
        nearby = max(draws.effective(normalised(draws.log_weight + closeness)), 1.0)
        # In two dimensions or more, a first batch leaves the corners of the region sparse.
        cornered = len(key.columns) > 1 and not self._source(key).costly
        least = 4 * FIRST_PRIOR_DRAWS / len(draws) if cornered else 1
        return min(max(WANTED_NEARBY / nearby, least), 20)

    def serves(self, key: Key, region: Array) -> bool:
        return self._estimates.serves(key, region)
