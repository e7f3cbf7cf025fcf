"""Funnels in stage two: values that an evaluated sub-model gives a random scale."""

from collections.abc import Iterable

import numpy as np

from melding.arrays import Array
from melding.kernels import Supply
from melding.kernels.hierarchy import MOST_PARENTS, Hierarchy
from melding.staged.terms import Evaluated

NECK = 0.02  # the quantile of a scale that a supply must serve
LEAST_IN_NECK = 0.3  # roughly the share of its draws that would be of use there


def hierarchy_of(model: Evaluated) -> Hierarchy | None:
    """The model's hierarchy, in stage two's coordinates."""
    own, places = model.density.hierarchy, model.coordinates[np.argsort(model.order)]
    return own and own.within(places, lambda states: model.local(states[:, model.coordinates]))


def movable_hierarchy(
    hierarchies: Iterable[Hierarchy | None], continuous: Array
) -> Hierarchy | None:
    """The hierarchies as one, as far as they lie among the ``continuous`` coordinates."""
    parts: list[tuple[Hierarchy, Array]] = []
    members = parents = inputs = continuous[:0]
    for own in filter(None, hierarchies):
        free = np.isin(own.members, np.setdiff1d(continuous, np.union1d(members, inputs)))
        joined = np.union1d(parents, np.intersect1d(own.parents, continuous))
        if free.any() and len(joined) <= MOST_PARENTS and not np.isin(own.inputs, members).any():
            parts.append((own, free))
            members, parents = np.append(members, own.members[free]), joined
            inputs = np.union1d(inputs, own.inputs)

    def prior(states: Array) -> tuple[Array, Array]:
        each = [np.array(own.prior(states))[..., free] for own, free in parts]
        location, scale = np.concatenate(each, axis=2)
        return location, scale

    return Hierarchy(members, parents, inputs, prior) if len(parents) else None


def pinched(models: Iterable[Evaluated], supplies: dict[str, Supply], states: Array) -> set[str]:
    """The suppliers whose draws are too sparse for the neck of a funnel, where few would fit.

    Chains seldom enter a neck that they cannot move in, so the draws would not show the loss.
    """
    found: set[str] = set()
    for own in filter(None, map(hierarchy_of, models)):
        necks = np.full(states.shape[1], np.inf)
        necks[own.members] = np.quantile(own.prior(states)[1], NECK, axis=0)
        inside = {n: s for n, s in supplies.items() if np.isin(s.coordinates, own.members).any()}
        shares = [np.fmin(necks[s.coordinates] / s.real.std(axis=0), 1) for s in inside.values()]
        # One member held to its draws would hold the parents back, and so all the others.
        if any(share.prod() < LEAST_IN_NECK for share in shares):
            found.update(inside)
    return found
