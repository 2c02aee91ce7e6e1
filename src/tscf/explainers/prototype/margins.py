"""What one model must score, as margins that may not be negative.

Within the model's rounding error of zero, only its own `predict` knows a margin's sign. Proofs
therefore use *relaxed* margins, which admit every series that `predict` may accept, and answers
fall back on *cautious* ones, which admit only what it must accept. Ties among leaves that add up
exactly are no matter of doubt: both follow the model's rule for them.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tscf.data.arrays import FLOAT32_MAX, Bools, Floats, as_float32
from tscf.models.compiled.nodes import Forest, join_forests
from tscf.models.compiled.preprocessing import before_float32
from tscf.models.compiled.score_model import ScoreModel

RELAXED, CAUTIOUS = 1, -1


class Margins(NamedTuple):
    """The fields of `Problem` that say what is feasible."""

    forest: Forest
    slopes: Floats
    shortfall: Floats


@dataclass(frozen=True)
class Requirement:
    """``model.scores(series) @ matrix >= least``, in each column."""

    model: ScoreModel
    matrix: Floats  # (scores, margins)
    least: Floats
    takes_ties: Bools  # by margin
    has_ties: bool = True  # False where `least` lies beyond the model's own boundary

    @classmethod
    def of_class(cls, model: ScoreModel, target: int, least: float) -> "Requirement":
        """Return the requirement that the target's score is `least` above each other class's."""
        matrix, takes_ties = _against_others(model.tie_order, target)
        return cls(model, matrix, np.full(len(takes_ties), least), takes_ties, not least)

    @classmethod
    def of_range(cls, model: ScoreModel, low: Floats, high: Floats, margin: float) -> "Requirement":
        """Return the requirement that each output is `margin` inside a range, ends included."""
        model, low, high = model.additive(low + margin, high - margin)
        identity, least = np.eye(len(low)), np.concatenate([low, -high])
        matrix, least = np.hstack([identity, -identity])[:, least > -np.inf], least[least > -np.inf]
        return cls(model, matrix, least, np.ones(len(least), dtype=bool))

    def margins(self, x: Floats, side: int) -> list[Margins]:
        """Return the `RELAXED` margins, or the `CAUTIOUS` ones for both float64 and float32."""
        model, trees = self.model, self.model.forest
        error = side * self.has_ties * model.error(x[None])[0]
        value, bias = trees.value @ self.matrix, trees.bias @ self.matrix - self.least + error
        if model.coefficients is not None:
            slopes = self.matrix.T @ model.coefficients
            if side == CAUTIOUS:
                bias -= (model.float32_error + self._casting_error) @ np.abs(x)
            # The error grows with the series, so with the way that it has to go.
            share = (
                4 * model.point_error.sum() / (np.abs(model.coefficients).max(axis=0).sum() or 1)
            )
            shortfall = -bias - slopes @ x
            shortfall -= side * self.has_ties * share * np.abs(shortfall)
            return [no_margins(len(x))._replace(slopes=slopes, shortfall=shortfall)]
        if model.exact.any():
            # Where the rule goes against `side`, a tie gets the benefit of an inexact leaf only.
            benefit = 2 * error * (self.takes_ties == (side == CAUTIOUS))
            value, bias = value + ~model.exact[:, None] * benefit, bias - benefit
        thresholds = [trees.threshold]
        if side == CAUTIOUS:
            rounded = map(before_float32, (trees.threshold, model.float32_threshold))
            thresholds = list({t.tobytes(): t for t in (trees.threshold, *rounded)}.values())
        trees = trees._replace(value=value, bias=bias)
        return [no_margins(len(x))._replace(forest=trees._replace(threshold=t)) for t in thresholds]

    def sign(self, series: Floats) -> tuple[int, Floats]:
        """Return 1 if the requirement is met, -1 if not and 0 if in doubt; and the margins."""
        model, row = self.model, series[None]
        margins = model.scores(row)[0] @ self.matrix - self.least
        error = self.has_ties * model.error(row)[0]
        if not -error <= (least := margins.min(initial=np.inf)) < error:
            return (1 if least >= error else -1), margins
        if not model.exact.any() or model.leaf_totals(row, (~model.exact).astype(float))[0]:
            return 0, margins
        return (1 if self.takes_ties[margins < error].all() else -1), margins

    def holds_in_float32(self, series: Floats, margins: Floats) -> bool:
        """Tell whether a series that is accepted with these margins stays so in float32.

        A user may pass that on as it is, or cast it back first.
        """
        model = self.model
        if not np.abs(series).max() < FLOAT32_MAX:
            return False
        if model.coefficients is not None:  # Mostly there is room for the worst that can happen.
            errors = model.point_error + model.float32_error + self._casting_error
            if (margins >= model.rounding + errors @ np.abs(series)).all():
                return True
        rounded, views = as_float32(series), [self]
        if model.float32_error.any() or (model.float32_threshold != model.forest.threshold).any():
            forest = model.forest._replace(threshold=model.float32_threshold)
            narrow = replace(
                model, forest=forest, point_error=model.point_error + model.float32_error
            )
            views.append(replace(self, model=narrow))
        # A linear model may settle a tie differently in another batch; trees go by their leaves.
        return all(
            sign > 0 or (model.coefficients is None and (after == margins).all())
            for sign, after in (view.sign(rounded) for view in views)
        )

    @property
    def _casting_error(self) -> Floats:
        """How far rounding to float32 can move each linear margin, for each unit of each point."""
        return np.abs(self.matrix.T @ np.asarray(self.model.coefficients)) * 2.0**-24


@functools.cache
def _against_others(tie_order: tuple[int, ...], target: int) -> tuple[Floats, Bools]:
    others, identity = [number for number in tie_order if number != target], np.eye(len(tie_order))
    takes_ties = np.arange(len(others)) >= tie_order.index(target)
    return identity[:, [target]] - identity[:, others], takes_ties


@functools.cache
def no_margins(n_points: int) -> Margins:
    """Return the margins under which every series is feasible."""
    nodes, none = np.zeros(0, np.int64), np.zeros(0)
    forest = Forest(nodes, nodes, none, nodes.reshape(0, 2), none.reshape(0, 0), none)
    return Margins(forest, none.reshape(0, n_points), none)


def join(parts: list[Margins]) -> Margins:
    """Return the margins that hold where all the parts' do."""
    if len(parts) == 1:
        return parts[0]
    from scipy.linalg import block_diag

    forests, slopes, shortfalls = zip(*parts)
    forest = join_forests(
        forests,
        block_diag(*(forest.value for forest in forests)),
        np.concatenate([forest.bias for forest in forests]),
    )
    return Margins(forest, np.concatenate(slopes), np.concatenate(shortfalls))
