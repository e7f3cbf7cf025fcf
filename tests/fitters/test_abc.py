import numpy as np
import pytest
from scipy import stats

from melding import SpecificationError, UnreliableResult
from melding.fitters import ABC, ForwardProblem, fit

COUNTS = np.array([3, 7, 4, 6, 2, 5, 8, 4, 3, 5, 6, 4])


def counts_problem(observed=COUNTS, prior=None):
    return ForwardProblem(
        lambda p, rng: rng.poisson(p["rate"][:, None], (len(p["rate"]), len(observed))),
        prior={"rate": prior or stats.gamma(2, scale=2)},
        observed=observed,
        vectorized=True,
    )


@pytest.mark.parametrize("summary", [np.sum, None])
def test_abc_agrees_with_the_conjugate_posterior(summary, assert_mean):
    exact = stats.gamma(2 + COUNTS.sum(), scale=1 / (0.5 + len(COUNTS)))
    posterior = fit(counts_problem(), ABC(summary, 40_000), random_seed=1).posterior
    assert_mean(posterior["rate"], exact.mean())
    assert_mean((posterior["rate"] - exact.mean()) ** 2, exact.var())
    assert "ABC" in posterior.attrs["approximate"]


def test_data_that_the_simulator_cannot_produce_are_refused():
    with pytest.raises(UnreliableResult, match="outside"):
        fit(counts_problem([500], stats.uniform(0, 5)), ABC(simulations=10_000), random_seed=1)


def test_a_simulator_without_a_likelihood_is_sent_to_abc():
    with pytest.raises(SpecificationError, match="random simulator.*ABC"):
        fit(counts_problem())


def test_long_data_need_a_summary():
    with pytest.raises(SpecificationError, match="summary="):
        fit(counts_problem(np.ones(1000)), ABC())
