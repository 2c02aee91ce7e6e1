"""How near a position is to the goal: the target predicted, with probability at least tau."""

import math
from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints
from tscf.explainers.glacier.spaces import Space
from tscf.models.batching import chunks
from tscf.models.model import Classifier

# A margin that survives the rounding of a model in float32, or of another batch size.
SAFETY = 2e-4
# Probes of these lengths, in standard deviations, are tried for a straight response.
FINEST_PROBE = 0.01
PROBE_WIDTHS = (FINEST_PROBE, 0.3)
MAX_BEND = 0.15
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Point(NamedTuple):
    """One position and what the model says there."""

    position: Floats
    margin: float
    probability: float
    valid: bool


class Readings(NamedTuple):
    """The same for several positions."""

    positions: Floats
    margins: Floats
    probabilities: Floats
    valid: Bools

    def point(self, row: int | np.integer) -> Point:
        """Return one of them."""
        return Point(
            self.positions[row], self.margins[row], self.probabilities[row], self.valid[row]
        )


class Goal:
    """Puts positions to the model, and counts the rows.

    The margin is zero at the goal's edge. For a smooth model it is in log-odds, which do not
    saturate; for a stepped one, in probability.
    """

    def __init__(
        self,
        classifier: Classifier,
        space: Space,
        target: int,
        tau: float,
        temperature: float | None,
        smooth: bool,
    ) -> None:
        self.classifier, self.space, self.target, self.smooth = classifier, space, target, smooth
        self.tau, self.n_rows = tau, 0
        source = classifier.source
        self.asks_for_labels = source is not None and not source.decides
        self._temperature = temperature
        self._others = np.flatnonzero(np.arange(len(classifier.classes)) != target)

    def read(self, positions: Floats) -> Readings:
        """Return the model's view of allowed positions."""
        size = self.classifier.probes[0].size
        parts = [
            self._read(self.space.series(positions[rows])) for rows in chunks(len(positions), size)
        ]
        joined = parts[0] if len(parts) == 1 else [np.concatenate(part) for part in zip(*parts)]
        return Readings(positions, *joined)

    def read_along_axes(self, position: Floats, axes: Ints, values: Floats) -> tuple[Point, Floats]:
        """Return the reading at `position`, and the margins with one coordinate set at a time."""
        margins, probabilities, valid = self._read(self.space.variations(position, axes, values))
        return Point(position, margins[0], probabilities[0], valid[0]), margins[1:]

    def cheapest(self, readings: Readings, incumbent: Point | None = None) -> Point:
        """Return the cheapest of the valid readings and the `incumbent`, of which there is one."""
        points = [incumbent] if incumbent else []
        points += [readings.point(row) for row in np.flatnonzero(readings.valid)]
        return points[self.space.cost(np.array([point.position for point in points])).argmin()]

    def confirms(self, positions: Floats) -> tuple[Bools, Bools]:
        """Tell where the model's own `predict` gives the target, and where rounding keeps it so.

        That means after a cast to float32, and not on a tie that another batch could break.
        """
        series = self.space.series(np.concatenate([positions, (1 - 1e-7) * positions]))
        narrow = np.clip(series[: len(positions)], -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
        self.n_rows += 3 * len(positions)
        hits = self.classifier.predict(np.concatenate([series, narrow])) == self.target
        return hits[: len(positions)], hits.reshape(3, -1).all(axis=0)

    def margins(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return the margin and the target's probability for ``(n, K)`` scores."""
        probabilities = self.classifier.probabilities(scores, self._temperature)
        own = probabilities[:, self.target]
        if self.smooth:
            logs = log_scores(self.classifier, scores, self._temperature)
            others = logs[:, self._others] - logs[:, self.target, None]
            lead = -others.max(axis=1)
            odds = lead if others.shape[1] == 1 else -np.logaddexp.reduce(others, axis=1)
            above_tau = odds - _logit(self.tau)
            safety = SAFETY if self.tau > 0 else 0.0  # For the label alone, any lead will do.
        else:
            lead = own - probabilities[:, self._others].max(axis=1)
            above_tau, safety = 2 * (own - self.tau) + 2e-9, 1e-9
            above_tau = np.where(own < self.tau, np.minimum(above_tau, 0.0), above_tau)
        unranked = self.asks_for_labels and self.tau > 0
        return (above_tau if unranked else np.minimum(lead, above_tau)) - safety, own

    def _read(self, series: Floats) -> tuple[Floats, Floats, Bools]:
        self.n_rows += len(series) * (1 + self.asks_for_labels)
        margins, probabilities = self.margins(self.classifier.scores(series))
        if not np.isfinite(margins).all():
            margins = np.nan_to_num(margins, nan=-1e3, posinf=1e3, neginf=-1e3)
        valid = margins > 0
        if self.asks_for_labels:
            valid = (valid | (self.tau == 0)) & (self.classifier.predict(series) == self.target)
        return margins, probabilities, valid


def probe_width(classifier: Classifier, scale: Floats) -> float | None:
    """Return a probe length over which the model's scores are nearly straight, if there is one."""
    if classifier.source is None:
        return None
    # The second half of the probes lie between reference series, where scores rarely saturate.
    starts = classifier.probes[len(classifier.probes) // 2 :][:16]
    steps = (np.roll(starts, 1, axis=0) - starts) / scale
    steps[~steps.any(axis=(1, 2))] = 1.0
    steps *= scale / np.sqrt((steps**2).sum(axis=(1, 2), keepdims=True))
    for width in PROBE_WIDTHS:
        line = np.concatenate([starts + multiple * width * steps for multiple in range(3)])
        logs = log_scores(classifier, classifier.scores(line), None)
        leads = (logs[:, 1:] - logs[:, :1]).reshape(3, len(starts), -1)
        rise = np.abs(leads[2] - leads[0]).sum(axis=1)
        bend = np.abs(leads[2] - 2 * leads[1] + leads[0]).sum(axis=1)
        saturated = np.abs(leads[0]).max(axis=1) > 25
        straight = (bend < MAX_BEND * rise)[~saturated]
        if straight.any() and straight.mean() >= 0.6:
            return width
    return None


def log_scores(classifier: Classifier, scores: Floats, temperature: float | None) -> Floats:
    """Return log-probabilities, up to a constant in each row."""
    source = classifier.source
    assert source is not None
    if source.is_probability:
        return np.log(np.maximum(scores, 1e-300))
    return scores / (temperature or source.temperature)


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability)) if probability > 0 else -np.inf
