"""Slow and obvious twins of the fast code. They share nothing with it."""

import itertools

import numpy as np


def class_scores(model, rows):
    """Return a library model's own (n, classes) scores."""
    name = type(model[-1] if hasattr(model, "steps") else model).__name__
    if name == "XGBClassifier":
        scores = model.predict(rows, output_margin=True)
    elif name == "LGBMClassifier":
        scores = model.predict(rows, raw_score=True)
    elif name == "BaggingClassifier" or not hasattr(model, "decision_function"):
        scores = model.predict_proba(rows)
    else:
        scores = model.decision_function(rows)
    return scores if scores.ndim == 2 else np.column_stack([np.zeros(len(rows)), scores])


def margin(model, rows, target):
    scores, column = class_scores(model, rows), list(model.classes_).index(target)
    return scores[:, column] - np.delete(scores, column, axis=1).max(axis=1)


def cheapest_accepted(model, x, candidates, target, lambda_0=0.0, lambda_2=1.0):
    """Return the least cost among (n, C, T) candidates that `predict` puts in `target`."""
    if not len(candidates):
        return np.inf
    change = candidates - x
    costs = lambda_0 * change.any(axis=2).sum(axis=1) + lambda_2 * (change**2).sum(axis=(1, 2))
    return costs[model.predict(candidates.reshape(len(candidates), -1)) == target].min(
        initial=np.inf
    )


def rays(x, prototypes, count=201):
    """Return evenly spaced mixes on the line to each prototype."""
    weights = np.linspace(0, 1, count).reshape(-1, *[1] * prototypes.ndim)
    return (x + weights * (prototypes - x)).reshape(-1, *np.atleast_2d(x).shape)


def every_cell(forest, x, prototypes):
    """Return one prototype's mixes just past each combination of a forest's thresholds."""
    splits = [
        (*divmod(feature, x.shape[1]), threshold)
        for member in forest.estimators_
        for feature, threshold in zip(member.tree_.feature, member.tree_.threshold)
        if feature >= 0
    ]
    mixes = []
    for step in prototypes - x:
        choices = [{0.0} for _ in x]
        for channel, time, threshold in splits:
            weight = (threshold - x[channel, time]) / step[channel, time]
            if 0 <= weight < 1:
                choices[channel].add(min(weight + 2e-6, 1.0))
        mixes.append(x + np.array(list(itertools.product(*choices)))[:, :, None] * step)
    return np.concatenate(mixes)


def random_mixes(x, steps, max_prototypes, count, rng):
    """Return mixes of at most `max_prototypes` of the (B, C, T) steps, dense near x."""
    size = min(max_prototypes or len(steps), len(steps))
    members = rng.integers(len(steps), size=(count, size))
    weights = rng.dirichlet(np.full(size, 0.6), (count, len(x)))
    totals = np.clip(rng.uniform(-0.25 * (len(x) > 1), 1.05, (count, len(x), 1)), 0, 1)
    weights *= totals * rng.choice([1, 1, 0.3], (count, 1, 1))
    return x + np.einsum("njb,nbjt->njt", weights, steps[members])


def dtw(a, b, window=None):
    a, b = np.atleast_2d(a, b)
    table = np.full((a.shape[1] + 1, b.shape[1] + 1), np.inf)
    table[0, 0] = 0
    for i, j in itertools.product(range(a.shape[1]), range(b.shape[1])):
        if window is None or abs(i - j) <= window:
            before = min(table[i, j], table[i, j + 1], table[i + 1, j])
            table[i + 1, j + 1] = before + ((a[:, i] - b[:, j]) ** 2).sum()
    return table[-1, -1]
