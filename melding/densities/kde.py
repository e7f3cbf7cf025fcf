"""Gaussian kernel density estimation, binned where that is accurate."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.special import logsumexp

from melding.arrays import Array, effective_count
from melding.densities.normals import NormalMixture
from melding.densities.sample import Sample

CELL = 0.2  # bandwidths
HALF_WIDTH = {1: 4096, 2: 320}  # most cells on either side of the mean
FAINT = 1e-7  # of the peak; below this, the nearest kernels are summed instead


@dataclass(frozen=True)
class KDE:
    """A plain estimate with Scott's bandwidth, times ``smoothing``."""

    smoothing: float = 1.0

    def fit(self, sample: Sample, rng: np.random.Generator) -> KernelDensity:
        if sample.dimensions not in HALF_WIDTH:
            sample = sample.thinned(4000, rng)
        count = effective_count(sample.weights)
        bandwidth = self.smoothing * count ** (-1 / (sample.dimensions + 4))
        kernel = NormalMixture.fit_normal(sample.points, sample.weights).widened(bandwidth**2)
        used = sample.weights > 0
        return KernelDensity(kernel, kernel.whiten(sample.points[used])[0], sample.weights[used])


@dataclass(frozen=True, eq=False)
class KernelDensity:
    kernel: NormalMixture
    centres: Array  # in bandwidths from the kernel's mean
    weights: Array

    def log_density(self, points: Array) -> Array:
        white = np.nan_to_num(self.kernel.whiten(points)[0], nan=1e100).clip(-1e100, 1e100)
        binned = white.shape[1] in HALF_WIDTH
        return self.kernel.log_peaks[0] + (self._binned(white) if binned else self._summed(white))

    def _summed(self, white: Array) -> Array:
        offsets = np.log(self.weights) - (self.centres**2).sum(axis=1) / 2
        chunks = np.array_split(white, 1 + len(white) // 512)
        sums = [logsumexp(chunk @ self.centres.T + offsets, axis=1) for chunk in chunks]
        return np.concatenate(sums) - (white**2).sum(axis=1) / 2

    def _binned(self, white: Array) -> Array:
        half, spline, floor = self._grid
        result = ndimage.map_coordinates(
            spline, (white / CELL + half).clip(0, 2 * half).T, prefilter=False, mode="mirror"
        )
        far = (result < floor) | (np.abs(white) / CELL > half - 30).any(axis=1)
        if far.any():
            distances, nearest = self._tree.query(white[far], list(range(1, 33))[: self._tree.n])
            result[far] = logsumexp(np.log(self.weights[nearest]) - distances**2 / 2, axis=1)
        return result

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.centres)

    @cached_property
    def _grid(self) -> tuple[int, Array, float]:
        dimensions = self.centres.shape[1]
        half = int(min(np.abs(self.centres).max() / CELL + 62, HALF_WIDTH[dimensions]))
        shape = (2 * half + 1,) * dimensions
        inside = (np.abs(self.centres) / CELL < half).all(axis=1)
        places = self.centres[inside] / CELL + half
        corners, fractions = places.astype(int), places % 1
        mass = np.zeros(np.prod(shape))
        for offset in itertools.product((0, 1), repeat=dimensions):
            shares = np.where(offset, fractions, 1 - fractions).prod(axis=1) * self.weights[inside]
            mass += np.bincount(
                np.ravel_multi_index((corners + offset).T, shape), shares, len(mass)
            )
        # Linear binning has already spread each point by a variance of 1/6 of a cell.
        sd = np.sqrt(CELL**-2 - 1 / 6)
        smooth = ndimage.gaussian_filter(mass.reshape(shape), sd, mode="constant", truncate=8)
        smooth *= (np.sqrt(2 * np.pi) / CELL) ** dimensions
        floor = FAINT * smooth.max() + 1e-290
        return half, ndimage.spline_filter(np.log(smooth + 1e-5 * floor)), float(np.log(floor))
