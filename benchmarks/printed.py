"""Equations 10 to 24 of the paper as printed, for a scikit-learn forest: the baseline to beat.

The one departure is in (14), where a leaf gives its class shares and not one vote, because that is
what the forest's `predict` adds up. Nothing here is shared with tscf.
"""

import numpy as np
import pyomo.environ as pyo

EPSILON = 1e-6


def leaf_paths(tree, node=0, path=()):
    """Yield each leaf with its (feature, threshold, goes left) conditions."""
    if tree.children_left[node] < 0:
        yield node, path
        return
    split = tree.feature[node], tree.threshold[node]
    yield from leaf_paths(tree, tree.children_left[node], (*path, (*split, True)))
    yield from leaf_paths(tree, tree.children_right[node], (*path, (*split, False)))


def printed_model(forest, x, prototypes, target, max_prototypes, lambda_0, lambda_2, margin=1e-4):
    """`x` is (C, T), `prototypes` (B, C, T), and `target` a column of `predict_proba`."""
    n_channels, length = x.shape
    series = np.concatenate([x[None], prototypes])
    low, high = series.min(axis=0).ravel(), series.max(axis=0).ravel()
    trees = [member.tree_ for member in forest.estimators_]
    paths = {(t, leaf): path for t, tree in enumerate(trees) for leaf, path in leaf_paths(tree)}
    everyone, channels, points = range(len(series)), range(n_channels), range(x.size)

    m = pyo.ConcreteModel()
    m.x = pyo.Var(points)
    m.u = pyo.Var(everyone[1:], domain=pyo.Binary)  # (19)
    m.z = pyo.Var(list(paths), domain=pyo.Binary)  # (20)
    m.alpha = pyo.Var(everyone, channels, domain=pyo.NonNegativeReals)  # (21)
    m.xi = pyo.Var(channels, domain=pyo.Binary)  # (24)
    m.rows = pyo.ConstraintList()
    for key, path in paths.items():
        for p, cut, left in path:
            if left:  # (11)
                big = max(high[p] - cut, 0) + EPSILON
                m.rows.add(m.x[p] - big * (1 - m.z[key]) + EPSILON <= cut)
            else:  # (12)
                big = max(cut - low[p], 0) + EPSILON
                m.rows.add(m.x[p] + big * (1 - m.z[key]) - EPSILON >= cut)
    for t in range(len(trees)):  # (13)
        m.rows.add(sum(m.z[t, :]) == 1)

    def score(k):
        return sum(trees[t].value[leaf, 0, k] * m.z[t, leaf] for t, leaf in paths)

    for k in range(len(forest.classes_)):  # (14); `predict` gives a tie to the first class
        if k != target:
            m.rows.add(score(target) >= score(k) + margin * (k < target))
    for p in points:  # (15)
        j, time = divmod(p, length)
        m.rows.add(m.x[p] == sum(series[b, j, time] * m.alpha[b, j] for b in everyone))
    for j in channels:
        m.rows.add(sum(m.alpha[:, j]) == 1)  # (16)
        for b in m.u:  # (17)
            m.rows.add(m.alpha[b, j] <= m.u[b])
        m.rows.add(1 - m.alpha[0, j] <= m.xi[j])  # (23)
        m.rows.add(1 - m.alpha[0, j] >= -m.xi[j])
    m.rows.add(sum(m.u.values()) <= max_prototypes)  # (18)
    distance = sum((m.x[p] - x.flat[p]) ** 2 for p in points)
    m.cost = pyo.Objective(expr=lambda_0 * sum(m.xi.values()) + lambda_2 * distance)  # (10)
    return m


def solve_with_scip(model, seconds):
    """Solve in place. Return the objective (infinite if there is none) and whether it is proved."""
    options = {"nlp/disable": True, "display/verblevel": 0, "limits/gap": 1e-4}
    results = pyo.SolverFactory("scip_direct").solve(
        model, timelimit=seconds, options=options, load_solutions=False
    )
    proved = str(results.solver.termination_condition) in ("optimal", "infeasible")
    if not len(results.solution):
        return np.inf, proved
    model.solutions.load_from(results)
    return pyo.value(model.cost), proved
