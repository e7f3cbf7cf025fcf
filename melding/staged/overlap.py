"""Normal approximations to stage one: where the meld will lie, and who can supply it."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import linalg

from melding.arrays import Array, affine_fit, central_differences, moments, normalised
from melding.densities.estimate import spread_to_real
from melding.densities.normals import NormalMixture
from melding.graph import Graph
from melding.sources.base import Draws
from melding.staged.terms import BoundFactor
from melding.support import Support

REGION_POINTS = 4000


def inside(support: Support, draws: Draws) -> Array:
    """The draws' weights, with none outside the support."""
    return draws.weights * support.contains(draws.shared)


def first_region(
    graph: Graph,
    fits: Mapping[str, Draws],
    rng: np.random.Generator,
    correction: Sequence[BoundFactor] = (),
) -> Array:
    """Points from the product of normal fits to each posterior, on the user's scale.

    ``correction`` is what pooling multiplies that product by, if it is known already.
    """
    size = len(graph.column_names)
    precision, pull = np.zeros((size, size)), np.zeros(size)
    for name, columns in graph.columns.items():
        support, draws = graph.support[columns], fits[name]
        weights = inside(support, draws)
        if np.count_nonzero(weights) < 10 * len(columns):
            continue
        points = spread_to_real(support, draws.shared[weights > 0], rng).clip(-1e100, 1e100)
        mean, covariance = moments(points, weights[weights > 0])
        if draws.r_hat.max() > 1.5:
            # Alone it may be improper, so its draws say little.
            covariance = 100 * np.diag(np.diag(covariance))
        own = np.linalg.inv(covariance + 1e-8 * np.diag(np.diag(covariance)))
        precision[np.ix_(columns, columns)] += own
        pull[columns] += own @ mean
    precision += np.diag(np.where(np.diag(precision) > 0, 0, 0.25))
    normal = NormalMixture.from_precision(precision, pull)
    if correction and not graph.support.integer.any():
        normal = _corrected(graph, normal, correction, rng)
    values = graph.support.smoothed().from_real(normal.sample(max(REGION_POINTS, 10 * size), rng))
    values = np.where(graph.support.integer, np.rint(values), values)
    for name, columns in graph.columns.items():
        if graph.is_mixed_member(name):
            draws = fits[name]
            values[:, columns] = draws.shared[rng.choice(len(draws), len(values), p=draws.weights)]
    return values.clip(graph.support.lower, graph.support.upper)


def _corrected(
    graph: Graph, normal: NormalMixture, factors: Sequence[BoundFactor], rng: np.random.Generator
) -> NormalMixture:
    """Times a quadratic fit to the log of the factors, unless that changes it past recognition."""
    support, points = graph.support, normal.sample(200 + 2 * len(graph.support), rng)
    # Each fit was made on the real line, so each brought a Jacobian where the meld has one.
    surplus = np.bincount(np.concatenate(list(graph.columns.values()))) - 1
    gradient = -surplus * support.derivatives(points)[1]
    steps = 1e-4 * points.std(axis=0)
    with np.errstate(all="ignore"):
        for factor in factors:
            own, term = factor.columns, factor.term(support)
            gradient[:, own] += central_differences(term.log_density, points[:, own], steps[own])
    offset, curvature = affine_fit(points, gradient)
    precision = np.linalg.inv(normal.covariances[0])
    pull = precision @ normal.means[0] + offset
    corrected = precision - (curvature + curvature.T) / 2
    change = linalg.eigvalsh(corrected, precision)
    modest = 0.1 < change[0] <= change[-1] < 10
    return NormalMixture.from_precision(corrected, pull) if modest else normal


def weights_towards(
    support: Support, values: Array, log_weight: Array, region: Array, trusted: float = 0.99
) -> Array:
    """Roughly the weights that turn these draws into the region's, from normal fits to both.

    The draws' own weights say only which are usable: what counts is where the draws lie. Their
    normal fit is followed out to the ``trusted`` share of them.
    """
    usable = support.contains(values) & np.isfinite(log_weight)
    weights = np.zeros(len(values))
    if np.count_nonzero(usable) > values.shape[1] + 1:
        rng = np.random.default_rng(0)
        points = spread_to_real(support, values[usable], rng).clip(-1e100, 1e100)
        own = NormalMixture.fit_normal(points)
        aim = NormalMixture.fit_normal(spread_to_real(support, region, rng))
        # A normal's tails would give a heavy-tailed supply's outliers all the weight.
        near = own.clamp(points, float(np.quantile(own.distance(points), trusted)))[0]
        ratio = aim.log_density(points) - own.log_density(near)
        weights[usable] = normalised(ratio)
    return weights
