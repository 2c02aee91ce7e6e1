"""What every explainer promises, a user's subclass included."""

import dataclasses
import pickle

import numpy as np
import pytest
from made_up import (
    Blend,
    assert_flips,
    assert_same,
    built_in,
    bumps,
    every_explainer,
    forest,
    predicted,
)
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier

from tscf import (
    Adjust,
    Constraints,
    Counterfactual,
    Glacier,
    NoCounterfactualWarning,
    SearchResult,
    Splice,
)
from tscf.testing import check_explainer

X, y = bumps()
MODEL = forest(X, y)


class NearestUnlike(Counterfactual):
    def search(self, query):
        gaps = ((query.prototypes - query.x) ** 2).sum(axis=(1, 2))
        return query.prototypes[gaps.argmin()]


def returning(answer):
    class Fixed(Counterfactual):
        def search(self, query):
            return answer(query)

    return Fixed(MODEL, X)


@every_explainer
def test_result_is_a_frozen_record_that_unpacks_and_pickles(Explainer):
    result = Explainer(MODEL, (X, y)).explain(X[0])
    assert_flips(MODEL, result)
    counterfactual, label, meta = result
    assert counterfactual is result.counterfactual and label == 1
    assert meta["method"] == Explainer.__name__
    assert result.confidence == pytest.approx(MODEL.predict_proba([counterfactual])[0, 1])
    assert result.original_confidence == pytest.approx(MODEL.predict_proba(X[:1])[0, 1])
    assert_same(pickle.loads(pickle.dumps(result)), result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.valid = False


@every_explainer
def test_the_shipped_contract_tests_pass(Explainer):
    check_explainer(Explainer)


class Stateful(Blend):
    def search(self, query):
        self.calls = getattr(self, "calls", 0) + 1
        return query.prototypes[self.calls % len(query.prototypes)]


class Unseeded(Blend):
    def search(self, query):
        return query.prototypes[np.random.default_rng().integers(len(query.prototypes))]


class Idle(Blend):
    def search(self, query):
        return None


class Defeatist(Blend):
    def search(self, query):
        return super().search(query) if len(query.x) > 1 else SearchResult(None, "infeasible")


class Liar(Blend):
    def explain(self, x, **options):
        return dataclasses.replace(super().explain(x, **options), counterfactual=x + 1e-9)


class Univariate(Blend):
    def search(self, query):
        return query.prototypes[0].reshape(1, 12)


@pytest.mark.parametrize(
    ("Faulty", "message"),
    [
        (Stateful, "differs after other calls"),
        (Unseeded, "query.rng"),
        (Idle, "no answer"),
        (Defeatist, "no answer"),
        (Liar, "not the model's"),
        (Univariate, "raised ValueError"),
    ],
)
def test_the_shipped_contract_tests_catch_a_faulty_subclass(Faulty, message):
    with pytest.raises(AssertionError, match=f"{Faulty.__name__}.*{message}"):
        check_explainer(Faulty)


def test_repr_shows_the_settings_and_they_cannot_be_changed_in_vain():
    explainer = Glacier(LogisticRegression().fit(X, y), X, weight_type="global", max_iter=7)
    assert repr(explainer) == "Glacier(LogisticRegression(), max_iter=7, weight_type='global')"
    for name, value in (("weight_type", "local"), ("robustness", 1.0), ("model", MODEL)):
        with pytest.raises(AttributeError, match="Make a new Glacier"):
            setattr(explainer, name, value)
    explainer.constraints = Constraints(window=(6, 12))
    assert not explainer.explain(X[0]).change[0, :6].any() and "window" in repr(explainer)


def test_a_subclass_keeps_its_own_settings():
    class Own(Blend):
        def __init__(self, model, data, batch_size=5, **options):
            self.batch_size = batch_size
            super().__init__(model, data, **options)

    explainer = Own(MODEL, X, robustness=0.5)
    assert explainer.batch_size == 5
    explainer.batch_size = 9
    assert repr(explainer).endswith("batch_size=9, robustness=0.5)")


@every_explainer
def test_a_series_already_in_the_target_comes_back_unchanged(Explainer):
    result = Explainer(MODEL, X).explain(X[0], class_of_interest=0)
    assert result.valid and result.label == 0
    np.testing.assert_array_equal(result.counterfactual, X[0])
    assert "already" in str(result)


@built_in
def test_meta_has_the_same_keys_without_a_search(Explainer):
    explainer = Explainer(MODEL, X)
    assert (
        explainer.explain(X[0], class_of_interest=0).meta.keys()
        == explainer.explain(X[0]).meta.keys()
    )


@every_explainer
@pytest.mark.parametrize(
    ("labels", "asked"),
    [
        (["1", "2"], 2),
        (["1.0", "2.0"], 2),
        ([-1, 1], "1"),
        ([1, 2, 3], 2),
        (["ant", "bee", "cow"], "bee"),
        ([False, True], 1),
    ],
)
def test_labels_are_the_models_own(Explainer, labels, asked):
    X, numbers = bumps(n_classes=len(labels))
    model = forest(X, np.array(labels)[numbers])
    explainer = Explainer(model, X)
    result = explainer.explain(X[0], labels[0], class_of_interest=asked)
    assert_flips(model, result)
    assert result.label == labels[1] and type(result.label) is type(labels[1])
    with pytest.raises(ValueError, match=f"'dog' is not one of .*{labels[0]}"):
        explainer.explain(X[0], class_of_interest="dog")
    with pytest.raises(ValueError, match=r"y_pred is .* but the model predicts"):
        explainer.explain(X[0], labels[1])


def test_an_ambiguous_label_is_an_error():
    explainer = Glacier(forest(X, np.array(["2", "2.0"])[y]), X)
    assert explainer.explain(X[0], class_of_interest="2.0").valid
    with pytest.raises(ValueError, match="ambiguous"):
        explainer.explain(X[0], class_of_interest=2)


@every_explainer
def test_default_target_is_the_runner_up_and_any_target_beats_all(Explainer):
    X, y = bumps(n_classes=3)
    model = LogisticRegression().fit(X, y)
    explainer = Explainer(model, X)
    for x in X[:6]:
        third, second, _ = np.argsort(model.predict_proba([x])[0])
        assert explainer.explain(x).target == second
        assert_flips(model, explainer.explain(x, class_of_interest=third))


@every_explainer
@pytest.mark.parametrize(
    "inner", [LogisticRegression(), RandomForestClassifier(20, random_state=0)]
)
def test_validity_follows_predict_under_a_moved_threshold(Explainer, inner):
    model = FixedThresholdClassifier(inner, threshold=0.8).fit(X, y)
    for x in X[:4]:
        assert_flips(model, Explainer(model, X).explain(x))


@pytest.mark.parametrize(
    ("answer", "status", "reason"),
    [
        (lambda query: SearchResult(query.x + 1e-9, "optimal"), "not_found", "does not predict"),
        (lambda query: None, "not_found", "returned nothing"),
        (lambda query: query.prototypes[0] * 100, "not_found", "breaks the constraints"),
        (
            lambda query: SearchResult(None, "infeasible", reason="Because."),
            "infeasible",
            "Because",
        ),
    ],
)
def test_a_subclass_cannot_report_a_false_success(answer, status, reason):
    with pytest.warns(NoCounterfactualWarning, match=reason) as caught:
        result = returning(answer).explain(X[0])
    assert len(caught) == 1 and caught[0].filename == __file__
    assert not result.valid and result.status == status
    assert result.label == predicted(MODEL, result.counterfactual)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda query: query.x * np.nan, "NaN"),
        (lambda query: query.x[:, 1:], "shape"),
        (lambda query: query.x.fill(0), "read-only"),
        (lambda query: query.prototypes.fill(0), "read-only"),
    ],
)
def test_a_faulty_search_is_an_error(answer, message):
    with pytest.raises(ValueError, match=message):
        returning(answer).explain(X[0])


def test_query_margin_is_the_lead_in_the_models_scores():
    def answer(query):
        batch = query.prototypes[:3]
        expected = np.diff(MODEL.predict_proba(batch[:, 0]))[:, 0]
        np.testing.assert_allclose(query.margin(batch), expected)
        assert query.is_valid(batch).all() and not query.is_valid(query.x).any()
        return batch[0]

    assert returning(answer).explain(X[0]).valid


def test_a_search_result_takes_one_note_as_a_sentence_and_refuses_an_unknown_status():
    assert SearchResult(None, notes="One sentence.").notes == ("One sentence.",)
    with pytest.raises(ValueError, match=r"status.*success"):
        SearchResult(None, "success")


def test_the_plainest_subclass_works_and_survives_having_no_prototypes():
    assert_flips(MODEL, NearestUnlike(MODEL, X).explain(X[0]))
    with pytest.warns(NoCounterfactualWarning, match="No reference series is predicted"):
        assert not NearestUnlike(MODEL, X[MODEL.predict(X) == 0]).explain(X[0]).valid


@every_explainer
def test_unusable_models_are_named(Explainer):
    for model, message in (
        (RandomForestClassifier(), "not fitted"),
        (DummyClassifier().fit(X, 0 * y), "one class"),
        (forest(X[:, 1:], y), "12 features"),
    ):
        with pytest.raises(ValueError, match=message):
            Explainer(model, X)
    with pytest.raises(TypeError, match="model must be"):
        Explainer("forest", X)
    with pytest.raises(TypeError, match="Constraints"):
        Explainer(MODEL, X, constraints={"lower": 0})


@every_explainer
def test_alternatives_are_valid_different_and_best_first(Explainer):
    for channels in (None, 4):
        X, y = bumps(channels=channels, length=20)
        model = forest(X, y)
        constraints = Constraints(window=(1, 20))
        results = Explainer(model, X).explain_k(X[0], 4, constraints=constraints)
        assert 3 <= len(results) <= 4
        lengths = [np.linalg.norm(result.change) for result in results]
        # Splice and Adjust have costs of their own. Answers less robust than asked come last.
        costs = [r.objective for r in results] if Explainer in (Splice, Adjust) else lengths
        ranks = [(max(r.required_robustness - r.robustness, 0), c) for r, c in zip(results, costs)]
        assert ranks == sorted(ranks)
        for rank, result in enumerate(results):
            assert_flips(model, result)
            assert not result.change[:, 0].any()
            for earlier in results[:rank]:
                assert np.linalg.norm(result.change - earlier.change) > 0.2 * lengths[rank]
            assert result.status == "found" or rank == 0
            assert result.meta.get("lower_bound", 0) <= lengths[0] ** 2


def test_fewer_alternatives_rather_than_duplicates():
    assert len(NearestUnlike(MODEL, X[[0, 1, 1, 1, 3]]).explain_k(X[0], 5)) == 2
    assert len(NearestUnlike(MODEL, X).explain_k(X[0], 5, class_of_interest=0)) == 1
    with pytest.warns(NoCounterfactualWarning):
        assert NearestUnlike(MODEL, X).explain_k(X[0], constraints=Constraints(max_change=0)) == []
    with pytest.raises(ValueError, match="k must be"):
        NearestUnlike(MODEL, X).explain_k(X[0], 0)
