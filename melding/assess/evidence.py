"""How well each pooled prior, once normalised, predicts all the data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, softmax

from melding.arrays import Array
from melding.assess.reweight import Anchor, Means, Reweighted, Reweighter
from melding.errors import SpecificationError, UnreliableResult
from melding.graph import Graph
from melding.plan import Plan
from melding.pooling import PoolingRule
from melding.pooling.normaliser import Normaliser
from melding.staged.stage_one import StageOne

LEAST_OVERLAP = 0.005  # between two runs, for a bridge to join them


def plan_each(graph: Graph, poolings: Mapping[str, PoolingRule]) -> dict[str, Plan]:
    if not isinstance(poolings, Mapping) or len(poolings) < 2:
        raise SpecificationError("evidence takes a mapping from labels to two or more rules.")
    return {label: Plan.make(graph, rule) for label, rule in poolings.items()}


def normaliser_of(plans: Iterable[Plan]) -> Normaliser:
    """Made before any fit, so that a pool with no evidence is refused at once."""
    plans = list(plans)
    return Normaliser(plans[0].graph, [plan.pool for plan in plans], np.random.default_rng(0))


def compare_evidence(plans: dict[str, Plan], one: StageOne, normaliser: Normaliser) -> pd.DataFrame:
    reweighter = Reweighter(one)
    table = evidence([reweighter.under(plan) for plan in plans.values()], normaliser)
    table.insert(0, "evidence_ratio", np.exp(table["log_evidence"]))
    return table.set_axis(pd.Index(list(plans), name="pooling"))


def evidence(results: Sequence[Reweighted], normaliser: Normaliser) -> pd.DataFrame:
    """The log of each one's evidence over the first's, which must be a run of its own."""
    anchors = list(dict.fromkeys(result.anchor for result in results))
    heights = _heights(anchors)
    log_evidence, variances = [], []
    for result in results:
        height, variance = heights[result.anchor]
        own = _log_ratio(result)
        log_evidence.append(height + result.log_mean_weight)
        run = _log_ratio(Reweighted(result.anchor, result.anchor.plan))
        variances.append(variance + own.variance_of_change(run).item())
    log_masses, mass_variances = normaliser.log_masses
    log_ratio = np.array(log_evidence) - (log_masses - log_masses[0])
    return pd.DataFrame(
        {
            "log_evidence": log_ratio,
            "log_evidence_mcse": np.sqrt(variances + mass_variances),
            "probability": softmax(log_ratio),
        }
    )


def _log_ratio(result: Reweighted) -> Means:
    """The errors in the log of the mean weight."""
    effects = {key: change @ result.weights[:, None] for key, change in result.changes().items()}
    influence = len(result.weights) * result.weights[:, None]
    return Means(result.anchor, np.array([result.log_mean_weight]), influence, effects)


def _heights(anchors: list[Anchor]) -> dict[Anchor, tuple[float, float]]:
    """Each run's log integral over the first's, and its variance, by the best chain of bridges."""
    heights = {anchors[0]: (0.0, 0.0)}
    pending = anchors[1:]
    while pending:
        routes = [
            (height + step[0], variance + step[1], anchor)
            for anchor in pending
            for known, (height, variance) in heights.items()
            if (step := _bridge(known, anchor))
        ]
        if not routes:
            raise UnreliableResult(
                f"The posteriors under {anchors[0].plan.rule!r} and {pending[0].plan.rule!r} "
                "hardly overlap, so their evidence cannot be compared. Add poolings between the "
                "two, as meld.sweep(evidence=True) does."
            )
        height, variance, anchor = min(routes, key=lambda route: route[1])
        heights[anchor] = height, variance
        pending.remove(anchor)
    return heights


def _bridge(start: Anchor, end: Anchor) -> tuple[float, float] | None:
    """Meng and Wong's (1996) optimal bridge, for samples of one size."""
    try:
        forward = start.log_ratio(end.plan).clip(-1e6, 1e6)
        backward = end.log_ratio(start.plan).clip(-1e6, 1e6)
    except UnreliableResult:
        return None

    def sides(height: float) -> tuple[Array, Array]:
        return expit(forward - height), expit(backward + height)

    def imbalance(height: float) -> float:
        first, second = sides(height)
        return first.mean() - second.mean()

    height = brentq(imbalance, -2e6, 2e6, maxiter=500)
    variance = 0.0
    for anchor, side in zip((start, end), sides(height), strict=True):
        if side.mean() < LEAST_OVERLAP:
            return None
        variance += anchor.sampling_error(side[:, None] / side.mean()).total.item()
    ends = [_log_ratio(Reweighted(anchor, anchor.plan)) for anchor in (start, end)]
    return height, variance + ends[0].variance_of_change(ends[1]).item()
