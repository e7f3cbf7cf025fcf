import numpy as np
import pytest
from scipy import stats

import melding
from melding import Submodel
from melding.fitters import Pints, PintsProblem, fit

pints = pytest.importorskip("pints")


def log_posterior(prior):
    class Line(pints.ForwardModel):
        def n_parameters(self):
            return 2

        def simulate(self, parameters, times):
            return parameters[0] + parameters[1] * times

    problem = pints.SingleOutputProblem(Line(), [0, 1, 2], [1, 3, 4])
    return pints.LogPosterior(pints.GaussianKnownSigmaLogLikelihood(problem, 1), prior)


@pytest.mark.parametrize(
    "method", ["HaarioBardenetACMC", "DifferentialEvolutionMCMC", "SliceStepoutMCMC", "MALAMCMC"]
)
def test_each_kind_of_pints_sampler_is_a_fitter(method, line, assert_mean):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    fitter = Pints(getattr(pints, method), chains=6, tune=200)
    b = fit(line.problem, fitter, effective_draws=600, random_seed=1).posterior["b"]
    assert_mean(b, 4 / 3)
    assert_mean((b - 4 / 3) ** 2, 4 / 15)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_a_log_posterior_is_a_problem(assert_mean):
    prior = pints.MultivariateGaussianLogPrior([0, 0], np.eye(2))
    posterior = fit(PintsProblem(log_posterior(prior), ["a", "b"]), random_seed=1).posterior
    assert_mean(posterior["a"], 1)
    assert_mean(posterior["b"], 4 / 3)


@pytest.mark.parametrize(
    ("prior", "exact"),
    [
        (pints.UniformLogPrior([-5, 0], [5, 4]), stats.uniform(0, 4)),
        (pints.ComposedLogPrior(pints.UniformLogPrior([-5, 0], [5, 4])), stats.uniform(0, 4)),
        (
            pints.ComposedLogPrior(pints.CauchyLogPrior(0, 1), pints.HalfCauchyLogPrior(0, 2)),
            stats.halfcauchy(0, 2),
        ),
    ],
)
def test_a_submodel_knows_the_prior_and_bounds_of_what_it_shares(prior, exact):
    source = Submodel.from_pints("line", log_posterior(prior), ["a", "b"], ["b"]).source
    points = np.array([[0.5], [3.0]])
    np.testing.assert_allclose(
        source.exact_prior([0]).log_density(points), exact.logpdf(points[:, 0])
    )
    assert (source.support.lower[0], source.support.upper[0]) == exact.support()


def test_names_must_match_the_parameters():
    with pytest.raises(melding.SpecificationError, match="'line'.*2 parameters"):
        Submodel.from_pints(
            "line", log_posterior(pints.UniformLogPrior([0, 0], [1, 1])), ["a"], "a"
        )


def test_a_log_posterior_is_melded():
    prior = pints.ComposedLogPrior(pints.GaussianLogPrior(0, 1), pints.GaussianLogPrior(0, 1))
    twins = [Submodel.from_pints(name, log_posterior(prior), ["a", "b"], ["b"]) for name in "xy"]
    meld = melding.Meld(twins, pooling=melding.pooling.Logarithmic())
    row = melding.summary(meld.sample(random_seed=1, progressbar=False)).loc["b"]
    # Each has precision 15/4 and the same prior of precision 1, which is counted once.
    assert abs(row["mean"] - 10 / 6.5) < 4 * row["mcse_mean"] < 0.04
