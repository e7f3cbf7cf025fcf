"""Posterior predictive draws of a PyMC sub-model's data, given a melded fit."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytensor
import xarray as xr
from pymc.pytensorf import compile as compile_random
from pytensor.graph import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.graph import Graph
from melding.pymc.compile import COMPILING
from melding.pymc.snapshot import Snapshot
from melding.pymc.source import PyMCSource
from melding.quantities import Layout, columns_of, unknown_name
from melding.results.posterior import Axes, own_name
from melding.sources.datasets import load_group, named_variables


def posterior_predictive(graph: Graph, fit: Any, name: str, seed: int) -> xr.DataTree:
    if not isinstance(name, str) or name not in graph.sources:
        raise unknown_name("posterior_predictive: there is no sub-model", name, graph.sources)
    source = graph.sources[name]
    if not isinstance(source, PyMCSource) or not source.snapshot.observed:
        raise SpecificationError(
            f"Sub-model {name!r} has no observed PyMC variable, so there is nothing to predict. "
            f"Give it with Submodel.from_pymc, or simulate from the fit's '{name}::' variables."
        )
    snapshot, posterior = source.snapshot, load_group(name, fit, "posterior")[1]
    needed = [rv for rv in ancestors(snapshot.observed, snapshot.free) if rv in snapshot.shapes]
    inputs = [_draws_of(graph, source, rv, posterior) for rv in needed]
    simulate = _simulator(name, snapshot, needed, seed)
    sampled = posterior.sizes["chain"], posterior.sizes["draw"]
    rows = [simulate(*(own[row] for own in inputs)) for row in range(sampled[0] * sampled[1])]
    axes = Axes({rv.name for rv in snapshot.observed})
    predicted, observed = {}, {}
    for rv, values in zip(snapshot.observed, map(np.array, zip(*rows, strict=True)), strict=True):
        dims = axes.add(name, rv.name, snapshot.layout(rv.name, values.shape[1:]))
        predicted[rv.name] = ("chain", "draw", *dims), values.reshape(*sampled, *values.shape[1:])
        observed[rv.name] = dims, snapshot.constant(snapshot.value_of[rv])
    coords = {dim: posterior[dim].values for dim in ("chain", "draw")}
    return xr.DataTree.from_dict(
        {
            "posterior_predictive": xr.Dataset(predicted, axes.coords | coords),
            "observed_data": xr.Dataset(observed, axes.coords),
        }
    )


def _draws_of(graph: Graph, source: PyMCSource, rv: Any, posterior: xr.Dataset) -> Array:
    """A free variable's draws: under its own name, or else as the shared quantity that it is."""
    shape = source.snapshot.shapes[rv]

    def read(name: str, layout: Layout) -> Array:
        if name not in posterior or posterior[name].shape[2:] != layout.shape:
            raise SpecificationError(
                f"Sub-model {source.name!r}: the fit has no {name!r} of shape {layout.shape}. "
                "Give a fit of this meld, with all of that sub-model's variables."
            )
        values = named_variables(posterior[[name]], {name: layout})[name][1]
        return values.reshape(len(values), -1)

    for quantity, own in zip(source.quantities, columns_of(source.quantities), strict=True):
        if quantity.variable == rv.name and quantity.layout.shape == shape:
            shared = np.hstack([read(name, layout) for name, layout in graph.layouts.items()])
            values = shared[:, graph.columns[source.name][own]]
            break
    else:
        values = read(own_name(source.name, rv.name), source.snapshot.layout(rv.name, shape))
    return values.reshape(-1, *shape).astype(rv.dtype)


def _simulator(name: str, snapshot: Snapshot, needed: list[Any], seed: int) -> Any:
    """With the data as they stood when the model was handed over, and generators of its own."""
    inputs = {rv: rv.type(rv.name) for rv in needed}
    generators = {
        variable: pytensor.shared(np.random.default_rng())
        for variable in ancestors(snapshot.observed, snapshot.free)
        if isinstance(variable.type, RandomType) and not variable.owner
    }
    with COMPILING:
        outputs = clone_replace(snapshot.observed, snapshot.frozen | generators | inputs)
        compiled = compile_random(
            list(inputs.values()),
            outputs,
            random_seed=seed,
            mode="FAST_COMPILE",
            on_unused_input="ignore",
        )

    def simulate(*values: Array) -> list[Array]:
        try:
            return compiled(*values)
        except NotImplementedError as error:
            raise SpecificationError(
                f"Sub-model {name!r}: one of {[rv.name for rv in snapshot.observed]} has a density "
                "but no way to be drawn. Give its CustomDist a random= or dist= function."
            ) from error

    return simulate
