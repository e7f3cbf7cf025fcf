"""Join Bayesian sub-models through the quantities they share."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, so `melding --help` is instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
