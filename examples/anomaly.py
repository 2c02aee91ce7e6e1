"""Which stretch makes this series anomalous? The detector has only seen normal ones."""

from pathlib import Path

import matplotlib.pyplot as plt
from aeon.datasets import load_gunpoint
from sklearn.neighbors import LocalOutlierFactor

from tscf import Splice

X, y = load_gunpoint(return_type="numpy2d")
normal, faulty = X[y == "1"][1:], X[y == "1"][0].copy()
faulty[115:135] += 2  # The sensor slips for a while.

detector = LocalOutlierFactor(novelty=True).fit(normal)
result = Splice(detector, normal).explain(faulty)
print(result)

Path("figures").mkdir(exist_ok=True)
result.plot()
plt.savefig("figures/anomaly.png")
