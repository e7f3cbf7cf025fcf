"""Cutting one PyMC model into sub-models whose meld has the same posterior."""
