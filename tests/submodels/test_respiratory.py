import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import melding
from melding import pooling
from submodels import respiratory

STUDY = runpy.run_path(str(Path(__file__).parents[2] / "studies/respiratory_brute_force.py"))


def test_three_patients_agree_with_brute_force(rng):
    tables = respiratory.simulate(3, seed=1)
    chain = respiratory.chain(*tables)
    rules = {"product": pooling.ProductOfExperts(), "log": pooling.Logarithmic(0.8)}
    fits = melding.Meld(chain).compare(rules, random_seed=1, progressbar=False)
    ours = melding.summary(fits["log"])
    answer = STUDY["brute_force"](tables[0], chain, [0.8], rng, size=3000, inner=1000)[0.8]
    answer = answer[answer["sd"] > 0.05]
    ours = ours.loc[answer.index]
    error = np.hypot(ours["mcse_mean"], answer["error"])
    assert len(answer) >= 15 and (error < 0.06 * answer["sd"]).all()
    assert (abs(ours["mean"] - answer["mean"]) < 4 * error).all()
    assert ours["r_hat"].max() < 1.01


@given(st.floats(0.7, 2), st.floats(-3, 0), st.floats(-3, 0), st.floats(0.1, 0.9))
def test_drawn_times_follow_the_survival_function(shape, early, late, share):
    rng, stay = np.random.default_rng(0), 5.0
    times = respiratory._draw_time(shape, early, late, share * stay, stay, rng, (20_000,))
    for day in (1.0, 3.0, stay):
        before = min(day, share * stay) ** shape
        survival = np.exp(-np.exp(early) * before - np.exp(late) * (day**shape - before))
        assert np.mean(times >= day) == pytest.approx(survival, abs=4 * 0.5 / 20_000**0.5)


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        (0, lambda t: t.drop(columns="stay"), "one column named 'stay'"),
        (0, lambda t: t.assign(age="old"), "'age' of patient 'p01'"),
        (0, lambda t: t.assign(patient="p01"), "needs one row"),
        (1, lambda t: t.assign(day=t["day"] + 30), "outside the stay"),
        (1, lambda t: t.assign(patient="p99"), "not among the patients"),
    ],
)
def test_bad_tables_are_refused(table, change, message):
    tables = list(respiratory.simulate(3, seed=1))
    tables[table] = change(tables[table])
    with pytest.raises(melding.SpecificationError, match=message):
        respiratory.chain(*tables)
