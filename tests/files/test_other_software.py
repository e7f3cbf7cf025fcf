"""Real output of other software, against counts and means that were computed in R."""

import numpy as np
import pytest
import stanio

from melding import SpecificationError, read_draws

SCHOOLS = {("tau",): 4.163568856, ("theta", 3): 3.043934756}
CASES = {
    "cmdstan_2.14_mixture": (2, 1000, {("mu", 1): 0.068435725}),
    "cmdstan_2.18_warmup_matrix": (4, 100, {("Z", 2, 3): 2.035789438, ("Z", 3, 2): 2.983407994}),
    "cmdstan_2.23_variational": (1, 50, {("theta",): 0.32454734}),
    "cmdstan_2.26_three_indices": (1, 20, {("beta", 2): -0.41197627, ("y_rep", 2, 3, 1): 0.7}),
    "cmdstan_2.26_warmup_thin": (1, 100, {("theta",): 0.248660424}),
    "cmdstan_2.32_tuples": (1, 1000, {("base",): 0.00379308865, ("A", 2, 1, 3): 0.01896544327}),
    "cmdstan_2.35_nan_stepsize": (1, 100, {("y_sim", 1): 2329.51}),
    "cmdstan_2.37_eight_schools": (4, 100, {("mu",): 4.482767049, ("eta", 2, 3): 0.3974766065}),
    "cmdstan_2.37_warmup_true": (1, 100, {("mu",): 4.284967305}),
    "coda_jags": (2, 5000, {("beta",): 3.105891905}),
    "r_draws_df": (4, 100, SCHOOLS),
    "r_coda_matrix/with_chain_column.csv": (4, 100, SCHOOLS),
    "r_coda_matrix/chains_stacked.csv": (1, 400, SCHOOLS),
    "arviz_0.22_netcdf": (4, 200, {("mu",): 4.544249945}),
}


@pytest.mark.parametrize("case", CASES)
def test_counts_and_means(shared, case):
    n_chains, n_draws, means = CASES[case]
    posterior = read_draws(shared / "draw_files" / case).posterior
    assert (posterior.attrs.get("method") == "variational") == ("variational" in case)
    for (name, *index), mean in means.items():
        draws = posterior[name].values[:, :, *(i - 1 for i in index)]
        assert draws.shape == (n_chains, n_draws)
        assert draws.mean() == pytest.approx(mean, rel=1e-8)


@pytest.mark.parametrize("case", [c for c in CASES if c.startswith("cmdstan")])
def test_arrays_match_stanio(shared, case):
    paths = sorted((shared / "draw_files" / case).iterdir())
    header, rows = stanio.read_csv([str(path) for path in paths])
    expected = stanio.stan_variables(stanio.parse_header(header), rows[:, -CASES[case][1] :])
    posterior = read_draws(paths).posterior
    for name, values in expected.items():
        if not name.endswith("__") and values.dtype != object:
            np.testing.assert_array_equal(posterior[name].values, values)


def test_an_optimum_is_refused(shared):
    with pytest.raises(SpecificationError, match="optimiser's output"):
        read_draws(shared / "draw_files/cmdstan_2.23_optimize")


def test_arviz_keeps_its_prior_and_labels(shared):
    fit = read_draws(shared / "draw_files/arviz_0.22_netcdf")
    assert fit.prior["mu"].shape == (1, 500)
    assert fit.prior["mu"].mean() == pytest.approx(0.1400122329)
    assert "Choate" in fit.posterior["school"]
