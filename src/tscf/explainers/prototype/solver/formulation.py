"""The MIQP of Carrizosa, Ramírez-Ayerbe and Romero Morales (2023) as a Pyomo model.

Numbers in brackets are the paper's equations. The optimum is the paper's, but the big-M rows (11)
and (12) give way to one ordered binary for each distinct threshold of a point, which all trees
share, and the leaf variables (20) can then be continuous.

A solver's tolerances can only admit more than the rows say, so its bounds stay true.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import pyomo.environ as pyo

from tscf.data.arrays import Floats
from tscf.explainers.prototype.problem import Problem
from tscf.models.compiled.forest import LEAF

# A solver's tolerance on a weight, times this many units, must stay a small change.
LONGEST_STEP = 1e3
# Leaves are looked for on a grid this much finer than the largest. Finer, and a step of it would
# be lost in a solver's tolerance.
LEAF_GRID = 64
# A solver's absolute tolerances spoil costs below one over this, and above its square.
COST_RANGE = 100.0


def build_model(problem: Problem, limit: float | None = None, clearance: float = 0.0) -> Any:
    """Return the model of a `reachable` problem.

    Changes are in units that make them about one, and `clearance` is kept from each threshold in
    those units. Given a `limit` on the cost, infinite or not, the model is for `worker` and is
    scaled throughout: the cost is ``cost * cost_unit``, and the weights are ``alpha * shrink``.
    """
    x, n_channels, distances = problem.x, problem.n_channels, problem.distances()
    length, (lowest, highest) = len(x) // n_channels, problem.hull()
    square_unit = distances[distances > 0].min(initial=problem.highest_cost())
    if limit is not None and limit < np.inf:
        square_unit = min(limit - problem.channel_penalty, problem.highest_cost())
    unit = np.sqrt(square_unit / problem.weight)
    unit = np.minimum(unit, np.where(lowest < highest, highest - lowest, np.inf))
    # What a square in those units costs, and the same for a whole unit of the objective.
    price, cost_unit = problem.weight * unit**2, 1.0
    steps, anchor = (problem.prototypes - x) / unit, problem.anchor / unit
    lowest, highest = (lowest - x) / unit, (highest - x) / unit
    shrink, most = np.ones((2, len(steps), n_channels))
    if limit is not None:
        cost_unit = problem.channel_penalty + (price.sum() if limit == np.inf else square_unit)
        # A far prototype's weight is small: the others can offset only so much of its step.
        offset = np.where(
            steps > 0, highest - steps.min(axis=0, initial=0), steps.max(axis=0, initial=0) - lowest
        )
        most /= problem.by_channel(np.abs(steps) / (offset + 1e-9)).max(axis=2, initial=1.0)
        shrink /= problem.by_channel(np.abs(steps)).max(axis=2, initial=LONGEST_STEP) / LONGEST_STEP
        steps, most = steps * np.repeat(shrink, length, axis=1), most / shrink

    m = pyo.ConcreteModel("PrototypeMIQP")
    m.prototypes = pyo.Set(initialize=range(len(steps)))
    m.channels = pyo.Set(initialize=range(n_channels))
    m.points = pyo.Set(initialize=np.flatnonzero(lowest < highest).tolist())
    m.cost_unit, m.shrink = cost_unit, shrink
    m.alpha = pyo.Var(m.prototypes, m.channels, bounds=lambda _, *i: (0, most[i]))  # (21)
    m.change = pyo.Var(m.points, bounds=lambda _, p: (lowest[p], highest[p]))  # (22)
    m.square = pyo.Var(m.points, domain=pyo.NonNegativeReals)
    m.changed = pyo.Var(m.channels, domain=pyo.Binary)  # (24)

    def mixed(p: int) -> Any:
        return _dot(steps[:, p], (m.alpha[b, p // length] for b in m.prototypes))

    moving = np.flatnonzero(steps.any(axis=0)).tolist()
    m.mix = pyo.Constraint(  # (15)
        moving, rule=lambda m, p: mixed(p) == (m.change[p] if p in m.points else 0)
    )
    m.convex = pyo.Constraint(  # (16) and (23)
        m.channels, rule=lambda m, j: _dot(shrink[:, j], m.alpha[:, j]) <= m.changed[j]
    )
    m.some_change = pyo.Constraint(expr=pyo.quicksum(m.changed.values()) >= 1)
    if problem.max_channels < n_channels:
        m.few_channels = pyo.Constraint(
            expr=pyo.quicksum(m.changed.values()) <= problem.max_channels
        )
    if not problem.counts_channels:
        m.changed.fix(1)
        m.some_change.deactivate()
    if problem.max_prototypes < len(steps):
        m.used = pyo.Var(m.prototypes, domain=pyo.Binary)  # (19)
        m.only_if_used = pyo.Constraint(  # (17)
            m.prototypes,
            m.channels,
            rule=lambda m, b, j: (
                m.alpha[b, j] / max(most[b, j], 1) <= min(most[b, j], 1) * m.used[b]
            ),
        )
        m.few_prototypes = pyo.Constraint(  # (18)
            expr=pyo.quicksum(m.used.values()) <= problem.max_prototypes
        )
    m.squared = pyo.Constraint(m.points, rule=lambda m, p: m.change[p] ** 2 <= m.square[p])

    m.in_target = pyo.ConstraintList()  # (14)
    _add_linear_scores(m, problem, unit, clearance)
    _add_thresholds(m, problem, unit, clearance)
    _add_trees(m, problem)

    squares = (m.square[p] - 2 * anchor[p] * m.change[p] for p in m.points)
    cost = (
        problem.channel_penalty / cost_unit * pyo.quicksum(m.changed.values())
        + _dot(price[list(m.points)] / cost_unit, squares)
        + problem.resting_cost() / cost_unit
    )
    m.cost = pyo.Objective(expr=cost)  # (10), with the cost (4) or, along one path, (5)
    typical = problem.channel_penalty + square_unit
    if limit is None and not 1 / COST_RANGE < typical < COST_RANGE**2:
        m.scaled_cost = pyo.Objective(expr=cost / typical)
        m.cost.deactivate()
    if limit is not None and limit < np.inf:
        m.cutoff = pyo.Constraint(expr=cost + 0 * m.alpha[0, 0] <= limit / cost_unit)
    m.counterfactual = pyo.Expression(
        m.channels,
        range(length),
        rule=lambda m, j, t: (
            x[p] + unit[p] * m.change[p] if (p := j * length + t) in m.points else x[p]
        ),
    )
    return m


def _add_linear_scores(m: Any, problem: Problem, unit: Floats, clearance: float) -> None:
    """Add a row for each linear margin, scaled to unit length."""
    points = list(m.points)
    for slopes, shortfall in zip(problem.slopes * unit, problem.shortfall):
        size = np.linalg.norm(slopes[points]) or abs(shortfall) or 1.0
        gain = _dot(slopes[points] / size, m.change.values()) + 0 * m.alpha[0, 0]
        m.in_target.add(gain >= shortfall / size + clearance)


def _add_thresholds(m: Any, problem: Problem, unit: Floats, clearance: float) -> None:
    """Add a binary for each threshold, which is 1 when its point has moved across it.

    A point's change is the sum of its increments between thresholds. That gives a linear bound on
    its square which is exact at each threshold, where optima lie.
    """
    by_point, length = defaultdict(set), len(problem.x) // problem.n_channels
    for point, threshold in zip(problem.forest.feature.tolist(), problem.forest.threshold.tolist()):
        if point != LEAF:
            by_point[point].add(threshold)
    m.crossed = pyo.VarList(domain=pyo.Binary)
    m.rises = pyo.Var(list(by_point), domain=pyo.Binary)
    m.increment = pyo.VarList(domain=pyo.NonNegativeReals)
    m.in_order, m.increments_add_up, m.square_at_thresholds = (
        pyo.ConstraintList() for _ in range(3)
    )
    m.flags = {}  # By point and threshold.
    for p, thresholds in by_point.items():
        change, square, firsts, start = 0, 0, [], problem.x[p]
        rooms = {1: m.change[p].ub, -1: -m.change[p].lb}
        sides = {1: m.rises[p], -1: 1 - m.rises[p]} if all(rooms.values()) else {1: 1, -1: 1}
        for sign, room, side in ((sign, rooms[sign], sides[sign]) for sign in rooms if rooms[sign]):
            ahead = sorted(t for t in thresholds if (t >= start) == (sign > 0))[::sign]
            edges = [0.0, *(abs(t - start) / unit[p] for t in ahead), room]
            widths = np.maximum(np.diff(edges), 0.0)
            # Crossing a threshold jumps over the clearance on both its sides.
            kept = np.pad(np.minimum(clearance, np.minimum(widths[:-1], widths[1:]) / 3), 1)
            previous = side  # Only one side may be active.
            for rank, width in enumerate((widths - kept[:-1] - kept[1:]).tolist()):
                step = m.increment.add()
                change, square = change + sign * step, square + 2 * edges[rank] * step
                m.in_order.add(step <= width * previous)  # (11)
                if rank < len(ahead):
                    m.flags[p, ahead[rank]] = here = m.crossed.add()
                    m.in_order.add(step >= width * here)  # (12)
                    if width < 1e-3:  # Otherwise the two rows above imply it.
                        m.in_order.add(here <= previous)
                    firsts += [here] * (rank == 0)
                    change += 2 * sign * kept[rank + 1] * here
                    square, previous = square + width**2 * here, here
        m.increments_add_up.add(m.change[p] == change)
        m.square_at_thresholds.add(m.square[p] >= square)
        if not m.changed[p // length].fixed:
            m.in_order.add(pyo.quicksum(firsts) <= m.changed[p // length])


def _add_trees(m: Any, problem: Problem) -> None:
    """Add a variable for each leaf, which follows the thresholds, and a row for each margin."""
    forest = problem.forest
    leaves = np.flatnonzero(forest.feature == LEAF).tolist()
    m.leaf = pyo.Var(leaves, bounds=(0, 1))  # (20)
    m.one_leaf, m.follows_split = pyo.ConstraintList(), pyo.ConstraintList()
    below = {leaf: {leaf} for leaf in leaves}
    stops = [*forest.roots[1:].tolist(), len(forest.feature)]
    for root, stop in zip(forest.roots.tolist(), stops):
        sides: dict[tuple[int, float, bool], set[int]] = defaultdict(set)
        for node in range(stop - 1, root - 1, -1):
            if forest.feature[node] != LEAF:
                point, threshold = forest.feature[node], forest.threshold[node]
                near, far = forest.children[node, :: 1 if threshold >= problem.x[point] else -1]
                below[node] = below[near] | below[far]
                # A tree reaches one leaf, so its splits on one threshold share a row.
                sides[point, threshold, True] |= below[far]
                sides[point, threshold, False] |= below[near]
        for (point, threshold, is_far), members in sides.items():
            flag = m.flags[point, threshold]
            m.follows_split.add(
                pyo.quicksum(m.leaf[leaf] for leaf in members) <= (flag if is_far else 1 - flag)
            )
        m.one_leaf.add(pyo.quicksum(m.leaf[leaf] for leaf in below[root]) == 1)  # (13)
    for values, bias in zip(forest.value[leaves].T, forest.bias):
        size = np.abs(values).max(initial=0) or abs(bias) or 1.0
        values, needed = values / size, -bias / size
        m.in_target.add(_dot(values, m.leaf.values()) + 0 * m.alpha[0, 0] >= needed)
        # Leaves on a grid add up to a point of it, so a lost tie falls short by a whole step.
        off_grid = np.abs(values * LEAF_GRID - (values * LEAF_GRID).round()) > 1e-12
        step = np.ceil(needed * LEAF_GRID - 1e-8) / LEAF_GRID - needed
        if step > 0.5 / LEAF_GRID and not off_grid.all():
            m.in_target.add(
                _dot(values + step * off_grid, m.leaf.values()) + 0 * m.alpha[0, 0] >= needed + step
            )


def _dot(coefficients: Floats, variables: Any) -> Any:
    """Return the sum of the variables times their coefficients, without the zero terms."""
    return pyo.quicksum(c * variable for c, variable in zip(coefficients.tolist(), variables) if c)
