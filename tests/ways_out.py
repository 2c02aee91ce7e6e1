"""What the tests of users' inputs share: made-up tables, and a user who heeds a refusal."""

import re

import numpy as np
import pandas as pd


def names_option(error, option):
    return re.search(rf"\b{option}=", str(error)) is not None


def settle(attempt, **ways_out):
    """Return `attempt()`, adding each option of `ways_out` only once a refusal has named it."""
    options = {}
    while True:
        try:
            return attempt(**options)
        except ValueError as error:
            offered = {name: way for name, way in ways_out.items() if names_option(error, name)}
            if offered.keys() <= options.keys():
                raise
            options |= offered


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def sigmoid(logits):
    return 0.5 + 0.5 * np.tanh(logits / 2)


def long_table(X, channels, ids=None, times=None, names=("id", "time")):
    """Return series of shape (n, C, T) as a table indexed by id and time."""
    n, n_channels, n_steps = X.shape
    levels = [range(n) if ids is None else ids, range(n_steps) if times is None else times]
    index = pd.MultiIndex.from_product(levels, names=names)
    return pd.DataFrame(X.swapaxes(1, 2).reshape(-1, n_channels), index, channels)


def mixes(x, prototypes, free=True, n_weights=200):
    """Return x moved toward each prototype by many weights, on the points that are free."""
    weights = np.linspace(0, 1, n_weights + 1)[1:].reshape(-1, *[1] * prototypes.ndim)
    return (x + weights * (prototypes - x) * free).reshape(-1, *x.shape)


def least_cost(x, answers):
    """Return the least sum of squares from x to any of the answers; infinity if there is none."""
    return ((answers - x) ** 2).reshape(len(answers), x.size).sum(axis=1).min(initial=np.inf)


def assert_proof_allows(result, cost):
    """Check that a result's claims leave room for an answer of this cost."""
    if np.isfinite(cost):
        assert result.status != "infeasible", f"infeasible, yet an answer costs {cost}"
        bound = result.meta.get("lower_bound", 0)
        assert bound <= cost * (1 + 1e-6), f"the bound is {bound}, yet an answer costs {cost}"
