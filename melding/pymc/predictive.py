"""Posterior predictive draws of a PyMC sub-model's data, given a melded fit."""

from __future__ import annotations
