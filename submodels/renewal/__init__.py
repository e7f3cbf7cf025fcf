"""Renewal models of incidence and prevalence, to fit alone or to meld."""

from .delays import PcrPositivity, UncertainDelay, discretise
from .model import Renewal
from .plots import plot_curve, plot_fit, plot_forecast, plot_reproduction
from .recursion import renew
from .simulation import simulate_infections
from .streams import Counts, SurveyCounts, SurveyEstimates, Uncertain
from .trends import Covariates, GaussianProcess, RandomWalk, Spline

__all__ = [
    "Counts",
    "Covariates",
    "GaussianProcess",
    "PcrPositivity",
    "RandomWalk",
    "Renewal",
    "Spline",
    "SurveyCounts",
    "SurveyEstimates",
    "Uncertain",
    "UncertainDelay",
    "discretise",
    "plot_curve",
    "plot_fit",
    "plot_forecast",
    "plot_reproduction",
    "renew",
    "simulate_infections",
]
