"""Native Guide (Delaney, Greene and Keane, 2021) as a subclass: blend toward the nearest unlike."""

import numpy as np
from aeon.datasets import load_gunpoint
from sklearn.svm import SVC

from tscf import Constraints, Counterfactual, SearchResult
from tscf.dtw import dtw_distance


class NativeGuide(Counterfactual):
    def search(self, query):
        shares = np.linspace(0, 1, 101)[1:, None, None]
        for nearest in np.argsort([dtw_distance(query.x, guide) for guide in query.prototypes]):
            blends = query.constraints.clip(
                query.x + shares * (query.prototypes[nearest] - query.x)
            )
            valid = query.is_valid(blends)
            if valid.any():
                meta = {"prototypes": [int(query.prototype_rows[nearest])]}
                return SearchResult(blends[valid.argmax()], meta=meta)
        return None


if __name__ == "__main__":
    X, y = load_gunpoint(split="train", return_type="numpy2d")
    explainer = NativeGuide(SVC(C=10).fit(X, y), X)
    print(explainer.explain(X[0], constraints=Constraints(window=(30, 150))))
    print(
        "Alternatives follow", [result.meta["prototypes"] for result in explainer.explain_k(X[0])]
    )
