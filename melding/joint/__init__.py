"""A meld as one PyMC model, sampled all at once."""
