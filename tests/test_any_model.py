"""Glacier on the real libraries, and on plain functions."""

import importlib

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from made_up import assert_flips, bumps, flat
from scipy.special import expit, log_softmax
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from tscf import Glacier


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        SVC(kernel="linear"),
        SGDClassifier(loss="modified_huber", random_state=0),
        MLPClassifier(20, learning_rate_init=0.05, random_state=0),
        GaussianNB(),
        KNeighborsClassifier(1),
        KNeighborsClassifier(5),
        DecisionTreeClassifier(random_state=0),
        RandomForestClassifier(10, random_state=0),
        AdaBoostClassifier(n_estimators=10, random_state=0),
        make_pipeline(Normalizer(), LogisticRegression()),
        XGBClassifier(n_estimators=10, n_jobs=1),
        LGBMClassifier(n_estimators=10, min_child_samples=3, verbose=-1, n_jobs=1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_tabular_models_flip_closer_than_any_reference_series(model, n_classes):
    X, y = bumps(channels=2, length=32, n_classes=n_classes)
    labels = model.fit(flat(X), y).predict(flat(X))
    assert_flips(model, Glacier(model, X).explain(X[0]))
    for result in Glacier(model, X, tau=0.5, stretch_penalty=0).explain_batch(X[:4]):
        assert_flips(model, result)
        nearest = np.linalg.norm(flat(X[labels == result.target] - result.original), axis=1).min()
        assert np.linalg.norm(result.change) < 0.8 * nearest


@pytest.mark.parametrize(
    ("path", "options", "has_scores"),
    [
        ("aeon.classification.convolution_based.RocketClassifier", {"n_kernels": 100}, True),
        ("aeon.classification.convolution_based.MiniRocketClassifier", {"n_kernels": 168}, True),
        ("aeon.classification.convolution_based.MultiRocketClassifier", {"n_kernels": 168}, True),
        (
            "aeon.classification.interval_based.TimeSeriesForestClassifier",
            {"n_estimators": 8},
            True,
        ),
        ("aeon.classification.distance_based.KNeighborsTimeSeriesClassifier", {}, False),
        ("sktime.classification.kernel_based.RocketClassifier", {"num_kernels": 100}, True),
        (
            "sktime.classification.interval_based.TimeSeriesForestClassifier",
            {"n_estimators": 8},
            True,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_time_series_libraries(path, options, has_scores):
    X, y = bumps(24, 1, 24)
    module, name = path.rsplit(".", 1)
    options = options | ({"random_state": 0} if has_scores else {})
    model = getattr(importlib.import_module(module), name)(**options).fit(
        X, np.array(["a", "b"])[y]
    )
    for result in Glacier(model, X, tau=0.5).explain_batch(X[:2]):
        assert result.valid and model.predict(result.counterfactual[None]) == result.target
        assert (0.5 <= result.confidence < 0.9) == has_scores


X, y = bumps()
LINEAR = LogisticRegression().fit(X, y)


@pytest.mark.parametrize(
    "function",
    [
        LINEAR.predict,
        LINEAR.predict_proba,
        LINEAR.decision_function,
        lambda batch: LINEAR.predict(batch).astype(float),
        lambda batch: LINEAR.predict(batch).tolist(),
        lambda batch: LINEAR.decision_function(batch) > 0,
        lambda batch: LINEAR.decision_function(batch)[:, None],
        lambda batch: LINEAR.decision_function(batch)[:, None].squeeze(),
        lambda batch: expit(LINEAR.decision_function(batch)),
        lambda batch: expit(LINEAR.decision_function(batch)).astype("f4")[:, None],
        lambda batch: np.outer(LINEAR.decision_function(batch), [-1, 1]) + 5,
        lambda batch: log_softmax(np.outer(LINEAR.decision_function(batch), [-1, 1]), axis=1),
        lambda batch: np.eye(2, dtype=int)[LINEAR.predict(batch)],
    ],
)
def test_every_kind_of_output_means_the_same_class(function):
    for result in Glacier(function, X).explain_batch(X[:2]):
        assert_flips(LINEAR, result)


def test_score_columns_take_their_labels_from_y():
    words = np.array(["no", "yes"])[y]
    assert Glacier(LINEAR.predict_proba, (X, words)).explain(X[0]).label == "yes"
    assert (
        Glacier(lambda batch: np.array(["no", "yes"])[LINEAR.predict(batch)], X).explain(X[0]).label
        == "yes"
    )


def test_labels_alone_and_no_prototype():
    def label(batch):
        return np.where(batch.mean(axis=1) > 1.2, "high", "low")

    assert (label(X) == "low").all()
    assert Glacier(label, (X, np.array(["low", "high"])[y])).explain(X[0]).label == "high"


def test_a_threshold_that_the_reference_data_hides():
    class Cautious:
        classes_ = LINEAR.classes_
        predict_proba = staticmethod(LINEAR.predict_proba)

        def predict(self, batch):
            return (self.predict_proba(batch)[:, 1] > 0.505).astype(int)

    assert_flips(Cautious(), Glacier(Cautious(), X[:2] * 3, tolerance=1e-8).explain(X[0]))


def test_a_function_that_returns_nonsense_is_named():
    with pytest.raises(ValueError, match="for each of the 2 series"):
        Glacier(lambda batch: np.zeros(3), X)
    with pytest.raises(ValueError, match="NaN"):
        Glacier(lambda batch: np.full((len(batch), 2), np.nan), X)


def test_a_target_that_never_leads_by_much():
    def scores(batch):
        return np.column_stack([1e7 * batch[:, 0], np.ones(len(batch)), -1e7 * batch[:, 0]])

    X = np.array([[-2.0, 0], [-1, 1], [0, 2], [1, 0], [2, 1]])
    assert Glacier(scores, X).explain([1.3, 1], class_of_interest=1).label == 1
