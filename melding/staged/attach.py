"""Each sub-model's own variables, for every stage-two draw."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from melding.arrays import Array, moments
from melding.densities.normals import NormalMixture
from melding.plan import Role
from melding.sources.base import Draws, Source, Variables
from melding.staged.stage_two import StageTwo

SEARCHED_DIRECTIONS = 3


@dataclass(frozen=True, eq=False)
class Attached:
    variables: Variables
    index: Array | None = None  # for a message, the stage-one draw behind each row


def exact_variables(stage: StageTwo, scalars: bool = False) -> dict[str, Variables]:
    """The own variables of the sub-models that supply or are evaluated."""
    states = {s.submodel: s.draws.state[stage.held(n)] for n, s in enumerate(stage.supplied)}
    rows = stage.sampler.states.reshape(-1, stage.sampler.states.shape[2])
    states |= {name: m.local(rows[:, m.coordinates]) for name, m in stage.evaluated.items()}
    variables = {}
    for name, own in states.items():
        source = stage.graph.sources[name]
        variables[name] = source.own(source.scalars(own) if scalars else source.variables(own))
    return variables


def attach(stage: StageTwo) -> dict[str, Attached]:
    graph, points = stage.graph, stage.points
    attached = {name: Attached(own) for name, own in exact_variables(stage).items()}
    for name in stage.plan.named(Role.MESSAGE):
        source, draws = graph.sources[name], stage.stage_one.fit(name)
        attached[name] = Attached({})
        if source.own(source.variables(draws.state[:1])):
            found = nearby(source, draws, points[:, graph.columns[name]], stage.rng)
            attached[name] = Attached(source.own(found.variables), found.index)
    return {name: attached[name] for name in graph.sources}


def nearby(
    source: Source,
    draws: Draws,
    values: Array,
    rng: np.random.Generator,
    usable: Array | None = None,
) -> Attached:
    """The variables of a stage-one draw near each of ``values``, shifted the rest of the way."""
    candidates = np.flatnonzero(np.isfinite(draws.log_weight) if usable is None else usable)
    real, wanted = source.support.to_real(draws.shared), source.support.to_real(values)
    frame = NormalMixture.fit_normal(real[candidates])
    own, target = frame.whiten(real[candidates])[0], frame.whiten(wanted)[0]
    # Search where the meld differs most from this fit; the shift takes care of the rest.
    mean, covariance = moments(target)
    change = covariance - np.eye(len(mean))
    axes = np.linalg.eigh(change @ change + np.outer(mean, mean))[1][:, -SEARCHED_DIRECTIONS:]
    # Jitter breaks the ties among integers, which would otherwise always give the same few draws.
    own = own @ axes + 1e-3 * rng.standard_normal((len(own), axes.shape[1]))
    target = target @ axes + 1e-3 * rng.standard_normal((len(target), axes.shape[1]))
    count = int(np.clip(np.sqrt(len(own)), 2, 32))
    near = candidates[KDTree(own, 32, balanced_tree=False).query(target, count, 1, workers=2)[1]]
    # A tilt depends on the shared columns alone, so it does not bear on this choice.
    log_weight = draws.log_weight[near] * (draws.base is None)
    index = near[np.arange(len(near)), (log_weight + rng.gumbel(size=near.shape)).argmax(axis=1)]
    return Attached(source.shifted(draws, index, real, wanted - real[index]), index)


def attachment_error(source: Source, draws: Draws, used: Array, rng: np.random.Generator) -> float:
    """The largest bias, in sds, when draws in use are held out and their variables attached."""
    held_out = draws.blocks % 2 == 0
    rows = used[held_out[used]][:2000]
    if not len(rows):
        return np.nan
    guessed = nearby(source, draws, draws.shared[rows], rng, ~held_out & (draws.weights > 0))
    worst = 0.0
    for name, (_, actual) in source.own(source.variables(draws.state[rows])).items():
        if actual.dtype.kind == "f":
            with np.errstate(all="ignore"):
                bias = (guessed.variables[name][1] - actual).mean(axis=0) / actual.std(axis=0)
            worst = max(worst, float(np.abs(np.where(np.isfinite(bias), bias, 0)).max(initial=0)))
    return worst
