"""Three common ways to pass one model's result to another without melding them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr

from melding import convergence
from melding.assess.conditional import ConditionalPlan, sample_conditional
from melding.assess.stand_ins import AsNormal, fit_with
from melding.densities.strata import coarse_columns
from melding.errors import SpecificationError, UnreliableResult
from melding.graph import Graph
from melding.plan import Plan, Role
from melding.pooling import PoolingRule, ProductOfExperts
from melding.quantities import unknown_name
from melding.results.posterior import posterior_and_error
from melding.sources.melded import FORMAT_VERSION
from melding.staged.attach import Attached, nearby
from melding.staged.outcome import Outcome
from melding.staged.overlap import first_region
from melding.staged.run import Settings, fit_complaint, relied_on
from melding.staged.stage_one import StageOne
from melding.staged.stage_two import StageTwo

SHORTCUTS = ("plug-in", "normal", "cut")
CUT_DRAWS = 4096
NEIGHBOURHOOD = 0.25  # in a fit's own sds
COSTLY_CUT_DRAWS = 512  # each needs a chain of its own, so a slow solver gets fewer


def plan_shortcuts(
    graph: Graph, rule: PoolingRule, upstream: str, which: Sequence[str]
) -> ConditionalPlan:
    if not isinstance(upstream, str) or upstream not in graph.sources:
        raise unknown_name("shortcuts: there is no sub-model", upstream, graph.sources)
    if not which:
        raise SpecificationError(f"shortcuts: which= is empty. Choose from {SHORTCUTS}.")
    for name in set(which) - set(SHORTCUTS):
        raise unknown_name("There is no shortcut", name, SHORTCUTS)
    # Once every shared column is held, the pooled prior is a constant.
    holds_all = len(graph.columns[upstream]) == len(graph.column_names)
    plan = Plan.make(graph, ProductOfExperts() if holds_all else rule)
    return ConditionalPlan.below(upstream, plan)


def shortcuts(
    plan: ConditionalPlan, one: StageOne, upstream: str, which: Sequence[str]
) -> dict[str, xr.DataTree]:
    _ready_upstream(one, upstream)
    fits = {}
    for name in which:
        try:
            fit = _normal(one, upstream) if name == "normal" else _held(plan, one, upstream, name)
        except UnreliableResult as error:
            others = [other for other in which if other != name]
            hint = f" To have the others, pass which={others}." * bool(others)
            raise UnreliableResult(f"The {name!r} shortcut: {error}{hint}", error.fit) from None
        fit.attrs |= {"shortcut": name, "upstream": upstream}
        note = f"it is the {name} shortcut from {upstream!r}, not a meld"
        note = "; ".join(filter(None, [note, fit.attrs.get("approximate")]))
        fit.attrs["approximate"] = fit["posterior"].attrs["approximate"] = note
        fits[name] = fit
    return fits


def _ready_upstream(one: StageOne, upstream: str) -> None:
    key = one.key(upstream)
    one.settle([upstream])
    if complaint := fit_complaint(one, upstream):
        raise UnreliableResult(complaint)
    draws = one.fit(upstream)
    effective = draws.effective(draws.weights)
    wanted = convergence.LEAST_ESS * 4 if one.is_given(key) else convergence.SHARED_ESS
    if effective < wanted:
        region = first_region(one.graph, one.first, one.runner.rng("upstream"))
        one.grow({key: convergence.SHARED_ESS / effective}, region)
    draws = one.fit(upstream)
    if (effective := draws.effective(draws.weights)) < convergence.LEAST_ESS:
        raise UnreliableResult(
            f"Sub-model {upstream!r} has {effective:.0f} effective draws of "
            f"{one.graph.label(key.columns)!r}, and needs {convergence.LEAST_ESS}. Give it more."
        )


def _normal(one: StageOne, upstream: str) -> xr.DataTree:
    stand_in = AsNormal(one.graph.sources[upstream], one.fit(upstream))
    fit = fit_with(stand_in, one, ProductOfExperts())
    # That pool holds the upstream data, so a later meld must not divide it out as a prior.
    return fit.drop_nodes("pooled_prior", errors="ignore")


def _held(plan: ConditionalPlan, one: StageOne, upstream: str, name: str) -> xr.DataTree:
    graph, draws, point = plan.graph, one.fit(upstream), None
    costly = any(
        source.costly and source.evaluable
        for source in graph.sources.values()
        if source.name != upstream
    )
    count = COSTLY_CUT_DRAWS if costly else CUT_DRAWS
    if name == "plug-in":
        support, point = graph.support[graph.columns[upstream]], draws.weights @ draws.shared
        point = np.where(support.integer, np.rint(point), point)
        count = 2 * CUT_DRAWS
        if not support.contains(point):
            raise UnreliableResult(
                f"The mean of {graph.label(graph.columns[upstream])!r} in {upstream!r} lies "
                "outside the other sub-models' support. Give the upstream prior the same bounds."
            )
    outcome = Outcome(sample_conditional(plan, one, count, point))
    if point is not None:
        # A plugged-in value counts as known, and takes nothing else of its sub-model along.
        outcome.errors.uses = []
        outcome.attached[upstream] = Attached({})
        for other in plan.named(Role.MESSAGE):
            if outcome.attached[other].index is not None:
                outcome.attached[other] = _attached_around(outcome.stage, other, upstream)
    posterior, error = posterior_and_error(outcome, Settings(len(outcome.stage.points) // 4))
    fit = xr.DataTree.from_dict({"posterior": posterior, "mcse_mean": error})
    reasons = {source: one.fit(source).approximate for source in relied_on(plan)}
    fit.attrs = {
        "melding_format": FORMAT_VERSION,
        "random_seed": str(one.runner.seed),
        "approximate": "; ".join(f"{source!r}: {why}" for source, why in reasons.items() if why),
    }
    return fit


def _attached_around(stage: StageTwo, name: str, upstream: str) -> Attached:
    """The draws nearest one point are too few, so take those around it, and shift them in."""
    source, draws = stage.graph.sources[name], stage.stage_one.fit(name)
    columns, scale = stage.graph.columns[name], source.support
    real, wanted = scale.to_real(draws.shared), scale.to_real(stage.points[:, columns])
    held = np.isin(columns, stage.graph.columns[upstream])
    spread = NEIGHBOURHOOD * real.std(axis=0) * (held & ~coarse_columns(scale.integer, real))
    around = scale.from_real(stage.rng.normal(wanted, spread))
    index = nearby(source, draws, around, stage.rng).index
    assert index is not None
    return Attached(source.own(source.shifted(draws, index, real, wanted - real[index])), index)
