"""The pooled prior as a table, so that the fit can be melded again."""

import numpy as np
import xarray as xr

from melding.densities.automatic import parameter_count
from melding.densities.estimate import spread_to_real
from melding.densities.sample import window_over
from melding.errors import SpecificationError, UnreliableResult
from melding.staged.stage_two import StageTwo
from melding.staged.terms import BoundFactor

MOST_COLUMNS = 60
MOST_ERRORS = 32


def pooled_prior(stage: StageTwo) -> xr.Dataset | None:
    """None where a marginal that the run did not need cannot be had, or there are too many."""
    graph, rng, region = stage.graph, stage.rng, stage.points
    if region.shape[1] > MOST_COLUMNS:
        return None
    keys = dict.fromkeys(key for factor in stage.plan.pool for key in factor.keys)
    try:
        marginals = stage.stage_one.marginals(keys, region, rough=True)
    except (SpecificationError, UnreliableResult):
        return None
    if any(m.covers and m.covers(region[:, k.columns]).mean() < 0.95 for k, m in marginals.items()):
        return None
    support = graph.support
    window = window_over(spread_to_real(support, region, rng))
    count = 1000 + 3 * parameter_count(region.shape[1])
    with np.errstate(over="ignore"):
        points = support.smoothed().from_real(window.sample(2 * count, rng))
    # On the log scale the window can reach absurdly far.
    reach = region.max(axis=0) - region.min(axis=0) + 3 * support.integer
    points = points[(np.abs(points - np.median(region, axis=0)) <= 1.5 * reach).all(axis=1)][:count]
    if len(points) < count / 2:
        return None  # No normal describes this posterior, as when a value is censored.
    points = np.where(support.integer, np.rint(points), points)
    factors = [BoundFactor(factor, marginals) for factor in stage.plan.pool]
    log_density = np.sum([factor(points[:, factor.columns]) for factor in factors], axis=0)
    points, log_density = points[np.isfinite(log_density)], log_density[np.isfinite(log_density)]
    changes = [c for f in factors for c in f.errors(points[:, f.columns]).values()]
    errors = np.concatenate([np.zeros((1, len(points))), *changes])
    if len(errors) > MOST_ERRORS:
        errors = rng.choice([-1, 1], (MOST_ERRORS, len(errors))) @ errors / MOST_ERRORS**0.5
    names = np.repeat(list(graph.quantities), [len(own) for own in graph.quantities.values()])
    covered = np.concatenate([factor.columns for factor in factors])
    normalised = (
        len(covered) == len(names)
        and all(marginal.normalised for marginal in marginals.values())
        and all(f.is_density for f in stage.plan.pool)
    )
    return xr.Dataset(
        {
            "points": (("point", "column"), points),
            "log_density": ("point", log_density),
            "errors": (("error", "point"), errors.astype(np.float32)),
            "quantity": ("column", names),
            "lower": ("column", support.lower),
            "upper": ("column", support.upper),
            "integer": ("column", support.integer),
        },
        {"column": graph.column_names},
        {"flat": int(all(m.flat for m in marginals.values())), "normalised": int(normalised)},
    )
