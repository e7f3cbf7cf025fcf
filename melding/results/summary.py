"""The table of posterior summaries."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from melding import convergence
from melding.errors import SpecificationError
from melding.quantities import unknown_name
from melding.sources.datasets import load_group, named_variables
from melding.sources.melded import check_format

COLUMNS = ["mean", "sd", "q05", "q50", "q95", "mcse_mean", "ess", "r_hat"]


def summary(
    fit: xr.DataTree | Mapping[str, xr.DataTree], var_names: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """Summarise a fit, by ArviZ's labels, or a dict of fits, by (key, label).

    ``mcse_mean`` and ``ess`` count the error of every stage and of the estimated densities, which
    ``arviz.summary`` cannot see.
    """
    if not isinstance(fit, xr.DataTree | Mapping):
        raise SpecificationError(
            f"summary takes a fit or a dict of fits, not a {type(fit).__name__}. Call sample first."
        )
    if not isinstance(fit, xr.DataTree):
        tables = {key: summary(one, var_names) for key, one in fit.items()}
        return pd.concat(tables, names=["fit", "variable"])
    check_format(fit)
    posterior = load_group("fit", fit, "posterior")[1]
    variables = named_variables(posterior)
    stored = fit["mcse_mean"].to_dataset() if "mcse_mean" in fit.children else xr.Dataset()
    tables = {}
    for name in [var_names] if isinstance(var_names, str) else var_names or variables:
        if name not in variables:
            raise unknown_name("The fit has no variable", name, variables)
        layout, values = variables[name]
        if values.dtype.kind not in "fiub" or not layout.size:
            continue
        flat = values.reshape(len(values), -1).astype(float)
        chains = flat.reshape(posterior.sizes["chain"], -1, layout.size)
        with np.errstate(all="ignore"):
            sd = flat.std(axis=0, ddof=1)
            mcse = np.ravel(stored[name]) if name in stored else sd / convergence.ess(chains) ** 0.5
            ess = np.where(mcse > 0, (sd / mcse) ** 2, len(flat))
            quantiles = np.quantile(flat, [0.05, 0.5, 0.95], axis=0)
            columns = [flat.mean(axis=0), sd, *quantiles, mcse, ess, convergence.r_hat(chains)]
        tables[name] = pd.DataFrame(np.transpose(columns), layout.element_names(name), COLUMNS)
    return pd.concat(tables.values())
