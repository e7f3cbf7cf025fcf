"""A cheap search for modes that a fit's chains never visited."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from melding.arrays import Array
from melding.densities.normals import NormalMixture
from melding.sources.base import StateDensity

SCOUTS = 64
STEPS = 120
DIP = 4.0  # in log density, which chains seldom cross


def missed_modes(
    density: StateDensity, start: Array, states: Array, rng: np.random.Generator
) -> Array:
    """Peaks about as high as the draws in ``states``, and cut off from them by a valley."""
    noise = rng.standard_normal((SCOUTS, density.size)) * np.geomspace(1, 30, SCOUTS)[:, None]
    known = states[:: max(1, len(states) // 500)]
    frame = NormalMixture.fit_normal(known)
    reach = np.quantile(frame.distance(known), 0.99)
    peaks, strides = _climb(density, start + noise, lambda points: frame.distance(points) > reach)
    if not len(peaks):
        return peaks
    sd, heights = np.maximum(known.std(axis=0), 1e-300), density.log_density(peaks)
    # One that is still climbing may be on its way down a funnel, where there is no mass.
    high = (heights > np.median(density.log_density(known)) - 5) & (strides < 0.02 * sd).all(axis=1)
    peaks = peaks[high]
    if not len(peaks):
        return peaks
    nearest = known[KDTree(frame.whiten(known)[0]).query(frame.whiten(peaks)[0])[1]]
    paths = nearest + np.linspace(0, 1, 25)[:, None, None] * (peaks - nearest)
    along = density.log_density(paths.reshape(-1, density.size)).reshape(25, -1)
    return peaks[along.min(axis=0) < np.minimum(along[0], along[-1]) - DIP]


def _climb(
    density: StateDensity, points: Array, is_new: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Resilient propagation, from all the points at once. It needs no scale and no line search.

    Points are dropped once they come to ground that is not new.
    """
    strides, before = np.full(points.shape, 0.1), np.zeros(points.shape)
    for step in range(1, STEPS + 1):
        signs = np.sign(density.gradient(points)[1])
        turned = signs * before < 0
        strides *= np.where(turned, 0.5, np.where(signs * before > 0, 1.2, 1.0))
        before = signs * ~turned
        points = points + strides * before
        if step % 20 == 0:
            new = is_new(points)
            points, strides, before = points[new], strides[new], before[new]
            if not new.any():
                break
    return points, strides
