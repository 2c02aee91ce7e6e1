"""Climb a model whose trees are compiled, by moving single points just past their thresholds.

Each split on a tree's present path could go the other way, to another leaf. Summed over the splits
that a point crosses, that gives the gain of moving it. Each step makes the moves that gain most for
their squared length, until a share of the gap is closed. Probes cannot find these few points among
thousands. The idea is feature tweaking: Tolomei, Silvestri, Haines and Lalmas, KDD 2017.
"""

import numpy as np

from tscf.data.arrays import Floats, Ints
from tscf.explainers.glacier.objective import Objective, Subspace
from tscf.models.compiled.nodes import LEAF, Forest

# The most steps, and the share of the gap that one closes. Smaller steps see how moves interact,
# and take longer.
MAX_STEPS, SHARE_OF_GAP = 16, 0.4
# How far past a threshold a point goes, in spreads: enough for rounding, and no more.
CLEARANCE = 1e-4


def has_trees(objective: Objective) -> bool:
    """Tell whether the search moves points, for one model whose trees are compiled."""
    first, *others = objective.query.output_target.parts
    compiled, is_plain = first.evaluator.compiled, not isinstance(objective.space, Subspace)
    return is_plain and not others and compiled is not None and compiled.coefficients is None


def split_gains(objective: Objective, series: Floats) -> tuple[Ints, Floats, Floats]:
    """Return each split's point, the move that just crosses it, and what robustness gains."""
    space, part = objective.space, objective.query.output_target.parts[0]
    assert part.evaluator.compiled is not None
    points, thresholds, gains = other_leaves(part.evaluator.compiled.forest, series.ravel())
    scores = part.evaluator.compiled.scores(series[None])
    gains = (part.margin_of(scores + gains) - part.margin_of(scores)) / part.unit
    channels, values = points // space.grid[1], series.ravel()[points]
    scale, step = space.scale[channels, 0], space.query.constraints.step[channels, 0]
    ways = np.where(values > thresholds, -1, 1)
    return points, (thresholds - values + ways * step / 2) / scale + ways * CLEARANCE, gains


def cross_splits(objective: Objective, largest_move: float) -> None:
    """Step from x until a position is feasible. No point moves more than `largest_move`."""
    space = objective.space
    position, robustness = np.zeros(len(space.lower)), objective.at_x
    for _ in range(MAX_STEPS):
        (position,), (series,) = space.allowed(position[None])
        points, moves, gains = split_gains(objective, series)
        ends = position[points] + moves
        fits = (ends >= space.lower[points]) & (ends <= space.upper[points])
        fits &= np.abs(ends) <= largest_move
        points, ends, gains = _best_moves(
            points[fits], ends[fits], gains[fits], position, space.penalty
        )
        if not len(points):
            return
        gap = objective.required - robustness
        counts = np.searchsorted(np.cumsum(gains), gap * np.array([SHARE_OF_GAP, 1.0, 1.3])) + 1
        moved = np.tile(position, (len(counts), 1))
        for row, count in zip(moved, counts):
            row[points[:count]] = ends[:count]
        position, robustness = moved[0], objective.offer(moved)[0]
        if robustness >= objective.required:
            return


def split_importance(objective: Objective) -> Floats:
    """Return what each point of x could gain within its bounds, by the splits that it meets."""
    space = objective.space
    points, moves, gains = split_gains(objective, space.query.x)
    fits = (moves >= space.lower[points]) & (moves <= space.upper[points])
    sides = np.bincount(2 * points + (moves > 0), gains * fits, 2 * len(space.lower))
    return sides.reshape(*space.grid, 2).max(axis=2).clip(0)


def other_leaves(forest: Forest, series: Floats) -> tuple[Ints, Floats, Floats]:
    """Return the point, threshold and scores to gain, for each split that a series meets."""
    _, feature, threshold, children, value, _ = forest

    def walk(nodes: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the leaves below `nodes`, the splits passed, and which walk passed each."""
        nodes, passed = nodes.copy(), [np.zeros((2, 0), int)]
        while len(rows := np.flatnonzero(feature[nodes] != LEAF)):
            at = nodes[rows]
            passed.append(np.array([at, rows]))
            nodes[rows] = children[at, 1 * (series[feature[at]] > threshold[at])]
        splits, walks = np.concatenate(passed, axis=1)
        return nodes, splits, walks

    leaves, splits, trees = walk(forest.roots)
    others = walk(children[splits, 1 * (series[feature[splits]] <= threshold[splits])])[0]
    return feature[splits], threshold[splits], value[others] - value[leaves[trees]]


def _best_moves(
    points: Ints, ends: Floats, gains: Floats, position: Floats, weights: Floats
) -> tuple[Ints, Floats, Floats]:
    """Return each point's best move and its gain, best first."""
    moves = ends - position[points]
    sides = 2 * points + (moves > 0)
    order = np.lexsort((np.abs(moves), sides))
    points, ends, gains, sides = points[order], ends[order], gains[order], sides[order]
    # A move also crosses the nearer thresholds on its side.
    totals = np.cumsum(gains)
    totals -= (totals - gains)[np.searchsorted(sides, sides)]
    costs = np.maximum(ends**2 - position[points] ** 2, 1e-12) * (1 + weights[points]) ** 2
    order = np.argsort(-totals / costs, kind="stable")[: np.count_nonzero(totals > 1e-12)]
    order = order[np.sort(np.unique(points[order], return_index=True)[1])]
    return points[order], ends[order], totals[order]
