"""Choose the series that pieces may follow, and lay them on the steps of x.

A donor is a reference series that meets the target or, where the caller allows it, x itself at
another time.
"""

from typing import NamedTuple

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.pieces.surrogate import distances
from tscf.models.targets import BARELY
from tscf.query import Query

# More donors offer better fits, but each is tried less often.
N_DONORS = 16
# x is laid on itself at the best lag in each of these ranges, as shares of its length. A lag must
# be longer than the stretch that it replaces, and a shorter one reaches more of the series.
LAG_RANGES = ((0.1, 0.25), (0.25, 0.5))
# The row of a donor that is x itself.
ITSELF = -1


class Donors(NamedTuple):
    """The series that pieces may follow. The first is the likeliest to give an answer.

    Attributes
    ----------
    values : ndarray of shape (B, C, longest)
        Each donor as it is laid on the steps of x, with NaN where there is nothing to copy.
    on_steps : ndarray of shape (B, C, T)
        The same at the length of x, and with the values of x where it has none.
    rows : ndarray of shape (B,)
        Each donor's row in the data, or `ITSELF`.
    sources : ndarray of shape (B, longest)
        The step of that row from which each value is read.
    """

    values: Floats
    on_steps: Floats
    rows: Ints
    sources: Ints


def choose_donors(query: Query, start: Floats, robustness: Floats, from_itself: bool) -> Donors:
    """Return the nearest prototypes that are robust enough, with the most robust in second place.

    `robustness` has a value for each prototype. `start` is the series that the pieces go into.
    """
    enough = np.minimum(robustness, max(query.required, BARELY))
    order = np.lexsort((distances(query.prototypes, start, query.scale), -enough))
    chosen = list(dict.fromkeys([order[0], robustness.argmax(), *order[:N_DONORS]]))
    values, longest = query.donors[chosen], query.donors.shape[2]
    sources = np.tile(np.arange(longest), (len(chosen), 1))
    real = Donors(values, query.prototypes[chosen], query.prototype_rows[chosen], sources)
    if not from_itself:
        return real
    return Donors(*map(np.concatenate, zip(real, _own_donors(query, start, longest))))


def allowed_robustness(query: Query, most: int) -> Floats:
    """Return the robustness of each prototype once the constraints are applied to it.

    Only the `most` that the constraints move least are put to the model. The rest get -inf.
    """
    allowed = query.constraints.project(query.prototypes)
    cuts = (((allowed - query.prototypes) / query.scale) ** 2).sum(axis=(1, 2))
    rows, robustness = np.argsort(cuts)[:most], np.full(len(cuts), -np.inf)
    robustness[rows] = query.measure(allowed[rows])
    return robustness


def _own_donors(query: Query, start: Floats, longest: int) -> Donors:
    """Return `start`, moved earlier and later by the lags at which it is most like itself."""
    length = start.shape[1]
    centred = (start - start.mean(axis=1, keepdims=True)) / query.scale
    power = (np.abs(np.fft.rfft(centred, 2 * length)) ** 2).sum(axis=0)
    likeness = np.fft.irfft(power)[:length] / np.arange(length, 0, -1)
    ranges = [np.arange(int(low * length) + 1, int(high * length) + 1) for low, high in LAG_RANGES]
    lags = np.array([lags[likeness[lags].argmax()] for lags in ranges if len(lags)], dtype=int)
    sources = np.arange(max(length, longest)) + np.concatenate([lags, -lags])[:, None]
    known = np.pad(np.where(query.missing, np.nan, start), ((0, 0), (1, 1)), constant_values=np.nan)
    values = known[:, np.clip(sources + 1, 0, length + 1)].swapaxes(0, 1)
    on_steps = np.where(np.isnan(values[..., :length]), start, values[..., :length])
    rows = np.full(len(values), ITSELF)
    return Donors(values[..., :longest], on_steps, rows, sources[:, :longest])
