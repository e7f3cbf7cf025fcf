"""Sub-models from ordinary differential equations, compiled with Numba."""

from .models import goodwin, logistic, sir
from .system import ODE

__all__ = ["ODE", "goodwin", "logistic", "sir"]
