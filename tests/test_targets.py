"""Robustness, further models, ranges and `check`, as a plain subclass gets them."""

import dataclasses

import numpy as np
import pytest
from made_up import Blend, assert_flips, bumps, every_explainer, forest
from scipy.special import logit
from sklearn.ensemble import AdaBoostRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from xgboost import XGBClassifier

from tscf import (
    Constraints,
    Counterfactual,
    Glacier,
    NoCounterfactualWarning,
    PrototypeMIQP,
    SearchResult,
    Splice,
)
from tscf.models.predictor import Predictor

X, y = bumps(noise=0.6)
FOREST, LINEAR = forest(X, y), LogisticRegression().fit(X, y)
MLP = MLPClassifier(8, solver="lbfgs", alpha=0.1, max_iter=2000, random_state=0).fit(X, y)
LIFE = 60 + 10 * X[:, 8:].sum(axis=1)


@pytest.mark.parametrize(
    ("model", "margin"),
    [
        (FOREST, lambda rows: np.diff(FOREST.predict_proba(rows))[:, 0]),
        (lambda rows: FOREST.predict_proba(rows), lambda r: np.diff(FOREST.predict_proba(r))[:, 0]),
        (LINEAR, LINEAR.decision_function),
        (LINEAR.predict_proba, LINEAR.decision_function),
        (MLP, lambda rows: logit(MLP.predict_proba(rows)[:, 1])),
    ],
    ids=["votes", "hidden votes", "linear", "hidden linear", "log-odds"],
)
def test_robustness_is_the_margin_over_the_median_prototypes(model, margin):
    typical, reached = np.median(margin(X)[margin(X) > 0]), []
    for asked in (0, 0.3, 0.6, 1):
        result = Blend(model, X, robustness=asked).explain(X[0])
        assert result.robustness == pytest.approx(margin([result.counterfactual])[0] / typical)
        assert result.valid and result.robustness >= asked
        reached.append(result.robustness)
    assert reached == sorted(reached) and reached[0] < 0.3


def test_margin_and_is_valid_agree_on_what_is_firm_enough():
    class Spy(Blend):
        def search(self, query):
            line = query.x + np.linspace(0, 1, 50)[:, None, None] * (query.prototypes[0] - query.x)
            np.testing.assert_array_equal(query.margin(line) > 0, query.is_valid(line))
            assert 0 < query.is_valid(line).sum() < (query.measure(line) > 0).sum()
            return super().search(query)

    for model in (MLP, LINEAR, LINEAR.predict):
        assert Spy(model, X, robustness=0.4).explain(X[0]).valid


@pytest.mark.parametrize(
    "model", [LogisticRegression(), RidgeClassifier(), XGBClassifier(n_estimators=5, n_jobs=1)]
)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_subclass_gets_the_models_own_margins_from_the_copy(model, n_classes, monkeypatch):
    X, y = bumps(n_classes=n_classes)
    name = "predict_proba" if hasattr(model.fit(X, y), "predict_proba") else "decision_function"
    own = getattr(model, name)(X).reshape(60, -1)
    own = np.c_[0 * own, own] if own.shape[1] == 1 else own

    class Spy(Blend):
        def search(self, query):
            with monkeypatch.context() as patch:
                patch.setattr(Predictor, "output", None)  # The model itself must not be called.
                margins = query.margin(X)
            expected = own[:, 1] - np.delete(own, 1, axis=1).max(axis=1)
            np.testing.assert_allclose(margins, expected, atol=1e-5)
            return super().search(query)

    assert Spy(model, X).explain(X[0], class_of_interest=1).valid


def test_from_labels_alone_the_change_could_be_scaled_back():
    model = KNeighborsClassifier(1).fit(X, y)
    result = Blend(model, X, robustness=0.5).explain(X[0])
    assert model.predict(X[0] + result.change / 1.5) == result.target
    assert result.robustness >= 0.5 > Blend(model, X).explain(X[0]).robustness


@pytest.mark.parametrize("Explainer", [Splice, Glacier])
def test_from_labels_alone_asking_for_too_much_gives_the_firmest_level(Explainer):
    reached = [
        Explainer(LINEAR.predict, X, robustness=r).explain(X[0]).robustness for r in (0.5, 9)
    ]
    assert 0.5 <= reached[0] <= reached[1] < 9


@pytest.mark.parametrize("Explainer", [Splice, Glacier])
def test_alternatives_are_firm_where_they_can_be(Explainer):
    series = np.random.default_rng(0).normal(0, 0.3, (60, 2, 30))
    series[y == 1, 0, 10:20] += 1
    model = LogisticRegression().fit(series.reshape(60, -1), y)
    results = Explainer(model, series).explain_k(series[0], 3)
    assert len(results) > 1 and min(result.robustness for result in results) > 0.49


def test_limits_on_rows_and_time_are_said():
    with pytest.raises(ValueError, match=r"max_model_rows .* at least 40"):
        Splice(LINEAR.predict, X, max_model_rows=20, also_valid_for=[LINEAR.predict])
    assert "time_limit" in str(Splice(LINEAR, X, time_limit=1e-9).explain(X[0]))
    assert "time_limit" not in str(Splice(LINEAR, X, time_limit=None).explain(X[0]))


def test_one_model_that_disagrees_makes_an_answer_invalid():
    contrary = LogisticRegression().fit(X, 1 - y)
    result = Blend(FOREST, X, also_valid_for=[LINEAR, contrary]).check(X[0], X[1])
    assert result.label == result.target and not result.valid and "Model 1 of" in result.reason
    with pytest.raises(ValueError, match="also_valid_for has the labels"):
        Blend(FOREST, X, also_valid_for=forest(X, y + 5)).explain(X[0])


def test_several_outputs_each_have_their_own_ends():
    model = KNeighborsRegressor(3).fit(X[:, :8], X[:, 8:])
    wanted = ([None, 1.0, 0.8, None], 3)
    explainer = Blend(model, X[:, :8])
    for result in [*explainer.explain_k(X[0, :8], 2, output_range=wanted),
                   *explainer.explain_batch(X[:4, :8], output_range=wanted)]:  # fmt: skip
        np.testing.assert_allclose(result.label, model.predict([result.counterfactual])[0])
        assert result.valid and result.label[1] >= 1 and result.label[2] >= 0.8


def test_an_end_is_included_and_a_series_inside_does_not_change():
    def floor(batch):
        return np.floor(batch[:, 9])

    explainer = Blend(floor, X, output="values")
    assert explainer.explain(X[0], output_range=(1, 1)).label == 1
    inside = explainer.explain(X[0], output_range=(None, floor(X)[0]))
    assert inside.valid and not inside.change.any()


def test_one_label_of_a_multi_label_model_is_switched_on():
    on = X.reshape(-1, 3, 4).mean(axis=2) > 0.6
    model = RandomForestClassifier(15, random_state=0).fit(X, on)
    result = Blend(model, X).explain(X[~on[:, 2]][0], output_range=([0, 0, 0.5], None))
    assert result.valid and model.predict([result.counterfactual])[0, 2]


def test_a_score_needs_no_option_to_be_given_a_range():
    def error(batch):
        return ((batch - X.mean(axis=0)) ** 2).mean(axis=1) + 1

    result = Blend(error, X).explain(X[0] + 2, output_range=(None, 1.8))
    assert result.valid and error(result.counterfactual[None]) <= 1.8


@pytest.mark.parametrize(
    "wanted", [(2, 1), (None, None), 5, (1, 2, 3), ([1, 2], None), ("a", 1), (np.nan, 1)]
)
def test_a_malformed_range_is_named(wanted):
    with pytest.raises(ValueError, match="output_range"):
        Blend(Ridge().fit(X, LIFE), X).explain_batch(X[:2], output_range=wanted)


def test_a_range_and_a_class_do_not_mix():
    for options in ({}, {"class_of_interest": 1}):
        with pytest.raises(ValueError, match="output_range"):
            Blend(FOREST, X).explain(X[0], output_range=(0, 1), **options)


def test_check_judges_an_answer_from_anywhere():
    explainer = Blend(LINEAR, X)
    found = explainer.explain(X[0])
    checked = explainer.check(X[0], found.counterfactual)
    assert (checked.valid, checked.status, checked.target) == (True, "found", 1)
    assert (checked.confidence, checked.robustness) == (found.confidence, found.robustness)
    assert not explainer.check(X[0], X[0] + found.change[0] / 2).valid
    limited = explainer.check(X[0], found.counterfactual, constraints=Constraints(max_points=2))
    assert not limited.valid and "max_points" in limited.reason
    with pytest.raises(ValueError, match="counterfactual has shape"):
        explainer.check(X[0], X[0, 1:])


def test_noise_survival_tells_the_edge_from_a_firm_answer():
    explainer = Blend(LINEAR, X)
    edge = (
        X[0] - 1.0001 * LINEAR.decision_function(X[:1]) * LINEAR.coef_[0] / (LINEAR.coef_**2).sum()
    )
    assert 0.2 < explainer.check(X[0], edge).noise_survival < 0.8
    assert explainer.check(X[0], X[1]).noise_survival == 1


def test_a_proof_whose_bound_is_too_low_is_not_reported():
    def claiming(bound):
        class Claim(Counterfactual):
            def search(self, query):
                meta = {"objective": 294.6, "lower_bound": bound}
                return SearchResult(query.prototypes[0], "optimal", meta)

        return Claim(FOREST, X).explain(X[0]).status

    assert [claiming(bound) for bound in (0, 294, 294.5, 295)] == ["found"] * 2 + [
        "optimal",
        "found",
    ]


def test_a_compiled_copy_that_disagrees_gives_way_to_the_model():
    explainer = Blend(LINEAR, X)
    model = explainer._context.model
    for shift in (3.0, 30.0):  # The larger is wrong about x itself.
        bias = model.compiled.forest.bias + np.array([0, shift])
        model.compiled = dataclasses.replace(
            model.compiled, forest=model.compiled.forest._replace(bias=bias)
        )
        assert_flips(LINEAR, explainer.explain(X[0]))


def test_a_range_that_no_series_reaches_is_not_found():
    with pytest.warns(NoCounterfactualWarning, match="range"):
        assert not Blend(Ridge().fit(X, LIFE), X).explain(X[0], output_range=(1e4, None)).valid


@every_explainer
def test_every_further_model_must_agree(Explainer):
    others = [forest(X, y, seed=seed) for seed in (1, 2)] + [LINEAR]
    explainer = Explainer(FOREST, X, also_valid_for=others, robustness=0)
    for result in explainer.explain_batch(X[:4]):
        for model in (FOREST, *others):
            assert model.predict([result.counterfactual]) == result.target
        assert_flips(FOREST, result)


@every_explainer
@pytest.mark.parametrize(
    "model", [Ridge().fit(X, LIFE), RandomForestRegressor(8, random_state=0).fit(X, LIFE)]
)
@pytest.mark.parametrize("wanted", [(90, None), (None, 50), (75, 95)])
def test_a_regressor_is_brought_into_a_range(Explainer, model, wanted):
    x = X[np.argsort(LIFE)[20]]
    result = Explainer(model, X).explain(x, output_range=wanted)
    before, after = model.predict([x, result.counterfactual])
    assert result.valid and (wanted[0] or 0) <= after <= (wanted[1] or 999)
    assert (result.original_label, result.label) == pytest.approx((before, after))
    assert result.target == wanted and result.change.any() and np.isnan(result.confidence)


def test_adaboost_whose_only_tree_has_no_weight_is_proved():
    model = AdaBoostRegressor(n_estimators=1, random_state=0).fit(X, LIFE)
    model.estimator_weights_[:] = 0
    result = PrototypeMIQP(model, X).explain(X[LIFE.argmin()], output_range=(80, None))
    assert result.status == "optimal" and model.predict([result.counterfactual]) >= 80
