"""Constraints between shared values that only the draws show."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from melding import Meld, Submodel, UnreliableResult, pooling
from melding.densities import Automatic
from melding.densities.edges import Edges
from melding.densities.estimate import Weighed
from melding.densities.strata import estimate_density
from melding.support import Support
from tests.gaussian import assert_matches


@pytest.mark.parametrize("method", ["staged", "joint"])
def test_a_message_keeps_its_order(method, rng):
    a, b = np.sort(rng.random((2, 1_000_000)), axis=0)
    weights = stats.binom.pmf(3, 10, a) * stats.binom.pmf(4, 10, b)
    rows = rng.choice(len(a), (4, 10_000), p=weights / weights.sum())
    posterior, support = {"a": a[rows], "b": b[rows]}, {"a": (0, 1), "b": (0, 1)}
    ends = {"a": stats.beta(23, 29), "b": stats.beta(19, 33)}
    submodels = [Submodel.from_draws("both", ["a", "b"], posterior, "flat", support=support)]
    for name, end in ends.items():
        draws = {name: end.rvs((4, 10_000), random_state=rng)}
        submodels.append(Submodel.from_draws(name, [name], draws, stats.uniform()))
    meld = Meld(submodels, pooling.ProductOfExperts())
    fit = meld.sample(method=method, random_seed=1, progressbar=False)
    assert "both (message)" in fit.attrs["plan"]
    assert (fit.posterior["a"] <= fit.posterior["b"]).all()
    weights *= ends["a"].pdf(a) * ends["b"].pdf(b)
    means, covariance = np.average([a, b], 1, weights), np.cov([a, b], aweights=weights)
    sds = np.diag(covariance) ** 0.5
    assert_matches(fit, dict(zip("ab", zip(means, sds, strict=True), strict=True)))


def test_shares_stay_under_their_total(rng):
    edges = Edges.of(rng.dirichlet([3, 3, 3, 1], 4000)[:, :3], Support.of(3, 0, 1), 1.0)
    assert list(edges.allow(np.array([[0.4, 0.4, 0.1], [0.4, 0.4, 0.3]]))) == [True, False]


def test_shares_piled_against_their_total_meld_to_a_dirichlet(rng):
    def source(name, prior, counts):
        posterior, prior = (
            {"w": rng.dirichlet(alpha, (4, 10_000))[..., :2]} for alpha in (prior + counts, prior)
        )
        return Submodel.from_draws(name, ["w"], posterior, prior, support={"w": (0, 1)})

    parts = source("a", np.full(3, 0.5), [8, 6, 0]), source("b", np.full(3, 2.0), [10, 5, 1])
    fit = Meld(parts).sample(random_seed=1, progressbar=False)
    exact = stats.dirichlet([19.25, 12.25, 2.25])
    means, sds = exact.mean(), exact.var() ** 0.5
    assert_matches(fit, {f"w[{i}]": (means[i], sds[i]) for i in (0, 1)})
    rest = 1 - fit.posterior["w"].values.sum(axis=-1)
    assert rest.mean() == pytest.approx(means[2], abs=0.1 * sds[2])


def test_shares_keep_their_order_too(rng):
    values = np.sort(rng.dirichlet([4, 4, 3], 4000)[:, :2], axis=1)
    draws = Weighed(values, np.zeros(4000), np.arange(4000) // 20, 1.0, Support.of(2, 0, 1))
    estimate = estimate_density(draws, values, Automatic(), True, rng)
    assert "of shares" in estimate.method
    heights = estimate.log_density(np.array([[0.34, 0.36], [0.36, 0.34]]))
    assert list(np.isfinite(heights)) == [True, False]


def test_a_source_with_an_atom_supplies_or_the_meld_is_refused(rng):
    latent = rng.normal(size=(4, 5000))
    draws = {"t": np.minimum(latent, 0.8), "c": (latent > 0.8) * 1, "u": rng.normal(latent)}
    meld = Meld(
        [
            Submodel.from_draws("censored", ["t", "c", "u"], draws, "flat"),
            Submodel.from_draws("t", ["t"], {"t": rng.normal(0.5, 3, (4, 5000))}, "flat"),
            Submodel.from_draws("u", ["u"], {"u": rng.normal(1, 1, (4, 5000))}, "flat"),
            Submodel.from_draws("c", ["c"], {"c": rng.integers(0, 2, (4, 5000))}, "flat"),
        ],
        pooling.ProductOfExperts(),
    )
    fit = meld.sample(random_seed=1, progressbar=False)
    assert (fit.posterior["t"].values[fit.posterior["c"].values == 1] == 0.8).all()
    latent = np.linspace(-6, 6, 12_001)
    weights = stats.norm.pdf(latent) * stats.norm.pdf(1, latent, 2**0.5)
    weights *= stats.norm.pdf(np.minimum(latent, 0.8), 0.5, 3)
    share = np.average(latent > 0.8, weights=weights)
    assert_matches(fit, {"c": (share, (share * (1 - share)) ** 0.5)})
    with pytest.raises(UnreliableResult, match="'censored': 't' has an atom"):
        meld.sample(method="joint", random_seed=1, progressbar=False)


@given(st.integers(0, 2**32), st.floats(0, 8), st.sampled_from([stats.norm, stats.logistic]))
def test_a_tail_that_ends_near_an_order_is_no_constraint(seed, distance, family):
    values = family.rvs(size=(4000, 2), random_state=np.random.default_rng(seed))
    values[:, 1] += distance * family.std()
    assert not Edges.of(values, Support.of(2), 1.0)
