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
MOST_MODES = 16
LEAST_ODDS = 1e-4  # of a mode against the draws
LEAST_VARIANCE = 0.02  # that it would add, as a share of theirs


def missed_modes(
    density: StateDensity, start: Array, states: Array, rng: np.random.Generator
) -> NormalMixture | None:
    """Normals at the draws in ``states`` and at each peak that a valley cuts off from them.

    None if no such peak has the mass to matter.
    """
    noise = rng.standard_normal((SCOUTS, density.size)) * np.geomspace(1, 30, SCOUTS)[:, None]
    known = states[:: max(1, len(states) // 500)]
    frame = NormalMixture.fit_normal(known)
    reach = np.quantile(frame.distance(known), 0.99)
    peaks, strides = _climb(density, start + noise, lambda points: frame.distance(points) > reach)
    sd = np.maximum(known.std(axis=0), 1e-300)
    # One that is still climbing may be on its way down a funnel, where there is no mass.
    peaks = peaks[(strides < 0.02 * sd).all(axis=1)]
    if not len(peaks) or not len(peaks := peaks[_is_cut_off(density, peaks, known, frame)]):
        return None
    log_mass = float(np.mean(density.log_density(known) - frame.log_density(known)))
    found: list[NormalMixture] = []
    heights, unclaimed = density.log_density(peaks), np.ones(len(peaks), bool)
    for row in np.argsort(-heights):
        wanted = unclaimed[row] and len(found) < MOST_MODES
        if not wanted or (normal := _laplace(density, peaks[row], sd)) is None:
            continue
        unclaimed &= normal.distance(peaks) > 1
        log_odds = heights[row] - normal.log_peaks[0] - log_mass
        # A light mode matters if it is far enough away to add to the variance.
        weight = log_odds + 2 * np.log(frame.distance(normal.means)[0])
        if log_odds > np.log(LEAST_ODDS) and weight > np.log(LEAST_VARIANCE):
            found.append(normal)
    shares = [0.5] + [0.5 / max(len(found), 1)] * len(found)
    return NormalMixture.blend([frame, *found], shares) if found else None


def _is_cut_off(density: StateDensity, peaks: Array, known: Array, frame: NormalMixture) -> Array:
    nearest = known[KDTree(frame.whiten(known)[0]).query(frame.whiten(peaks)[0])[1]]
    paths = nearest + np.linspace(0, 1, 25)[:, None, None] * (peaks - nearest)
    along = density.log_density(paths.reshape(-1, density.size)).reshape(25, -1)
    typical = np.median(density.log_density(known))
    return along.min(axis=0) < np.minimum(np.maximum(typical, along[-1]) - DIP, along[-1] - 1)


def _laplace(density: StateDensity, peak: Array, scale: Array) -> NormalMixture | None:
    """The normal with the density's curvature, unless the point is no peak."""
    steps = np.diag(1e-3 * scale)
    above, below = np.split(density.gradient(peak + np.vstack([steps, -steps]))[1], 2)
    curvature = (below - above) * scale / 2e-3  # in units of the scale
    values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    if values[0] <= 1e-9 * abs(values[-1]):
        return None
    return NormalMixture.around(peak[None], (axes / values) @ axes.T * np.outer(scale, scale))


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
