"""Taking over a fit that already exists, once it is shown to be a fit of this model."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.pymc.compile import batched, function, stabilised
from melding.pymc.density import ModelDensity
from melding.pymc.snapshot import Snapshot
from melding.sources.base import Source, Variables
from melding.sources.datasets import named_variables

CHECKED_DRAWS = 200


def given_states(
    source: Source, snapshot: Snapshot, tree: xr.DataTree, posterior: xr.Dataset
) -> Array:
    """The fit's draws as states, with the chains end to end."""
    layouts = {rv.name: snapshot.layout(rv.name, shape) for rv, shape in snapshot.shapes.items()}
    expected = source.variables(snapshot.initial_state[None])
    found = named_variables(posterior, {name: layout for name, (layout, _) in expected.items()})
    for name, layout in layouts.items():
        if name not in found:
            raise _mismatch(source, f"it has no draws of {name!r}")
        own = found[name][0]
        if own.shape != layout.shape:
            raise _mismatch(source, f"{name!r} has shape {own.shape}, not {layout.shape}")
        for axis in range(len(own.shape)):
            ours, theirs = layout.labels(axis), own.labels(axis)
            if ours and theirs and _as_text(ours) != _as_text(theirs):
                raise _mismatch(source, f"{name!r} has the labels {theirs[:8]}, not {ours[:8]}")
    _check_data(source, snapshot, tree)
    values = np.hstack([found[name][1].reshape(len(found[name][1]), -1) for name in layouts])
    states = batched(snapshot.values, [snapshot.state_of_values()])(values)[0]
    if np.isnan(states).any() or not np.isfinite(values).all():
        coordinate = np.argmax((~np.isfinite(states)).any(axis=0))
        name = next(rv.name for rv, own in snapshot.state_places.items() if coordinate in own)
        raise _mismatch(source, f"some draws of {name!r} are not finite, or outside its support")
    # Draws saved to a few digits can land exactly on a bound.
    states = np.nan_to_num(states, posinf=30, neginf=-30)
    _check_deterministics(source, found, states)
    return states


def _as_text(labels: list[Any]) -> list[str]:
    return [str(label).removesuffix(" 00:00:00") for label in labels]


def _mismatch(source: Source, cause: str) -> SpecificationError:
    return SpecificationError(
        f"Sub-model {source.name!r}: the fit does not match the model: {cause}. Pass a fit of this "
        "model and data, leave posterior= out to have it fitted, or use Submodel.from_draws."
    )


def _check_data(source: Source, snapshot: Snapshot, tree: xr.DataTree) -> None:
    held = {("observed_data", rv.name): snapshot.value_of[rv] for rv in snapshot.observed}
    held |= {("constant_data", data.name): data for data in snapshot.data_variables}
    for (group, name), expression in held.items():
        if group in tree.children and name in tree[group].data_vars:
            ours, theirs = np.ravel(snapshot.constant(expression)), np.ravel(tree[group][name])  # type: ignore[arg-type]
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, equal_nan=True):
                raise _mismatch(source, f"it was fitted to other values of {name!r}")


def _check_deterministics(source: Source, found: Variables, states: Array) -> None:
    rows = np.arange(0, len(states), max(1, len(states) // 50))
    for name, (_, ours) in source.variables(states[rows]).items():
        if name in found:
            theirs = found[name][1][rows]
            slack = 1e-2 * np.nanstd(ours, axis=0) + 1e-8
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-3, slack, True):
                raise _mismatch(source, f"its {name!r} is not what the model computes")


def check_scores(source: Source, density: ModelDensity, states: Array) -> None:
    """Under the right posterior the gradient g has mean 0, and (x - mean) g has mean -1."""
    snapshot, total = density.snapshot, stabilised(density.expression)
    gradient = pt.grad(total, snapshot.state, disconnected_inputs="ignore")
    evaluate = function([snapshot.state], [total, gradient])
    states = states[:: max(1, len(states) // CHECKED_DRAWS)]
    centred = (states - states.mean(axis=0)) * ~density.integer
    with np.errstate(all="ignore"):
        heights, scores = map(np.array, zip(*map(evaluate, states), strict=True))
        if np.mean(~np.isfinite(heights)) > 0.02:
            raise _mismatch(source, "its draws are impossible under the model")
        sides = np.stack([scores, centred * scores + 1])
        size = np.abs(sides.mean(axis=1))
        wrong = size > np.array([[9], [6]]) * sides.std(axis=1) / len(states) ** 0.5
        wrong[1] &= size[1] > 0.5
        wrong = wrong.any(axis=0) & ~density.integer
        # Neither identity holds where the density ends at a wall.
        beyond = np.concatenate([states + centred, states - 3 * centred])
        if not wrong.any() or not all(np.isfinite(evaluate(state)[0]) for state in beyond):
            return
    name = next(rv.name for rv, own in snapshot.state_places.items() if wrong[own].any())
    raise _mismatch(source, f"its draws of {name!r} do not follow this model's posterior")
