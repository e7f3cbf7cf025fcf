"""Finding the variables of a PyMC model that have a random scale."""

from typing import Any

import numpy as np
from pymc.logprob.transforms import LogOddsTransform, LogTransform

from melding.arrays import Array
from melding.kernels.hierarchy import MOST_PARENTS, Hierarchy
from melding.pymc.compile import batched, flattened
from melding.pymc.ranges import family_of
from melding.pymc.snapshot import Snapshot

_TRANSFORMS: dict[str, type] = {
    **dict.fromkeys(["Normal", "StudentT", "Laplace", "Logistic", "Cauchy"], type(None)),
    "LogNormal": LogTransform,
    "LogitNormal": LogOddsTransform,
}


def find_hierarchy(snapshot: Snapshot) -> Hierarchy | None:
    """The variables whose scale is random, if they hold several values."""
    places = snapshot.state_places
    scaled = [rv for rv in places if _has_scale(snapshot, rv)]
    priors = {rv: rv.owner.op.dist_params(rv.owner)[-2:] for rv in scaled}
    # Adding 0 makes a scale that is itself a variable count as its own parent.
    priors = {rv: prior for rv, prior in priors.items() if snapshot.parents(prior[1] + 0)}
    members = [rv for rv in priors if not any(rv in snapshot.ancestors(other) for other in priors)]
    if sum(len(places[rv]) for rv in members) < 2:
        return None
    # With theirs, since through a transform a value can depend on its own parents' coordinates.
    parents = inputs = set().union(*map(snapshot.ancestors, members))
    if sum(len(places[rv]) for rv in parents) > MOST_PARENTS:
        parents = set().union(*(snapshot.ancestors(priors[rv][1] + 0) for rv in members))
    moving = _coordinates(snapshot, {rv for rv in parents if rv.dtype[0] == "f"})
    if not 0 < len(moving) <= MOST_PARENTS:
        return None
    whole = [[part + np.zeros(snapshot.shapes[rv]) for part in priors[rv]] for rv in members]
    parts = [flattened(snapshot.of_state(part)) for part in zip(*whole, strict=True)]
    evaluate = batched(snapshot.state, parts)
    return Hierarchy(
        np.concatenate([places[rv] for rv in members]),
        moving,
        _coordinates(snapshot, inputs),
        lambda states: tuple(evaluate(states)),  # type: ignore[arg-type,return-value]
    )


def _coordinates(snapshot: Snapshot, variables: set[Any]) -> Array:
    places = [own for rv, own in snapshot.state_places.items() if rv in variables]
    return np.concatenate([np.zeros(0, int), *places])


def _has_scale(snapshot: Snapshot, rv: Any) -> bool:
    """Whether its last two parameters are the location and scale of what is sampled."""
    return isinstance(snapshot.transforms[rv], _TRANSFORMS.get(family_of(rv), ()))
