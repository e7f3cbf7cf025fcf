"""Plots of a meld. Each returns a Matplotlib Figure."""

from melding.plots.posteriors import forest, sources

__all__ = ["forest", "sources"]
