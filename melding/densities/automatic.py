"""The default: the simplest estimator that held-out draws cannot fault where it matters."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from melding.arrays import Array
from melding.densities.kde import KDE
from melding.densities.log_polynomial import NODES, LogPolynomial
from melding.densities.normals import NormalMixture
from melding.densities.parametric import Mixture, Normal, SkewNormal
from melding.densities.sample import Density, Estimator, Sample
from melding.densities.weighted import Weighted, WindowedDensity

CLEAR_GAIN = 1.5  # standard errors by which a richer estimator must win
LEAST_GAIN = 1e-5  # in mean log density
TRIAL_POINTS = 60_000
PLENTY = 10_000  # effective draws under the window


@dataclass(frozen=True)
class Automatic:
    """Chooses among normal, skewed, mixture and kernel estimates, plain or under a window.

    With ``skewed``, it starts from a skewed estimate whether or not these draws show the need.
    """

    skewed: bool = False

    def fit(self, sample: Sample, rng: np.random.Generator) -> Density:
        return self.choose(sample, rng)[0].fit(sample, rng)

    def choose(
        self, sample: Sample, rng: np.random.Generator, windowed: bool = False
    ) -> tuple[Estimator, Estimator | None]:
        """The choice, and a rival whose disagreement shows the error of having chosen."""
        tilted = sample.in_window[0]
        share = tilted.effective / sample.effective
        if not windowed and (
            share > 0.9 or tilted.effective < 20 * parameter_count(sample.dimensions)
        ):
            overall = _climb(_folds(sample, rng), rng, self.skewed)
            return overall.estimator, overall.rival
        folds = _folds(tilted, rng)
        local = _climb(folds, rng, self.skewed)
        if not windowed and tilted.effective < PLENTY:
            # Only a simple plain fit can do better, by also using the draws outside the window.
            overall = _climb(_folds(sample, rng), rng, self.skewed, simple=True)
            if not _is_clear(_local_gains(overall, local, folds, sample.window, rng), folds):
                return overall.estimator, overall.rival or Weighted(local.estimator)
        return Weighted(local.estimator), local.rival and Weighted(local.rival)


def parameter_count(dimensions: int) -> int:
    """Of one weighted normal component."""
    return (dimensions + 1) * (dimensions + 2) // 2


def continued(estimator: Estimator, density: Density) -> Estimator:
    """The estimator, set to start from the given fit if it is one that iterates."""
    if isinstance(estimator, Weighted) and isinstance(density, WindowedDensity):
        return Weighted(continued(estimator.inner, density.tilted))
    if isinstance(estimator, Mixture) and isinstance(density, NormalMixture):
        return replace(estimator, start=density)
    return estimator


@dataclass
class _Trial:
    estimator: Estimator
    fits: list[Density]  # each was fitted without the fold in the same place
    scores: list[Array]
    rival: Estimator | None = None  # the first richer estimator that it held off
    beaten: Estimator | None = None


def _folds(sample: Sample, rng: np.random.Generator) -> list[Sample]:
    sample = sample.thinned(TRIAL_POINTS, rng)
    odd = sample.blocks % 2 == 1
    return [sample.where(odd), sample.where(~odd)] if odd.any() and not odd.all() else [sample] * 2


def _climb(
    folds: list[Sample], rng: np.random.Generator, presumed_skew: bool, simple: bool = False
) -> _Trial:
    """Try richer estimators until they stop predicting the other fold better."""

    def trial(estimator: Estimator) -> _Trial:
        fits = [estimator.fit(fold, rng) for fold in reversed(folds)]
        scores = [fit.log_density(fold.points) for fit, fold in zip(fits, folds, strict=True)]
        return _Trial(continued(estimator, fits[0]), fits, scores)

    best = trial(SkewNormal() if presumed_skew else Normal())

    def challenge(estimator: Estimator, margin: float = CLEAR_GAIN) -> bool:
        nonlocal best
        other = trial(estimator)
        gains = [new - old for new, old in zip(other.scores, best.scores, strict=True)]
        if won := _is_clear(gains, folds, margin):
            best, other.beaten = other, best.estimator
        else:
            best.rival = best.rival or other.estimator
        return won

    skewed = not presumed_skew and challenge(SkewNormal())
    dimensions, affordable = folds[0].dimensions, folds[0].effective / 8
    settled = simple
    for degree in (4, 6) if dimensions in NODES and not simple else ():
        if math.comb(dimensions + degree, degree) < min(affordable, 50):
            # A skew is seldom the whole story, so after one the benefit of the doubt changes sides.
            margin = 0.0 if skewed and degree == 4 else CLEAR_GAIN
            if settled := not challenge(LogPolynomial(degree), margin):
                break
    if not settled:
        for count in (2, 3, 5, 8):
            if count * parameter_count(dimensions) > affordable:
                break
            # Two components can miss what three find, but not where one fits well.
            if not challenge(Mixture(count)) and (count > 2 or isinstance(best.estimator, Normal)):
                break
        if dimensions <= 2:
            challenge(KDE(0.7))
    if isinstance(best.estimator, KDE):
        best.rival = best.beaten
    return best


def _local_gains(
    overall: _Trial,
    local: _Trial,
    folds: list[Sample],
    window: NormalMixture,
    rng: np.random.Generator,
) -> list[Array]:
    """Held-out gains over the plain fit, once that is windowed and normalised too."""
    wide = NormalMixture.fit_normal(folds[0].points, folds[0].weights)
    wide = wide.widened(1 + 1 / folds[0].dimensions)
    probe = wide.sample(20_000, rng)
    log_spacing = -wide.log_density(probe)
    gains = []
    for plain, fit, score, fold in zip(overall.fits, local.fits, local.scores, folds, strict=True):
        # The local fit's mass is 1, so dividing by its estimate cancels most of the noise.
        log_mass = logsumexp(plain.log_density(probe) + window.log_density(probe) + log_spacing)
        log_mass -= logsumexp(fit.log_density(probe) + log_spacing)
        windowed = plain.log_density(fold.points) + window.log_density(fold.points) - log_mass
        gains.append(score - windowed)
    return gains


def _is_clear(gains: list[Array], folds: list[Sample], margin: float = CLEAR_GAIN) -> bool:
    weights = np.concatenate([fold.weights for fold in folds]) / 2
    blocks = np.concatenate([fold.blocks for fold in folds])
    # One far point must not decide it, nor drown a real gain in noise.
    pooled = np.nan_to_num(np.concatenate(gains)).clip(-5, 5)
    mean = weights @ pooled
    error = np.linalg.norm(np.bincount(blocks, weights * (pooled - mean)))
    return bool(mean > max(margin * error, LEAST_GAIN))
