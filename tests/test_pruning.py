"""Backward elimination, checked by trying each part that it leaves."""

import numpy as np
import pytest

from tscf import Counterfactual
from tscf.explainers.pruning import drop_spare_parts, undo_spare_stretches


@pytest.mark.parametrize("seed", range(20))
def test_what_is_kept_is_robust_enough_and_has_no_spare_part(seed):
    rng = np.random.default_rng(seed)
    gains, pairs = rng.normal(0.5, 1, 9), rng.normal(0, 0.2, (9, 9))
    parts = np.vstack([np.eye(9, dtype=bool), rng.random((3, 9)) < 0.3])

    def robustness_of(kept):
        return kept @ gains + ((kept @ pairs) * kept).sum(axis=1)

    required = robustness_of(np.ones((1, 9)))[0] - 1
    kept, robustness = drop_spare_parts(parts, robustness_of, required)
    assert robustness == pytest.approx(robustness_of(kept[None])[0]) and robustness >= required
    for fewer in kept & ~parts:
        assert fewer.sum() in (0, kept.sum()) or robustness_of(fewer[None])[0] < required


def test_a_spent_budget_keeps_everything():
    kept, robustness = drop_spare_parts(np.eye(3, dtype=bool), lambda _: np.zeros(0), 0.5)
    assert kept.all() and robustness is None


def test_stretches_that_cancel_go_with_their_channel():
    class Generous(Counterfactual):
        def search(self, query):
            series = query.x.copy()
            series[0, [1, 4]] = series[1, [1, 4]] = 1
            return undo_spare_stretches(query, series, 1e-3)[0]

    def logit(batch):
        return batch[:, 0, 1] - 0.5 - 2 * np.abs(batch[:, 1, 1] - batch[:, 1, 4])

    data = np.random.default_rng(0).normal(size=(30, 2, 6))
    result = Generous(logit, data, output="logits").explain(np.zeros((2, 6)))
    assert result.valid and np.argwhere(result.change).tolist() == [[0, 1]]
