"""What holds in all the data holds in an answer, and nothing is confirmed by chance."""

import warnings

import numpy as np
import obeys
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import Blend, assert_flips, every_explainer, flat
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from test_limits import limits_for

from tscf import (
    Adjust,
    Constraints,
    Counterfactual,
    Glacier,
    NoCounterfactualWarning,
    PrototypeMIQP,
    Splice,
)
from tscf.data.invariants import constant_channels, linear_relations
from tscf.data.windows import WindowOutsideSeriesError, in_window

X = obeys.with_invariants(np.random.default_rng(0), n=40)
y = X[:, 0, 0] + X[:, 1, -3:].mean(axis=1) > 8
MODEL = LogisticRegression(max_iter=500).fit(flat(X), y)
EXPLAINER = Blend(MODEL, X, channel_names=obeys.CHANNELS)
KEEPER = Splice(MODEL, X, channel_names=obeys.CHANNELS)
KINDS = [kind for kind in obeys.KINDS if kind != "derive"]


def leads(n=40, length=60, seed=0):
    """Return leads I, II and III = II - I, and an unrelated lead that is much like the second."""
    rng = np.random.default_rng(seed)
    one, two = rng.normal(0, 0.1, (2, n, length)).cumsum(axis=2)
    two[1::2, 20:30] += 2 * np.hanning(10)
    return np.stack([one, two, two - one, two + rng.normal(0, 0.1, two.shape)], axis=1)


RECORDERS = {
    "float64": (lambda X: X, 1e-9),
    "float32": (lambda X: X.astype(np.float32).astype(float), 1e-6),
    "5 microvolts": (lambda X: np.round(X / 0.005) * 0.005, 0.00501),
    "counts": (lambda X: np.round(X * 50) + 1024, 1),
    "exact counts": (lambda X: np.einsum("dc,nct->ndt", EXACT, np.round(X * 50)), 0),
}
EXACT = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [-1, 1, 0, 0], [0, 0, 0, 1]])


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sets(st.sampled_from(KINDS), max_size=4))
def test_allows_is_exact_and_project_lands_inside_with_both_invariants(seed, kinds):
    rng = np.random.default_rng(seed)
    rules, x = obeys.draw_rules(rng, sorted(kinds), 10), X[rng.integers(len(X))]
    plain = limits_for(x, Constraints(**rules), EXPLAINER)
    wanted = x + (X[:8] - x) * (rng.random((8, 4, 1)) < 0.7) * (rng.random((8, 1, 10)) < 0.8)
    for limits, spared in (
        (plain, {"relation"}),
        (limits_for(x, Constraints(**rules), KEEPER), set()),
    ):
        batch = np.concatenate([limits.project(wanted), wanted, X[:8], plain.project(wanted)])
        broken = [obeys.broken(rules, X, x, s) | obeys.broken_invariants(s) - spared for s in batch]
        assert not any(broken[:8])
        assert limits.allows(batch).tolist() == [not names for names in broken]


@pytest.mark.parametrize("rules", [{}, {"max_channels": 2}, {"frozen_channels": [0]}])
def test_keeping_a_relation_keeps_most_of_a_change_to_one_of_its_channels(rules):
    data = leads()
    explainer = Splice(lambda B: B[:, 1, 25] - 1, data, output="logits")
    change = np.zeros((4, 60))
    change[1, 20:30] = 0.5
    limits = limits_for(data[0], Constraints(**rules), explainer)
    kept = limits.project(data[0] + change) - data[0]
    np.testing.assert_allclose(kept[2], kept[1] - kept[0], atol=1e-12)
    assert (kept[1, 20:30] > 0.15).all() and not kept[3].any() and not kept[:, 30:].any()


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("Explainer", [Splice, Adjust, Glacier])
def test_a_relation_is_found_through_rounding_and_holds_in_answers(Explainer, recorder):
    record, tolerance = RECORDERS[recorder]
    data = record(leads())
    (relation,) = linear_relations(data)
    offset = 1024 * (recorder == "counts")
    assert relation.in_words(["I", "II", "III", "V1"]) == "'III' = 'II' - 'I'" + " + 1024" * bool(
        offset
    )
    model = LogisticRegression(max_iter=2000).fit(flat(data - offset), np.arange(40) % 2)
    model.intercept_ -= offset * model.coef_.sum()
    explainer = Explainer(model, data, constraints=Constraints(frozen_channels=[3]), robustness=0.2)
    for result in explainer.explain_batch(record(leads(4, seed=1))):
        assert_flips(model, result)
        one, two, three, _ = result.counterfactual - offset
        assert np.abs(three - two + one).max() <= tolerance


def test_several_relations_gaps_and_other_units_are_found():
    data = leads()
    one, two = data[:, 0], data[:, 1]
    data = np.concatenate([data, np.stack([-(one + two) / 2, 1.8e-6 * data[:, 3] + 32], 1)], 1)
    data[np.random.default_rng(0).random(data.shape) < 0.1] = np.nan
    assert [relation.in_words("abcdef") for relation in linear_relations(data)] == [
        "'c' = 'b' - 'a'",
        "'e' = - 0.5 'a' - 0.5 'b'",
        "'f' = 1.8e-06 'd' + 32",
    ]


def test_nothing_is_confirmed_by_chance_or_by_too_little_data():
    rng, data = np.random.default_rng(0), leads(400)
    assert not linear_relations(data[:4]) and not linear_relations(data[:6, :, :2])
    data[399, 2, 59] += 0.1
    assert not linear_relations(data)
    switch = rng.integers(2, size=(50, 1, 20))
    rare = np.zeros((50, 2, 20))
    rare[7, :, 3:6] = [[1], [2]]
    for chance in (
        np.hstack([switch, 5 * switch + rng.normal(0, 0.1, switch.shape)]),
        rng.integers(3, size=(50, 6, 20)),
        rng.normal(size=(8, 12, 1)).repeat(50, axis=2),
        rng.normal(size=(20, 100, 4)),
        rare,
    ):
        assert not linear_relations(1.0 * chance)
    assert constant_channels(X).tolist() == [True, False, False, False]
    assert not constant_channels(X[:4]).any() and not constant_channels(X[:, :, :1]).any()
    assert not constant_channels(np.concatenate([X, X[:1, ::-1]])).any()


def test_what_x_itself_breaks_is_not_kept():
    x = X[0].copy()
    x[0, 4] += 0.5
    limits = limits_for(x, Constraints(), KEEPER)
    assert not limits.constant.any() and "'watts' = 2 'amps' - 'gear' + 7" in limits.readings[-1]
    x[3, 4] += 0.5
    assert len(limits_for(x, Constraints(), KEEPER).readings) == 1


@every_explainer
@pytest.mark.parametrize("window", [None, (3, 10)])
def test_a_constant_channel_changes_as_a_whole_or_not_at_all(Explainer, window):
    explainer = Explainer(MODEL, X, constraints=Constraints(window=window))
    results = explainer.explain_batch(X[np.abs(MODEL.decision_function(flat(X))).argsort()[2:5]])
    for result in results:
        assert_flips(MODEL, result)
        broken = obeys.broken_invariants(result.counterfactual)
        assert broken <= ({"relation"} if Explainer in (PrototypeMIQP, Blend) else set())
    assert any(result.change[0].any() for result in results) == (window is None)


def test_an_answer_from_elsewhere_is_not_judged_by_a_relation():
    answer = PrototypeMIQP(MODEL, X).explain(X[0]).counterfactual
    assert obeys.broken_invariants(answer) == {"relation"} and KEEPER.check(X[0], answer).valid


def test_a_subclass_that_changes_one_step_gets_the_whole_channel_changed():
    class LastStep(Counterfactual):
        def search(self, query):
            trials = np.repeat(query.x[None], 50, axis=0)
            trials[:, 0, -1] = np.linspace(query.x[0, -1], query.constraints.upper[0, -1], 50)
            return trials[query.is_valid(trials).argmax()]

    x = X[X[:, 0, 0].argmin()]
    result = LastStep(lambda B: B[:, 0, -1] - x[0, 0] - 0.1, X, output="logits").explain(x)
    assert result.valid and np.ptp(result.counterfactual[0]) == 0


@pytest.mark.parametrize("taper", [0, 3])
def test_the_proof_is_about_whole_moves_of_a_constant_channel_whatever_its_gaps(taper):
    data = X[:, :2].copy()
    data[np.random.default_rng(0).random(data.shape) < 0.2] = np.nan
    line = LogisticRegression().fit(flat(X[:, :2]), y)
    line.coef_[:], line.intercept_[:] = np.arange(20) == 9, -5.5
    model = make_pipeline(SimpleImputer().fit(flat(data)), line)
    x = data[(data[:, 0, 9] < 5) & np.isnan(data[:, 0]).any(axis=1)][0]
    result = PrototypeMIQP(model, data, taper=taper).explain(x)
    assert result.status == "optimal" and not obeys.broken_invariants(
        result.counterfactual[[0] * 4]
    ) - {"relation"}
    assert result.objective == pytest.approx(np.nansum((5.5 - x[0]) ** 2), rel=2e-3)


def lag_table():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 5)))
    return table.set_axis(["y_lag4", "y_lag3", "y_lag2", "y_lag1", "age"], axis=1)


@every_explainer
def test_a_channel_of_one_point_changes_only_under_a_window_of_all_steps(Explainer):
    table = lag_table()
    model = LogisticRegression().fit(table, 2 * table.age + table.y_lag4 + table.y_lag1 > 0)
    explainer, x = Explainer(model, table), table.iloc[[3]]
    for window, moves in ((None, True), ((0, 4), True), ((0, 2), False), ((2, 4), False)):
        with warnings.catch_warnings(action="ignore", category=NoCounterfactualWarning):
            result = explainer.explain(x, constraints=Constraints(window=window))
        assert (result.to_input().age.item() != x.age.item()) == moves


@pytest.mark.parametrize("window", [None, (2, 4)])
def test_a_derived_channel_of_one_point_follows_the_points_that_exist(window):
    table = lag_table()
    table["mean"] = table.iloc[:, :4].mean(axis=1) + table.age
    model = Ridge().fit(table, table.y_lag1 + table["mean"])
    derive = {"mean": lambda s: s["y"].mean() + s["age"].mean()}
    rules, x = Constraints(window=window, derive=derive), table.iloc[[0]]
    aim = model.predict(x)[0] + 1
    back = Splice(model, table).explain(x, output_range=(aim, None), constraints=rules).to_input()
    assert model.predict(back)[0] >= aim
    assert back["mean"].item() == pytest.approx(back.iloc[0, :4].mean() + back.age.item())


def test_a_derive_function_sees_no_padding():
    data = obeys.sensors(np.random.default_rng(0))
    data[::2, :, 7:] = -99
    explainer = Blend(lambda B: B[:, 1, 3] - 3, data, output="logits", pad_value=-99)
    rules = Constraints(lower=-50, upper=50, derive={3: lambda s: s[1] - s[1].mean()})
    limits = limits_for(data[0], rules, explainer)
    moved = data[0].copy()
    moved[1, 0] += 0.7
    np.testing.assert_allclose((limits.project(moved) - data[0])[3], [0.6] + [-0.1] * 6 + [0] * 3)


@every_explainer
def test_only_the_listed_channels_change(Explainer):
    data = obeys.sensors(np.random.default_rng(0))
    model = LogisticRegression(max_iter=500).fit(flat(data), data[:, 1].mean(axis=1) > 3)
    explainer = Explainer(model, data, channel_names=obeys.CHANNELS)
    result = explainer.explain(data[0], constraints=Constraints(channels="watts"))
    assert_flips(model, result)
    assert result.change.any(axis=1).tolist() == [False, False, False, True]
    with pytest.warns(NoCounterfactualWarning):
        assert (
            explainer.explain(data[0], constraints=Constraints(channels=[])).status == "infeasible"
        )


def test_the_limits_say_what_was_confirmed_and_what_was_asked():
    x = X[0].copy()
    x[1, 3] = np.nan
    explainer = Splice(lambda B: B[:, 1, 5] - 3, X, output="logits", channel_names=obeys.CHANNELS)
    limits = limits_for(x, Constraints(), explainer)
    whole, constant, relation, gaps = limits.readings
    assert not limits.given and limits_for(X[0], Constraints(), EXPLAINER).readings == (
        whole,
        constant,
    )
    assert "whole numbers in 'gear'" in whole and "constant in 'volts'" in constant
    assert "gaps" in gaps and "'watts' = 2 'amps' - 'gear' + 7" in relation
    limits = limits_for(X[0], Constraints(step=0, keep_total=False, derive={}), explainer)
    assert limits.given == ("step",) and limits.readings == (constant, relation)


def test_a_window_that_only_misses_one_series_has_an_error_of_its_own():
    times = pd.Index([0.0, 0.7])
    for window in ((1.5, None), (3, 5)):
        with pytest.raises(WindowOutsideSeriesError):
            in_window(window, times, any_length=True)
    for window, any_length in ((("monday", None), True), ((3, 5), False)):
        with pytest.raises(ValueError) as caught:
            in_window(window, times, any_length)
        assert type(caught.value) is ValueError
