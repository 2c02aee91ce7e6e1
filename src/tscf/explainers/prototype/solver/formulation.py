"""The MIQP of Carrizosa, Ramírez-Ayerbe and Romero Morales (2023) as a Pyomo model.

Numbers in brackets are the paper's equations. The optimum is the paper's, but the big-M rows (11)
and (12) give way to one ordered binary for each distinct threshold of a point, which all trees
share, and the leaf variables (20) can then be continuous.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import pyomo.environ as pyo

from tscf.data.arrays import Floats
from tscf.explainers.prototype.problem import Problem, highest_cost, hull
from tscf.models.trees.forest import LEAF, Forest

# The least lead, in units of the largest leaf, that a solver's tolerances cannot take for a tie.
TIE_GAP = 2e-5
# The unit of squared change is at least this share of the farthest prototype's square.
MIN_SQUARE_SHARE = 1e-10


def build_model(
    problem: Problem, limit: float = np.inf, cost_unit: float = 1.0, clearance: float = 0.0
) -> Any:
    """Return the model of all mixes that cost at most `limit`.

    The forest must have been restricted to what those mixes can reach. Changes are measured in
    units that make their squares about one; `clearance` is kept from each threshold, in those
    units. The objective is the cost divided by `cost_unit`.
    """
    x, n_channels = problem.x, problem.n_channels
    length = len(x) // n_channels
    distances = (problem.ends - x) ** 2 @ problem.weight
    square_unit = limit - problem.fee if limit < np.inf else distances.min()
    square_unit = min(square_unit, highest_cost(problem._replace(fee=0.0)))
    square_unit = max(square_unit, MIN_SQUARE_SHARE * distances.max()) or 1.0
    unit = np.sqrt(square_unit / problem.weight)
    steps, anchor = (problem.ends - x) / unit, problem.anchor / unit
    lowest, highest = ((end - x) / unit for end in hull(problem))

    m = pyo.ConcreteModel("PrototypeMIQP")
    m.prototypes = pyo.Set(initialize=range(len(steps)))
    m.channels = pyo.Set(initialize=range(n_channels))
    m.points = pyo.Set(initialize=np.flatnonzero(lowest < highest).tolist())
    m.alpha = pyo.Var(m.prototypes, m.channels, bounds=(0, 1))  # (21)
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
        m.channels, rule=lambda m, j: pyo.quicksum(m.alpha[:, j]) <= m.changed[j]
    )
    m.some_change = pyo.Constraint(expr=pyo.quicksum(m.changed.values()) >= 1)
    if problem.fee == 0:
        m.changed.fix(1)
        m.some_change.deactivate()
    if problem.max_prototypes < len(steps):
        m.used = pyo.Var(m.prototypes, domain=pyo.Binary)  # (19)
        m.only_if_used = pyo.Constraint(  # (17)
            m.prototypes, m.channels, rule=lambda m, b, j: m.alpha[b, j] <= m.used[b]
        )
        m.few_prototypes = pyo.Constraint(  # (18)
            expr=pyo.quicksum(m.used.values()) <= problem.max_prototypes
        )
    m.squared = pyo.Constraint(m.points, rule=lambda m, p: m.change[p] ** 2 <= m.square[p])

    m.target_wins = pyo.ConstraintList()  # (14)
    if len(problem.shortfall):
        _add_linear_scores(m, problem, unit, clearance)
    else:
        cuts = (problem.forest.threshold - x[problem.forest.feature]) / unit[problem.forest.feature]
        crossed = _add_thresholds(m, problem.forest.feature, cuts, length, clearance)
        _add_trees(m, problem.forest, cuts, crossed, 0.0 if problem.ties_win else TIE_GAP)

    distance = pyo.quicksum(m.square[p] - 2 * anchor[p] * m.change[p] for p in m.points)
    cost = (
        problem.fee / cost_unit * pyo.quicksum(m.changed.values())
        + square_unit / cost_unit * (distance + anchor @ anchor)
        + problem.offset / cost_unit
    )
    m.cost = pyo.Objective(expr=cost)  # (10), with the cost (4) or, along one path, (5)
    if limit < np.inf:
        m.cutoff = pyo.Constraint(expr=cost <= limit / cost_unit)
    m.counterfactual = pyo.Expression(
        m.channels,
        range(length),
        rule=lambda m, j, t: (
            x[p] + unit[p] * m.change[p] if (p := j * length + t) in m.points else x[p]
        ),
    )
    return m


def _add_linear_scores(m: Any, problem: Problem, unit: Floats, clearance: float) -> None:
    points = list(m.points)
    for slopes, shortfall in zip(problem.slopes * unit, problem.shortfall):
        size = np.linalg.norm(slopes[points]) or abs(shortfall) or 1.0
        gain = _dot(slopes[points] / size, m.change.values()) + 0 * m.alpha[0, 0]
        m.target_wins.add(gain >= shortfall / size + clearance)


def _add_thresholds(
    m: Any, points: Any, cuts: Floats, length: int, clearance: float
) -> dict[tuple[int, float], Any]:
    """Add a binary for each threshold, which is 1 when its point has moved across it.

    A point's change is the sum of its increments between thresholds. That gives a linear bound on
    its square which is exact at each threshold, where optima lie.
    """
    by_point = defaultdict(set)
    for point, cut in zip(points.tolist(), cuts.tolist()):
        if point != LEAF:
            by_point[point].add(cut)
    m.crossed = pyo.VarList(domain=pyo.Binary)
    m.rises = pyo.Var(list(by_point), domain=pyo.Binary)
    m.increment = pyo.VarList(domain=pyo.NonNegativeReals)
    m.in_order, m.increments_add_up, m.square_at_thresholds = (
        pyo.ConstraintList() for _ in range(3)
    )
    crossed = {}
    for p, point_cuts in by_point.items():
        change, square, firsts = 0, 0, []
        for sign, room, side in (
            (1, m.change[p].ub, m.rises[p]),
            (-1, -m.change[p].lb, 1 - m.rises[p]),
        ):
            ahead = sorted((cut for cut in point_cuts if (cut >= 0) == (sign > 0)), key=abs)
            reached, previous = 0.0, side  # Only one side may be active.
            for cut in [*ahead, None]:
                width = max((room if cut is None else abs(cut)) - reached, 0.0)
                step = m.increment.add()
                change, square = change + sign * step, square + 2 * reached * step
                kept = 0.0 if cut is None else min(clearance, width / 3)
                if reached and clearance:
                    m.in_order.add(step >= min(clearance, width / 3) * previous)
                if cut is None:
                    m.in_order.add(step <= width * previous)
                    break
                crossed[p, cut] = here = m.crossed.add()
                m.in_order.add(step <= (width - kept) * previous + kept * here)  # (11)
                m.in_order.add(step >= width * here)  # (12)
                if width < 1e-3:  # Otherwise the two rows above imply it.
                    m.in_order.add(here <= previous)
                firsts += [here] if previous is side else []
                square, reached, previous = square + width**2 * here, abs(cut), here
        m.increments_add_up.add(m.change[p] == change)
        m.square_at_thresholds.add(m.square[p] >= square)
        if not m.changed[p // length].fixed:
            m.in_order.add(pyo.quicksum(firsts) <= m.changed[p // length])
    return crossed


def _add_trees(
    m: Any, forest: Forest, cuts: Floats, crossed: dict[tuple[int, float], Any], tie_gap: float
) -> None:
    leaves = np.flatnonzero(forest.feature == LEAF).tolist()
    m.leaf = pyo.Var(leaves, bounds=(0, 1))  # (20)
    m.one_leaf, m.follows_split = pyo.ConstraintList(), pyo.ConstraintList()
    below: dict[int, list[Any]] = {leaf: [m.leaf[leaf]] for leaf in leaves}
    stops = [*forest.roots[1:].tolist(), len(forest.feature)]
    for root, stop in zip(forest.roots.tolist(), stops):
        sides: dict[tuple[int, float, bool], list[Any]] = defaultdict(list)
        for node in range(stop - 1, root - 1, -1):
            if forest.feature[node] != LEAF:
                near, far = forest.children[node, :: 1 if cuts[node] >= 0 else -1].tolist()
                below[node] = below[near] + below[far]
                # A tree's splits on one threshold exclude each other, so they share a row.
                sides[forest.feature[node], cuts[node], True] += below[far]
                sides[forest.feature[node], cuts[node], False] += below[near]
        for (point, cut, is_far), members in sides.items():
            flag = crossed[point, cut]
            m.follows_split.add(pyo.quicksum(members) <= (flag if is_far else 1 - flag))
        m.one_leaf.add(pyo.quicksum(below[root]) == 1)  # (13)
    for values, bias in zip(forest.value[leaves].T, forest.bias):
        size = np.abs(values).max(initial=0) or abs(bias) or 1.0
        lead = _dot(values / size, m.leaf.values()) + 0 * m.alpha[0, 0]
        m.target_wins.add(lead + bias / size >= tie_gap)


def _dot(coefficients: Floats, variables: Any) -> Any:
    return pyo.quicksum(c * variable for c, variable in zip(coefficients.tolist(), variables) if c)
