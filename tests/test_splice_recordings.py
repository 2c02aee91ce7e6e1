"""On recordings, Splice keeps cycles and events whole. The judges share nothing with the search."""

from functools import cache

import numpy as np
import pytest
import recordings
from scipy.ndimage import median_filter, uniform_filter1d
from scipy.signal import find_peaks

from tscf import Constraints, Splice

STEPS = np.arange(600)


def strip(rng, period=None, t_wave=0.3, odd_beat=None):
    """Return beats with a T wave on a wandering baseline. An odd beat is early, wide and large."""
    period = period or rng.uniform(55, 70)
    series = 0.05 * np.sin(STEPS / 70 + 7 * rng.random()) + rng.normal(0, 0.01, len(STEPS))
    for number, time in enumerate(np.arange(-rng.uniform(0, period), len(STEPS) + 20, period)):
        if number == odd_beat:
            lag = STEPS - time + 0.25 * period
            series += 1.8 * np.exp(-((lag / 4) ** 2)) - 0.7 * np.exp(-(((lag - 12) / 6) ** 2))
        else:
            lag = STEPS - time
            series += np.exp(-((lag / 2) ** 2)) + t_wave * np.exp(-(((lag - 16) / 5) ** 2))
    return series


def beats(series):
    return find_peaks(np.nan_to_num(series), height=0.55, prominence=0.5)[0]


def depth(batch):
    return np.array([np.nanmean(np.minimum(series + 0.1, 0)) for series in batch])


def rate(batch):
    return np.array([len(beats(np.ravel(series))) for series in batch])


CAUSES = {
    "T wave": (lambda rng: {"t_wave": -0.35}, lambda B: 1 + 300 * depth(B)),
    "rate": (lambda rng: {"period": rng.uniform(36, 42)}, lambda B: 12.5 - rate(B)),
    "odd beat": (
        lambda rng: {"odd_beat": rng.integers(3, 7)},
        lambda B: 1.4 - np.array([np.nanmax(series) for series in B]),
    ),
}


@cache
def problem(cause):
    """Return a model, series that alternate between normal and not, and three more of those."""
    rng, (draw, model) = np.random.default_rng(0), CAUSES[cause]
    X = np.array([strip(rng, **draw(rng)) if row % 2 else strip(rng) for row in range(30)])
    return model, X, [strip(rng, **draw(rng)) for _ in range(3)]


def assert_could_be_real(series, longest=75):
    found = beats(series)
    assert np.diff(found).min() > 33 and np.diff(found).max() < longest
    assert 0.7 < series[found].min() <= series[found].max() < 1.3


@pytest.mark.parametrize("cause", CAUSES)
def test_no_beat_is_doubled_lost_or_left_in_part(cause):
    model, X, fresh = problem(cause)
    for result in Splice(model, X, output="logits").explain_batch(fresh):
        assert result.valid and model([result.counterfactual])[0] > 0
        assert_could_be_real(result.counterfactual)
        assert result.counterfactual.min() > -0.2 and "cycles" in str(result)


def test_the_beats_stay_where_they_were_if_the_model_does_not_heed_their_time():
    model, X, fresh = problem("T wave")
    for result in Splice(model, X, output="logits").explain_batch(fresh):
        np.testing.assert_allclose(beats(result.counterfactual), beats(result.original), atol=2)


def test_an_odd_beat_is_replaced_alone_and_at_the_right_time():
    model, X, fresh = problem("odd beat")
    for result in Splice(model, X, output="logits").explain_batch(fresh):
        gaps = np.diff(beats(result.counterfactual))
        assert np.ptp(gaps) <= 4 and np.count_nonzero(result.change) < 2.5 * gaps.mean()
        assert [piece.weight for piece in result.pieces] == [1.0]


@pytest.mark.parametrize("window", [(0, 500), (100, 600), (40, 560)])
def test_a_new_rhythm_joins_the_old_one_at_the_ends_of_a_window(window):
    model, X, fresh = problem("rate")
    explainer = Splice(model, X, output="logits", robustness=0.1)
    for result in explainer.explain_batch(fresh, constraints=Constraints(window=window)):
        assert result.valid
        assert_could_be_real(result.counterfactual)


@pytest.mark.parametrize("flaw", ["gaps", "lengths", "padding"])
def test_gaps_unequal_lengths_and_padding_do_not_stop_the_alignment(flaw):
    model, X, _ = problem("T wave")
    rng, options = np.random.default_rng(1), {}
    ends = rng.integers(450, 601, len(X))
    if flaw == "gaps":
        data = np.where(rng.random(X.shape) < 0.005, np.nan, X)
    elif flaw == "lengths":
        data = [series[:end] for series, end in zip(X, ends)]
    else:
        data, options = np.where(STEPS[::-1] < ends[:, None], X, 0.0), {"pad_value": 0.0}
    for result in Splice(model, data, output="logits", **options).explain_batch(data[1:7:2]):
        assert result.valid
        np.testing.assert_allclose(beats(result.counterfactual), beats(result.original), atol=2)


def test_limits_that_rule_out_whole_cycles_give_an_answer_that_says_so():
    model, X, fresh = problem("odd beat")
    rules = Constraints(max_points=20)
    result = Splice(model, X, output="logits").explain(fresh[0], constraints=rules)
    assert result.valid and "doubled or cut" in str(result)


def test_three_leads_stay_consistent_and_have_no_doubled_beat():
    rng = np.random.default_rng(0)
    X = np.array([recordings.ecg(rng, kind, 5)[0] for kind in ("normal", "inverted T") * 10])

    def model(batch):
        waves = uniform_filter1d(batch[:, 1], 9) - median_filter(batch[:, 1], (1, 61))
        return 1 + 8 * np.quantile(waves, 0.02, axis=1)

    assert ((model(X) > 0) == (np.arange(20) % 2 == 0)).all()
    for result in Splice(model, X, output="logits").explain_batch(X[1:7:2]):
        assert result.valid and recordings.is_believable_ecg(result.counterfactual)


def test_spikes_change_their_sign_and_spacing_all_together():
    X, y = recordings.freq_shapes(80, 0)
    waves = np.exp(2j * np.pi * np.arange(50) / np.array([[10], [17]]))

    def model(batch):
        sign, (narrow, wide) = 4 * batch[:, 0].mean(axis=1), np.abs(waves @ batch[:, 0].T) / 10
        return np.column_stack([narrow + sign, narrow - sign, wide + sign, wide - sign])

    explainer = Splice(model, (X, y), output="logits")
    results = [
        explainer.explain(X[row], class_of_interest=(row + 1 + row // 4) % 4) for row in range(12)
    ]
    assert sum(recordings.freq_shapes_rule(r.counterfactual) == r.target for r in results) >= 11


def test_a_spike_in_noise_is_gone_and_not_only_lower():
    X = np.random.default_rng(0).normal(size=(60, 100))
    x = X[0] + 20 * (np.arange(100) // 10 == 4)
    result = Splice(lambda B: np.abs(B).max(axis=1), X[1:]).explain(x, output_range=(None, 8))
    assert result.valid and np.abs(result.counterfactual).max() < 4
    assert np.count_nonzero(result.change) <= 24


def test_a_series_with_no_cycles_gets_all_the_beats_of_a_real_one():
    _, X, _ = problem("T wave")
    x = np.random.default_rng(0).normal(0, 0.05, len(STEPS))
    result = Splice(lambda B: rate(B) - 3.5, X[::2], output="logits", robustness=0.2).explain(x)
    assert result.valid
    np.testing.assert_allclose(result.counterfactual, X[2 * result.pieces[0].row], atol=1e-12)
