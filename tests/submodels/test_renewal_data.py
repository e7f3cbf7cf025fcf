import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from melding import SpecificationError
from submodels import renewal
from submodels.renewal import Counts, Renewal

DATES = pd.date_range("2021-03-01", periods=14)
CASES = pd.Series(np.arange(10, 24), DATES)
WEEKLY = pd.Series([70, 80, 90, 100], pd.date_range("2021-03-07", periods=4, freq="7D"))
GENERATION = [0, 0.5, 0.5]


def csv(text):
    return pd.read_csv(io.StringIO(text))


def spans(stream):
    rows = stream.rows
    return list(zip(rows.first.tolist(), rows.last.tolist(), rows.values[:, 0], strict=True))


@pytest.mark.parametrize(
    "table",
    [
        CASES[::-1],
        CASES.astype("Int64"),
        CASES.to_period("D"),
        CASES.tz_localize("Pacific/Auckland"),
        CASES.set_axis(DATES + pd.Timedelta(hours=16)),
        CASES.set_axis(DATES.date),
        csv(CASES.rename("cases").to_csv(index_label="Date")),
        csv(CASES.to_frame("cases").assign(area="England").to_csv(index_label="date")),
        pd.DataFrame({"start_date": DATES, "end_date": DATES, "n": CASES.to_numpy()}),
    ],
)
def test_the_same_counts_in_other_dress(table):
    assert spans(Counts(table)) == spans(Counts(CASES))


def test_weekly_counts_in_each_convention():
    expected = spans(Counts(WEEKLY, covers="week_ending"))
    assert [last - first for first, last, _ in expected] == [6] * 4
    assert spans(Counts(WEEKLY.to_period("W"))) == expected
    assert spans(Counts(WEEKLY.shift(-6, freq="D"), covers="week_starting")) == expected
    assert spans(Counts(WEEKLY, covers="since_previous")) == expected[1:]


@given(st.sets(st.integers(0, 60), min_size=3), st.data())
def test_an_empty_cell_leaves_a_gap_that_no_other_row_absorbs(days, data):
    series = pd.Series(1.0, sorted(days))
    whole = spans(Counts(series, covers="since_previous"))
    gap = data.draw(st.sampled_from(sorted(days)[1:]))
    series[gap] = np.nan
    assert spans(Counts(series, covers="since_previous")) == [x for x in whole if x[1] != gap]


@given(st.floats(1, 10), st.floats(0.3, 3))
def test_discretising_keeps_the_mean(shape, scale):
    probabilities = renewal.discretise(stats.gamma(shape, scale=scale))
    assert probabilities.sum() == pytest.approx(1)
    assert probabilities @ np.arange(len(probabilities)) == pytest.approx(shape * scale, rel=2e-3)


def test_discretising_matches_simulated_calendar_days(rng):
    delay, size = stats.lognorm(0.7, scale=2), 200_000
    probabilities = renewal.discretise(delay)[:10]
    days = (rng.random(size) + delay.rvs(size, random_state=rng)).astype(int)
    error = np.bincount(days)[:10] / size - probabilities
    assert (np.abs(error) < 4 * np.sqrt(probabilities / size)).all()


def survey(**columns):
    table = pd.DataFrame({"positivity": 0.02, "lower95": 0.01, "upper95": 0.03} | columns, DATES)
    return renewal.SurveyEstimates(table, positivity=[1, 1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Counts(CASES.replace(12, -3)), "2021-03-03 holds -3.*negative"),
        (lambda: Counts(CASES.replace(12, 2.5)), "2021-03-03 holds 2.5.*whole"),
        (lambda: Counts(CASES.replace(12, np.inf)), "row 2.*'inf'"),
        (lambda: Counts(CASES * 0), "every count is 0"),
        (lambda: Counts(pd.concat([CASES, CASES[4:5]])), "2021-03-05 is a duplicate"),
        (lambda: Counts(csv("date,n\n01/02/2021,3")), "row 0.*'01/02/2021' is ambiguous"),
        (lambda: Counts(csv("date,n\n20210301,3")), "'20210301' is ambiguous"),
        (lambda: Counts(csv("date,n\n2021-02-30,3")), "'2021-02-30' is not a date"),
        (lambda: Counts(csv("date,n\n2021-02-03,3\n,4")), "row 1 has no date"),
        (lambda: Counts(csv("date,n\n2021-02-03,<5")), "row 0.*'<5'"),
        (lambda: Counts(csv("date,a,b\n2021-02-03,1,2")), "column="),
        (lambda: Counts(csv("when,cases\n2021-02-03,1\n2021-02-10,1")), "column 'when'"),
        (lambda: Counts(WEEKLY), "from 2021-03-07.*ambiguous.*covers="),
        (lambda: Counts(pd.concat([CASES, WEEKLY.shift(14, freq="D")])), "from 2021-03-14"),
        (lambda: Counts(CASES, covers="week_ending"), "2021-03-02.*overlaps"),
        (lambda: Counts(CASES, delay=stats.norm(2, 2)), "cannot be negative"),
        (lambda: Counts(CASES, delay=stats.expon(scale=500)), "limit is 365"),
        (lambda: Renewal(Counts(CASES), [0, 0.5, 0.4]), "generation interval sums to 0.9,"),
        (lambda: Renewal(Counts(CASES), [0.6, 0.4]), "starts with 0.6"),
        (lambda: Renewal(Counts(CASES), [0, 0.9, -0.1, 0.2]), "-0.1 at lag 2"),
        (lambda: Renewal(CASES, GENERATION), "Wrap each table"),
        (lambda: Renewal([Counts(CASES)] * 2, GENERATION), "own name"),
        (lambda: Renewal(Counts(CASES), GENERATION, start="2021-03-05"), "enclose"),
        (lambda: Renewal(Counts(CASES), GENERATION, end="2201-03-05").to_pymc(), "10,000 days"),
        (lambda: Renewal(Counts(CASES), GENERATION, susceptible=0.5), "population="),
        (lambda: Renewal(Counts(CASES), GENERATION, imports=-CASES), "holds -10"),
        (lambda: Renewal(survey(), GENERATION), "population="),
        (lambda: survey(positivity=2, lower95=1, upper95=3), "not percentages"),
        (lambda: survey(lower95=0.025), "contain the estimate"),
        (lambda: renewal.RandomWalk(every=0), "every"),
    ],
)
def test_bad_input_is_refused_by_row_or_value(build, message):
    with pytest.raises(SpecificationError, match=message):
        build()
