import numpy as np
import pandas as pd
import pytest
from made_up import assert_flips, assert_same, built_in, bumps, every_explainer, flat, forest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tscf import Constraints, Glacier, NoCounterfactualWarning, PrototypeMIQP

X, y = bumps(channels=3)
X = X + 1234.56789012
MODELS = [forest(X, y), make_pipeline(StandardScaler(), LogisticRegression()).fit(flat(X), y)]
both_models = pytest.mark.parametrize("model", MODELS, ids=["forest", "linear"])


@every_explainer
@both_models
def test_frozen_points_come_back_bit_for_bit(Explainer, model):
    editable = np.arange(12) != 5
    constraints = Constraints(frozen_channels=[1], window=(2, 11), editable=editable)
    result = Explainer(model, X, constraints=constraints).explain(X[0])
    assert_flips(model, result)
    frozen = np.zeros((3, 12), dtype=bool)
    frozen[1] = frozen[:, [0, 1, 5, 11]] = True
    assert result.counterfactual[frozen].tobytes() == X[0][frozen].tobytes()


def test_frozen_points_survive_an_autoencoder():
    explainer = Glacier(MODELS[1], X, autoencoder=PCA(8).fit(flat(X)))
    result = explainer.explain(X[0], constraints=Constraints(frozen_channels=0, window=(2, None)))
    assert result.valid and not result.change[0].any() and not result.change[:, :2].any()


@every_explainer
@both_models
def test_direction_and_max_change_hold_exactly(Explainer, model):
    x = X[0]
    direction = np.sign(X[1] - x)
    reach = 0.8 * np.abs(X[1] - x).max(axis=1)
    result = Explainer(model, X).explain(
        x, constraints=Constraints(direction=direction, max_change=reach)
    )
    assert_flips(model, result)
    assert (result.change * direction >= 0).all()
    assert (np.abs(result.counterfactual - x) <= reach[:, None]).all()


@every_explainer
def test_no_mask_an_empty_list_and_all_editable_agree(Explainer):
    explainer = Explainer(MODELS[0], X, constraints=Constraints(max_change=0))
    expected = Explainer(MODELS[0], X).explain(X[0])
    for same in (
        Constraints(),
        Constraints(frozen_channels=[], editable=[]),
        Constraints(editable=np.ones((3, 12), dtype=bool), window=(0, 12), direction=0),
    ):
        assert_same(explainer.explain(X[0], constraints=same), expected)
    for nothing in (None, Constraints(editable=False), Constraints(frozen_channels=[0, 1, -1])):
        with pytest.warns(NoCounterfactualWarning, match="no point"):
            assert explainer.explain(X[0], constraints=nothing).status == "infeasible"


def needs_one_point_four():
    X = np.random.default_rng(0).uniform(0, 2, (80, 4))
    model = LogisticRegression().fit(X, X[:, 0] > 1.4)
    model.coef_, model.intercept_ = np.array([[1.0, 0, 0, 0]]), np.array([-1.4])
    return model, X


@every_explainer
def test_a_flip_outside_the_bounds_is_not_valid(Explainer):
    model, X = needs_one_point_four()
    with pytest.warns(NoCounterfactualWarning):
        result = Explainer(model, X).explain([0.5] * 4, constraints=Constraints(lower=0, upper=1))
    assert not result.valid and not result.label
    assert 0 <= result.counterfactual.min() <= result.counterfactual.max() <= 1
    assert result.status == ("infeasible" if Explainer is PrototypeMIQP else "not_found")


@built_in
def test_a_point_outside_its_bounds_never_moves_further_out(Explainer):
    model, X = needs_one_point_four()
    x = np.array([0.5, 0.1, 1.9, 1.0])
    result = Explainer(model, X).explain(x, constraints=Constraints(lower=0.3, upper=1.6))
    assert result.valid and result.counterfactual[1] >= 0.1 and result.counterfactual[2] <= 1.9


def test_values_stay_in_the_datas_range_unless_a_bound_lifts_it():
    model, X = needs_one_point_four()
    explainer = Glacier(model, X / 2)
    with pytest.warns(NoCounterfactualWarning, match="range"):
        assert explainer.explain(X[1] / 2).counterfactual.max() <= 1
    assert explainer.explain(X[1] / 2, constraints=Constraints(upper=np.inf)).valid


@built_in
def test_non_negative_data_stays_non_negative(Explainer):
    X, y = bumps()
    X = X.clip(0)
    explainer = Explainer(LogisticRegression().fit(X, y), X)
    assert min(result.counterfactual.min() for result in explainer.explain_batch(X[:10])) == 0


@built_in
def test_each_channel_moves_on_its_own_scale(Explainer):
    X, y = bumps(channels=2)
    scales = np.array([[1e-3], [1e4]])
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(flat(X * scales), y)
    result = Explainer(model, X * scales).explain(X[0] * scales)
    assert_flips(model, result)
    moved = np.abs(result.change / scales).max(axis=1)
    assert moved[0] > 0.05 and moved.max() < 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": 1, "upper": 0}, "lower must not exceed upper"),
        ({"lower": [0, 0, 2], "upper": np.ones(12)}, "lower must not exceed upper"),
        ({"lower": np.nan}, "lower must hold"),
        ({"upper": "high"}, "upper must hold"),
        ({"lower": [0, 0]}, "lower has shape"),
        ({"window": (5, 5)}, "window must be"),
        ({"window": (-1, 5)}, "window must be"),
        ({"window": (0.5, 3)}, "window must be"),
        ({"window": (3, 13)}, "length, 12"),
        ({"direction": 2}, "direction must hold"),
        ({"max_change": -1}, "max_change must hold"),
        ({"editable": [2, 3, 4]}, "editable must hold"),
        ({"frozen_channels": [3]}, "frozen_channels must hold"),
        ({"frozen_channels": "speed"}, "frozen_channels must hold"),
        ({"frozen_channels": [True, False, True]}, "frozen_channels must hold"),
    ],
)
def test_malformed_constraints_raise(options, message):
    with pytest.raises(ValueError, match=message):
        Glacier(MODELS[0], X).explain(X[0], constraints=Constraints(**options))


def test_a_vector_that_fits_both_channels_and_time_is_ambiguous():
    X, y = bumps(channels=4, length=4)
    with pytest.raises(ValueError, match=r"\(4, 1\) for channels"):
        Glacier(forest(X, y), X).explain(X[0], constraints=Constraints(max_change=[1, 2, 3, 4]))


@built_in
def test_pandas_constraints_and_integer_names_are_matched_by_label(Explainer):
    turned = (X - X.mean()).transpose(0, 2, 1)
    tables = [pd.DataFrame(series, columns=[1, 2, 3]) for series in turned]
    explainer = Explainer(LogisticRegression().fit(flat(turned), y), tables, channels_last=True)
    x = tables[0][[2, 3, 1]]
    for constraints in (
        Constraints(editable=pd.DataFrame(True, x.index, x.columns) & (x.columns != 2)),
        Constraints(max_change=pd.Series({2: 0, 3: 9, 1: 9})),
        Constraints(frozen_channels=[2]),
    ):
        moved = explainer.explain(x, constraints=constraints).change.any(axis=1)
        assert moved[0] and not moved[1]


def test_a_constraint_that_names_only_some_channels_is_an_error():
    explainer = Glacier(MODELS[0], X, channel_names=["a", "b", "c"])
    with pytest.raises(ValueError, match="lacks"):
        explainer.explain(X[0], constraints=Constraints(max_change=pd.Series({"a": 1})))


def test_glacier_climbs_a_forest_where_no_reference_series_is_allowed():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 30))
    model = forest(X, X[:, ::3].sum(axis=1) - X[:, 1::3].sum(axis=1) > 0, 30, None)
    reference = X[model.predict_proba(X)[:, 1] < 0.2]
    for result in Glacier(model, reference).explain_batch(
        reference[:5], constraints=Constraints(direction=1)
    ):
        assert_flips(model, result)
