"""The search over levels against plain enumeration, on forests too tangled for the other twins."""

import itertools

import numpy as np
import pytest

from tscf.explainers.prototype.search.branching import branch_and_bound
from tscf.explainers.prototype.search.greedy import local_search
from tscf.explainers.prototype.search.levels import Levels
from tscf.models.trees.forest import LEAF, Forest


def random_levels(rng, two_sided):
    n_groups, size, n_rivals = rng.integers(2, 5), rng.integers(2, 7), rng.integers(1, 3)
    first = size * np.arange(n_groups + 1)
    point, cut, children, roots = [], [], [], []

    def grow(depth):
        node, group = len(point), rng.integers(n_groups)
        point.append(group if depth and rng.random() < 0.85 else LEAF)
        cut.append(first[group] + rng.integers(size - 1) + 0.5)
        children.append([LEAF, LEAF])
        if point[node] != LEAF:
            children[node] = [grow(depth - 1), grow(depth - 1)]
        return node

    roots = [grow(4) for _ in range(rng.integers(1, 9))]
    value = rng.integers(-3, 4, (len(point), n_rivals)).astype(float)
    bias = -rng.integers(0, 2 * len(roots), n_rivals) - 1e-9
    forest = Forest(*map(np.array, (roots, point, cut, children)), value, bias)
    weight = rng.random((n_groups, size)).cumsum(axis=1)
    home = rng.integers(size, size=n_groups) * two_sided
    cost = (weight - weight[np.arange(n_groups), home, None]) ** 2
    return Levels(forest, first, first[:-1] + home, cost.ravel(), weight.ravel())


def wins(forest, chosen):
    leads = forest.bias.copy()
    for node in forest.roots:
        while forest.feature[node] != LEAF:
            node = forest.children[node, int(chosen[forest.feature[node]] > forest.threshold[node])]
        leads += forest.value[node]
    return (leads >= 0).all()


@pytest.mark.parametrize("mode", ["one-sided", "two-sided", "fees"])
def test_branching_is_exact_and_every_early_stop_has_a_true_bound(mode):
    rng, n_feasible = np.random.default_rng(0), 0
    for _ in range(400):
        levels = random_levels(rng, mode != "one-sided")
        first = levels.first
        if mode == "fees":  # As along a warping path: a free first level, then a fee and a valley.
            levels.cost[:] += rng.uniform(-0.5, 2)
            levels.cost[first[:-1]] = 0
            levels.ideal[:] = np.maximum(levels.ideal, first[:-1] + 1)
        cells = np.array(list(itertools.product(*map(range, first[:-1], first[1:]))))
        cells = cells[np.argsort(levels.cost[cells].sum(axis=1))]
        least = next(
            (levels.cost[cell].sum() for cell in cells if wins(levels.forest, cell)), np.inf
        )
        n_feasible += least < np.inf

        verdict = branch_and_bound(levels, 1e3, 10**9)
        assert verdict.cost == pytest.approx(least) and verdict.bound == np.inf
        hurried = branch_and_bound(levels, 1e3, 100)
        assert min(hurried.bound, hurried.cost) <= least + 1e-9
        cost, chosen, _ = local_search(levels, np.zeros(len(first) - 1), 1e3, 2000, 0)
        assert cost == np.inf or (
            wins(levels.forest, chosen) and cost == pytest.approx(levels.cost[chosen].sum())
        )
    assert n_feasible > 100
