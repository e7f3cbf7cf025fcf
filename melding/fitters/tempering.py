"""How far a likelihood can be tempered in one step."""

from __future__ import annotations

import numpy as np
from scipy.optimize import brentq

from ..arrays import effective_count


def temperature_step(log_likelihood: np.ndarray, remaining: float) -> float:
    """The largest power of the likelihood that leaves half of the draws effective."""
    finite = log_likelihood[np.isfinite(log_likelihood)]
    finite = finite - finite.max()

    def surplus(log_power: float) -> float:
        return effective_count(np.exp(np.exp(log_power) * finite)) - len(finite) / 2

    if surplus(np.log(remaining)) >= 0:
        return remaining
    return float(np.exp(brentq(surplus, -740, np.log(remaining), xtol=1e-3)))
