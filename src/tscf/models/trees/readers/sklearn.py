"""Readers for scikit-learn's tree ensembles and linear models."""

from typing import Any

import numpy as np

from tscf.data.arrays import Floats
from tscf.models.trees.readers.parsed import ParsedModel, Tree, one_class_values, unsupported


def read_forest(model: Any) -> ParsedModel:
    """Read a decision tree, random forest or extra trees: the mean of the leaves' shares."""
    members = getattr(model, "estimators_", [model])
    trees = [_tree(member, member.tree_.value[:, 0] / len(members)) for member in members]
    return ParsedModel(model.predict_proba, trees, casts_to_float32=True, is_probability=True)


def read_bagging(model: Any) -> ParsedModel:
    """Read bagged trees, each of which saw only some of the features and classes."""
    trees = []
    for member, features in zip(_tree_members(model), model.estimators_features_):
        value = np.zeros((member.tree_.node_count, len(model.classes_)))
        value[:, member.classes_.astype(int)] = member.tree_.value[:, 0] / len(model.estimators_)
        trees.append(_tree(member, value)._replace(feature=features[member.tree_.feature.clip(0)]))
    return ParsedModel(model.predict_proba, trees, casts_to_float32=True, is_probability=True)


def read_adaboost(model: Any) -> ParsedModel:
    """Read AdaBoost: each leaf's winner gets the tree's weight, at the other classes' expense."""
    n_classes, trees = len(model.classes_), []
    shares = model.estimator_weights_ / model.estimator_weights_.sum()
    for member, share in zip(_tree_members(model), shares):
        winners = member.tree_.value[:, 0].argmax(axis=1)[:, None] == np.arange(n_classes)
        trees.append(_tree(member, np.where(winners, share, -share / (n_classes - 1))))
    return ParsedModel(model.decision_function, trees, casts_to_float32=True)


def read_gradient_boosting(model: Any) -> ParsedModel:
    """Read GradientBoostingClassifier."""
    if model.init not in (None, "zero"):
        raise unsupported(model, "it has a custom init estimator")
    trees = [
        _tree(member, one_class_values(model.learning_rate * member.tree_.value, group, len(stage)))
        for stage in model.estimators_
        for group, member in enumerate(stage)
    ]
    return ParsedModel(model.decision_function, trees, casts_to_float32=True)


def read_hist_gradient_boosting(model: Any) -> ParsedModel:
    """Read HistGradientBoostingClassifier, whose trees have no public form."""
    if model.is_categorical_ is not None and model.is_categorical_.any():
        raise unsupported(model, "it has categorical splits")
    trees = []
    for stage in model._predictors:
        for group, predictor in enumerate(stage):
            nodes = predictor.nodes
            left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
            value = one_class_values(nodes["value"], group, len(stage))
            trees.append(
                Tree(nodes["feature_idx"], nodes["num_threshold"], left, nodes["right"], value)
            )
    return ParsedModel(model.decision_function, trees)


def read_linear(model: Any) -> ParsedModel:
    """Read a model that scores ``X @ coef_.T + intercept_``."""
    coefficients = model.coef_.toarray() if hasattr(model.coef_, "toarray") else model.coef_
    coefficients = np.atleast_2d(coefficients).astype(float)
    if len(coefficients) == 1:
        coefficients = np.vstack([np.zeros_like(coefficients), coefficients])
    return ParsedModel(model.decision_function, coefficients=coefficients)


def read_svc(model: Any) -> ParsedModel:
    """Read a two-class SVC or NuSVC with a linear kernel."""
    if model.kernel != "linear":
        raise unsupported(model, f"its kernel is {model.kernel!r}, not 'linear'")
    if len(model.classes_) > 2:
        raise unsupported(model, "with several classes it votes pair by pair, unlike LinearSVC")
    return read_linear(model)


def _tree_members(model: Any) -> list[Any]:
    if not all(hasattr(member, "tree_") for member in model.estimators_):
        raise unsupported(
            model, f"its members are {type(model.estimators_[0]).__name__}, not trees"
        )
    return model.estimators_


def _tree(member: Any, value: Floats) -> Tree:
    tree = member.tree_
    return Tree(tree.feature, tree.threshold, tree.children_left, tree.children_right, value)
