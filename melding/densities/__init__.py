"""Density estimators for prior marginals and messages."""

from melding.densities.automatic import Automatic
from melding.densities.kde import KDE
from melding.densities.log_polynomial import LogPolynomial
from melding.densities.parametric import Exact, Mixture, Normal, SkewNormal
from melding.densities.sample import Density, Estimator, Sample
from melding.densities.weighted import Weighted, WeightedKDE

__all__ = [
    "KDE",
    "Automatic",
    "Density",
    "Estimator",
    "Exact",
    "LogPolynomial",
    "Mixture",
    "Normal",
    "Sample",
    "SkewNormal",
    "Weighted",
    "WeightedKDE",
]
