"""Three small models of recordings: a CNN, MiniRocket, and a forest on features."""

from pathlib import Path

import cloudpickle
import numpy as np
from scipy import fft

MODELS = ("CNN", "MiniRocket", "forest")


def fitted(kind, X, y, seed, name, cache=None):
    """Return a model for classes numbered from 0, from the `cache` folder if it is there."""
    path = cache and Path(cache) / f"{name}-{kind}-{seed}.pkl"
    if path and path.exists():
        return cloudpickle.loads(path.read_bytes())
    model = {"CNN": _network, "MiniRocket": _rocket, "forest": _forest}[kind]
    # No small network learns single tones among many from the series itself.
    model = (_spectral_network if (kind, name) == ("CNN", "tones") else model)(X, y, seed)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cloudpickle.dumps(model))
    return model


def predict(model, X):
    if hasattr(model, "predict"):
        return model.predict(np.asarray(X))
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.asarray(X)).float()).argmax(dim=1).numpy()


def features(X):
    """Return each channel's moments, slope, band powers, rhythm, and likeness to the next."""
    length, centred = X.shape[2], X - X.mean(axis=2, keepdims=True)
    spread = centred.std(axis=2, keepdims=True) + 1e-9
    unit, spectrum = centred / spread, fft.rfft(centred, 2 * length)
    power = np.abs(spectrum) ** 2
    edges = np.r_[np.geomspace(2, length, 16)[:-1], np.linspace(2, length, 16)[:-1]].astype(int)
    if length <= 512:  # Single tones.
        edges = np.r_[edges, np.arange(1, min(length, 120), 2)]
    bands = np.add.reduceat(power, np.unique(edges), axis=2)
    likeness = fft.irfft(power)[..., 12 : length // 3] / (length * spread**2)
    parts = [
        *(X.mean(axis=2), spread, centred @ np.linspace(-1, 1, length), np.log(bands + 1e-9)),
        *((unit**3).mean(axis=2), (unit**4).mean(axis=2), np.abs(np.diff(X)).mean(axis=2)),
        np.quantile(centred, [0, 0.05, 0.25, 0.5, 0.75, 0.95, 1], axis=2).transpose(1, 2, 0),
        *(likeness.argmax(axis=2), likeness.max(axis=2), likeness.min(axis=2)),
        (unit * np.roll(unit, 1, axis=1)).mean(axis=2),
    ]
    return np.hstack([part.reshape(len(X), -1) for part in parts])


def _forest(X, y, seed):
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    forest = RandomForestClassifier(50, random_state=seed)
    return make_pipeline(FunctionTransformer(features), forest).fit(X, y)


def _rocket(X, y, seed):
    from aeon.classification.convolution_based import MiniRocketClassifier

    return MiniRocketClassifier(n_kernels=840, random_state=seed).fit(X, y)


def _network(X, y, seed):
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.spread, layers = float(X.mean()), float(X.std()), []
            for before in [X.shape[1], 12, 12, 12][: 4 if X.shape[2] > 100 else 3]:
                layers += nn.Conv1d(before, 12, 9, 2, 4), nn.BatchNorm1d(12), nn.ReLU()
            self.body, self.head = nn.Sequential(*layers), nn.Linear(48, int(y.max()) + 1)

        def forward(self, batch):
            found = self.body((batch - self.mean) / self.spread)
            thirds = nn.functional.adaptive_avg_pool1d(found, 3).flatten(1)
            return self.head(torch.cat([thirds, found.amax(dim=2)], dim=1))

    torch.manual_seed(seed)
    return _trained(Network(), X, y)


def _spectral_network(X, y, seed):
    import torch
    from torch import nn

    class Spectrum(nn.Module):
        def forward(self, batch):
            return torch.fft.rfft(batch, norm="forward")[..., :64].abs()

    torch.manual_seed(seed)
    layers = nn.Conv1d(X.shape[1], 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten()
    return _trained(nn.Sequential(Spectrum(), *layers, nn.Linear(256, int(y.max()) + 1)), X, y)


def _trained(network, X, y, n_steps=250):
    import torch
    from torch import nn

    inputs, labels = torch.tensor(X).float(), torch.tensor(y)
    optimiser = torch.optim.AdamW(network.parameters(), 1e-2, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, n_steps)
    for _ in range(n_steps):
        rows = torch.randint(len(X), (32,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return network.eval()
