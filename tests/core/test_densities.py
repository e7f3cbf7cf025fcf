"""One contract for every estimator, and the places where they differ."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from melding import convergence, densities
from melding.densities import Sample
from melding.densities.estimate import Estimate, Weighed
from melding.support import Support

TRUTH = stats.multivariate_normal([1, -2], [[1, 1.2], [1.2, 4]])
ESTIMATORS = [
    densities.Exact(TRUTH.logpdf),
    densities.Normal(),
    densities.SkewNormal(),
    densities.LogPolynomial(),
    densities.Mixture(2),
    densities.KDE(),
    densities.WeightedKDE(),
    densities.Weighted(densities.Normal()),
    densities.Automatic(),
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_contract(estimator, weighted, rng):
    drawn = stats.multivariate_normal(TRUTH.mean, TRUTH.cov * (1 + weighted))
    points = drawn.rvs(40_000, rng)
    points.flags.writeable = False
    weights = TRUTH.pdf(points) / drawn.pdf(points)
    sample = Sample.of(points, weights=weights)
    density = estimator.fit(sample, np.random.default_rng(0))
    central = stats.multivariate_normal(TRUTH.mean, TRUTH.cov / 4).rvs(500, rng)
    values = density.log_density(central)
    assert values.shape == (500,)
    assert np.abs(values - TRUTH.logpdf(central)).mean() < 0.05
    fresh = drawn.rvs(40_000, rng)
    mass = np.mean(np.exp(density.log_density(fresh)) / drawn.pdf(fresh))
    assert mass == pytest.approx(1, abs=0.03)
    assert np.isfinite(density.log_density(np.array([[40.0, 40.0]]))).all()
    assert np.array_equal(
        estimator.fit(sample, np.random.default_rng(0)).log_density(central), values
    )


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_the_kde_is_scipys(dimensions, rng):
    points = rng.gamma(3, size=(3000, dimensions))
    ours = densities.KDE().fit(Sample.of(points), rng).log_density(points)
    assert ours == pytest.approx(stats.gaussian_kde(points.T).logpdf(points.T), abs=0.01)


def test_the_default_holds_in_a_tail_where_a_plain_kde_does_not(rng):
    truth, size = stats.t(5), 400_000
    values = truth.rvs((size, 1), random_state=rng)
    draws = Weighed(values, np.zeros(size), np.arange(size) // 2000, 1.0, Support.of(1))
    region, points = rng.normal(7, 0.5, (2000, 1)), np.linspace(6, 8, 41)[:, None]

    def error(estimator):
        estimate = Estimate(draws, region, estimator, False, rng)
        return np.abs(estimate.log_density(points) - truth.logpdf(points[:, 0])).max()

    assert error(densities.Automatic()) < 0.15 < error(densities.KDE())


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_k_hat_finds_a_known_tail(shape, rng):
    log_weights = shape * rng.standard_exponential(100_000)
    assert convergence.k_hat(log_weights) == pytest.approx(shape, abs=0.2)
    assert convergence.k_hat(np.zeros(1000)) == 0


@given(
    st.sampled_from([-np.inf, -3.0, 0.0]), st.sampled_from([np.inf, 0.5, 40.0]), st.floats(-8, 8)
)
def test_a_support_maps_to_the_real_line_and_back(lower, upper, position):
    support, real = Support.of(1, lower, upper), np.array([[position]])
    value = support.from_real(real)
    assert support.contains(value).all()
    assert support.to_real(value) == pytest.approx(real, abs=1e-8)
    slope, gradient = support.derivatives(real)
    ends = np.array([real + 1e-4, real - 1e-4])
    assert np.subtract(*support.from_real(ends)) / 2e-4 == pytest.approx(slope, 1e-5)
    assert support.log_jacobian(real) == pytest.approx(np.log(np.abs(slope[0])))
    assert np.subtract(*support.log_jacobian(ends)) / 2e-4 == pytest.approx(gradient[0], abs=1e-6)
