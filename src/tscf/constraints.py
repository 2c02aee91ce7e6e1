"""What a counterfactual may change, as the user states it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tscf.contract import constraint_kinds as kinds
from tscf.contract.constraint_set import Limits
from tscf.data import invariants
from tscf.data.arrays import Bools, Floats, read_only
from tscf.data.axes import Axes
from tscf.data.broadcasting import broadcast, per_channel
from tscf.data.changes import stretch_starts
from tscf.data.codecs import as_pandas
from tscf.data.reference import Reference
from tscf.data.sample import Sample
from tscf.data.windows import in_window, is_window, window_error
from tscf.utils.options import check_limit

Values = ArrayLike | Mapping[Any, ArrayLike] | None


@dataclass(frozen=True, eq=False, repr=False)
class Constraints:
    """What a counterfactual may change.

    Each array broadcasts to ``x``, or holds one value per channel. A dict gives values by channel
    name, and leaves the other channels as they would be without it.

    Parameters
    ----------
    frozen_channels : sequence of int or str
        Channels that may not change, by position or by name.
    window : (start, stop), optional
        The only stretch that may change, in positions, in the time labels of ``x``, or as times
        of day. `stop` is excluded; None is an open end.
    editable : array of bool, optional
        False where a point may not change.
    lower, upper : float, array or dict, optional
        Bounds on the values. By default each channel stays in the range of the reference data
        and ``x``; an infinite bound lifts that. A point that starts outside its bounds may stay
        there, but never moves further out.
    direction : {1, 0, -1}, array or dict, optional
        1 where a point may only rise, -1 where it may only fall.
    max_change : float, array or dict, optional
        The most that a point may move.
    max_channels, max_stretches, max_points : int, optional
        The most channels, unbroken stretches and points that change, over all channels.
    step : float, one a channel or dict, optional
        Changed values are multiples of this. The default is 1 for a channel of whole numbers,
        and 0 lifts that.
    max_rate : float, one a channel or dict, optional
        The largest difference between neighbouring steps, unless that of ``x`` is larger there.
    keep_total : bool or sequence of channels
        Channels whose sum stays as it is; True for all.
    derive : dict, optional
        From a channel to a function of the series, which it gets as a dict of arrays by channel.
        That channel is not searched, and moves by as much as the function does.
    linked_channels : sequence of sequences of channels
        Groups that change over the same steps, from the same real series, such as a one-hot code.
    channels : sequence of int or str, optional
        The only channels that may change. Those in `derive` follow them without being listed.

    Notes
    -----
    What holds in every reference series and in ``x`` is kept without being asked for: whole
    numbers, a channel that is constant, and, in all built-in explainers but `PrototypeMIQP`, a
    linear relation between channels.

    Examples
    --------
    >>> Constraints(window=(18, 24), direction=-1)
    Constraints(window=(18, 24), direction=-1.0)
    >>> power = Constraints(derive={"watts": lambda s: s["volts"] * s["amps"]}, max_stretches=4)
    """

    frozen_channels: Sequence[Any] = ()
    window: tuple[Any, Any] | None = None
    editable: Values = None
    lower: Values = None
    upper: Values = None
    direction: Values = None
    max_change: Values = None
    max_channels: int | None = None
    max_stretches: int | None = None
    max_points: int | None = None
    step: Values = None
    max_rate: Values = None
    keep_total: bool | Sequence[Any] = False
    derive: Mapping[Any, Callable[[Any], Any]] | None = None
    linked_channels: Sequence[Sequence[Any]] = ()
    channels: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        self._set("frozen_channels", _as_channels(self.frozen_channels))
        if self.channels is not None:
            self._set("channels", _as_channels(self.channels))
        if not isinstance(self.keep_total, bool | np.bool_):
            self._set("keep_total", _as_channels(self.keep_total))
        groups = _as_channels(self.linked_channels)
        is_one_group = groups and not any(_is_several(group) for group in groups)
        self._set(
            "linked_channels", (groups,) if is_one_group else tuple(map(_as_channels, groups))
        )
        if self.window is not None and not is_window(self.window):
            raise window_error(self.window)
        if self.editable is not None and not np.size(self.editable):  # type: ignore[arg-type]
            self._set("editable", None)
        for name in ("max_channels", "max_stretches", "max_points"):
            check_limit(name, getattr(self, name))
        if self.derive is not None:
            if not (isinstance(self.derive, Mapping) and all(map(callable, self.derive.values()))):
                raise ValueError(f"derive must map channels to functions; got {self.derive!r}.")
            self._set("derive", dict(self.derive))
        self._keep_values("editable", "a mask of True and False", lambda v: np.isin(v, (0, 1)))
        self._keep_values("lower", "numbers below infinity", lambda v: v < np.inf)
        self._keep_values("upper", "numbers above minus infinity", lambda v: v > -np.inf)
        self._keep_values("direction", "1, 0 or -1", lambda v: np.isin(v, (-1, 0, 1)))
        self._keep_values("max_change", "zero or more", lambda v: v >= 0)
        self._keep_values("step", "finite numbers, zero or more", lambda v: (v >= 0) & (v < np.inf))
        self._keep_values("max_rate", "zero or more", lambda v: v >= 0)
        if (
            isinstance(self.lower, np.ndarray)
            and isinstance(self.upper, np.ndarray)
            and self.lower.shape == self.upper.shape
        ):
            _check_order(self.lower, self.upper)

    def __repr__(self) -> str:
        values = ((name, getattr(self, name)) for name in self.given)
        shown = (f"{k}={v.item() if getattr(v, 'shape', 1) == () else v!r}" for k, v in values)
        return f"Constraints({', '.join(shown)})"

    @cached_property
    def given(self) -> list[str]:
        """The names of the fields that are set."""
        names = [field.name for field in fields(self) if getattr(self, field.name) is not None]
        may_be_empty = ("frozen_channels", "keep_total", "derive", "linked_channels")
        return [name for name in names if name not in may_be_empty or getattr(self, name)]

    def resolve(self, x: Floats, sample: Sample, missing: Bools, reference: Reference) -> Limits:
        """Return the limits round `x`, whose `missing` points hold no value and never change."""
        axes, gaps = sample.axes, np.isnan(sample.values)
        self._check_positions(sample)
        derived = {axes.channel_number(c, "derive"): f for c, f in (self.derive or {}).items()}
        is_searched = np.array([channel not in derived for channel in range(len(x))])
        has_one_point = np.zeros(len(x), dtype=bool)
        if axes.positions is not None:
            has_one_point = (axes.positions >= 0).sum(axis=1) == 1
        may_move = ~missing & self._editable(
            axes, reference.layout.any_length, is_searched, has_one_point
        )
        box = self._box(x, axes, may_move, missing, reference)
        constant = (reference.is_constant | has_one_point) & is_searched
        if constant.any():
            constant &= invariants.is_flat(np.where(missing, np.nan, x))
            box, may_move = self._as_a_whole(box, may_move, constant[:, None] & ~missing)
        editable = may_move & is_searched[:, None]
        lower = np.where(editable, box.lower, x) if derived else box.lower
        upper = np.where(editable, box.upper, x) if derived else box.upper

        asked = np.full(len(x), np.nan)
        if self.step is not None:
            asked = per_channel(axes, self.step, "step")
        is_whole = reference.is_whole & is_searched & np.isnan(asked)
        if is_whole.any():
            is_whole &= ((x % 1 == 0) | missing).all(axis=1)
        step = np.where(np.isnan(asked), is_whole, asked)[:, None]

        tied = (lower < upper) & (constant & ~has_one_point)[:, None]
        rules = [box, *self._further_rules(box, axes, missing, reference, step, tied)]
        if derived:
            rules.append(kinds.Derived(x, axes.channels, derived, ~missing | gaps, ~missing))
        is_free = (lower < upper).any(axis=1)
        is_named = constant & ~has_one_point & (reference.range[0] < reference.range[1])[:, 0]
        readings = invariants.describe(is_whole & is_free, is_named, (), axes.channels)
        if self.window is not None and (is_out := has_one_point & is_searched & ~is_free).any():
            readings.append(
                f"There is only one value{invariants.in_channels(is_out, axes.channels)}, which "
                "stands for all steps, so it changes only if the window holds them all."
            )
        if gaps.any():
            readings.append("The gaps of x stay gaps: no value is filled in, and none is removed.")
        if (pad := reference.pad_value) is not None:
            readings.append(
                f"Steps of {pad:g} are padding; pass pad_value=None if they are readings."
            )
        return Limits(
            x,
            read_only(lower),
            read_only(upper),
            read_only(editable),
            step,
            reference.scale,
            tuple(rules),
            kinds.Step(x, 1.0 * is_whole[:, None]) if is_whole.any() else None,
            constant,
            tuple(self.given),
            tuple(readings),
            partial(_related, x, missing, is_searched, reference, axes.channels),
        )

    def _check_positions(self, sample: Sample) -> None:
        """Refuse a plain array where it could follow the order of x or that of the data."""
        reordered = sample.reordered
        for name in self.given if any(reordered) else ():
            if isinstance(given := getattr(self, name), np.ndarray):
                values = broadcast(
                    sample.axes, given, name, by_channel=name in ("step", "max_rate")
                )
                varies = (values != values[:1]).any(), (values != values[:, :1]).any()
                if np.logical_and(reordered, varies).any():
                    raise ValueError(
                        f"{name} has no labels, and x is in another order than the data. Give it "
                        "as a dict or a labelled object, or put x in the data's order."
                    )

    def _box(
        self, x: Floats, axes: Axes, editable: Bools, missing: Bools, reference: Reference
    ) -> kinds.Box:
        least, most = reference.bounds
        if reference.shares_range:
            present = np.where(missing, least, x) if missing.any() else x
            least = np.minimum(least, present.min(axis=1, keepdims=True))
            most = np.maximum(most, present.max(axis=1, keepdims=True))
        if self.lower is not None and self.upper is not None:
            _check_order(self._spread("lower", axes, -np.inf), self._spread("upper", axes, np.inf))
        lower = np.minimum(self._spread("lower", axes, least), x)
        upper = np.maximum(self._spread("upper", axes, most), x)
        if self.max_change is not None:
            reach = self._spread("max_change", axes, np.inf)
            lower = np.maximum(lower, _step_within(x, -reach))
            upper = np.minimum(upper, _step_within(x, reach))
        if self.direction is not None:
            direction = self._spread("direction", axes, 0)
            lower, upper = np.where(direction > 0, x, lower), np.where(direction < 0, x, upper)
        return kinds.Box(x, np.where(editable, lower, x), np.where(editable, upper, x))

    def _editable(
        self, axes: Axes, any_length: bool, is_searched: Bools, has_one_point: Bools
    ) -> Bools:
        """Mark the points that the user lets change."""
        editable = np.ones(axes.grid, dtype=bool)
        if self.editable is not None:
            editable &= self._spread("editable", axes, 1) > 0
        is_listing = isinstance(self.editable, dict) and 0 < len(self.editable) < len(editable)
        if is_listing and editable.all():
            raise ValueError(
                "editable leaves the channels that it does not name free, so this one freezes "
                f"nothing. To let only some change, use channels={list(self.editable)}."  # type: ignore[arg-type]
            )
        if self.max_change is not None:
            editable &= self._spread("max_change", axes, np.inf) > 0
        for channel in self.frozen_channels:
            editable[axes.channel_number(channel, "frozen_channels")] = False
        if self.channels is not None:
            listed = [axes.channel_number(channel, "channels") for channel in self.channels]
            editable[is_searched & ~np.isin(np.arange(len(editable)), listed)] = False
        if self.window is not None:
            inside = in_window(self.window, axes.times, any_length)
            editable[~has_one_point] &= inside
            # A lone value belongs to all steps. A derived one follows its function.
            editable[has_one_point & is_searched] &= inside.all()
        return editable

    def _as_a_whole(self, box: kinds.Box, may_move: Bools, tied: Bools) -> tuple[kinds.Box, Bools]:
        """Give the `tied` points of each channel the room that they all have."""
        is_stuck = (tied & ~may_move).any(axis=1) | (tied.sum(axis=1) > (self.max_points or np.inf))
        is_stuck |= stretch_starts(tied).sum(axis=1) > (self.max_stretches or np.inf)
        may_move = may_move & ~is_stuck[:, None]
        lower = np.where(tied, box.lower.max(1, where=tied, initial=-np.inf)[:, None], box.lower)
        upper = np.where(tied, box.upper.min(1, where=tied, initial=np.inf)[:, None], box.upper)
        box = kinds.Box(box.x, np.where(may_move, lower, box.x), np.where(may_move, upper, box.x))
        return box, may_move

    def _further_rules(
        self,
        box: kinds.Box,
        axes: Axes,
        missing: Bools,
        reference: Reference,
        step: Floats,
        tied: Bools,
    ) -> Iterator[kinds.Constraint]:
        """Yield the rules beyond the box. Each later one disturbs the earlier ones least."""
        x, pad = box.x, reference.pad_value
        if tied.any():
            yield kinds.Constant(x, tied)
        if step.any():
            yield kinds.Step(x, step)
        if pad is not None:  # Only rounding or clipping can land on the pad value exactly.
            may_land = (step > 0) | (box.lower == pad) | (box.upper == pad)
            if may_land[:, ~missing[0]].all(axis=0).any():
                yield kinds.NoPadding(x, pad)
        if self.linked_channels:
            yield self._linked(x, axes, reference, step)
        for kind in (kinds.MaxChannels, kinds.MaxStretches, kinds.MaxPoints):
            if (most := getattr(self, kind.name)) is not None:
                yield kind(x, most)
        if tied.any() and (self.linked_channels or self.max_stretches or self.max_points):
            yield kinds.Constant(x, tied, spreads=False)
        total = None
        if self.keep_total:
            channels = self.keep_total if isinstance(self.keep_total, tuple) else axes.channels
            numbers = [axes.channel_number(channel, "keep_total") for channel in channels]
            yield (total := kinds.KeepTotal(x, np.isin(np.arange(len(x)), numbers)))
        if self.max_rate is not None:
            rate = per_channel(axes, self.max_rate, "max_rate", np.inf)[:, None]
            beside_gap = missing[:, 1:] | missing[:, :-1]
            yield kinds.MaxRate(x, np.where(beside_gap, np.inf, np.maximum(rate, abs(np.diff(x)))))
            if total is not None:
                yield replace(total, n_shifts=0)

    def _linked(self, x: Floats, axes: Axes, reference: Reference, step: Floats) -> kinds.Linked:
        groups = tuple(
            np.array([axes.channel_number(channel, "linked_channels") for channel in group], int)
            for group in self.linked_channels
        )
        members = np.concatenate(groups)
        if len(set(members)) < len(members):
            raise ValueError(
                "linked_channels names a channel twice. Join the groups that share it."
            )
        codes, shared = [], np.zeros(x.shape, dtype=bool)
        for group in groups:
            is_code = ((step[group, 0] > 0) | reference.is_whole[group]).all()
            codes.append(reference.combinations(tuple(group)) if is_code else None)
            for channel in () if is_code else group:
                values, counts = np.unique(reference.observed[:, channel], return_counts=True)
                shared[channel] = np.isin(x[channel], values[counts > 1])  # x may be in the data.
        return kinds.Linked(x, groups, tuple(codes), shared)

    def _spread(self, name: str, axes: Axes, default: Any) -> Floats:
        values = getattr(self, name)
        return default if values is None else broadcast(axes, values, name, default)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _keep_values(self, name: str, allowed: str, is_allowed: Any) -> None:
        def checked(given: Any) -> Any:
            message = f"{name} must hold {allowed}, with no NaN; got "
            table = as_pandas(given)
            try:
                values = np.array(given if table is None else table, dtype=float)
            except (TypeError, ValueError):
                raise ValueError(f"{message}{given!r}.") from None
            if not is_allowed(values).all():
                raise ValueError(f"{message}{values[~is_allowed(values)].flat[0]}.")
            # A labelled object keeps its labels, which say where each value belongs.
            return values if table is None else table.astype(float)

        given = getattr(self, name)
        if isinstance(given, Mapping):
            self._set(name, {channel: checked(value) for channel, value in given.items()})
        elif given is not None:
            self._set(name, checked(given))


def _related(
    x: Floats, missing: Bools, is_searched: Bools, reference: Reference, names: tuple[Any, ...]
) -> tuple[list[kinds.Related], list[str]]:
    """Return a rule for each group of channels whose relations x keeps too, and their readings."""
    kept, groups = [], np.arange(len(x))
    for relation in reference.relations:
        holds_at = ~missing[relation.channels].any(axis=0)
        error = relation.errors(x).max(where=holds_at, initial=0.0)
        size = np.abs(relation.weights) @ np.abs(reference.range)[:, relation.channels].max(0)[:, 0]
        # x may be rounded a little worse than the data happens to be, or be in float32.
        if error <= 2 * relation.tolerance + 1e-6 * size and is_searched[relation.channels].all():
            tolerance = max(relation.tolerance, error) + kinds.TOLERANCE * size
            kept.append((relation._replace(tolerance=tolerance), holds_at))
            groups[np.isin(groups, groups[relation.channels])] = relation.channels[0]
    rules = []
    for group in np.flatnonzero(np.bincount(groups) > 1):
        relations, steps = zip(*(pair for pair in kept if groups[pair[0].channels[0]] == group))
        rules.append(kinds.Related(x, np.flatnonzero(groups == group), relations, np.array(steps)))
    nothing = np.zeros(len(x), dtype=bool)
    return rules, invariants.describe(nothing, nothing, [pair[0] for pair in kept], names)


def _is_several(channels: Any) -> bool:
    return np.iterable(channels) and not isinstance(channels, str)


def _as_channels(channels: Any) -> tuple[Any, ...]:
    return () if channels is None else tuple(channels) if _is_several(channels) else (channels,)


def _check_order(lower: Any, upper: Any) -> None:
    lower, upper = np.broadcast_arrays(lower, upper)
    if np.any(lower > upper):
        raise ValueError(
            f"lower must not exceed upper; got {lower[lower > upper][0]} and "
            f"{upper[lower > upper][0]}."
        )


def _step_within(x: Floats, step: Floats) -> Floats:
    """Return ``x + step``, rounded so that subtracting `x` again never exceeds the step."""
    moved = x + step
    return np.where(np.abs(moved - x) > np.abs(step), np.nextafter(moved, x), moved)
