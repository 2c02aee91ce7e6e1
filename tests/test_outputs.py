"""What a model's output means is read from the model and y. Doubt is an error, never a guess."""

import pickle

import numpy as np
import pandas as pd
import pytest
from made_up import Blend, bumps
from scipy.special import expit, softmax
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier, LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, OneClassSVM

from tscf import Counterfactual, Glacier, NoCounterfactualWarning, Splice
from tscf.metrics import evaluate

X, y = bumps()
LINEAR = LogisticRegression().fit(X, y)
FORECAST = Ridge().fit(X[:, :8], X[:, 8:])


def sigmoids(batch):
    return expit(6 * batch.reshape(-1, 3, 4).mean(axis=2) - 3)


def query_of(model, data, x, **options):
    seen = []

    class Spy(Blend):
        def search(self, query):
            seen.append(query)
            return super().search(query)

    Spy(model, data, **options).explain(x)
    return seen[0]


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (FORECAST, X[:, :8]),
        (FORECAST.predict, X[:, :8]),
        (lambda batch: FORECAST.predict(batch), (X[:, :8], X[:, 8:])),
        (lambda batch: batch.mean(axis=1) - 0.4, (X, X.mean(axis=1))),
        (lambda batch: 60 + batch.sum(axis=1), X),
        (lambda batch: 60 + batch.sum(axis=1), (X, np.arange(60))),
        (lambda batch: 60 + batch.sum(axis=1), (X, y)),
        (LinearRegression().fit(X, y), X),
        (sigmoids, X),
        (sigmoids, (X, sigmoids(X) > 0.5)),
        (RandomForestClassifier(5).fit(X, sigmoids(X) > 0.5), X),
        (lambda batch: batch[:, :7], (X, y)),
        (lambda batch: batch[:, :2], (X, np.arange(60) % 3)),
        (lambda batch: np.round(3 * batch.sum(axis=1)) - 15, X),
        (lambda batch: batch.reshape(-1, 3, 4), X),
    ],
)
def test_what_is_not_classes_is_never_explained_as_classes(model, data):
    with pytest.raises(ValueError, match="output"):
        Blend(model, data).explain((data[0] if isinstance(data, tuple) else data)[0])


def test_a_logit_on_counts_has_two_classes():
    counts = np.random.default_rng(0).poisson(3, (100, 8)).astype(float)
    assert Blend(lambda batch: batch.sum(axis=1) - 25, counts).classes == [0, 1]


def test_the_option_settles_what_is_in_doubt():
    assert Blend(sigmoids, X, output="logits").classes == [0, 1, 2]
    assert Blend(lambda b: np.round(b[:, 0] * 9) - 9, X, output="labels").classes[0] < -2
    positive = Blend(lambda b: b[:, 0] + 3, X, output="logits")
    with pytest.warns(NoCounterfactualWarning):
        assert positive.explain(X[0]).target == 0
    for model, output in ((sigmoids, "probabilities"), (sigmoids, "labels"), (LINEAR, "values")):
        with pytest.raises(ValueError, match=f"output='{output}'"):
            Blend(model, X, output=output)
    with pytest.raises(ValueError, match="output must be one of"):
        Blend(LINEAR, X, output="scores")


def test_columns_are_named_by_a_dataframe_and_y_exposes_another_order():
    words = np.array(["ok", "alarm"])[y]
    named = Blend(lambda b: pd.DataFrame(LINEAR.predict_proba(b), columns=["ok", "alarm"]), X)
    assert named.explain(X[0]).label == "alarm"
    for call in (LINEAR.predict_proba, LINEAR.decision_function):
        with pytest.raises(ValueError, match=r"output is for \['alarm', 'ok'\]"):
            Blend(call, (X, words))


def test_y_may_lack_a_class_that_the_model_has():
    X, y = bumps(n_classes=3)
    model = LogisticRegression().fit(X, y)
    for call in (model.predict_proba, model.decision_function):
        assert Blend(call, (X[y < 2], y[y < 2])).classes == [0, 1, 2]


@pytest.mark.parametrize(
    "detector",
    [
        LocalOutlierFactor(novelty=True),
        IsolationForest(n_estimators=20, random_state=0),
        OneClassSVM(),
    ],
)
def test_a_detector_needs_only_normal_series(detector):
    model = detector.fit(X)
    result = Blend(model, X[model.predict(X) == 1]).explain(X[0] + 4)
    assert (result.original_label, result.label) == (-1, 1) and result.valid
    assert 0 <= result.original_confidence < 0.5 <= result.confidence <= 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["MiniRocketClassifier", "MultiRocketClassifier"])
@pytest.mark.slow
def test_a_rocket_models_score_is_its_own_pipelines(name):
    from aeon.classification import convolution_based

    X, y = bumps(16, 1, 24, noise=0.05)  # So clean that a score without the scaler ranks rightly.
    model = getattr(convolution_based, name)(n_kernels=84, random_state=0).fit(X, y)
    mixes = X[0] + np.linspace(0, 1, 9)[:, None, None] * (X[1] - X[0])
    margins = query_of(model, X, X[0]).margin(mixes)
    np.testing.assert_allclose(margins, model.pipeline_.decision_function(mixes), atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_sktimes_rocket_has_the_same_scores_for_flat_data():
    from sktime.classification.kernel_based import RocketClassifier

    X, y = bumps(16, 1, 24)
    model = RocketClassifier(num_kernels=50, random_state=0).fit(X[:, 0], y)
    as_flat, as_panel = (query_of(model, data, data[0]).margin(X) for data in (X[:, 0], X))
    np.testing.assert_allclose(as_flat, as_panel)
    assert len(np.unique(as_flat)) == len(X)


def test_an_inner_classifier_that_does_not_decide_is_not_used():
    class Vetoed:
        classes_ = LINEAR.classes_

        def __init__(self):
            self.adviser, self.judge = LINEAR, KNeighborsClassifier(1).fit(X, y)

        def predict(self, batch):
            return self.judge.predict(batch)

    assert set(query_of(Vetoed(), X, X[0]).margin(X)) == {-1, 1}


def test_robustness_counts_from_a_moved_threshold():
    model = FixedThresholdClassifier(SVC(), threshold=0.7).fit(X, y)
    line = X[0] + np.linspace(0, 1, 200)[:, None] * (X[1] - X[0])
    measures = query_of(model, X, X[0]).measure(line)
    np.testing.assert_array_equal(measures > 0, model.predict(line) == 1)
    assert measures[measures > 0].min() < 0.05


@pytest.mark.parametrize("Explainer", [Splice, Glacier, Blend])
def test_a_function_of_labels_needs_only_normal_series(Explainer):
    def detector(batch):
        return np.where(np.abs(batch).max(axis=1) > 5, "anomaly", "normal")

    explainer = Explainer(detector, X)
    result = explainer.explain(X[0] + 9 * (np.arange(12) == 4))
    assert (result.original_label, result.label) == ("anomaly", "normal")
    with pytest.raises(ValueError, match="one class"):
        explainer.explain(X[0])


def test_labels_alone_claim_no_confidence():
    result = Blend(KNeighborsClassifier(1).fit(X, y), X).explain(X[0])
    assert result.valid and np.isnan([result.original_confidence, result.confidence]).all()


@pytest.mark.parametrize(
    "model",
    [
        lambda batch: batch[:, 0] - batch[:, 0].mean(),
        lambda batch: batch[:, 0] > np.median(batch[:, 0]),
        lambda batch: softmax(batch[:, :2], axis=0)[:, 0] - 0.02,
        lambda batch: (
            LINEAR.decision_function(batch) + np.random.default_rng().normal(size=len(batch))
        ),
        make_pipeline(FunctionTransformer(lambda b: b - b.mean(axis=0)), SVC()).fit(X, y),
    ],
)
def test_a_model_that_depends_on_its_batch_is_refused_at_once(model):
    with pytest.raises(ValueError, match="rest of its batch"):
        Blend(model, X)


def test_the_models_own_error_is_not_blamed_on_missing_prototypes():
    def fragile(batch):
        if np.abs(batch).max() > 9:
            raise ValueError("out of calibration")
        return LINEAR.predict_proba(batch)

    class Wild(Counterfactual):
        def search(self, query):
            return query.margin(query.x + 99)

    with pytest.raises(ValueError, match="out of calibration"):
        Wild(fragile, X[y == 0]).explain(X[0])


def test_batch_size_caps_every_call():
    sizes = []

    def recording(batch):
        sizes.append(len(batch))
        return LINEAR.predict_proba(batch)

    assert all(r.valid for r in Blend(recording, X, batch_size=2).explain_batch(X[:3]))
    assert max(sizes) == 2


@pytest.mark.parametrize("name", ["forest", "pipeline", "sgd", "xgboost", "lightgbm", "catboost"])
def test_a_model_that_is_fitted_again_is_refused(name):
    from catboost import CatBoostClassifier
    from lightgbm import LGBMClassifier
    from xgboost import XGBClassifier

    model = {
        "forest": RandomForestClassifier(3),
        "pipeline": make_pipeline(StandardScaler(), LogisticRegression()),
        "sgd": SGDClassifier(),
        "xgboost": XGBClassifier(n_estimators=3, n_jobs=1),
        "lightgbm": LGBMClassifier(n_estimators=9, n_jobs=1, verbose=-1),
        "catboost": CatBoostClassifier(3, thread_count=1, verbose=0, allow_writing_files=False),
    }[name].fit(X, y)
    explainer = pickle.loads(pickle.dumps(Blend(model, X)))
    assert "compiled" in explainer.reading and explainer.explain(X[0]).valid
    assert explainer.explain(X[1]).valid
    getattr(explainer.model, "partial_fit", explainer.model.fit)(X[:50], y[:50])
    with pytest.raises(ValueError, match="fitted again"):
        explainer.explain(X[0])


def test_detectors_that_disagree_about_the_label_1_are_not_compared():
    from pyod.models.knn import KNN

    first, other = OneClassSVM().fit(X), KNN().fit(X)
    with pytest.raises(ValueError, match="same labels"):
        Blend(first, X, also_valid_for=[other])
    with pytest.raises(ValueError, match="same labels"):
        evaluate(Blend(first, X).explain(X[0] + 4), models=[other])


def test_columns_of_scores_take_whole_numbers_for_labels_too():
    model = LogisticRegression().fit(X, y + 1)

    def backward(batch):
        return pd.DataFrame(model.predict_proba(batch)[:, ::-1], columns=[2, 1])

    for call in (backward, model.predict_proba, model.decision_function):
        result = Blend(call, X).explain(X[1], class_of_interest=1)
        assert (result.original_label, model.predict([result.counterfactual])[0]) == (2, 1)
