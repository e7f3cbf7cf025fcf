import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from melding import SpecificationError
from melding.files import table_to_draws

SPELLINGS = [
    lambda index: "Z[" + ",".join(str(i + 1) for i in index) + "]",
    lambda index: "Z[" + ", ".join(str(i + 1) for i in index) + "]",
    lambda index: "Z[" + ", ".join(map(str, index)) + "]",
    lambda index: "Z" + "".join(f"[{i + 1}]" for i in index),
    lambda index: "Z." + ".".join(str(i + 1) for i in index),
    lambda index: "Z." + ".".join(str(i + 1) for i in index) + ".",
    lambda index: "Z." + "..".join(str(i + 1) for i in index) + ".",
    lambda index: "Z__" + "_".join(map(str, index)),
]


def first_draw(*names):
    """Column j holds j."""
    frame = pd.DataFrame([range(len(names))] * 2, columns=list(names))
    return table_to_draws(frame).posterior.to_dataset().isel(chain=0, draw=0)


@pytest.mark.parametrize("spell", SPELLINGS)
@given(st.lists(st.integers(1, 3), max_size=2), st.integers(2, 11), st.randoms())
def test_arrays_come_back_from_columns_in_any_order(spell, shape, length, random):
    indices = list(np.ndindex(*shape, length))
    random.shuffle(indices)
    array = first_draw(*map(spell, indices))["Z"]
    assert array.shape == (*shape, length)
    assert [array.values[index] for index in indices] == list(range(len(indices)))
    assert array["Z_dim_0"].values.tolist() == list(range(array.shape[0]))


@pytest.mark.parametrize(
    "names",
    [["sigma.y", "b.0"], ["b.0", "b.1"], ["b.1"], ["mu", "mu.1"], ["y.2019", "y.2020"], ["=1+1"]],
)
def test_plain_names_stay_plain(names):
    assert list(first_draw(*names)) == names


def test_labels_become_coordinates():
    draw = first_draw("t[Choate]", "t[Paul, St]", "r[308,Intercept]", "r[9,Intercept]")
    assert draw["t"].sel(t_dim_0="Paul, St") == 1
    assert draw["r"].sel(r_dim_0="9", r_dim_1="Intercept") == 3


def test_partly_monitored_arrays_keep_their_places():
    np.testing.assert_array_equal(first_draw("t[4]", "t[2]")["t"], [np.nan, 1, np.nan, 0])


@pytest.mark.parametrize(
    "names", [["t", "t[1]"], ["t[1]", "t[1,1]"], ["t[1]", "t[01]"], ["t[99999999999]"], ["t", "t"]]
)
def test_columns_that_form_no_array_are_refused(names):
    with pytest.raises(SpecificationError, match="'t'"):
        first_draw(*names)


@given(st.lists(st.text("ab012[],._/ :", min_size=1, max_size=6), min_size=1, max_size=5))
def test_no_named_column_is_lost(names):
    names = ["v" + name for name in names if not name.strip().endswith("__")]
    try:
        draw = first_draw(*names)
    except SpecificationError:
        return
    values = np.concatenate([array.values.ravel() for array in draw.values()])
    assert sorted(values[np.isfinite(values)]) == list(range(len(names)))
