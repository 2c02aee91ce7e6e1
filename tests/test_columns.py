"""The names of a wide table's columns give one reading, or an error that offers `columns`."""

import numpy as np
import pandas as pd
import pytest
from made_up import Blend

from tscf import Constraints

NOISE = np.random.default_rng(0).normal(size=(40, 12))


def explainer_for(names, values=NOISE, **options):
    table = pd.DataFrame(values[:, : len(names)], columns=names)
    return Blend(lambda rows: rows.to_numpy().sum(axis=1), table, **options), table


def in_order_of_time(names, **options):
    """Return each channel's column names, step by step."""
    explainer, table = explainer_for(names, **options)
    result = explainer.check(table.iloc[0], table.iloc[0])
    name_of = dict(zip(table.iloc[0], names))
    rows = [[name_of[value] for value in row if value in name_of] for row in result.curves[0]]
    return dict(zip(result.axes.channels, rows))


@pytest.mark.parametrize(
    "names",
    [
        ["t0", "t2", "t10"],
        ["t-2", "t-1", "t0", "t+1"],
        ["-2", "-1", "0", "1"],
        ["lag_10", "lag_2", "lag_1"],
        ["a_t-2", "a_t-1", "a_t"],
        ["a_30min", "a_1h", "a_2h"],
        ["a_2h_ago", "a_1h_ago", "a_30min_ago"],
        ["a.L10", "a.L2", "a.L1"],
        ["L10.a", "L2.a", "L1.a"],
        ["a_prev10", "a_prev2", "a_prev1"],
        ["y_target_lag-10", "y_target_lag-2", "y_target_lag-1"],
        ["0.5", "1.0", "10.0"],
        [3, 20, 100],
        list(pd.date_range("2024", periods=3)),
    ],
)
def test_the_steps_of_one_channel_are_put_in_order(names):
    assert in_order_of_time(names) == {0: names}
    assert in_order_of_time([names[1], *names[2:], names[0]]) == {0: names}


@pytest.mark.parametrize(
    "names",
    [
        ["8:45", "9:00", "10:00"],
        ["2023-12-31", "2024-01-01", "2024-01-02"],
        ["12/31/23", "1/1/24", "1/2/24"],
        ["Nov", "Dec", "Jan"],
        ["sales_Dec_2023", "sales_Jan_2024", "sales_Feb_2024"],
        ["fri_0", "fri_1", "sat_0", "sat_1"],
        ["day0_h0", "day0_h1", "day1_h0", "day1_h1"],
    ],
)
def test_dates_as_text_are_taken_in_order_or_refused(names):
    assert in_order_of_time(names) == {0: names}
    with pytest.raises(ValueError, match="columns="):
        explainer_for([names[1], names[0], *names[2:]])


@pytest.mark.parametrize(
    "names",
    [
        ["x3", "x2", "x1"],
        [2, 1, 0],
        ["a_lag-1", "a_lag0", "a_lag2"],
        ["a", "a_1", "a_2"],
        ["T1_0", "T1_1", "T1_2", "T2_0", "T2_1", "T2_2"],
        ["sat_0", "sat_1", "sat_2", "sun_0", "sun_1", "sun_2"],
        ["op_1", "op_2", "op_3", "sensor_1", "sensor_2", "sensor_3", "sensor_4"],
        [f"{channel}_{month}" for channel in "ab" for month in ("jan", "feb", "mar")],
        [f"{channel}_08:{minute}0" for channel in "ab" for minute in range(3)],
        [f"s{s}_{year}_0{month}" for s in (1, 2) for year in (2023, 2024) for month in (1, 2, 3)],
    ],
)
def test_names_that_leave_doubt_are_refused_until_they_are_declared(names):
    with pytest.raises(ValueError, match="columns="):
        explainer_for(names)
    declared = {name: ("a", -place) for place, name in enumerate(names[:-1])}
    expected = {"a": names[-2::-1], names[-1]: names[-1:]}
    assert in_order_of_time(names, columns=declared) == expected
    assert in_order_of_time(names, columns=declared.get) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"t9": ("a", 0)}, "no column's name"),
        ({"t0": "a"}, r"\(channel, step\)"),
        ({"t0": ("a", "0")}, "a number or a time"),
        ({"t0": ("a", 0), "t1": ("a", 0)}, "two columns"),
    ],
)
def test_a_wrong_declaration_is_named(columns, message):
    with pytest.raises(ValueError, match=message):
        explainer_for(["t0", "t1", "t2"], columns=columns)


def test_columns_is_not_ignored_for_an_array():
    with pytest.raises(ValueError, match="columns="):
        Blend(lambda batch: batch[:, 0], NOISE, columns={})


def test_unmarked_columns_keep_their_own_range_until_they_are_declared():
    names, values = [f"s{number}" for number in range(6)], NOISE + np.arange(12)
    unsure, table = explainer_for(names, values, output="values")
    declared, _ = explainer_for(names, values, output="values", columns=lambda s: (0, int(s[1])))
    x, far = table.iloc[0], table.iloc[0].where(table.columns != "s0", table["s5"].max())
    assert "own range" in unsure.reading and "own range" not in declared.reading
    assert declared.check(x, far, output_range=(0, None)).valid
    assert "own range" in unsure.check(x, far, output_range=(0, None)).reason


def test_a_bound_that_is_labelled_by_column_follows_the_names():
    explainer, table = explainer_for(["b_lag1", "a_lag1", "a_lag2", "b_lag2"])
    cap = pd.Series({"a_lag2": 0.0, "a_lag1": 9.0, "b_lag1": 9.0, "b_lag2": 0.0})
    back = explainer.explain(table.iloc[0], constraints=Constraints(max_change=cap)).to_input()
    assert (back != table.iloc[0]).tolist() == [True, True, False, False]
