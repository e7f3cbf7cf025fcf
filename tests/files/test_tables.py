import gzip
import io
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from melding import SpecificationError, read_draws
from melding.files import table_to_draws

CLEAN = "chain,draw,mu,k\n1,1,0.5,3\n1,2,-1.25,4\n2,1,2.0,5\n2,2,1234.5,6\n"
FRAME = pd.read_csv(io.StringIO(CLEAN))
LONG = "chain,draw,variable,value\n1,1,mu,0.5\n1,2,mu,1.5\n1,1,k,3\n1,2,k,4\n"


def read(folder, text, name="draws.csv"):
    (folder / name).write_bytes(text.encode())
    return read_draws(folder / name)


def assert_clean(fit):
    assert set(fit.posterior.data_vars) == {"mu", "k"}
    assert fit.posterior["mu"].values.tolist() == [[0.5, -1.25], [2.0, 1234.5]]
    assert fit.posterior["k"].values.tolist() == [[3, 4], [5, 6]]
    assert fit.posterior["k"].dtype == np.int64


SAME = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "titles": "My fit,,,\nExported,2024,,\n,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "empty margin": CLEAN.replace("\n", ",\n"),
    "numpy.savetxt": "# " + CLEAN.replace(",", " "),
    "comments": "# a note\n#,,,\n" + CLEAN + "# the end\n",
    "capitals": CLEAN.replace("chain,draw", "CHAIN, Iteration "),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "row numbers": FRAME.to_csv(),
    "row numbers saved twice": FRAME.rename_axis("Unnamed: 0").reset_index().to_csv(),
    "row numbers last": FRAME.assign(**{"": range(4)}).to_csv(index=False),
    "write.table": FRAME.to_csv(sep=" ", index_label=False),
    "rows in any order": FRAME.iloc[[3, 0, 2, 1]].to_csv(index=False),
    "named chains": FRAME.assign(chain=list("aabb")).to_csv(),
    "iterations that restart": FRAME.drop(columns="chain").to_csv(index=False),
    "notes": FRAME.assign(note=["", "odd", "", ""], day="2024-01-02").to_csv(),
    "warm-up": pd.concat([FRAME.assign(tune=True, mu=9), FRAME.assign(tune=False)]).to_csv(),
    "long": FRAME.astype(object).melt(["chain", "draw"]).to_csv(index=False),
    "long without draws": FRAME.astype(object).melt("chain", ["mu", "k"]).to_csv(),
}


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_clean_result(tmp_path, form):
    assert_clean(read(tmp_path, SAME[form]))


REFUSED = {
    "no rows of draws": "chain,draw,mu\n",
    "point estimate": "mu,tau\n1.5,2.5\n",
    "no row names all 4": CLEAN.split("\n", 1)[1],
    "no row names all 2": "mu\n1,5\n2,25\n7,5\n",
    "line 3: '####'": CLEAN.replace("1,2,-", "####,2,-"),
    "line 5: 3 cells": CLEAN[:-3],
    "line 3: 5 cells": CLEAN.replace("-1.25", "-1,25"),
    "line 3: '#DIV/0!' in column 'mu'": CLEAN.replace("-1.25", "#DIV/0!"),
    "line 2: 'kg'": CLEAN.replace("k\n", "k\n,,kg,\n"),
    "line 6: 'chain'": CLEAN + CLEAN,
    "'1,234'": "a;b\n1,234;1\n2,345;2\n",
    "'1.234'": "a;b\n1,5;1.234\n2,5;2\n",
    "differ in length": CLEAN + "2,3,1.5,7\n",
    "draw 2 appears more than once": CLEAN + "2,2,1.5,7\n",
    "'chain' is missing in row 3": CLEAN.replace("2,1,2.0", ",1,2.0"),
    "summary": "variable,mean,sd\nmu,1.5,2.5\ntau,0.5,0.1\n",
    "has no name": ",mu\n0.5,1\n1.5,2\n",
    "could be a parameter": CLEAN.replace(",k", ",log_weight"),
    "only 1 of 2 draws": LONG.replace("2,mu", "2,Mu"),
    "several values": LONG + "1,2,k,5\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_file_and_cause(tmp_path, cause):
    with pytest.raises(SpecificationError, match=rf"draws\.csv.*{re.escape(cause)}"):
        read(tmp_path, REFUSED[cause])


def test_spreadsheets_and_compressed_text(tmp_path):
    FRAME.to_excel(tmp_path / "draws.xlsx", startrow=2, startcol=1, index=False)
    assert_clean(read_draws(tmp_path / "draws.xlsx"))
    (tmp_path / "draws.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert_clean(read_draws(tmp_path / "draws.csv.gz"))
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        for name in ("prior", "posterior"):
            FRAME.to_excel(book, sheet_name=name)
    with pytest.raises(SpecificationError, match="several sheets"):
        read_draws(tmp_path / "two.xlsx")


def test_a_file_for_each_chain(tmp_path):
    read(tmp_path, "mu,k\n0.5,3\n-1.25,4\n", "chain2.csv")
    read(tmp_path, "k;mu\n5;2,0\n6;1234,5\n", "chain10.csv")
    assert_clean(read_draws(tmp_path))
    assert_clean(read_draws(str(tmp_path / "chain*.csv")))
    with pytest.raises(SpecificationError, match="given twice"):
        read_draws([tmp_path, tmp_path / "chain2.csv"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("fit.pkl", b"", "can run code"),
        ("fit.RDS", b"", "write.csv"),
        ("fit.csv", CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("fit.xlsx", b"text", "workbook"),
        ("fit.csv.gz", gzip.compress(CLEAN.encode())[:-9], "damaged"),
    ],
    ids=range(5),
)
def test_unread_formats_say_what_to_do(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SpecificationError, match=cause):
        read_draws(tmp_path / name)


@pytest.mark.parametrize("given", ["absent*.csv", [], None, "", FRAME.to_numpy()])
def test_what_is_not_a_file_is_refused(given):
    with pytest.raises(SpecificationError, match="no such file|takes a path"):
        read_draws(given)


def test_values_are_read_as_they_are(tmp_path):
    fit = read(tmp_path, "a,b,Z[1,1],.log_weight,lp__\nNA,1.0,1,-1.5,0\n-Inf,2.0,2,0,0\n")
    np.testing.assert_array_equal(fit.posterior["a"], [[np.nan, -np.inf]])
    assert fit.posterior["b"].dtype == float
    assert fit.posterior["Z"].shape == (1, 2, 1, 1)
    assert fit.sample_stats["log_weight"].values.tolist() == [[-1.5, 0]]


def test_advi_without_its_comments_is_recognised(tmp_path):
    fit = read(tmp_path, "lp__,log_p__,log_g__,x\n0,0,0,9\n0,-1,-1,1\n0,-2,-1,2\n")
    assert fit.posterior.attrs["method"] == "variational"
    assert fit.posterior["x"].values.tolist() == [[1, 2]]


def test_stan_warmup_without_its_comments_is_dropped(rng):
    steps = np.concatenate([rng.random(30), [0.25] * 20, rng.random(30), [0.5] * 20])
    frame = pd.DataFrame({"chain": np.arange(100) // 50, "stepsize__": steps, "x": range(100)})
    kept = table_to_draws(frame).posterior["x"].values.tolist()
    assert kept == [list(range(30, 50)), list(range(80, 100))]
    jittered = frame.assign(stepsize__=rng.random(100))
    assert table_to_draws(jittered).posterior["x"].shape == (2, 50)


def test_prior_and_posterior_in_one_folder_are_not_chains(tmp_path):
    read(tmp_path, CLEAN, "posterior.csv")
    read(tmp_path, CLEAN.replace(".5", ".75"), "prior.csv")
    with pytest.raises(SpecificationError, match="both prior and posterior"):
        read_draws(tmp_path)


def test_frames_give_the_same_tree_and_are_left_alone(tmp_path):
    frame = FRAME.set_index(["chain", "draw"]).iloc[::-1]
    before = frame.copy()
    xr.testing.assert_identical(table_to_draws(frame), read(tmp_path, CLEAN))
    pd.testing.assert_frame_equal(frame, before)
    grouped = {("posterior", "t[0]", "a"): [1.5, 2.5], ("sample_stats", "lp"): [0.5, 0.5]}
    fit = table_to_draws(pd.DataFrame({str(name): cells for name, cells in grouped.items()}))
    assert fit.posterior["t"].shape == (1, 2, 1) and "lp" in fit.sample_stats


def test_draws_are_never_held_twice(tmp_path, rng):
    names = ["chain"] + [f"Z.{i + 1}.{j + 1}" for j in range(20) for i in range(25)]
    row = ",".join(f"{value:.1f}" for value in rng.normal(size=500))
    path = tmp_path / "draws.csv"
    path.write_text("\n".join([",".join(names), *(f"{i % 4},{row}" for i in range(4000))]))
    tracemalloc.start()
    fit = read_draws(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * fit.posterior["Z"].nbytes


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.integers(-(10**14), 10**14)), min_size=2),
    st.sampled_from(",;\t "),
    st.sampled_from([0, 1, 2]),
    st.booleans(),
)
def test_what_pandas_writes_comes_back(tmp_path_factory, rows, delimiter, quoting, index):
    frame = pd.DataFrame(rows, columns=["x[1,1]", "n"])
    text = frame.to_csv(sep=delimiter, quoting=quoting, index=index)
    posterior = read(tmp_path_factory.mktemp("table"), text).posterior
    assert posterior["x"].values.ravel().tolist() == frame["x[1,1]"].tolist()
    assert posterior["n"].values.ravel().tolist() == frame["n"].tolist()
    assert (posterior["x"].dtype, posterior["n"].dtype) == (np.float64, np.int64)


STAN = "# method = sample\n# num_samples = 2\n# thin = 1\nlp__,x.1,x.2\n0,1.5,2\n0,2.5,3\n"
FRAGMENTS = [*',;\t\n\r "#[].-0179e\0/', "", "NA", "inf", "mu", "chain", "\ufeff", "²"]


@settings(max_examples=300)
@given(
    st.sampled_from([CLEAN, LONG, STAN, "a 1 2\nb[1] 3 4\n", "1 0.5\n2 1.5\n1 2\n2 3\n"]),
    st.lists(st.tuples(st.integers(0, 80), st.integers(0, 6), st.sampled_from(FRAGMENTS))),
)
def test_damaged_text_is_read_or_refused_but_never_crashes(tmp_path_factory, text, edits):
    folder = tmp_path_factory.getbasetemp() / "damaged"
    folder.mkdir(exist_ok=True)
    (folder / "index.txt").write_text("a 1 2\nb[1] 3 4\n")
    (folder / "chain1.txt").write_text("1 0.5\n2 1.5\n1 2\n2 3\n")
    name = {"a": "index.txt", "1": "chain1.txt"}.get(text[0], "draws.csv")
    for place, length, fragment in edits:
        place %= len(text) + 1
        text = text[:place] + fragment + text[place + length :]
    try:
        fit = read(folder, text, name)
    except SpecificationError as error:
        assert str(folder) in str(error)
    else:
        assert all(v.dims[:2] == ("chain", "draw") for v in fit.posterior.data_vars.values())
