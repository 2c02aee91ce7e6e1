"""Constraints resolved for one series. Each kind is one class, with `allows` and `project`.

To add one, subclass `Constraint`, give `Constraints` a field, and list it in `resolve` there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from tscf.data.arrays import Bools, Floats, Ints

# Sums and differences are exact to this share of the values in them.
TOLERANCE = 1e-11
# One projection can undo another, so they take turns. After `PLAIN_PASSES`, the change is halved.
MAX_PASSES, PLAIN_PASSES = 9, 3


@dataclass(frozen=True, eq=False)
class Constraint(ABC):
    """One rule about the ``(n, C, T)`` variants of `x`. `x` itself always obeys it."""

    name: ClassVar[str]
    x: Floats

    @abstractmethod
    def allows(self, batch: Floats) -> Bools:
        """Tell, for each series, whether it obeys the rule."""

    @abstractmethod
    def project(self, batch: Floats, limits: "Limits") -> Floats:
        """Return nearby series that obey it, and that change no point which these do not."""


@dataclass(frozen=True, eq=False)
class Box(Constraint):
    """Each point stays in an interval, which for a frozen point holds only its own value."""

    name = "the bounds and frozen points"
    lower: Floats
    upper: Floats

    def allows(self, batch: Floats) -> Bools:
        return _all((batch >= self.lower) & (batch <= self.upper))

    def project(self, batch: Floats, limits: "Limits") -> Floats:
        clipped = np.maximum(batch, self.lower)
        return np.minimum(clipped, self.upper, out=clipped)


@dataclass(frozen=True, eq=False)
class Step(Constraint):
    """A changed value is a multiple of its channel's ``(C, 1)`` step, unless that is zero."""

    name = "step"
    step: Floats

    def allows(self, batch: Floats) -> Bools:
        error = np.abs(batch - self.nearest(batch))
        return _all((error <= 1e-15 * np.abs(batch)) | (batch == self.x))

    def project(self, batch: Floats, limits: "Limits") -> Floats:
        rounded = self.nearest(batch)
        rounded = self.nearest(
            rounded + self.step * ((rounded < limits.lower) * 1.0 - (rounded > limits.upper))
        )
        is_closer = np.abs(batch - rounded) < np.abs(batch - self.x) - 1e-9 * self.step
        inside = (rounded >= limits.lower) & (rounded <= limits.upper)
        return np.where(self.step > 0, np.where(is_closer & inside, rounded, self.x), batch)

    def nearest(self, values: Floats) -> Floats:
        """Return the nearest multiples. Dividing gives 0.3 where multiplying gives a hair more."""
        step = np.where(self.step > 0, self.step, 1.0)
        counts = np.round(values / step)
        multiples = np.where(step < 1, counts / (1 / step), counts * step)
        return np.where(self.step > 0, multiples + 0.0, values)


@dataclass(frozen=True, eq=False)
class NoPadding(Constraint):
    """No step comes to hold the pad value in all channels, which would shorten the series."""

    name = "pad_value"
    value: float

    def allows(self, batch: Floats) -> Bools:
        return _all(self.project(batch) == batch)

    def project(self, batch: Floats, limits: Any = None) -> Floats:
        return np.where((batch == self.value).all(axis=1, keepdims=True), self.x, batch)


@dataclass(frozen=True, eq=False)
class _Count(Constraint):
    """At most `most` parts of the series change. Projecting keeps those that change most."""

    most: int

    @abstractmethod
    def number(self, changed: Bools) -> Ints:
        """Return for each point the number of its part, counted from 0 within its series."""

    @abstractmethod
    def count(self, changed: Bools) -> Ints:
        """Return how many parts of each series change."""

    def allows(self, batch: Floats) -> Bools:
        return self.count(batch != self.x) <= self.most

    def project(self, batch: Floats, limits: "Limits") -> Floats:
        changed = batch != self.x
        own = changed & limits.editable
        numbers = np.broadcast_to(self.number(own), batch.shape).reshape(len(batch), -1)
        width = numbers.max() + 1
        sizes = np.bincount(
            (numbers + width * np.arange(len(batch))[:, None]).ravel(),
            (((batch - self.x) / limits.scale) ** 2 * own).ravel(),
            width * len(batch),
        ).reshape(len(batch), width)
        # Derived channels change along with the others, and take their share of the count.
        n_kept = self.most * self.count(own) // np.maximum(self.count(changed), 1)
        is_kept = np.argsort(np.argsort(-sizes, kind="stable")) < n_kept[:, None]
        kept = np.take_along_axis(is_kept, numbers, axis=1).reshape(batch.shape)
        return np.where(kept & own, batch, self.x)


class MaxChannels(_Count):
    name = "max_channels"

    def number(self, changed: Bools) -> Ints:
        return np.arange(len(self.x))[:, None]

    def count(self, changed: Bools) -> Ints:
        return changed.any(axis=2).sum(axis=1)


class MaxPoints(_Count):
    name = "max_points"

    def number(self, changed: Bools) -> Ints:
        return np.arange(self.x.size).reshape(self.x.shape)

    def count(self, changed: Bools) -> Ints:
        return changed.sum(axis=(1, 2))


class MaxStretches(_Count):
    name = "max_stretches"

    def number(self, changed: Bools) -> Ints:
        starts = self._starts(changed).reshape(len(changed), -1)
        return np.maximum(starts.cumsum(axis=1) - 1, 0).reshape(changed.shape)

    def count(self, changed: Bools) -> Ints:
        return self._starts(changed).sum(axis=(1, 2))

    @staticmethod
    def _starts(changed: Bools) -> Bools:
        return changed & np.diff(changed, prepend=False)


@dataclass(frozen=True, eq=False)
class MaxRate(Constraint):
    """Neighbouring steps differ by at most `rate`, which is ``(C, T - 1)`` and allows x's own."""

    name = "max_rate"
    rate: Floats

    def allows(self, batch: Floats) -> Bools:
        return _all(np.abs(np.diff(batch)) <= self.rate + 1e-3 * TOLERANCE * np.abs(batch[..., 1:]))

    def project(self, batch: Floats, limits: "Limits") -> Floats:
        """Take the mean of the change's two Lipschitz envelopes (McShane, 1934), within the box."""
        change, slope, step = batch - self.x, np.diff(self.x), limits.step
        size = np.abs(change).max(axis=(0, 2))[:, None]
        rise, fall = (np.clip(self.rate - sign * slope, 0, 2 * size) for sign in (1, -1))
        rise, fall = (_floor(room * np.where(step > 0, 1, 1 - 1e-9), step) for room in (rise, fall))
        above, below = (
            _floor(np.minimum(room, size), step) * (change != 0)
            for room in (limits.upper - self.x, self.x - limits.lower)
        )
        middle = (_envelope(change, rise, fall) - _envelope(-change, fall, rise)) / 2
        highest, lowest = _envelope(above, rise, fall), -_envelope(below, fall, rise)
        limited = np.clip(_floor(middle, step), lowest, highest) * (change != 0)
        return np.where(np.isfinite(self.rate).any(axis=1, keepdims=True), self.x + limited, batch)


@dataclass(frozen=True, eq=False)
class KeepTotal(Constraint):
    """The sum of each of the marked `channels` stays as it is."""

    name = "keep_total"
    channels: Bools
    # Shifting keeps more of a change than scaling alone does, but can break a rate.
    n_shifts: int = 4

    def allows(self, batch: Floats) -> Bools:
        change = (batch - self.x)[:, self.channels]
        size = np.abs(change).sum(axis=2) + 1e-3 * np.abs(self.x[self.channels]).sum(axis=1)
        return np.asarray((np.abs(change.sum(axis=2)) <= TOLERANCE * size).all(axis=1))

    def project(self, batch: Floats, limits: "Limits") -> Floats:
        change, step = batch - self.x, limits.step
        moved = change != 0
        lowest, highest = -_floor(self.x - limits.lower, step), _floor(limits.upper - self.x, step)
        for _ in range(self.n_shifts):
            excess = change.sum(axis=2, keepdims=True)
            free = moved & np.where(excess > 0, change > lowest, change < highest)
            # Points that barely moved take less of the shift, so a tapered edge gets no step.
            sizes = np.abs(batch - self.x) * free
            count = np.maximum(free.sum(axis=2, keepdims=True), 1)
            shares = np.minimum(sizes, sizes.sum(axis=2, keepdims=True) / count)
            shift = excess * shares / np.maximum(shares.sum(axis=2, keepdims=True), 1e-300)
            change = np.clip(change - _round_keeping_sum(shift, step), lowest, highest)
        ups, downs = np.maximum(change, 0), np.maximum(-change, 0)
        total = np.minimum(ups.sum(axis=2, keepdims=True), downs.sum(axis=2, keepdims=True))
        ups, downs = (
            _round_keeping_sum(side * total / np.maximum(side.sum(2, keepdims=True), 1e-300), step)
            for side in (ups, downs)
        )
        return np.where(self.channels[:, None], self.x + (ups - downs), batch)


@dataclass(frozen=True, eq=False)
class Derived(Constraint):
    """Some channels move by as much as a function of the series does."""

    name = "derive"
    names: tuple[Any, ...]
    functions: Mapping[int, Callable[[Any], Any]]
    present: Bools

    def allows(self, batch: Floats) -> Bools:
        expected = self.project(batch)
        return _all(np.abs(batch - expected) <= TOLERANCE * (np.abs(expected) + np.abs(self.x)))

    def project(self, batch: Floats, limits: Any = None) -> Floats:
        derived = batch.copy()
        for channel, function in self.functions.items():
            at_x = self._apply(function, self.x)
            moves = np.array([self._apply(function, series) for series in derived])
            stays = (moves == at_x) | ~np.isfinite(at_x) | ~self.present[channel]
            # Where x itself holds the function's value, the answer does so exactly.
            with np.errstate(invalid="ignore"):
                derived[:, channel] = np.where(
                    stays, self.x[channel], moves + (self.x[channel] - at_x)
                )
        return derived

    def _apply(self, function: Callable[[Any], Any], series: Floats) -> Floats:
        try:
            with np.errstate(all="ignore"):
                values = function(dict(zip(self.names, series.copy())))
        except KeyError as error:
            raise ValueError(f"derive reads {error}, but the channels are {self.names}.") from None
        if np.shape(values) != series.shape[1:]:
            raise ValueError(f"derive must give one value a step; got shape {np.shape(values)}.")
        return np.asarray(values, dtype=float)


@dataclass(frozen=True, eq=False)
class Linked(Constraint):
    """The channels of each group change over the same steps, toward the same real series.

    A group of whole numbers, such as a one-hot code, only takes combinations that occur in the
    data, which `codes` lists. In any other, a channel may sit out a step only where a real series
    has its value too, which `shared` marks.
    """

    name = "linked_channels"
    groups: tuple[Ints, ...]
    codes: tuple[Floats | None, ...]
    shared: Bools

    def allows(self, batch: Floats) -> Bools:
        return _all(~self._broken(batch))

    def project(self, batch: Floats, limits: "Limits") -> Floats:
        return np.where(self._broken(batch), self.x, batch)

    def _broken(self, batch: Floats) -> Bools:
        broken = np.zeros(batch.shape, dtype=bool)
        for group, codes in zip(self.groups, self.codes):
            changed = batch[:, group] != self.x[group]
            if codes is None:
                fits = (changed | self.shared[group]).all(axis=1)
            else:
                fits = np.isin(_keys(batch[:, group].swapaxes(1, 2)), _keys(codes))
            broken[:, group] = (changed.any(axis=1) & ~fits)[:, None]
        return broken


@dataclass(frozen=True, eq=False)
class Limits:
    """All constraints on one series.

    Attributes
    ----------
    lower, upper : ndarray of shape (C, T)
        The interval in which a search may move each point. It holds the point's own value.
    editable : ndarray of bool, of shape (C, T)
        False where a point is frozen, missing or derived.
    step, scale : ndarray of shape (C, 1)
        Each channel's step, or 0; and its spread.
    rules : tuple of Constraint
        In the order in which they are projected. The first is the box.
    rounding : Step or None
        The steps that come from the data and not from the user. Any answer is rounded to them.
    """

    x: Floats = field(repr=False)
    lower: Floats
    upper: Floats
    editable: Bools
    step: Floats
    scale: Floats
    rules: tuple[Constraint, ...]
    rounding: Step | None = None

    @property
    def is_box(self) -> bool:
        """Whether `lower` and `upper` say it all."""
        return len(self.rules) == 1

    @property
    def max_channels(self) -> int | None:
        """The most channels that may change."""
        return getattr(self.find(MaxChannels), "most", None)

    @property
    def max_stretches(self) -> int | None:
        """The most stretches that may change."""
        return getattr(self.find(MaxStretches), "most", None)

    @property
    def max_points(self) -> int | None:
        """The most points that may change."""
        return getattr(self.find(MaxPoints), "most", None)

    def find(self, kind: type[Constraint]) -> Any:
        """Return the rule of one kind, or None."""
        return next((rule for rule in self.rules if isinstance(rule, kind)), None)

    def allows(self, batch: Floats) -> Bools:
        """Tell, for a series or for each of a batch, whether it obeys all constraints."""
        rows = self._as_rows(batch)
        allowed = self.rules[0].allows(rows)
        for rule in self.rules[1:]:
            allowed &= rule.allows(rows)
        return allowed.reshape(np.shape(batch)[:-2])

    def broken_by(self, series: Floats) -> list[str]:
        """Return the names of the constraints that a series breaks."""
        return list(dict.fromkeys(r.name for r in self.rules if not r.allows(series[None])[0]))

    def project(self, batch: Floats) -> Floats:
        """Return an allowed version of a series or a batch, near it. At worst that is `x`."""
        clipped = np.minimum(np.maximum(batch, self.lower), self.upper)
        if self.is_box or not clipped.size:
            return clipped
        rows = self._as_rows(clipped)
        pending, derived = np.arange(len(rows)), self.find(Derived)
        for number in range(MAX_PASSES):
            part = rows[pending]
            if number >= PLAIN_PASSES:
                part = self.x + (part - self.x) / 2
            part = np.where(self.editable, np.clip(part, self.lower, self.upper), part)
            for rule in self.rules[1:]:
                if rule is derived:
                    part = rule.project(part, self)
                elif (broken := ~rule.allows(part)).any():
                    part[broken] = rule.project(part[broken], self)
            rows[pending] = part = np.where(np.isfinite(part), part, self.x)
            pending = pending[~self.allows(part)]
            if not len(pending):
                break
        rows[pending] = self.x
        return rows.reshape(clipped.shape)

    clip = project

    def rounded(self, batch: Floats) -> Floats:
        """Return a series or batch with whole numbers in the channels that hold them."""
        if self.rounding is None:
            return batch
        # A value outside the box is the caller's to answer for, so it is not moved back in.
        inside = (batch >= self.lower) & (batch <= self.upper)
        return np.where(inside, self.rounding.project(batch, self), batch)

    def freeze(self, x: Floats, frozen: Bools) -> "Limits":
        """Return these limits with the `frozen` points fixed at `x` as well."""
        frozen, box = frozen & self.editable, self.find(Box)
        box = Box(x, np.where(frozen, x, box.lower), np.where(frozen, x, box.upper))
        return replace(
            self,
            lower=np.where(frozen, x, self.lower),
            upper=np.where(frozen, x, self.upper),
            editable=self.editable & ~frozen,
            rules=(box, *self.rules[1:]),
        )

    def _as_rows(self, batch: Floats) -> Floats:
        return np.asarray(batch, dtype=float).reshape(-1, *self.x.shape)


def _all(marks: Bools) -> Bools:
    return np.asarray(marks.all(axis=(-2, -1)))


def _floor(values: Floats, step: Floats) -> Floats:
    """Round down to multiples of each channel's step, where it has one."""
    if not step.any():
        return values
    unit = np.where(step > 0, step, 1.0)
    return np.where(step > 0, np.floor(values / unit + 1e-9) * unit, values)


def _round_keeping_sum(values: Floats, step: Floats) -> Floats:
    """Round to multiples of each channel's step, carrying each error on to the next value."""
    if not step.any():
        return values
    running = _floor(values.cumsum(axis=2) + step / 2, step)
    return np.where(step > 0, np.diff(running, prepend=0.0), values)


def _envelope(values: Floats, rise: Floats, fall: Floats) -> Floats:
    """Return the highest curve under `values` that rises and falls by at most these in a step."""
    up, down = (np.pad(room.cumsum(axis=1), ((0, 0), (1, 0))) for room in (rise, fall))
    forward = up + np.minimum.accumulate(values - up, axis=2)
    backward = np.minimum.accumulate((values + down)[:, :, ::-1], axis=2)[:, :, ::-1] - down
    return np.minimum(forward, backward)


def _keys(codes: Floats) -> Any:
    """Return each row along the last axis as one value that can be compared."""
    rows = np.ascontiguousarray(codes + 0.0)
    return rows.view(f"V{rows.shape[-1] * 8}")[..., 0]
