"""A tilt that is wrong at its rim."""

from dataclasses import replace

import numpy as np
import pytest

from melding.densities.polynomial import Polynomial
from melding.staged import tilt
from tests.gaussian import Gaussian


def test_chains_that_pile_on_the_rim_are_drawn_back(monkeypatch, rng):
    source = Gaussian("a", ["x"], 0, 2.0, 0.0, noise=2**0.5).live().source  # a standard normal
    find = tilt._find_tilt

    def misfitted(*arguments):
        found, states = find(*arguments)
        reach = found.base.radius * found.base.frame.covariances[0, 0, 0] ** 0.5
        x = np.linspace(-reach, reach, 200)[:, None]
        base = Polynomial.fit(x, -(x[:, 0] ** 2) / 2 - 14 * (x[:, 0] / reach) ** 12, 12)
        return replace(found, base=base), states

    monkeypatch.setattr(tilt, "_find_tilt", misfitted)
    start, region = source.sample(1000, 4, rng), rng.normal(0, 1.5, (4000, 1))
    draws = tilt.tilted_draws(source, [0], False, start, region, 40_000, rng)
    effective = draws.effective(draws.weights)
    assert effective > 1000
    variance = draws.weights @ draws.shared[:, 0] ** 2
    assert variance == pytest.approx(1, abs=4 * (2 / effective) ** 0.5)
