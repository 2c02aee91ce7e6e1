"""Directions worth probing, from the reference data and the model's scores on it."""

import numpy as np

from tscf.data.arrays import Floats, channel_spread
from tscf.explainers.glacier.goal import log_scores
from tscf.models.model import Classifier

MAX_SAMPLE = 200
MAX_COMPONENTS = 64


class Survey:
    """Directions along which a model is likely to respond, worked out once from the data."""

    def __init__(
        self, classifier: Classifier, reference: Floats, scale: Floats, smooth: bool
    ) -> None:
        sample = reference[:: -(-len(reference) // MAX_SAMPLE)]
        raw = (sample - sample.mean(axis=0)).reshape(len(sample), -1)
        unit = np.repeat(scale, reference.shape[2])
        self._components = _principal_components(raw / unit)[0][:MAX_COMPONENTS].copy()
        self._slopes = []
        if smooth:
            logs = log_scores(classifier, classifier.scores(sample), None).clip(-1e6, 1e6)
            spread = np.repeat(channel_spread(sample), reference.shape[2])
            # Linear fits, for a model that standardises channels and one that does not.
            for divisor in (spread, 1.0)[: len(scale)]:
                components, mixes = _principal_components(raw / divisor)
                self._slopes.append(logs.T @ mixes @ components * (unit / divisor))

    def directions(self, target: int, label: int) -> Floats:
        """Return directions for moving from one class number to another, best first."""
        return np.vstack(
            [*(slopes[target] - slopes[label] for slopes in self._slopes), self._components]
        )


def _principal_components(centred: Floats) -> tuple[Floats, Floats]:
    """Return unit components, and the mixes of rows that give them."""
    variances, mixes = np.linalg.eigh(centred @ centred.T)
    kept = np.flatnonzero(variances > 1e-9 * variances[-1])[::-1]
    mixes = mixes[:, kept] / np.sqrt(variances[kept])
    return mixes.T @ centred, mixes
