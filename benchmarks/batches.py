"""What `explain_batch` gains by joining model calls, against `explain` on one series at a time."""

import os
import time
import warnings

import numpy as np
from common import arguments, flat, load, show, timed
from recording_models import fitted

from tscf import Glacier, Splice

MODELS = ("20 ms a call", "torch CNN", "Keras CNN", "MiniRocket")
N_SERIES = 64


def slow_network(X, y, calls):
    from sklearn.neural_network import MLPClassifier

    network = MLPClassifier((64,), max_iter=500, random_state=0).fit(flat(X), y)

    def predict(batch):
        calls.append(len(batch))
        time.sleep(0.02)
        return network.predict_proba(flat(batch))

    return predict


def keras_network(X, y, calls):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    network = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Conv1D(8, 7, strides=2, activation="relu", data_format="channels_first"),
            layers.Flatten(),
            layers.Dense(y.max() + 1, activation="softmax"),
        ]
    )
    network.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    network.fit(X, y, epochs=30, verbose=0)
    predict = network.predict_on_batch
    network.predict_on_batch = lambda batch: (calls.append(len(batch)), predict(batch))[1]
    return network


def counted(kind, X, y, calls):
    """Return a fitted model that appends the size of each of its calls to `calls`."""
    if kind == "20 ms a call":
        return slow_network(X, y, calls)
    if kind == "Keras CNN":
        return keras_network(X, y, calls)
    model = fitted(kind.removeprefix("torch "), X, y, 0, "")
    if kind == "torch CNN":
        model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
        return model

    class Counted(type(model)):
        def _predict(self, X):
            calls.append(len(X))
            return super()._predict(X)

    model.__class__ = Counted
    return model


def compare(explainer, series, calls):
    explainer.explain(series[0])  # Compiles.
    calls.clear()
    alone, before = timed(lambda: [explainer.explain(x) for x in series])
    n_before = len(calls)
    calls.clear()
    together, after = timed(lambda: explainer.explain_batch(series))
    pairs = list(zip(alone, together))
    sizes = [[np.linalg.norm(result.change) for result in pair] for pair in pairs]
    return {
        "calls alone": n_before / len(series),
        "calls in a batch": len(calls) / len(series),
        "s alone": before,
        "s in a batch": after,
        "times faster": before / after,
        "same": sum(np.allclose(a.change, b.change, atol=1e-4) for a, b in pairs),
        "valid": sum(result.valid for result in together),
        "L2 ratio": np.divide(*np.sum(sizes, axis=0)[::-1]),
    }


if __name__ == "__main__":
    parser = arguments(__doc__, MODELS)
    parser.add_argument("--sets", nargs="+", default=["ECG200", "RacketSports"])
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in options.sets:
        X, labels, series, _ = load(name, options.data_dir)
        y = np.unique(labels, return_inverse=True)[1]
        for kind in options.only:
            calls = []
            model = counted(kind, X, y, calls)
            for Explainer in (Splice, Glacier):
                explainer = Explainer(model, (X, y), time_limit=None)
                figures = compare(explainer, series[:N_SERIES], calls)
                rows.append({"set": name, "model": kind, "explainer": Explainer.__name__} | figures)
    show(f"A batch of {N_SERIES}; calls are for each series", rows)
