import shutil
import subprocess

import numpy as np
import pytest

from melding import SpecificationError, read_draws

INDEX = "b.1 1 2\nb.2 3 4\nn[2] 5 6\n"
CHAIN = "11  0.5\n12  {}\n11  2\n12  3\n11  7\n12  NA\n"


def write(folder, index=INDEX, chains=("1.5", "2.5"), chain=CHAIN):
    (folder / "CODAindex.txt").write_text(index)
    for number, value in enumerate(chains, start=1):
        (folder / f"CODAchain{number}.txt").write_text(chain.format(value))


@pytest.mark.parametrize("given", [".", "CODA*", "CODAindex.txt", "CODAchain*.txt"])
def test_the_index_and_chains_find_each_other(tmp_path, given):
    write(tmp_path, chains=range(11))
    posterior = read_draws(tmp_path / given).posterior
    assert posterior["b.1"].values[:, 1].tolist() == list(range(11))
    assert posterior["b.2"].dtype == np.int64
    np.testing.assert_array_equal(posterior["n"][0], [[np.nan, 7], [np.nan, np.nan]])


def test_only_joint_iterations_are_kept(tmp_path):
    write(tmp_path, "a 1 3\nb 4 5\n", ["9"], "1 {}\n2 1\n3 2\n2 10\n3 20\n")
    posterior = read_draws(tmp_path).posterior
    assert posterior["a"].values.tolist() == [[1, 2]]
    assert posterior["b"].values.tolist() == [[10, 20]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"chain": CHAIN[:-7]}, "cut short"),
        ({"chain": CHAIN.replace("NA", "x")}, "line 6"),
        ({"index": "a 1 2\nb 4 6\n"}, "line 2"),
        ({"index": "a 1 3\nb 4 6\n"}, "do not rise"),
        ({"chains": ["1", "1"]}, "same draws"),
        ({"chains": []}, "one index file and its chain files"),
    ],
)
def test_refusals(tmp_path, change, cause):
    write(tmp_path, **change)
    with pytest.raises(SpecificationError, match=cause):
        read_draws(tmp_path)


@pytest.mark.skipif(not shutil.which("jags"), reason="JAGS is not installed")
def test_a_live_run_of_jags(tmp_path):
    (tmp_path / "model.txt").write_text(
        "model { for (i in 1:2) { for (j in 1:3) { Z[i,j] ~ dnorm(10 * i + j, 1e6) } }\n"
        "k ~ dpois(3) }"
    )
    (tmp_path / "run.cmd").write_text(
        'model in "model.txt"\ncompile, nchains(2)\ninitialize\nupdate 5\n'
        "monitor Z\nmonitor k\nupdate 20\ncoda *\nexit\n"
    )
    subprocess.run(["jags", "run.cmd"], cwd=tmp_path, check=True, capture_output=True)
    posterior = read_draws(tmp_path).posterior
    assert posterior["k"].shape == (2, 20) and posterior["k"].dtype == np.int64
    assert posterior["Z"].values[1, 7].round().tolist() == [[11, 12, 13], [21, 22, 23]]
