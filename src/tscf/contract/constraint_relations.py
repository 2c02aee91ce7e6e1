"""The constraints that tie one channel to another: by a function, a link or a linear relation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tscf.contract.constraint_kinds import TOLERANCE, Constraint, Room, nearest_multiples
from tscf.data.arrays import Bools, Floats, Ints
from tscf.data.invariants import Relation


@dataclass(frozen=True, eq=False)
class Derived(Constraint):
    """Some channels move by as much as a function of the series does.

    The function sees the points that `exist`, which are all but padding and the lags that a table
    has no column for. Of those, the ones that are not `present` are gaps, and never move.
    """

    name = "derive"
    names: tuple[Any, ...]
    functions: Mapping[int, Callable[[Any], Any]]
    exist: Bools
    present: Bools

    def allows(self, batch: Floats) -> Bools:
        expected = self.project(batch)
        slack = TOLERANCE * (np.abs(expected) + np.abs(self.x))
        return (np.abs(batch - expected) <= slack).min(axis=(1, 2))

    def project(self, batch: Floats, room: Any = None) -> Floats:
        derived = np.concatenate([self.x[None], batch])
        for channel, function in self.functions.items():
            values = self._apply(function, derived, channel)
            with np.errstate(invalid="ignore"):
                # Where x itself holds the function's value, the answer does so exactly.
                moved = values + (self.x[channel] - values[0])
            stays = (values == values[0]) | ~np.isfinite(values[0]) | ~self.present[channel]
            derived[:, channel] = np.where(stays, self.x[channel], moved)
        return derived[1:]

    def _apply(self, function: Callable[[Any], Any], batch: Floats, channel: int) -> Floats:
        """Return the function's ``(n, T)`` values for a channel."""
        seen = [batch[:, c, exist] for c, exist in enumerate(self.exist)]
        try:
            with np.errstate(all="ignore"):
                found = [function(dict(zip(self.names, series))) for series in zip(*seen)]
        except KeyError as error:
            raise ValueError(f"derive reads {error}, but the channels are {self.names}.") from None
        shape, exist, values = np.shape(found[0]), self.exist[channel], batch[:, channel].copy()
        is_one_value = shape == () and len(set(self.x[channel, exist])) == 1
        if not (is_one_value or shape in (exist.shape, (exist.sum(),))):
            raise ValueError(f"derive must give one value a step; got shape {shape}.")
        values[:, exist | (shape == exist.shape)] = np.reshape(found, (len(batch), -1))
        return values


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
        return ~self._broken(batch).max(axis=(1, 2))

    def project(self, batch: Floats, room: Room) -> Floats:
        return np.where(self._broken(batch), self.x, batch)

    def _broken(self, batch: Floats) -> Bools:
        broken = np.zeros(batch.shape, dtype=bool)
        for group, codes in zip(self.groups, self.codes):
            changed = batch[:, group] != self.x[group]
            if codes is None:
                fits = (changed | self.shared[group]).all(axis=1)
            else:
                fits = np.isin(_keys(batch[:, group].swapaxes(1, 2) + 0.0), _keys(codes + 0.0))
            broken[:, group] = (changed.any(axis=1) & ~fits)[:, None]
        return broken


@dataclass(frozen=True, eq=False)
class Related(Constraint):
    """The channels of one group keep the linear relations between them.

    Projecting makes the least correction at each step that breaks one. Unless it `spreads` the
    change, it corrects only the points that have changed already.

    Attributes
    ----------
    channels : ndarray of shape (m,)
    relations : tuple of k Relation
        Each has a tolerance that x meets.
    holds_at : ndarray of bool, of shape (k, T)
        False where x has no value in one of a relation's channels.
    """

    name = "a linear relation between channels"
    channels: Ints
    relations: tuple[Relation, ...]
    holds_at: Bools
    spreads: bool = True

    def allows(self, batch: Floats) -> Bools:
        return ~self._broken(batch).max(axis=1)

    def project(self, batch: Floats, room: Room) -> Floats:
        rows, steps = np.nonzero(self._broken(batch))
        if not len(rows):
            return batch
        # Each broken step becomes a row, with a column for each channel of the group.
        places = rows[:, None], self.channels, steps[:, None]
        x, lower, upper = (part[places[1:]] for part in (self.x, room.lower, room.upper))
        values, step = batch[places], room.step[self.channels, 0]
        is_free = (lower < upper) & (self.spreads | (values != x))
        if not (is_constant := room.constant[self.channels]).all():
            is_free &= ~is_constant
        # A point that is pressed against a bound is left there, if the others can make up for it.
        is_inside = is_free & (values > lower) & (values < upper)
        change = values - x
        for may_move in (is_inside, is_free):
            change = self._corrected(change, may_move * room.scale[self.channels, 0], steps)
        change[np.abs(change) < TOLERANCE * np.abs(values - x).max(axis=1, keepdims=True)] = 0.0
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.where(change == 0, 1.0, (np.where(change > 0, upper, lower) - x) / change)
        change *= np.minimum(shares.min(axis=1, keepdims=True), 1.0)
        if step.any():  # Each relation's last channel makes up for the rounding of the others.
            is_last = np.isin(self.channels, [each.channels[-1] for each in self.relations])
            change = self._corrected(_on_grid(x, change, step), 1.0 * (is_free & is_last), steps)
            change = _on_grid(x, change, step)
        mended = batch.copy()
        mended[places] = np.clip(x + change, lower, upper)
        is_left = self._broken(mended)[rows, steps]
        mended[places] = np.where(is_left[:, None], x, mended[places])
        return mended

    def _broken(self, batch: Floats) -> Bools:
        """Mark the steps of each series at which some relation fails."""
        broken = np.zeros((len(batch), batch.shape[2]), dtype=bool)
        for relation, holds_at in zip(self.relations, self.holds_at):
            broken |= (relation.errors(batch) > relation.tolerance) & holds_at
        return broken

    def _corrected(self, change: Floats, units: Floats, steps: Ints) -> Floats:
        """Return the nearest changes that cancel in each relation, with distances in `units`.

        A point whose unit is zero stays as it is.
        """
        weights = np.zeros((len(self.relations), len(self.x)))
        for row, relation in zip(weights, self.relations):
            row[relation.channels] = relation.weights
        weights, holds_at = weights[:, self.channels], self.holds_at[:, steps].T
        # Steps with the same free points and the same gaps share one linear map.
        patterns = np.packbits(np.hstack([units > 0, holds_at]), axis=1)
        _, firsts, kinds = np.unique(_keys(patterns), return_index=True, return_inverse=True)
        corrected = change.copy()
        for kind, first in enumerate(firsts):
            active, rows = weights[holds_at[first]], kinds == kind
            inverse = units[first, :, None] * np.linalg.pinv(active * units[first])
            corrected[rows] -= change[rows] @ (inverse @ active).T
        return corrected


def _on_grid(x: Floats, change: Floats, step: Floats) -> Floats:
    """Return the change that takes each moved point to the nearest multiple of its step."""
    rounded = nearest_multiples(x + change, step + (step == 0)) - x
    return np.where((step > 0) & (change != 0), rounded, change)


def _keys(codes: Any) -> Any:
    """Return each row along the last axis as one value that can be compared."""
    rows = np.ascontiguousarray(codes)
    return rows.view(f"V{rows.shape[-1] * rows.itemsize}")[..., 0]
