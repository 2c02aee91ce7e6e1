"""Explain a torch network on six motion channels. Glacier takes its gradients by autograd."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from aeon.datasets import load_basic_motions
from torch import nn

from tscf import Constraints, Glacier

CHANNELS = [f"{sensor} {axis}" for sensor in ("acceleration", "rotation") for axis in "xyz"]

X, y = load_basic_motions(split="train")
activities, numbers = np.unique(y, return_inverse=True)

torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv1d(6, 16, 7),
    nn.BatchNorm1d(16),
    nn.ReLU(),
    nn.AdaptiveAvgPool1d(1),
    nn.Flatten(),
    nn.Linear(16, len(activities)),
)
optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
for _ in range(100):
    optimiser.zero_grad()
    nn.functional.cross_entropy(network(torch.tensor(X).float()), torch.tensor(numbers)).backward()
    optimiser.step()

# The network's output columns take their labels from y, in sorted order.
explainer = Glacier(network, (X, y), channel_names=CHANNELS)
result = explainer.explain(
    X[y == "walking"][0],
    class_of_interest="running",
    constraints=Constraints(frozen_channels=CHANNELS[3:]),
)
print(result)

Path("figures").mkdir(exist_ok=True)
result.plot()
plt.savefig("figures/torch_model.png")
