"""A set of sub-models, joined by the quantities they share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits

from melding import progress
from melding.errors import SpecificationError
from melding.graph import Graph
from melding.plan import Plan, Role
from melding.pooling import Logarithmic, PoolingRule
from melding.quantities import unknown_name
from melding.results.tree import finished_fit
from melding.sources.base import Draws
from melding.staged.cache import Cache
from melding.staged.estimates import Estimators
from melding.staged.plated import stage_one_for
from melding.staged.run import Run, Settings
from melding.staged.stage_one import StageOne
from melding.staged.tasks import Runner
from melding.submodel import Submodel

if TYPE_CHECKING:
    from melding.assess.sweep import Sweep

type Seed = int | np.random.Generator | None
type Folder = str | os.PathLike[str] | None

MAX_RETURNED_VALUES = 200_000_000


class Meld:
    """Sub-models joined under a rule that pools their priors of the shared quantities.

    ``pooling`` defaults to ``pooling.Logarithmic()``. ``estimator`` replaces the automatic choice
    of density estimator, for all sub-models or, as a mapping, for the ones that it names.
    """

    def __init__(
        self,
        submodels: Sequence[Submodel],
        pooling: PoolingRule | None = None,
        *,
        estimator: Estimators = None,
    ) -> None:
        self.submodels = list(submodels) if not isinstance(submodels, Submodel) else [submodels]
        for submodel in self.submodels:
            if not isinstance(submodel, Submodel):
                raise SpecificationError(
                    f"A meld takes a list of Submodels, and was given a {type(submodel).__name__}. "
                    "Wrap it with Submodel.from_pymc or Submodel.from_draws."
                )
        self.structure = Graph([submodel.source for submodel in self.submodels])
        self.pooling = Logarithmic() if pooling is None else pooling
        named = isinstance(estimator, Mapping)
        self.estimator = self.structure.by_member(estimator) if named else estimator  # type: ignore[arg-type]
        _check_estimators(self.estimator, self.structure)
        # Fits under the latest seed, which later calls with that seed reuse.
        self._memory: tuple[int, dict[str, Draws]] = (-1, {})
        if pooling is not None:
            self.plan()

    @property
    def graph(self) -> nx.Graph:
        """A bipartite graph of sub-model names and the links between them."""
        return self.structure.network

    def plan(self) -> Plan:
        """The stages as they look before any fit. A fit records its own in ``attrs["plan"]``."""
        return Plan.make(self.structure, self.pooling)

    def __repr__(self) -> str:
        return f"Meld({list(self.structure.members)}, pooling={self.pooling!r})"

    def _repr_html_(self) -> str:
        from melding.report import meld_html

        return meld_html(self)

    def sample(
        self,
        draws: int | None = None,
        *,
        chains: int = 4,
        method: str = "staged",
        update: str = "carried",
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> xr.DataTree:
        """Sample the melded posterior, until it is accurate or its inputs allow no more.

        ``draws`` is the number returned for each chain, by default 10,000 in all; it does not
        shorten the run. ``update="plain"`` is the published Metropolis-within-Gibbs step, for
        comparison. ``method="joint"`` samples ``to_pymc()`` in place of stage two. Fits run on
        ``executor`` if one is given, and are kept in the ``cache`` folder.

        Raises UnreliableResult, with the partial fit, if the result cannot be trusted.
        """
        return self.compare(
            {"": self.pooling},
            draws,
            chains=chains,
            method=method,
            update=update,
            random_seed=random_seed,
            progressbar=progressbar,
            executor=executor,
            cache=cache,
        )[""]

    def compare(
        self,
        poolings: Mapping[str, PoolingRule],
        draws: int | None = None,
        *,
        chains: int = 4,
        method: str = "staged",
        update: str = "carried",
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> dict[str, xr.DataTree]:
        """Sample under each named rule, fitting the sub-models once. Options as for ``sample``."""
        if not isinstance(poolings, Mapping) or not poolings:
            raise SpecificationError("compare takes a mapping from your labels to pooling rules.")
        _check_choice("method", method, ["staged", "joint"])
        _check_choice("update", update, ["carried", "plain"])
        settings = self._settings(draws, chains, update == "plain")
        plans = {label: Plan.make(self.structure, rule) for label, rule in poolings.items()}
        fits = {}
        brief = next(iter(plans.values())).named(Role.EVALUATED)
        with self.stage_one(random_seed, progressbar, executor, cache, brief) as stage_one:
            for label, plan in plans.items():
                if method == "joint":
                    from melding.joint.run import joint_fit

                    fits[label] = joint_fit(plan, stage_one, settings, label)
                else:
                    fits[label] = finished_fit(Run(plan, stage_one, settings), label)
        return fits

    def to_pymc(
        self,
        *,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> Any:
        """The melded model as one ``pm.Model``, with variables named as in a fit.

        Densities that are not PyMC's need a staged run first, which the options are for.
        """
        from melding.joint.run import joint_model

        return joint_model(
            self.plan(), lambda: self.stage_one(random_seed, progressbar, executor, cache)
        )

    def sweep(
        self,
        submodel: str | Callable[[float], PoolingRule] | None = None,
        weights: int | Sequence[float] = 21,
        *,
        rule: str | None = None,
        var_names: str | Sequence[str] | None = None,
        evidence: bool = False,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> Sweep:
        """Vary a sub-model's pooling weight from 0 to 1, reweighting one run wherever possible.

        ``rule`` is "logarithmic", or "linear" (the default if the meld's own is). In place of a
        name, a function from the weight to a rule gives any other path.
        """
        from melding.assess.evidence import normaliser_of
        from melding.assess.sweep import plan_sweep, sweep

        plans, label = plan_sweep(self.structure, submodel, weights, rule, self.pooling)
        normaliser = normaliser_of(plans.values()) if evidence else None
        with self.stage_one(random_seed, progressbar, executor, cache) as stage_one:
            return sweep(plans, label, stage_one, var_names, normaliser)

    def evidence(
        self,
        poolings: Mapping[str, PoolingRule],
        *,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> pd.DataFrame:
        """Each rule's marginal likelihood over the first's, with the pooled priors normalised."""
        from melding.assess.evidence import compare_evidence, normaliser_of, plan_each

        plans = plan_each(self.structure, poolings)
        normaliser = normaliser_of(plans.values())
        with self.stage_one(random_seed, progressbar, executor, cache) as stage_one:
            return compare_evidence(plans, stage_one, normaliser)

    def conflict(
        self,
        *,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> pd.DataFrame:
        """Test each sub-model against the rest, whatever the pooling.

        ``p_value`` is two-sided, for its data with its prior divided out. ``prior_p_value`` is
        for its prior. ``flagged`` names the sub-models at fault.
        """
        from melding.assess.conflict import conflict

        with self.stage_one(random_seed, progressbar, executor, cache) as stage_one:
            return conflict(stage_one)

    def information(
        self,
        *,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> pd.DataFrame:
        """The share of each shared value's precision from each sub-model's data and prior."""
        from melding.assess.information import information

        plan = self.plan()
        with self.stage_one(random_seed, progressbar, executor, cache) as stage_one:
            return information(plan, stage_one)

    def leave_one_out(
        self,
        submodels: str | Sequence[str] | None = None,
        *,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> dict[str, xr.DataTree]:
        """Fits without each sub-model's data in turn, by its name. The pooled prior is kept."""
        from melding.assess.leave_out import leave_one_out, names_to_leave_out

        plan, names = self.plan(), names_to_leave_out(self.structure, submodels)
        with self.stage_one(random_seed, progressbar, executor, cache) as stage_one:
            return leave_one_out(plan, stage_one, names)

    def shortcuts(
        self,
        upstream: str,
        which: Sequence[str] = ("plug-in", "normal", "cut"),
        *,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
    ) -> dict[str, xr.DataTree]:
        """Fits that pass ``upstream``'s result to the other sub-models without melding.

        "plug-in" fixes its shared quantities at their posterior mean. "normal" multiplies the
        others by a normal fit to its posterior. "cut" keeps its posterior, with no feedback.
        """
        from melding.assess.shortcuts import plan_shortcuts, shortcuts

        which = [which] if isinstance(which, str) else which
        plan = plan_shortcuts(self.structure, self.pooling, upstream, which)
        with self.stage_one(random_seed, progressbar, executor, cache) as stage_one:
            return shortcuts(plan, stage_one, upstream, which)

    def posterior_predictive(
        self, fit: xr.DataTree, submodel: str, *, random_seed: Seed = None
    ) -> xr.DataTree:
        """A PyMC sub-model's data, simulated once for each draw of ``fit``, and as observed."""
        from melding.assess.predictive import posterior_predictive

        return posterior_predictive(self.structure, fit, submodel, _as_seed(random_seed))

    @contextmanager
    def stage_one(
        self,
        random_seed: Seed = None,
        progressbar: bool = True,
        executor: Executor | None = None,
        cache: Folder = None,
        brief: Sequence[str] = (),
    ) -> Iterator[StageOne]:
        """Fit each sub-model alone, for the runs made inside the block to share.

        Those named in ``brief`` get a short fit, until a run comes to rely on it.
        """
        seed = _as_seed(random_seed)
        if self._memory[0] != seed:
            self._memory = (seed, {})
        runner = Runner(seed, executor, None if cache is None else Cache(cache), self._memory[1])
        # The matrices are small, so threads only slow them, and change their rounding.
        with progress.shown(progressbar), threadpool_limits(1):
            yield stage_one_for(self.structure, runner, self.estimator, brief)

    def _settings(self, draws: int | None, chains: int, plain: bool = False) -> Settings:
        for name, value in (("draws", 1 if draws is None else draws), ("chains", chains)):
            if not isinstance(value, Integral) or value < 1:
                raise SpecificationError(f"{name} is {value!r}. Give a whole number, at least 1.")
        settings = Settings(draws, chains, plain)
        values = settings.population * settings.length * (len(self.structure.column_names) + 4)
        if values > MAX_RETURNED_VALUES:
            raise SpecificationError(
                f"{chains} chains of {settings.returned:,} draws are past the limit of "
                f"{MAX_RETURNED_VALUES:,} stored values. Ask for fewer: accuracy does not need "
                "them."
            )
        return settings


def _as_seed(seed: Seed) -> int:
    if isinstance(seed, Integral) and seed >= 0:
        return int(seed)
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**63))
    raise SpecificationError(
        f"random_seed is {seed!r}. Give a whole number from 0 up, or a NumPy Generator."
    )


def _check_choice(option: str, value: Any, choices: list[str]) -> None:
    if value not in choices:
        raise unknown_name(f"There is no {option}", value, choices)


def _check_estimators(estimators: Estimators, graph: Graph) -> None:
    named = (
        estimators if isinstance(estimators, Mapping) else dict.fromkeys(graph.sources, estimators)
    )
    for name, estimator in named.items():
        _check_choice("sub-model", name, list(graph.sources))
        if estimator is not None and (isinstance(estimator, type) or not hasattr(estimator, "fit")):
            raise SpecificationError(
                f"{estimator!r} is not a density estimator. Give one such as densities.KDE()."
            )
