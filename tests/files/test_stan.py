import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from melding import SpecificationError, read_draws

SAMPLE = {"model": "m", "method": "sample", "num_samples": 3, "num_warmup": 2, "save_warmup": 1}
HEADER = "lp__,stepsize__,divergent__,x"
ROWS = ["-1,1,0,90.5", "-1,1,1,91.5", "-1,1,0,1.5", "-2,1,1,2.5", "-3,1,0,3.25"]


def stan_text(settings=SAMPLE, header=HEADER, rows=ROWS):
    comments = [f"# {key} = {value}" for key, value in settings.items()]
    return "\n".join(["# stan_version_major = 2", *comments, header, *rows, ""])


def read(folder, *texts):
    for chain, text in enumerate(texts):
        (folder / f"fit_{chain}.csv").write_text(text)
    return read_draws(folder)


def test_warmup_is_dropped_and_statistics_set_apart(tmp_path):
    (tmp_path / "fit-stdout.txt").write_text("Iteration: 1 / 5\n")
    (tmp_path / "data.csv").write_text("y\n1\n2\n")
    fit = read(tmp_path, stan_text())
    assert list(fit.posterior.data_vars) == ["x"]
    assert fit.posterior["x"].values.tolist() == [[1.5, 2.5, 3.25]]
    assert fit.sample_stats["diverging"].dtype == bool
    assert fit.sample_stats["diverging"].values.tolist() == [[False, True, False]]


@pytest.mark.parametrize(
    "settings",
    [
        SAMPLE | {"num_samples": 25, "num_warmup": 11, "thin": 10},
        {"iter": 5, "warmup": 2, "save_warmup": 1, "sampler_t": "NUTS(diag_e)"},
    ],
    ids=["thinned", "rstan"],
)
def test_warmup_is_counted_from_the_settings(tmp_path, settings):
    assert read(tmp_path, stan_text(settings)).posterior["x"].values.tolist() == [[1.5, 2.5, 3.25]]


def test_the_fixed_parameter_sampler_has_no_warmup(tmp_path):
    text = stan_text(SAMPLE | {"algorithm": "fixed_param"}, "lp__,x", ["0,1", "0,2", "0,3"])
    assert read(tmp_path, text).posterior["x"].values.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("method", "header", "kept"),
    [
        ("variational", "lp__,log_p__,log_g__,x", 4),
        ("pathfinder", "lp_approx__,lp__,path__,x", 5),
        ("laplace", "log_p__,log_q__,y,x", 5),
    ],
)
def test_approximate_draws_are_labelled(tmp_path, method, header, kept):
    posterior = read(tmp_path, stan_text({"method": method}, header)).posterior
    assert posterior.attrs["method"] == "variational"
    assert posterior["x"].values.tolist() == [[90.5, 91.5, 1.5, 2.5, 3.25][-kept:]]


def test_any_name_may_be_a_stan_variable(tmp_path):
    fit = read(tmp_path, stan_text(header="iter,stepsize__,warmup,log_weight"))
    assert list(fit.posterior.data_vars) == ["iter", "warmup", "log_weight"]


def test_tuples_and_complex_numbers(tmp_path):
    header, rows = "t.1:2.1,t.2:2.1,z.1.real,z.1.imag", ["1,2,3,4", "5,6,7,8"]
    posterior = read(tmp_path, stan_text({"method": "generate_quantities"}, header, rows)).posterior
    assert posterior["t:2"].values[0, 1].tolist() == [[5], [6]]
    assert posterior["z.imag"].values.tolist() == [[[4], [8]]]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ([stan_text({"method": "optimize"})], "optimiser"),
        ([stan_text({"algorithm": "LBFGS"})], "optimiser"),
        ([stan_text(rows=ROWS[:-1])], "cut short"),
        ([stan_text(), ""], "named like the chains"),
        ([stan_text(), stan_text()], "same draws"),
        ([stan_text(), stan_text(SAMPLE | {"model": "other"})], "not chains of one fit"),
        ([stan_text(), stan_text(header=HEADER + "y")], "different columns"),
        ([stan_text(header="lp__,x,p_x,g_x")], "diagnostic file"),
    ],
)
def test_refusals(tmp_path, texts, cause):
    with pytest.raises(SpecificationError, match=rf"fit_\d\.csv.*{cause}"):
        read(tmp_path, *texts)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    text = stan_text()
    for end in range(len(text)):
        with pytest.raises(SpecificationError):
            read(tmp_path, text[:end])


@given(st.lists(st.floats(), min_size=3, max_size=3))
def test_every_float_is_read_exactly(tmp_path_factory, values):
    text = stan_text(rows=ROWS[:2] + [f"0,1,0,{value!r}" for value in values])
    fit = read(tmp_path_factory.mktemp("stan"), text)
    np.testing.assert_array_equal(fit.posterior["x"], [values])
