"""What a counterfactual may change, as the user states it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tscf.contract import constraint_kinds as kinds
from tscf.contract.constraint_set import Limits
from tscf.data.arrays import Bools, Floats, read_only
from tscf.data.axes import Axes, Series
from tscf.data.containers import as_pandas
from tscf.data.reference import Reference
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

    def __post_init__(self) -> None:
        self._set("frozen_channels", _as_channels(self.frozen_channels))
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
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return [
            name
            for name, value in values
            if value is not None
            and (not isinstance(value, tuple | dict | bool | np.bool_) or value)
        ]

    def resolve(self, x: Floats, series: Series, missing: Bools, reference: Reference) -> Limits:
        """Return the limits round `x`, whose `missing` points hold no value and never change."""
        axes = series.axes
        self._check_positions(series)
        derived = {axes.channel_number(c, "derive"): f for c, f in (self.derive or {}).items()}
        may_move = self._editable(axes, reference.reader.any_length) & ~missing
        box = self._box(x, axes, may_move, missing, reference)
        is_searched = np.array([[channel not in derived] for channel in range(len(x))])
        editable = may_move & is_searched
        is_whole = reference.is_whole & is_searched[:, 0]
        if is_whole.any():
            is_whole = is_whole & ((x % 1 == 0) | missing).all(axis=1)
        asked = (
            np.full(len(x), np.nan) if self.step is None else axes.per_channel(self.step, "step")
        )
        step = np.where(np.isnan(asked), is_whole, asked)[:, None]
        inferred = np.where(np.isnan(asked), is_whole, 0.0)[:, None]
        kept = [box, *self._further_rules(x, axes, missing, reference, step)]
        pad = reference.pad_value
        # Only rounding or clipping can land on the pad value exactly.
        if (
            pad is not None
            and ((step > 0) | (box.lower == pad) | (box.upper == pad))[:, ~missing[0]]
            .all(axis=0)
            .any()
        ):
            kept.insert(1 + bool(step.any()), kinds.NoPadding(x, pad))
        kept += [kinds.Derived(x, axes.channels, derived, ~missing)] if derived else []
        return Limits(
            x,
            read_only(np.where(editable, box.lower, x) if derived else box.lower),
            read_only(np.where(editable, box.upper, x) if derived else box.upper),
            read_only(editable),
            step,
            reference.scale,
            tuple(kept),
            kinds.Step(x, inferred) if inferred.any() else None,
        )

    def _check_positions(self, series: Series) -> None:
        """Refuse a plain array where it could follow the order of x or that of the data."""
        reordered = series.reordered
        for name in self.given if any(reordered) else ():
            if isinstance(given := getattr(self, name), np.ndarray):
                values = series.axes.broadcast(given, name, by_channel=name in ("step", "max_rate"))
                varies = (values != values[:1]).any(), (values != values[:, :1]).any()
                if np.logical_and(reordered, varies).any():
                    raise ValueError(
                        f"{name} has no labels, and x is in another order than the data. Give it "
                        "as a dict or a labelled object, or put x in the data's order."
                    )

    def _box(
        self, x: Floats, axes: Axes, editable: Bools, missing: Bools, reference: Reference
    ) -> kinds.Box:
        present = np.where(missing, reference.range[0], x) if missing.any() else x
        least = np.minimum(reference.range[0], present.min(axis=1, keepdims=True))
        most = np.maximum(reference.range[1], present.max(axis=1, keepdims=True))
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

    def _editable(self, axes: Axes, any_length: bool) -> Bools:
        editable = np.ones(axes.grid, dtype=bool)
        if self.editable is not None:
            editable &= self._spread("editable", axes, 1) > 0
        if self.max_change is not None:
            editable &= self._spread("max_change", axes, np.inf) > 0
        for channel in self.frozen_channels:
            editable[axes.channel_number(channel, "frozen_channels")] = False
        if self.window is not None:
            editable &= in_window(self.window, axes.times, any_length)
        return editable

    def _further_rules(
        self, x: Floats, axes: Axes, missing: Bools, reference: Reference, step: Floats
    ) -> Iterator[kinds.Constraint]:
        """Yield the rules beyond the box. Each later one disturbs the earlier ones least."""
        if step.any():
            yield kinds.Step(x, step)
        if self.linked_channels:
            yield self._linked(x, axes, reference, step)
        for kind in (kinds.MaxChannels, kinds.MaxStretches, kinds.MaxPoints):
            if (most := getattr(self, kind.name)) is not None:
                yield kind(x, most)
        total = None
        if self.keep_total:
            channels = self.keep_total if isinstance(self.keep_total, tuple) else axes.channels
            numbers = [axes.channel_number(channel, "keep_total") for channel in channels]
            yield (total := kinds.KeepTotal(x, np.isin(np.arange(len(x)), numbers)))
        if self.max_rate is not None:
            rate = axes.per_channel(self.max_rate, "max_rate", np.inf)[:, None]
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
        return default if values is None else axes.broadcast(values, name, default)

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
