"""Glacier by default: a margin, few stretches, a change shaped like the data, and its budgets."""

import itertools

import numpy as np
import pytest
from made_up import assert_flips, bumps, flat, forest
from scipy.ndimage import gaussian_filter1d
from sklearn.ensemble import IsolationForest, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from tscf import Constraints, Glacier, NoCounterfactualWarning
from tscf.data.changes import stretches as runs_of
from tscf.explainers.glacier import search, splits, stretches
from tscf.utils import deadline

X, y = bumps(80, channels=3, length=60, noise=2.0)
X = gaussian_filter1d(X, 2.5)
MODELS = {
    "forest": forest(X, y, 30, depth=None),
    "linear": LogisticRegression().fit(flat(X), y),
    "SVC": SVC().fit(flat(X), y),
    "1-NN": KNeighborsClassifier(1).fit(flat(X), y),
}
NEW = gaussian_filter1d(bumps(6, channels=3, length=60, noise=2.0, seed=1)[0], 2.5)
graded = pytest.mark.parametrize("kind", ["forest", "linear", "SVC"])


def parts_of(change):
    """Yield a mask for each changed channel, and for each unbroken stretch."""
    for channel in np.flatnonzero(change.any(axis=1)):
        for start, stop in [(0, change.shape[1]), *runs_of(change[channel] != 0)]:
            mask = np.zeros(change.shape, dtype=bool)
            mask[channel, start:stop] = True
            yield mask


def n_stretches(result):
    return sum(len(runs_of(row != 0)) for row in result.change)


def margins(model, batch, target):
    if hasattr(model, "decision_function"):
        return model.decision_function(flat(batch)) * (2 * target - 1)
    return 2 * model.predict_proba(flat(batch))[:, target] - 1


def robustness(model, batch, target):
    typical = margins(model, X, target)
    return margins(model, batch, target) / np.median(typical[model.predict(flat(X)) == target])


@graded
def test_the_default_is_robust_and_no_part_of_it_can_be_undone(kind):
    model = MODELS[kind]
    for result in Glacier(model, X).explain_batch(NEW):
        assert_flips(model, result)
        assert result.meta["converged"] and n_stretches(result) <= 6
        assert 0.7 - 1e-9 <= robustness(model, result.counterfactual[None], result.target) < 0.95
        masks = np.array(list(parts_of(result.change)))
        undone = np.where(masks, result.original, result.counterfactual)
        assert (robustness(model, undone, result.target) < 0.7).all()


def test_pruning_removes_what_the_rounds_left(monkeypatch):
    monkeypatch.setattr(search, "MAX_ROUNDS", 0)
    trees = forest(X[:, :1], y, 30)
    result = Glacier(lambda batch: trees.predict_proba(batch[:, 0]), X).explain(NEW[0])
    assert result.valid and result.change.any(axis=1).tolist() == [True, False, False]


def test_the_default_outlasts_other_seeds_and_follows_the_datas_shape():
    model, *others = (forest(X, y, 100, depth=None, seed=seed) for seed in range(3))

    def figures(**options):
        results = Glacier(model, X, **options).explain_batch(NEW)
        found = np.array([result.counterfactual for result in results])
        agree = [other.predict(flat(found)) == [r.target for r in results] for other in others]
        return np.mean(agree), np.median(np.abs(np.diff(found, 2)).max(axis=(1, 2)))

    (lasting, bend), (closest, spike) = figures(), figures(tau=0.5, stretch_penalty=0)
    assert lasting >= 0.85 and closest < 0.5
    assert bend < min(spike, 3 * np.abs(np.diff(X, 2)).max())


@graded
@pytest.mark.parametrize("limits", [None, Constraints(max_change=1.2, window=(5, 50))])
def test_a_request_out_of_reach_gives_the_most_that_can_be_reached(kind, limits):
    asked = (0.0, 0.2, 0.5, 1.0, 5.0)
    results = [
        Glacier(MODELS[kind], X, robustness=r, constraints=limits).explain(NEW[0]) for r in asked
    ]
    assert all(result.valid for result in results)
    for required, lower, higher in zip(asked, results, results[1:]):
        # Out of reach, a curved model's top is found to three digits.
        assert higher.robustness >= min(required, lower.robustness - 1e-3)
    assert results[-1].robustness > results[0].robustness + 0.2
    assert limits is None or not results[-1].meta["converged"]


def test_stretch_penalty_trades_stretches_for_distance():
    def figures(penalty):
        results = Glacier(MODELS["linear"], X, stretch_penalty=penalty).explain_batch(NEW)
        return sum(map(n_stretches, results)), sum(np.linalg.norm(r.change) for r in results)

    counts, distances = zip(*map(figures, (0, 0.03, 0.5)))
    assert counts[0] > counts[1] > counts[2] and distances[0] < distances[1] < distances[2]


def test_step_weights_steer_the_default_too():
    for free in (slice(0, 30), slice(30, 60)):
        weights = np.ones(60)
        weights[free] = 0
        size = np.abs(Glacier(MODELS["linear"], X, weight_type=weights).explain(NEW[0]).change)
        assert size[:, free].sum() > 0.9 * size.sum()


def test_few_points_go_where_the_trees_split():
    model, limits = MODELS["forest"], Constraints(max_points=20)
    results = Glacier(model, X, robustness=2, constraints=limits).explain_batch(NEW)
    assert min(result.robustness for result in results) > 0.3


def test_best_runs_matches_enumeration():
    rng = np.random.default_rng(0)
    values, continues = rng.normal(size=(20, 7)), np.array([0, 1, 1, 0, 1, 1, 1], dtype=bool)

    def total(row, kept):
        starts = [on and not (j and kept[j - 1] and continues[j]) for j, on in enumerate(kept)]
        return row @ np.array(kept) - 0.7 * sum(starts)

    for row, kept in zip(values, stretches.best_runs(values, continues, 0.7)):
        best = max(total(row, option) for option in itertools.product((0, 1), repeat=7))
        assert total(row, kept) == pytest.approx(best)


def test_other_leaves_matches_the_librarys_own_paths():
    class Looking(Glacier):
        def search(self, query):
            compiled = query.output_target.parts[0].evaluator.compiled
            points, thresholds, gains = splits.other_leaves(compiled.forest, query.x.ravel())
            assert len(points) == trees.decision_path(flat(NEW[:1]))[0].sum() - 1
            for point, threshold, gain in zip(points, thresholds, gains):
                moved = flat(NEW[:1]).copy()
                moved[0, point] = threshold + (1e-5 if moved[0, point] <= threshold else -1e-5)
                expected = trees.predict_proba(moved) - trees.predict_proba(flat(NEW[:1]))
                np.testing.assert_allclose(gain, expected[0], atol=1e-12)
            return super().search(query)

    trees = forest(X, np.random.default_rng(0).integers(2, size=len(X)), 1, depth=6)
    assert Looking(trees, X).explain(NEW[0]).valid


def test_one_channel_in_many_is_found():
    data, labels = np.random.default_rng(0).normal(size=(60, 200, 10)), np.arange(60) % 2
    data[labels == 1, 77, 2:8] += 3
    trees = forest(data[:, 77], labels, 20)
    result = Glacier(lambda batch: trees.predict_proba(batch[:, 77]), data).explain(data[0])
    assert result.valid and np.flatnonzero(result.change.any(axis=1)).tolist() == [77]
    assert result.model_rows < 600


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "options",
    [{}, {"tau": 0.5, "stretch_penalty": 0}, {"weight_type": "local"}, {"temperature": 2}],
    ids=str,
)
@pytest.mark.parametrize("most", [20, 100])
def test_max_model_rows_is_kept_and_the_answer_is_valid(kind, options, most):
    model, sizes = MODELS[kind], []

    def counting(batch):
        sizes.append(len(batch))
        scores = getattr(model, "decision_function", None) or model.predict_proba
        return scores(flat(batch))

    explainer = Glacier(counting, X, max_model_rows=most, **options)
    sizes.clear()
    result = explainer.explain(NEW[0])
    assert_flips(model, result)
    assert sum(sizes) <= most


@graded
def test_a_hundred_rows_come_near_the_full_search(kind):
    short, full = (
        [
            np.linalg.norm(r.change)
            for r in Glacier(MODELS[kind], X, max_model_rows=most).explain_batch(NEW)
        ]
        for most in (100, None)
    )
    assert np.mean(np.log(short) - np.log(full)) < np.log(1.3)


@pytest.mark.parametrize("limit", [0.5, 30, 120])
def test_time_limit_ends_the_search_with_a_valid_answer(monkeypatch, limit):
    class Clock:
        """Time that passes only in the model: a second for each series."""

        now = 0.0

        def perf_counter(self):
            return self.now

    def slow(batch):
        clock.now += len(batch)
        return MODELS["SVC"].decision_function(flat(batch))

    clock = Clock()
    monkeypatch.setattr(deadline, "time", clock)
    explainer = Glacier(slow, X, time_limit=limit)
    started = clock.now
    assert_flips(MODELS["SVC"], explainer.explain(NEW[0]))
    assert limit / 2 < clock.now - started <= limit + 16


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("linear", [True, False])
def test_a_planted_answer_is_matched_under_all_counts_together(seed, linear):
    rng = np.random.default_rng(seed)
    data, effect = rng.normal(size=(200, 4, 40)), np.zeros((4, 40))
    effect[seed, 10 + seed : 20 + seed] = [1] * 5 + [-1] * 5
    labels = flat(data) @ effect.ravel() > 0
    model = LogisticRegression().fit(flat(data), labels) if linear else forest(data, labels, 30, 8)
    x = next(
        x
        for x in data[~labels]
        if model.predict(flat(np.array([x, x + effect]))).tolist() == [0, 1]
    )
    limits = Constraints(
        max_channels=1,
        max_stretches=1,
        max_points=10,
        keep_total=True,
        max_change=1,
        lower=-9,
        upper=9,
    )
    assert_flips(model, Glacier(model, data).explain(x, constraints=limits))


@pytest.mark.parametrize("model", [Ridge(), RandomForestRegressor(10, random_state=0)], ids=str)
def test_a_narrow_band_round_a_reference_series_is_reached(model):
    outputs = model.fit(flat(X), X[:, 0, 10::20]).predict(flat(X))
    for aim in outputs[:3]:
        result = Glacier(model, X).explain(NEW[0], output_range=(aim - 0.05, aim + 0.05))
        assert np.abs(model.predict(flat(result.counterfactual[None])) - aim).max() <= 0.05 + 1e-12
        assert result.meta["converged"] and np.isnan(result.meta["final_target_prob"])
    with pytest.raises(ValueError, match="tau"):
        Glacier(model, X, tau=0.5).explain(NEW[0], output_range=(aim - 0.05, aim + 0.05))


def test_an_anomaly_is_repaired_from_normal_series_alone():
    model, x = IsolationForest(n_estimators=30, random_state=0).fit(flat(X[::2])), X[0].copy()
    x[1:] += 4
    result = Glacier(model, X[::2]).explain(x)
    assert_flips(model, result)
    assert np.abs(result.change[1:]).sum() > 0.9 * np.abs(result.change).sum()


def test_weights_follow_a_shorter_series():
    data = [series[:, : 60 - row % 7] for row, series in enumerate(X)]

    def early_level(batch):
        return np.array([series[0, 10:20].mean() - 0.7 for series in batch])

    for weight_type in ("global", "local", "uniform"):
        result = Glacier(early_level, data, weight_type=weight_type).explain(data[5])
        assert result.valid and result.meta["step_weights"].shape == data[5].shape


def test_x_is_never_its_own_answer_where_batches_round_differently():
    def logit(batch):
        return batch[:, 0] - 2.5 + 1e-15 * (np.arange(len(batch)) < len(batch) - 1)

    data, limits = np.array([[0.0, 0], [1, 2], [3, 0], [4, 0]]), Constraints(editable=[False, True])
    with pytest.warns(NoCounterfactualWarning):
        assert not Glacier(logit, data).explain(data[0], constraints=limits).valid


@pytest.mark.parametrize("options", [{}, {"tau": 0.5, "stretch_penalty": 0}], ids=str)
def test_the_models_rounding_does_not_steer_the_search(options):
    rng = np.random.default_rng(0)

    def answers(error):
        def logit(batch):
            scores = MODELS["SVC"].decision_function(flat(batch))
            return scores * (1 + error * rng.normal(size=len(batch)))

        return [result.change for result in Glacier(logit, X, **options).explain_batch(NEW)]

    np.testing.assert_allclose(answers(1e-15), answers(0), atol=1e-6)


def test_a_relation_between_channels_holds_in_the_answer():
    data, new = (np.concatenate([A[:, :2], A[:, 1:2] - A[:, :1]], axis=1) for A in (X, NEW))
    for model in (LogisticRegression().fit(flat(data), y), forest(data, y, 30)):
        for result in Glacier(model, data).explain_batch(new[:3]):
            assert_flips(model, result)
            first, second, third = result.counterfactual
            np.testing.assert_allclose(third, second - first, atol=1e-6)
            assert result.is_robust and n_stretches(result) <= 9
