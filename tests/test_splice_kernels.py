"""Splice's compiled steps, each against a slow twin that shares no code with it."""

import itertools

import numpy as np
import pytest
from made_up import bumps, forest

from tscf import Constraints, Counterfactual
from tscf.explainers.pieces import blending as module
from tscf.explainers.pieces.blending import PIECE, SIZES, TERMS, blend, describe, gather
from tscf.explainers.pieces.donors import Donors
from tscf.explainers.pieces.moves import Proposer, combine
from tscf.explainers.pieces.surrogate import Fit

pytestmark = pytest.mark.filterwarnings("ignore::tscf.NoCounterfactualWarning")
X, y = bumps(channels=3, length=40, noise=0.05)
NO_LIMIT = np.array([np.inf, np.inf])


def question(x=X[0], **rules):
    class Spy(Counterfactual):
        def search(self, query):
            queries.append(query)
            return query.constraints.clip(query.prototypes[0])

    queries = []
    Spy(forest(X, y), X).explain(x, constraints=Constraints(**rules))
    query = queries[0]
    marks = np.zeros((8, *x.shape), dtype=bool), np.zeros((8, 3), dtype=bool), np.zeros(0, int)
    donors = Donors(query.donors[:8], query.prototypes[:8], None, None, *marks, is_warped=False)
    return query, gather(query, query.x, donors)


def cost(squares, points, count):
    return squares**0.5 * points**module.POINTS_POWER * count**module.PIECES_POWER


def naive_shares(x, donor, start, stop, weight, slope, curvature):
    """Return the share of the way at each step of a piece, for a donor already shifted."""
    way, shares = np.abs(weight * (donor - x))[start:stop], np.full(stop - start, weight)
    steps = np.arange(1, stop - start + 1)
    for is_inside, gap, distance in (
        (start > 0, way[:3].max(), steps),
        (stop < len(x), way[-3:].max(), steps[::-1]),
    ):
        length = max(1, 1.5 * gap / slope, (6 * gap / curvature) ** 0.5) if is_inside else 1
        u = np.minimum(distance / length, 1)
        shares *= 3 * u**2 - 2 * u**3
    return shares


def test_blending_and_its_sums_match_the_formula():
    query, material = question(max_change=0.7)
    rng, x = np.random.default_rng(0), X[0]
    for _ in range(100):
        c, donor, weight = rng.integers(3), rng.integers(8), rng.uniform(0.1, 1)
        start, stop = np.sort(rng.choice(41, 2, replace=False))
        shift, real = rng.integers(-start, 41 - stop), X[query.prototype_rows[donor], c]
        own = [max(np.abs(np.diff(row, n)).mean() for row in (x[c], real)) for n in (1, 2)]
        moved, change = np.roll(real, -shift), np.zeros(x.shape)
        shares = naive_shares(x[c], moved, start, stop, weight, *module.TAPER_LIMITS * own)
        change[c, start:stop] = (shares * (moved - x[c])[start:stop]).clip(-0.7, 0.7)
        piece = np.array([(c, start, stop, donor, shift, weight)], PIECE)
        batch, sums = blend(piece, np.array([[True], [False]]), material)
        np.testing.assert_allclose(batch, [x + change, x], atol=1e-12)
        points, edges = material.points, np.linspace(-1, 1, material.stumps.shape[2]) / 0.9998
        offsets = x + change - points["centre"]
        places = offsets / (np.abs(offsets) + points["width"]) + edges[0] + 1
        evidence = sum(np.interp(places[c, t], edges, material.stumps[c, t]) for t in range(40))
        squares, linear = (points["price"] * change**2).sum(), (points["slope"] * change).sum()
        expected = squares, stop - start, 1, evidence, linear, shares.max()
        np.testing.assert_allclose(sums[0], expected, rtol=1e-6, atol=1e-9)


def test_a_jump_of_x_itself_is_taken_out_at_once():
    shifted = X[0].copy()
    shifted[1, 10:20] += 5
    _, material = question(shifted)
    piece = np.array([(1, 10, 20, 0, 0, 1.0)], PIECE)
    assert material.points["is_jump"].sum() == 2
    material.donors[0] = X[0]
    np.testing.assert_allclose(blend(piece, np.array([[True]]), material)[0][0], X[0], atol=1e-12)


def test_the_surrogate_follows_a_forest_and_learns_which_term_matters():
    query, material = question()
    proposer, fit = Proposer(query, material, np.ones(X[0].shape)), Fit()
    pieces = proposer.propose(np.zeros(0, PIECE), 0.0, 200, 0, (2, 2), Fit())[0]
    batch, sums = blend(pieces, np.eye(200, dtype=bool), material)
    votes = forest(X, y, 200).predict_proba(batch.reshape(200, -1))[:, 1]
    assert np.corrcoef(votes, sums[:, module.STUMPS])[0, 1] > 0.9
    fit.add(sums[:, TERMS], 3 * sums[:, module.LINEAR])
    np.testing.assert_allclose([*fit.weights, fit.explained], [0, 3, 1], atol=1e-9)


def test_climbing_improves_the_guessed_merit_and_keeps_pieces_in_bounds():
    query, material = question(window=(5, 35), max_points=20)
    proposer, weights = Proposer(query, material, np.ones(X[0].shape)), np.array([1.0, 0.0])
    merits = []
    perfect = Fit()
    perfect.add(np.eye(2), weights)
    for given in (Fit(), perfect):
        pieces = proposer.propose(np.zeros(0, PIECE), 0.0, 400, 0, (2, 2), given)[0]
        pieces = pieces[pieces["start"] < pieces["stop"]]
        assert len(pieces) > 350 and (pieces["start"] >= 5).all() and (pieces["stop"] <= 35).all()
        assert (pieces["start"] + pieces["shift"] >= 0).all() and pieces["shift"].any()
        assert (pieces["stop"] + pieces["shift"] <= 40).all()
        sums = describe(pieces, material)
        assert sums[:, module.POINTS].max() <= 20
        merits.append((sums[:, TERMS] @ weights).clip(0) ** 2 / cost(*sums[:, SIZES].T))
    assert np.quantile(merits[1], 0.75) > 1.5 * np.quantile(merits[0], 0.75)


def test_a_donor_moves_in_time_only_where_it_fits_better():
    query, material = question()
    proposer = Proposer(query, material, np.ones(X[0].shape))
    pieces = proposer.propose(np.zeros(0, PIECE), 0.0, 300, 0, (2, 2), Fit())[0]
    for c, start, stop, donor, shift, _ in pieces[pieces["shift"] != 0].tolist():
        reach, real = 2 + min((stop - start) // 4, 6), X[query.prototype_rows[donor], c]
        around = [t for t in range(start - reach, stop + reach) if t in range(40)]
        around = [t for t in around if not start <= t < stop]
        around = np.array([t for t in around if t + shift in range(40)], dtype=int)
        shifted, aligned = (((real[around + by] - X[0, c, around]) ** 2).sum() for by in (shift, 0))
        assert shifted <= aligned + 1e-12


@pytest.mark.parametrize("most", [NO_LIMIT, np.array([45.0, 4.0])])
def test_combinations_are_allowed_and_close_to_the_best_of_all_subsets(most):
    rng, ratios = np.random.default_rng(0), []
    subsets = np.array(list(itertools.product([False, True], repeat=10))[1:])
    for _ in range(40):
        start = np.array([4.0, 10, 1, 0.3])
        changes = rng.uniform([0.5, 4, 1, 0.1], [6, 15, 1, 0.5], (10, 4))
        clashes = np.triu(rng.random((10, 10)) < 0.15)
        clashes = clashes | clashes.T | np.eye(10, dtype=bool)
        taken = combine(start, changes, clashes, 12, 2.0, most)

        def least_cost(sets, start=start, changes=changes, clashes=clashes):
            totals = start + sets @ changes
            fits = np.array([clashes[s][:, s].sum() == s.sum() for s in sets])
            fits &= (totals[:, 1:3] <= most).all(axis=1)
            return fits.all(), cost(*totals[fits & (totals[:, 3] >= 1), :3].T).min()

        is_allowed, found = least_cost(taken)
        assert is_allowed and len(taken) <= 12
        ratios.append(found / least_cost(subsets)[1])
    assert np.median(ratios) == 1 and np.mean(ratios) < 1.05


def test_measured_gains_are_drawn_toward_the_surrogate_only_as_far_as_it_has_been_right():
    terms, fit = np.array([[1.0, 0], [1, 0], [2, 0]]), Fit()
    fit.add(terms[:2], np.array([1.0, 3.0]))  # The best weight is 2, and it explains 8 of 10.
    np.testing.assert_allclose(fit.estimate(terms, np.array([1.0, 3.0]), 0.5), [1.4, 2.6, 4])
