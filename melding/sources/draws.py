"""A sub-model that is only posterior draws and a prior."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from melding import convergence
from melding.arrays import Array
from melding.errors import SpecificationError
from melding.quantities import Quantity, Shared, Supports, columns_of, shared_names
from melding.sources.base import Draws, Source, Variables, regression_shift
from melding.sources.datasets import load_group, named_variables
from melding.sources.melded import stored_prior, with_inherited_error
from melding.sources.selection import select
from melding.sources.stated import StatedSource
from melding.sources.weights import weighted, with_weight_column
from melding.support import Support


class DrawsSource(StatedSource):
    """A state is the number of a draw, so the user's arrays are never copied whole."""

    def __init__(
        self,
        name: str,
        shared: Shared,
        posterior: Any,
        prior: Any = None,
        support: Supports = None,
        weights: Any = None,
    ) -> None:
        self.name = name
        names = shared_names(name, shared)
        if isinstance(posterior, pd.DataFrame) and np.size(weights) == len(posterior) > 1:
            posterior, weights = with_weight_column(name, posterior, weights), None
        tree, dataset = load_group(name, posterior, "posterior")
        self._variables = named_variables(dataset)
        self.layouts = {variable: layout for variable, (layout, _) in self._variables.items()}
        quantities, values = select(name, names, self._variables)
        quantities = _whole_numbers_marked(quantities, values, prior)
        if prior is None:
            prior = stored_prior(name, tree, quantities)
        self.declare(names, quantities, prior, support)
        chains = values.reshape(dataset.sizes["chain"], -1, values.shape[1])
        states = np.arange(len(values)).reshape(chains.shape[:2])
        draws = given_draws(self, tree, chains, states, weights)
        self.given = with_inherited_error(tree, quantities, draws)

    def variables(self, states: Array) -> Variables:
        return {
            name: (layout, values[states]) for name, (layout, values) in self._variables.items()
        }

    def scalars(self, states: Array) -> Variables:
        # More draws cannot be had, so a few are enough to tell stage two how long to run.
        few = [(name, pair) for name, pair in self._variables.items() if not pair[0].shape][:32]
        return {name: (layout, values[states]) for name, (layout, values) in few}

    def shifted(self, draws: Draws, index: Array, real: Array, step: Array) -> Variables:
        variables = self.variables(draws.state[index])
        for name, (_, values) in self._variables.items():
            if values.dtype.kind != "f":
                continue
            flat, moved = (
                values.reshape(len(values), -1),
                variables[name][1].reshape(len(index), -1),
            )
            for start in range(0, flat.shape[1], 32):
                block = flat[:, start : start + 32]
                columns = np.flatnonzero(np.isfinite(block).all(axis=0) & (block % 1).any(axis=0))
                scale = _apparent_support(block[:, columns])
                outputs = scale.to_real(block[:, columns])
                shift = regression_shift(real, outputs, index, step)
                moved[:, start + columns] = scale.from_real(outputs[index] + shift)
            variables[name] = variables[name][0], moved.reshape(len(index), *values.shape[1:])
        return variables


def _whole_numbers_marked(quantities: list[Quantity], values: Array, prior: Any) -> list[Quantity]:
    """Many tools save integers as floats, and round large reals to whole numbers."""
    whole = (values == np.floor(values)).all(axis=0) & (np.abs(values).max(axis=0) < 1e12)
    for quantity, own in zip(quantities, columns_of(quantities), strict=True):
        named = isinstance(prior, Mapping)
        part = prior.get(quantity.name, prior.get(quantity.variable)) if named else prior
        if hasattr(part, "logpdf") and values[:, own].std(axis=0).min() > 100:
            whole[own] = False
    return [
        replace(quantity, support=Support.of(len(own), integer=whole[own].all()))
        for quantity, own in zip(quantities, columns_of(quantities), strict=True)
    ]


def _apparent_support(values: Array) -> Support:
    """Bounds at 0 or 1 that the draws respect, and come near enough to for it to matter."""
    low, high, reach = values.min(axis=0), values.max(axis=0), 2 * values.std(axis=0)
    lower = np.where((low >= 0) & (low < reach), 0, -np.inf)
    upper = np.where((low >= -1) & (high <= 1) & (1 - high < reach), 1, np.inf)
    return Support.of(values.shape[1], lower, upper)


def given_draws(
    source: Source, tree: xr.DataTree, shared: Array, states: Array, weights: Any = None
) -> Draws:
    """Check a fit that the user brings, shaped (chain, draw, ...), and wrap it."""
    context = f"Sub-model {source.name!r}"
    attrs = tree["posterior"].attrs if "posterior" in tree.children else tree.attrs
    support = source.support
    _check_columns(source, ~np.isfinite(shared), "are not finite. Find the cause, and refit")
    outside = (shared < support.lower) | (shared > support.upper)
    _check_columns(
        source,
        outside | (support.integer & (shared % 1 != 0)),
        "lie outside the support of its prior. Give the prior that the fit used, on this scale",
    )
    if shared.shape[1] < 4:
        raise SpecificationError(
            f"{context} has {shared.shape[1]} draws a chain. Melding needs a sample from the "
            "posterior, not a point estimate: run MCMC, or use Submodel.from_summary."
        )
    _check_columns(
        source,
        (shared == shared[0, 0]).all(axis=(0, 1)) & ~support.integer & np.ones(shared.shape, bool),
        "have one and the same value. Share a quantity that the fit estimated",
    )
    sampler = tree["sample_stats"].to_dataset() if "sample_stats" in tree.children else xr.Dataset()
    divergent = float(sampler["diverging"].mean()) if "diverging" in sampler else 0.0
    variational = attrs.get("method") == "variational"
    approximate = "its draws are variational" if variational else attrs.get("approximate", "")
    draws = Draws.from_chains(shared, states, divergent, approximate)
    worst = int(draws.r_hat.argmax())
    if draws.r_hat[worst] > convergence.MAX_R_HAT:
        raise SpecificationError(
            f"{context}: the chains have not converged for {source.column_names[worst]!r} (R-hat "
            f"{draws.r_hat[worst]:.2f}, above {convergence.MAX_R_HAT}). Run them longer or "
            "reparameterise, then meld the new fit."
        )
    return weighted(source.name, draws, tree, shared.shape[:2], weights)


def _check_columns(source: Source, bad: Array, complaint: str) -> None:
    counts = bad.sum(axis=(0, 1))
    if counts.any():
        raise SpecificationError(
            f"Sub-model {source.name!r}: {counts.max()} draws of "
            f"{source.column_names[counts.argmax()]!r} {complaint}."
        )
