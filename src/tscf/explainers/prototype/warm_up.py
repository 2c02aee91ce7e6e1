"""Compile or load the kernels that an explainer needs, so that doing so eats no time limit."""

import functools

import numpy as np

from tscf.dtw import dtw_distance, dtw_path
from tscf.explainers.prototype.boxes import cell_of, restrict
from tscf.explainers.prototype.exact.bounds import relaxed_bound
from tscf.explainers.prototype.exact.channels import ChannelSearch
from tscf.explainers.prototype.exact.pairs import search_pairs
from tscf.explainers.prototype.exact.rays import cheapest_rays
from tscf.explainers.prototype.exact.sectors import search_sectors
from tscf.explainers.prototype.heuristic.greedy import descend
from tscf.explainers.prototype.margins import no_margins
from tscf.explainers.prototype.problem import Problem, no_mix
from tscf.explainers.prototype.search import anneal, search_one
from tscf.models.compiled.forest import LEAF, Forest
from tscf.utils.deadline import Deadline


@functools.cache
def warm_up(
    has_trees: bool,
    is_linear: bool,
    n_channels: int,
    max_prototypes: int,
    is_warped: bool,
    is_hurried: bool,
) -> None:
    """Run each search that such a problem can reach, on a toy one.

    Unless the time limit `is_hurried`, kernels that many calls never need wait for one that does.
    """
    ones, forever = np.ones(2 * n_channels), Deadline(np.inf)
    splits = np.array([0, LEAF, LEAF]), np.array([0.5, 0, 0]), np.array([[1, 2]] * 3)
    stump = Forest(np.array([0]), *splits, np.array([[0.0], [0], [2]]), -ones[:1])
    prototypes = np.tile([[1.0, 1.0], [1.0, -1.0], [1.0, 0.5]], (4, n_channels))
    forest = stump if has_trees else no_margins(0).forest
    margins = forest, np.eye(int(is_linear), len(ones)), np.full(int(is_linear), 0.1)
    box = 0 * ones, prototypes, -ones, ones, ones, 0 * ones
    problem = Problem(*box, *margins, 0.0, 0.0, n_channels, max_prototypes, n_channels)
    best = search_one(problem, no_mix(n_channels), forever).best
    restrict(stump, -ones, ones)
    if is_hurried:
        cell_of(stump, ones)
    problem.is_feasible(ones)
    if n_channels > 1 and has_trees and is_hurried:
        descend(ChannelSearch(problem, np.zeros((1, n_channels), int), best), forever)
    if n_channels > 1 and has_trees and is_linear:
        cheapest_rays(problem, np.arange(1), np.inf, 1.0)
    if max_prototypes > 2 - is_hurried or (n_channels > 1 and has_trees and is_linear):
        anneal(problem, best, 0, forever)
    if max_prototypes > 1:
        if n_channels == 1:
            search_pairs(problem, best, 1e-3, np.inf, forever)
        if has_trees:
            relaxed_bound(problem, best.cost)
        if has_trees and n_channels > 1 and max_prototypes == 2:
            search_sectors(problem, 1.0, 0.1, 1, forever)
    for function in (dtw_path, dtw_distance) * is_warped:
        function(ones[None], ones[None])
