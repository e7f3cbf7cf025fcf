"""Deterministics that use variables from several parts, and so belong to none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from melding import convergence
from melding.meld import Meld
from melding.pooling import PoolingRule
from melding.pymc.compile import batched
from melding.pymc.snapshot import Snapshot
from melding.pymc.transplant import Transplant
from melding.results import summary
from melding.results.posterior import Axes
from melding.submodel import Submodel


class SpanningMeld(Meld):
    """A split model, whose results also hold those Deterministics, under their own names."""

    def __init__(
        self,
        submodels: Sequence[Submodel],
        rule: PoolingRule,
        snapshot: Snapshot,
        spanning: Sequence[Any],
        homes: Mapping[str, str],
    ) -> None:
        """``homes`` gives each free variable's name in a fit."""
        super().__init__(submodels, rule)
        self.snapshot, self.spanning = snapshot, spanning
        used = set().union(*map(snapshot.parents, spanning))
        self.homes = {rv: homes[rv.name] for rv in snapshot.free if rv in used}

    def compare(self, *args: Any, **options: Any) -> dict[str, xr.DataTree]:
        fits = super().compare(*args, **options)
        for fit in fits.values():
            self._extend(fit)
        return fits

    def to_pymc(self, **options: Any) -> Any:
        model = super().to_pymc(**options)
        transplant = Transplant(self.snapshot, model)
        for rv, name in self.homes.items():
            if name in model.named_vars:  # a part that sends a message brings no variables
                transplant.replace(rv, model[name])
        for rv in self.snapshot.observed:
            transplant.replace(rv, transplant.copy(self.snapshot.value_of[rv]))
        for variable in self.spanning:
            if self.snapshot.parents(variable) <= transplant.copies.keys():
                transplant.add_deterministic(variable)
        return model

    def _extend(self, fit: xr.DataTree) -> None:
        snapshot, posterior, errors = (
            self.snapshot,
            fit["posterior"].to_dataset(),
            fit["mcse_mean"].to_dataset(),
        )
        size = posterior.sizes["chain"], posterior.sizes["draw"]
        values = np.tile(snapshot.initial_values, (size[0] * size[1], 1))
        for rv, name in self.homes.items():
            values[:, snapshot.value_places[rv]] = posterior[name].values.reshape(len(values), -1)
        results = batched(snapshot.values, snapshot.of_values(self.spanning))(values)
        # Earlier stages' errors are known for the inputs only, so take the worst of those.
        inputs_ess = summary(fit, list(self.homes.values()))["ess"].min()
        axes = Axes(set(map(str, posterior.data_vars)) | {v.name for v in self.spanning})
        axes.coords = {str(dim): labels.values for dim, labels in posterior.coords.items()}
        for variable, result in zip(self.spanning, results, strict=True):
            name, shape = variable.name, result.shape[1:]
            dims = axes.add("", name, snapshot.layout(name, shape))
            coords = {dim: axes.coords[dim] for dim in dims}
            chains = result.reshape(*size, -1).astype(float)
            ess = np.minimum(convergence.ess(chains), inputs_ess)
            error = (chains.std(axis=(0, 1)) / ess**0.5).reshape(shape)
            draws = xr.DataArray(result.reshape(*size, *shape), coords, ("chain", "draw", *dims))
            posterior = posterior.assign({name: draws})
            errors = errors.assign({name: xr.DataArray(error, coords, dims)})
        fit["posterior"], fit["mcse_mean"] = xr.DataTree(posterior), xr.DataTree(errors)
