"""PrototypeMIQP's proofs under ranges, further models, steps, gaps and a limit on channels."""

import itertools
import warnings

import naive
import numpy as np
import pytest
from made_up import assert_flips, bumps, flat, forest
from printed import solve_with_scip
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from tscf import Constraints, NoCounterfactualWarning, PrototypeMIQP
from tscf.contract.constraint_kinds import nearest_multiples
from tscf.explainers.prototype.grid import Grid


def channel_grid(x, prototypes, count):
    """Return each prototype's mixes, with one of `count` weights for each channel."""
    weights = np.array(list(itertools.product(np.linspace(0, 1, count), repeat=len(x))))
    return (x + weights[:, None, :, None] * (prototypes - x)).reshape(-1, *x.shape)


def assert_three_agree(explainer, x, mixes, accepted, slack=0.7, **question):
    """The search is proved, the Pyomo model matches it, and a grid of mixes is a little worse."""
    result = explainer.explain(x, **question)
    brute = np.nansum((mixes - x) ** 2, axis=(1, 2))[accepted].min()
    assert result.status == "optimal" and result.lower_bound <= brute
    assert result.objective > slack * brute
    optimum = solve_with_scip(explainer.to_pyomo(x, **question), 60)[0]
    assert result.objective == pytest.approx(optimum, rel=2e-3)
    return result


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("channels", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", [RandomForestRegressor(4, max_depth=3, random_state=0), Ridge()])
def test_a_range_is_proved_for_one_output_or_several(model, channels, n_outputs):
    X = bumps(24, channels, 5)[0]
    model.fit(flat(X), np.squeeze(X[:, 0, 2:][:, ::-1][:, :n_outputs].cumsum(axis=1)))
    values = flat(model.predict(flat(X)))
    x, low, high = X[values[:, 0].argmin()], *np.quantile(values, [0.5, 0.9], axis=0)

    def is_inside(rows):
        outputs = flat(model.predict(flat(rows)))
        return ((outputs >= low) & (outputs <= high)).all(axis=1)

    mixes = channel_grid(x, X[is_inside(X)], 41)
    result = assert_three_agree(
        PrototypeMIQP(model, X), x, mixes, is_inside(mixes), output_range=(low, high)
    )
    assert is_inside(result.counterfactual[None])


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("linear", [False, True])
def test_further_models_that_can_be_read_keep_the_proof(channels, linear):
    X, y = bumps(20, channels, 5, noise=0.7)
    model = forest(X, y, 5, 3)
    other = LogisticRegression().fit(flat(X), y) if linear else forest(X, y, 5, 3, seed=1)
    mixes = channel_grid(X[0], X[model.predict(flat(X)) == 1], 41)
    accepted = (model.predict(flat(mixes)) == 1) & (other.predict(flat(mixes)) == 1)
    explainer = PrototypeMIQP(model, X, also_valid_for=[other], time_limit=60)
    result = assert_three_agree(explainer, X[0], mixes, accepted)
    assert_flips(other, result)
    assert result.objective > 1.01 * PrototypeMIQP(model, X).explain(X[0]).objective


def test_a_further_model_that_cannot_be_read_is_obeyed_and_the_claim_is_honest():
    X, y = bumps(40, noise=1.2)
    model, other = forest(X, y, 15, None), KNeighborsClassifier().fit(X, y)
    explainer, statuses = PrototypeMIQP(model, X, also_valid_for=[other]), set()
    for result in explainer.explain_batch(X[model.predict(X) == other.predict(X)][:16]):
        assert_flips(model, result)
        assert_flips(other, result)
        x, target = result.original, result.target
        mixes = naive.rays(x, X[model.predict(X) == target])
        brute = naive.cheapest_accepted(
            model, x, mixes[other.predict(flat(mixes)) == target], target
        )
        assert result.lower_bound <= brute and result.objective < 1.5 * brute
        assert (result.status == "optimal") != ("could not be read" in str(result))
        statuses.add(result.status)
    assert statuses == {"optimal", "found"}
    with pytest.raises(TypeError, match="KNeighborsClassifier"):
        explainer.to_pyomo(X[0])


def test_robustness_is_a_margin_and_more_never_costs_less(italy):
    model, X = italy
    results = [PrototypeMIQP(model, X, robustness=r).explain(X[100]) for r in (0, 0.5, 1)]
    target = results[0].target
    median = np.median(naive.margin(model, X[model.predict(X) == target], target))
    for result, asked in zip(results, (0, 0.5, 1)):
        assert result.status == "optimal"
        assert naive.margin(model, result.counterfactual[None], target) >= asked * median - 1e-12
    assert results[0].objective < results[1].objective < results[2].objective
    same = PrototypeMIQP(model, X, margin=0.5 * median - 1e-7).explain(X[100])
    assert same.objective == pytest.approx(results[1].objective, rel=1e-3)
    with pytest.warns(NoCounterfactualWarning, match="lower robustness"):
        assert PrototypeMIQP(model, X, robustness=2).explain(X[100]).status == "infeasible"


def rounded_mixes(x, prototypes, n_whole):
    """Return every rounding of one prototype's mixes, where no step is longer than six."""
    weights = np.array(list(itertools.product(np.arange(241) / 240, repeat=len(x))))
    for prototype in prototypes:
        mixes = x + weights[:, :, None] * (prototype - x)
        mixes[:, :n_whole] = mixes[:, :n_whole].round()
        yield mixes


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("channels", "n_whole"), [(1, 1), (2, 2), (2, 1)])
@pytest.mark.parametrize("linear", [False, True])
def test_on_whole_numbers_cost_and_proof_are_about_the_answer(linear, channels, n_whole, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(60) % 2
    X = rng.poisson(0.6 + y[:, None, None], (60, channels, 12 // channels)).clip(0, 6) * 1.0
    X[:, n_whole:] += rng.random(X[:, n_whole:].shape)
    model = LogisticRegression().fit(flat(X), y) if linear else forest(X, y, 5, 3)
    data, lambda_0 = X[: 60 if channels == 1 else 10], 0.5 * (seed == 2)
    for result in PrototypeMIQP(model, data, lambda_0=lambda_0).explain_batch(data[:2]):
        x, target = result.original, result.target
        assert_flips(model, result)
        mix = x + result.meta["weights"].T * (data[result.meta["prototypes"][0]] - x)
        np.testing.assert_array_equal(result.counterfactual[:n_whole], mix[:n_whole].round())
        cost = naive.cheapest_accepted(model, x, result.counterfactual[None], target, lambda_0)
        prototypes = data[model.predict(flat(data)) == target]
        brute = min(
            naive.cheapest_accepted(model, x, mixes, target, lambda_0)
            for mixes in rounded_mixes(x, prototypes, n_whole)
        )
        assert result.objective == pytest.approx(cost) and result.lower_bound <= brute
        assert result.status == "optimal" and cost <= 1.001 * brute


@pytest.mark.parametrize("options", [{"max_prototypes": 3}, {"distance": "dtw"}])
def test_where_rounding_cannot_be_searched_exactly_no_proof_is_claimed(options):
    rng = np.random.default_rng(0)
    y = np.arange(80) % 2
    X = rng.poisson(0.4 + 0.6 * y[:, None], (80, 24)) * 1.0
    model = LogisticRegression().fit(X, y)
    single, result = (PrototypeMIQP(model, X, **o).explain(X[0]) for o in ({}, options))
    assert_flips(model, result)
    assert result.status == "found" and result.lower_bound <= single.objective
    if "distance" in options:
        assert result.objective == pytest.approx(naive.dtw(result.counterfactual, X[0]))
    else:
        assert result.objective == (result.change**2).sum() <= single.objective


def test_the_reason_blames_constraints_only_if_some_were_set():
    X, y = bumps()
    explainer = PrototypeMIQP(forest(X, y), X, margin=1.1)
    for constraints in (None, Constraints(max_change=9)):
        with pytest.warns(NoCounterfactualWarning, match="lower margin") as caught:
            explainer.explain(X[0], constraints=constraints)
        assert ("constraints" in str(caught[0].message)) == (constraints is not None)


def test_the_pyomo_model_allows_for_splits_that_a_coarse_step_makes_the_same():
    X = np.arange(8.0)[:, None] / 8 + 0.1
    model = DecisionTreeClassifier(random_state=0).fit(X, [0, 0, 0, 0, 1, 1, 0, 1])
    data, limits = np.array([[-0.9], [2.2]]), Constraints(step=1)
    explainer = PrototypeMIQP(model, data, constraints=limits)
    optimum = solve_with_scip(explainer.to_pyomo(data[0]), 60)[0]
    assert optimum == pytest.approx(1.4**2, rel=1e-3)
    assert explainer.explain(data[0]).counterfactual == 1


def test_a_linear_model_on_a_grid_keeps_its_proof_beside_an_outlier():
    X, y = bumps(30, length=6)
    X = (3 * X).round()
    model = LogisticRegression().fit(X, y)
    outlier = X[1] + 1e12 * (np.arange(6) == model.coef_.argmax())
    plain, result = (PrototypeMIQP(model, data).explain(X[0]) for data in (X, np.r_[X, [outlier]]))
    assert_flips(model, result)
    assert result.status == "optimal" and result.objective <= 1.001 * plain.objective


@pytest.mark.parametrize("most", [None, 1])
@pytest.mark.parametrize(("channels", "n_classes"), [(2, 2), (3, 2), (3, 3)])
def test_a_linear_model_with_only_some_channels_on_a_grid_is_proved(channels, n_classes, most):
    X, y = bumps(30, channels, 6, n_classes, noise=0.8)
    X[:, 1:] = X[:, 1:].round()
    model, limits = LogisticRegression().fit(flat(X), y), Constraints(max_channels=most)
    explainer = PrototypeMIQP(model, X, solver="search", constraints=limits)
    for x in X[:4]:
        with warnings.catch_warnings(action="ignore"):
            result = explainer.explain(x)
        mixes = channel_grid(x, X[model.predict(flat(X)) == result.target], 15)
        mixes = mixes[(mixes != x).any(axis=2).sum(axis=1) <= (most or 9)]
        mixes[:, 1:] = mixes[:, 1:].round()
        accepted = model.predict(flat(mixes))
        brute = ((mixes - x) ** 2).sum(axis=(1, 2))[accepted == result.target].min(initial=np.inf)
        assert result.status in ("optimal", "infeasible") and result.lower_bound <= brute
        assert not (result.counterfactual[1:] % 1).any()


@pytest.mark.parametrize("step", [0.1, 0.25, 0.3, 1.0, 2.5])
@pytest.mark.parametrize("skipped", [np.nan, 0.0])
def test_a_grid_rounds_to_the_nearest_allowed_value(step, skipped):
    rng = np.random.default_rng(0)
    lower, x, upper = np.sort(rng.normal(0, 4 * step, (3, 30)), axis=0)
    values = rng.uniform(lower, upper, (50, 30))
    multiples = nearest_multiples(np.arange(-30, 31) * step, np.array(step))
    rounded = Grid(x, lower, upper, np.full(30, step), np.full(30, skipped)).round(values)
    for point in range(30):
        is_allowed = (lower[point] <= multiples) & (multiples <= upper[point])
        allowed = np.append(multiples[is_allowed & (multiples != skipped)], x[point])
        nearest = allowed[np.abs(values[:, [point]] - allowed).argmin(axis=1)]
        assert (rounded[:, point] == nearest).all()


def test_whole_numbers_step_over_the_pad_value():
    rng = np.random.default_rng(0)
    X = rng.choice([-2.0, -1, 1, 2], (40, 8)) * (np.arange(8) < rng.integers(5, 9, (40, 1)))
    model = forest(X, X[:, :4].sum(axis=1) > 0)
    for result in PrototypeMIQP(model, X, pad_value=0).explain_batch(X[:10]):
        assert result.status == "optimal"
        assert ((result.counterfactual == 0) == (result.original == 0)).all()


@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_the_pyomo_model_solves_at_any_scale(scale):
    X, y = bumps(20, length=6)
    explainer = PrototypeMIQP(forest(X * scale, y, 5, 3), X * scale)
    optimum = solve_with_scip(explainer.to_pyomo(X[0] * scale), 60)[0]
    assert optimum / explainer.explain(X[0] * scale).objective == pytest.approx(1, rel=2e-3)


def test_a_proof_among_few_candidates_says_so():
    X, y = bumps()
    assert "3 nearest" in str(PrototypeMIQP(forest(X, y), X, n_candidates=3).explain(X[0]))


@pytest.mark.parametrize("most", [1, 2])
@pytest.mark.parametrize("linear", [False, True])
def test_max_channels_is_held_and_proved(linear, most):
    X, y = bumps(20, 3, 4, seed=1, noise=0.8)
    model = LogisticRegression().fit(flat(X), y) if linear else forest(X, y, 15, 2)
    free, limits = PrototypeMIQP(model, X), Constraints(max_channels=most)
    x = next(
        x
        for x in X
        if len(free.explain(x).meta["changed_channels"]) == 3
        and free.explain(x, constraints=Constraints(max_channels=2)).valid
    )
    target = free.explain(x).target
    mixes = channel_grid(x, X[model.predict(flat(X)) == target], 17)
    accepted = (model.predict(flat(mixes)) == target) & (
        (mixes != x).any(axis=2).sum(axis=1) <= most
    )
    result = assert_three_agree(free, x, mixes, accepted, 0.6, constraints=limits)
    assert result.change.any(axis=1).sum() <= most
    wider = PrototypeMIQP(model, X, max_prototypes=2, time_limit=60).explain(x, constraints=limits)
    assert wider.status == "optimal" and wider.change.any(axis=1).sum() <= most


def test_gaps_stay_gaps_and_follow_the_models_own_rule():
    X, y = bumps(40, 1, 6)
    X[np.random.default_rng(0).random(X.shape) < 0.2] = np.nan
    model = forest(X, y, 5, 3)
    x = X[np.isnan(X).any(axis=(1, 2)).argmax()]
    target = 1 - model.predict(x)[0]
    prototypes = X[model.predict(flat(X)) == target]
    mixes = channel_grid(x, np.where(np.isnan(prototypes), x, prototypes), 201)
    explainer = PrototypeMIQP(model, X)
    result = assert_three_agree(explainer, x, mixes, model.predict(flat(mixes)) == target)
    assert (np.isnan(result.counterfactual) == np.isnan(x)).all()


@pytest.mark.parametrize(
    "rule",
    [
        {"max_stretches": 1},
        {"max_points": 3},
        {"max_rate": 1},
        {"keep_total": True},
        {"derive": {1: lambda series: series[0]}},
        {"linked_channels": [[0, 1]]},
    ],
    ids=lambda rule: next(iter(rule)),
)
def test_other_limits_are_refused_by_name(rule):
    X, y = bumps(20, 2)
    with pytest.raises(ValueError, match=next(iter(rule))):
        PrototypeMIQP(forest(X, y, 3), X).explain(X[0], constraints=Constraints(**rule))


@pytest.mark.parametrize("limits", [None, Constraints(max_change=0.1)])
@pytest.mark.parametrize("is_further", [False, True])
def test_a_proof_is_withdrawn_if_the_model_no_longer_matches_its_copy_around_x(is_further, limits):
    """The moved boundary still rejects x and accepts the old answer, so only probes can tell."""
    X, y = bumps()
    first, moved = (LogisticRegression().fit(X, y) for _ in range(2))
    explainer = PrototypeMIQP(first, X, also_valid_for=[moved], constraints=limits)
    with warnings.catch_warnings(action="ignore"):
        before = explainer.explain(X[0])
        assert before.status == ("infeasible" if limits else "optimal")
        for model in [moved] if is_further else [first, moved]:
            model.intercept_ -= 0.99 * model.decision_function(X[:1])
        after = explainer.explain(X[0])
    assert after.status in ("found", "not_found") and after.lower_bound == 0
    assert is_further or (after.valid and after.objective < 0.01 * before.objective)


def test_a_constant_channel_on_a_grid_stays_constant_and_is_proved():
    X, y = bumps(30, 2, 6)
    X[:, 1] = (20 + 9 * y + np.arange(30) % 5)[:, None]
    model = forest(X, y)
    result = PrototypeMIQP(model, X, taper=2).explain(X[0])
    assert_flips(model, result)
    assert result.status == "optimal" and result.change[1].any() and not np.ptp(result.change[1])
