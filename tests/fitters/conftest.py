from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from melding import convergence
from melding.fitters import ForwardProblem


@pytest.fixture
def line():
    """A straight line through three points, whose posterior is known."""
    times = np.arange(3.0)
    model = {
        "prior": {"a": stats.norm(), "b": stats.norm()},
        "observed": [1, 3, 4],
        "noise_sd": 1.0,
    }

    def forward(p):
        return np.multiply.outer(p["b"], times) + np.asarray(p["a"])[..., None]

    return SimpleNamespace(
        forward=forward,
        model=model,
        problem=ForwardProblem(forward, vectorized=True, **model),
        mean=np.array([1, 4 / 3]),
        covariance=np.array([[6, -3], [-3, 4]]) / 15,
    )


@pytest.fixture
def assert_mean():
    """Check the mean of (chain, draw) values, to four Monte Carlo standard errors."""

    def check(values, expected, least_ess=300):
        values = np.asarray(values, float)
        ess = convergence.ess(values[..., None])[0]
        assert ess > least_ess, "too noisy to reveal a bias"
        assert abs(values.mean() - expected) < 4 * values.std() / np.sqrt(ess)

    return check
