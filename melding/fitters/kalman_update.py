"""One ensemble Kalman update. Arrays have a row for each member."""

from __future__ import annotations

import numpy as np
from scipy import linalg

from ..errors import UnreliableResult


def standard_ensemble(rng: np.random.Generator, members: int, size: int) -> np.ndarray:
    """Normal draws whose sample mean is exactly 0 and covariance exactly I."""
    rows = np.empty((size, members))
    whitener = _draw_balanced(rng, rows, 0)
    return rows.T @ whitener.T


@np.errstate(over="ignore", invalid="ignore")
def assimilate(
    rng: np.random.Generator, ensemble: np.ndarray, residuals: np.ndarray, variance: float
) -> np.ndarray:
    """One stochastic Kalman update. Residuals are data minus prediction, with errors of one
    ``variance``."""
    members, size = ensemble.shape
    count = residuals.shape[1]
    centre, shortfall = _mean(ensemble), _mean(residuals)
    # One buffer for the anomalies and the noise: fresh arrays cost as much as the arithmetic.
    rows = np.empty((size + min(size, count), members))
    anomalies = np.subtract(ensemble.T, centre[:, None], out=rows[:size])
    spread = shortfall - residuals
    ridge = variance * (members - 1)
    if count <= members:
        gain = _ridge_solve(spread.T @ spread, ridge, (anomalies @ spread).T)
    else:
        gain = spread.T @ _ridge_solve(spread @ spread.T, ridge, anomalies.T)
    anomalies -= gain.T @ spread.T
    # The perturbed data act only through the gain, so draw their effect in the smaller space.
    root = np.linalg.qr(gain, mode="r") if size < count else gain
    mixing = _draw_balanced(rng, rows, size).T @ (np.sqrt(variance) * root)
    mixing[:size] += np.eye(size)
    updated = rows.T @ mixing
    updated += centre + shortfall @ gain
    return updated


def _mean(rows: np.ndarray) -> np.ndarray:
    """Ten times as fast as ``mean(axis=0)`` when there are few columns."""
    return np.full(len(rows), 1 / len(rows)) @ rows


def _draw_balanced(rng: np.random.Generator, rows: np.ndarray, first: int) -> np.ndarray:
    """Fill ``rows[first:]`` with noise. Returns W such that ``W @ rows`` is noise whose sample
    mean is 0 and covariance I, and which is uncorrelated with the earlier, centred, rows.

    Chance correlations would otherwise shrink the ensemble a little at every update.
    """
    noise = rng.standard_normal(out=rows[first:])
    noise -= _mean(noise.T)[:, None]
    gram = rows @ rows.T
    gram.flat[:: len(rows) + 1] *= 1 + 1e-12
    # Gram-Schmidt, by way of Cholesky.
    inverse = linalg.lapack.dtrtri(_cholesky(gram), lower=True, overwrite_c=True)[0]
    return inverse[first:] * np.sqrt(rows.shape[1] - 1)


def _cholesky(gram: np.ndarray) -> np.ndarray:
    factor, failed = linalg.lapack.dpotrf(gram.T, lower=True, overwrite_a=True)
    if failed or not np.isfinite(factor.trace()):
        raise UnreliableResult(
            "The ensemble has collapsed, or its predictions overflow. Narrow the priors, or use "
            "the default fitter."
        )
    return factor


def _ridge_solve(gram: np.ndarray, ridge: float, right: np.ndarray) -> np.ndarray:
    # Data far more precise than the ensemble would leave the ridge lost in rounding.
    gram.flat[:: len(gram) + 1] += max(ridge, 1e-13 * gram.trace())
    return linalg.lapack.dpotrs(_cholesky(gram), right, lower=True)[0]
