"""Smooth PyTensor stand-ins for log densities that only NumPy can evaluate.

A stand-in is a quadratic, plus a cubic spline through what that misses, in a box around the meld.
Outside the box it falls away, so that no sampler is drawn to where nothing was fitted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import ndimage

from melding.arrays import Array, LogDensity, moments
from melding.support import Support

TOLERANCE = 0.005  # sd of the error in the log density, and so the most it moves a mean, in sds
TAIL_TOLERANCE = 0.05  # the same, over points stretched into the tails
LEAST_REACH = 8.0  # sds from the centre to each face of the box
NODES = {1: (65, 1025), 2: (33, 129), 3: (21, 41), 4: (15,)}  # tried in turn, along each axis
MOST_COLUMNS = 200
CHECKED_POINTS = 4000

# The weights of four neighbouring nodes, as cubics in the distance past the second.
_BASIS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


@dataclass(frozen=True, eq=False)
class StandIn:
    """In coordinates z = (real - centre) @ whitener, in which the box is |z| <= reach."""

    centre: Array
    whitener: Array
    reach: float
    slope: Array
    concave: Array  # the part of the quadratic that carries on beyond the box
    convex: Array
    spline: Array  # coefficients, with one more node than the box has at each end
    error: float = np.inf

    @property
    def kind(self) -> tuple[int, ...]:
        return len(self.centre), *self.spline.shape[:1]

    def __str__(self) -> str:
        form = f"spline on {self.spline.size:,} nodes" if self.spline.size else "quadratic"
        return f"{form}, error {self.error:.1g}"

    def __call__(self, real: Array) -> Array:
        z = (real - self.centre) @ self.whitener
        held = z.clip(-self.reach, self.reach)
        excess = np.abs(z - held)
        total = z @ self.slope - (excess * (self.reach + excess)).sum(axis=1)
        total += ((z @ self.concave) * z + (held @ self.convex) * held).sum(axis=1)
        if self.spline.size:
            places = 1 + (held / self.reach + 1) * (len(self.spline) - 3) / 2
            total += ndimage.map_coordinates(self.spline, places.T, prefilter=False, mode="mirror")
        return total


def log_density(stand_ins: Sequence[StandIn], real: Any) -> Any:
    """The sum of stand-ins of one kind. ``real`` is symbolic, with a row for each."""

    def stacked(field: str) -> Array:
        return np.array([getattr(stand_in, field) for stand_in in stand_ins])

    def times(rows: Any, field: str) -> Any:
        return (rows[:, :, None] * stacked(field)).sum(axis=1)

    z, reach = times(real - stacked("centre"), "whitener"), stacked("reach")[:, None]
    held = pt.clip(z, -reach, reach)
    excess = pt.abs(z - held)
    terms = z * (stacked("slope") + times(z, "concave")) + held * times(held, "convex")
    total = (terms - excess * (reach + excess)).sum()
    return total + _spline(stacked("spline"), held / reach) if stand_ins[0].spline.size else total


def _spline(tables: Array, unit: Any) -> Any:
    count, size, dimensions = len(tables), tables.shape[1], tables.ndim - 1
    places = (pt.switch(pt.isnan(unit), 0, unit) + 1) * ((size - 3) / 2)
    first = pt.minimum(pt.floor(places).astype("int64"), size - 4)
    past = (places - first)[:, :, None]
    corners = np.array(list(itertools.product(range(4), repeat=dimensions)))
    strides = size ** np.arange(dimensions)[::-1]
    offsets = np.arange(count)[:, None] * size**dimensions + corners @ strides
    terms = pt.as_tensor(tables.ravel())[(first * strides).sum(axis=1)[:, None] + offsets]
    for axis in range(dimensions):
        t, (a, b, c, d) = past[:, axis], _BASIS[:, corners[:, axis]]
        terms = terms * (a + t * (b + t * (c + t * d)))
    return terms.sum()


def fit(function: LogDensity, support: Support, region: Array) -> StandIn | None:
    """The simplest stand-in that is accurate over ``region``, if any is.

    ``function`` and ``region`` are on the user's scale, and the stand-in is on the real line.
    """
    dimensions = region.shape[1]
    if dimensions > MOST_COLUMNS:
        return None

    def snapped(real: Array) -> Array:
        whole = np.rint(real).clip(support.lower, support.upper)
        return np.where(support.integer, whole, real)

    def target(real: Array) -> Array:
        chunks = np.array_split(real, 1 + real.size // 200_000)
        with np.errstate(all="ignore"):
            return np.concatenate([function(support.from_real(snapped(c))) for c in chunks])

    real = support.to_real(region)
    near = real[:: max(1, len(real) // CHECKED_POINTS)]
    far = snapped(near + (near - real.mean(axis=0)) / dimensions**0.5)
    truths = target(near), target(far)
    if not np.isfinite(truths).all():
        return None
    for nodes in (0, *NODES.get(dimensions, ())):
        stand_in = _interpolant(target, *_frame(real, support.integer, nodes), nodes)
        error, tail_error = (
            float(np.std(stand_in(points) - truth))
            for points, truth in zip((near, far), truths, strict=True)
        )
        if error < TOLERANCE and tail_error < TAIL_TOLERANCE:
            return replace(stand_in, error=error)
    return None


def _frame(real: Array, integer: Array, nodes: int) -> tuple[Array, Array, float]:
    """The centre, a root of the covariance, and the reach. Nodes fall on whole numbers."""
    centre, covariance = moments(real)
    root = np.linalg.cholesky(covariance).T
    if integer.any():
        centre = np.where(integer, np.rint(centre), centre)
        sd = np.sqrt(np.diag(covariance))
        root = np.diag(np.where(integer, np.ceil(sd + 1e-9), sd))
    reach = max(LEAST_REACH, 2 * float(np.abs((real - centre) @ np.linalg.inv(root)).max()))
    if integer.any() and nodes:
        cell, sd = 2 * reach / (nodes - 1), np.diag(root)
        root = np.diag(np.where(integer, np.ceil(sd * cell) / cell, sd))
    return centre, root, reach


def _interpolant(
    target: LogDensity, centre: Array, root: Array, reach: float, nodes: int
) -> StandIn:
    slope, quadratic = _differences(lambda z: target(centre + z @ root), len(centre))
    values, vectors = np.linalg.eigh(quadratic)
    concave = (vectors * np.minimum(values, 0)) @ vectors.T
    smooth = StandIn(
        centre, np.linalg.inv(root), reach, slope, concave, quadratic - concave, np.empty(0)
    )
    if not nodes:
        return smooth
    axis = np.arange(-1, nodes + 1) * 2 * reach / (nodes - 1) - reach
    z = np.stack(np.meshgrid(*[axis] * len(centre), indexing="ij"), axis=-1)
    residual = target(centre + z.reshape(-1, len(centre)) @ root).reshape(z.shape[:-1])
    residual -= z @ slope + ((z @ quadratic) * z).sum(axis=-1)
    known = np.isfinite(residual)
    residual[~known] = residual[known].min(initial=0) - 30
    return replace(smooth, spline=ndimage.spline_filter(residual, mode="mirror"))


def _differences(function: Callable[[Array], Array], size: int) -> tuple[Array, Array]:
    """b and Q in b.z + z'Qz, from unit steps: exact for a quadratic, and zero if undefined."""
    first, second = np.triu_indices(size)
    axes = np.eye(size)
    steps = axes[first] + axes[second] * (first != second)[:, None]
    heights = function(np.vstack([np.zeros(size), steps, -steps]))
    if not np.isfinite(heights).all():
        return np.zeros(size), np.zeros((size, size))
    up, down = (heights[1:] - heights[0]).reshape(2, -1)
    even = np.zeros((size, size))
    even[first, second] = even[second, first] = (up + down) / 2
    diagonal = np.diag(even)
    mixed = (even - diagonal - diagonal[:, None]) / 2
    return ((up - down) / 2)[first == second], np.where(axes > 0, even, mixed)
