"""Where the meld's precision comes from."""

import numpy as np
import pandas as pd

from melding.assess.likelihood import (
    CURVATURE_POINTS,
    likelihoods,
    loosest_support,
    on_real_line,
    slope_and_curvature,
)
from melding.assess.reweight import trusted_run
from melding.densities.estimate import spread_to_real
from melding.plan import Plan
from melding.pooling.rule import Power
from melding.staged.stage_one import StageOne
from melding.staged.terms import BoundFactor


def information(plan: Plan, one: StageOne) -> pd.DataFrame:
    r"""With precisions :math:`P_m` adding up to :math:`\Sigma^{-1}`, the terms
    :math:`\Sigma P_m \Sigma` add up to :math:`\Sigma`. Their diagonals give the shares."""
    stage, graph = trusted_run(plan, one).stage, plan.graph
    support, size = loosest_support(graph), len(graph.column_names)
    keys = dict.fromkeys(key for factor in stage.plan.pool for key in factor.keys)
    marginals = one.marginals(keys, stage.points)
    rows = stage.rng.integers(len(stage.points), size=CURVATURE_POINTS + 10 * size)
    points = spread_to_real(support, stage.points[rows], stage.rng)
    terms = []
    for factor in stage.plan.pool:
        bound = BoundFactor(factor, marginals)
        density = on_real_line(bound, support[bound.columns])
        curvature = slope_and_curvature(density, points[:, bound.columns])[1]
        owner = factor.key.submodel if isinstance(factor, Power) else "::pool"
        terms.append(((owner, "prior"), bound.columns, _positive_part(curvature)))
    for name, part in likelihoods(one).items():
        terms.append(((name, "data"), part.columns, part.precision))
    total = np.zeros((size, size))
    for _, columns, precision in terms:
        total[np.ix_(columns, columns)] += precision
    covariance = np.linalg.inv(total)
    shares = {(name, part): np.zeros(size) for name in graph.sources for part in ("data", "prior")}
    for label, columns, precision in terms:
        variance = ((covariance[:, columns] @ precision) * covariance[:, columns]).sum(axis=1)
        shares[label] = shares.get(label, 0) + variance / np.diag(covariance)
    index = pd.MultiIndex.from_tuples(shares, names=["submodel", "part"])
    return pd.DataFrame(list(shares.values()), index, graph.column_names)


def _positive_part(matrix: np.ndarray) -> np.ndarray:
    """A prior that curves upwards, between modes or in a heavy tail, brings no precision."""
    unit = np.sqrt(np.abs(np.diag(matrix))) + 1e-150
    values, axes = np.linalg.eigh(matrix / unit / unit[:, None])
    return (axes * values.clip(0)) @ axes.T * unit * unit[:, None]
