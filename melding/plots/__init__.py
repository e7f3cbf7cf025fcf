"""Plots of a meld. Each returns a Matplotlib Figure."""

from melding.plots.assessments import conflict, sweep
from melding.plots.estimates import marginals
from melding.plots.pools import prior_contours, priors
from melding.plots.posteriors import forest, sources
from melding.plots.structure import graph

__all__ = [
    "conflict",
    "forest",
    "graph",
    "marginals",
    "prior_contours",
    "priors",
    "sources",
    "sweep",
]
