"""The contract that every explainer keeps."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tscf.alternatives import find_alternatives
from tscf.constraints import Constraints
from tscf.data.arrays import Floats, channel_spread, read_only, to_floats
from tscf.data.labels import find_label
from tscf.data.layout import Series
from tscf.data.reference import read_reference
from tscf.explanation import Explanation
from tscf.models.batching import rows_per_call
from tscf.models.model import Classifier
from tscf.query import Query, SearchResult
from tscf.utils.options import check_count
from tscf.utils.parallel import map_chunks
from tscf.verification import Judge, warn_if_failed, warn_of_failures


class _Request(NamedTuple):
    """What the user asked about one series, checked but not yet put to the model."""

    series: Series
    target: Any
    constraints: Constraints
    y_pred: Any = None


class Counterfactual(ABC):
    """Base class of all explainers. A subclass writes `search` and inherits the rest.

    Whatever `search` returns, the model itself predicts it and the constraints are checked on
    it, so no subclass can report a false success.

    Parameters
    ----------
    model
        A fitted scikit-learn, aeon, sktime, XGBoost, LightGBM or Keras classifier, a torch
        module, or a function from a batch to scores or labels.
    data : X or (X, y)
        The reference series, ``(n, T)`` or ``(n, C, T)``, as an array, nested lists or a wide
        DataFrame. The model receives batches laid out the same way.
    constraints : Constraints, optional
        What may change, unless a call gives its own.
    channels_last : bool
        Whether series are ``(T, C)``.
    random_state : int or None
        Seeds each call afresh. None draws one seed for the explainer's lifetime.
    channel_names : sequence, optional
        Names for words, pictures and `frozen_channels`, where the data has none.

    Examples
    --------
    >>> class NearestUnlike(Counterfactual):
    ...     def search(self, query):
    ...         gaps = ((query.prototypes - query.x) ** 2).sum(axis=(1, 2))
    ...         return query.prototypes[gaps.argmin()]
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        constraints: Constraints | None = None,
        channels_last: bool = False,
        random_state: int | None = 0,
        channel_names: Sequence[Any] | None = None,
    ) -> None:
        self.model = model
        self.channels_last = channels_last
        self.random_state = random_state
        self.constraints = _checked(constraints, Constraints())
        self._seed = int(np.random.default_rng(random_state).integers(2**63))
        self._reference = read_reference(data, bool(channels_last), channel_names)
        self._classifier = Classifier(model, self._reference)
        series, layout = self._reference.series, self._reference.layout
        # A pandas x is matched to the model's column names, if the data has none.
        columns = self._classifier.layout.columns if layout.columns is None else layout.columns
        self._input_layout = replace(layout, columns=columns)
        self._range = series.min(axis=(0, 2))[:, None], series.max(axis=(0, 2))[:, None]
        self._scale = channel_spread(series)

    @property
    def classes(self) -> list[Any]:
        """The model's labels."""
        return list(self._classifier.classes)

    @abstractmethod
    def search(self, query: Query) -> ArrayLike | SearchResult | None:
        """Return a ``(C, T)`` series for `query`, a `SearchResult`, or None if there is none."""

    def explain(
        self,
        x: Any,
        y_pred: Any = None,
        *,
        class_of_interest: Any = None,
        constraints: Constraints | None = None,
    ) -> Explanation:
        """Find what would have to change in `x` for the model to decide otherwise.

        Parameters
        ----------
        x : array of shape (T,) or (C, T), or a pandas object
            One series. Leading axes of length one are allowed.
        y_pred : label, optional
            What the model predicts for `x`. A contradiction is an error.
        class_of_interest : label, optional
            The class to reach. The default is the runner-up.
        constraints : Constraints, optional
            Replaces the constructor's.

        Returns
        -------
        Explanation
            If it is not `valid`, a `NoCounterfactualWarning` says why.
        """
        result = self._explain_all([self._request(x, y_pred, class_of_interest, constraints)])[0]
        warn_if_failed(result)
        return result

    def explain_k(
        self,
        x: Any,
        k: int = 5,
        y_pred: Any = None,
        *,
        class_of_interest: Any = None,
        constraints: Constraints | None = None,
    ) -> list[Explanation]:
        """Return up to `k` valid and really different counterfactuals, best first.

        Later searches lose the prototypes, or the stretches and channels, that earlier answers
        used. If there is no counterfactual, the list is empty and a warning says why. The other
        parameters are those of `explain`.
        """
        check_count("k", k)
        query = self._query(x, y_pred, class_of_interest, constraints)

        def answer(narrowed: Query) -> Explanation:
            started = time.perf_counter()
            result = self._judge.check([query], [self._run_search(narrowed)])[0]
            return replace(result, seconds=time.perf_counter() - started)

        first, found = find_alternatives(query, k, self._scale, answer)
        warn_if_failed(first)
        return found

    def explain_batch(
        self,
        X: Any,
        *,
        class_of_interest: Any = None,
        constraints: Constraints | None = None,
        n_jobs: int | None = None,
        progress: bool | str = "auto",
    ) -> list[Explanation]:
        """Explain many series. The results are in order, and equal to those of `explain`.

        Parameters
        ----------
        X : array of shape (n, T) or (n, C, T), a wide DataFrame or a list of series
        class_of_interest : label, or one label a row, optional
        constraints : Constraints, optional
            Replaces the constructor's.
        n_jobs : int, optional
            The number of joblib workers. `joblib.parallel_config` chooses where they run.
        progress : {"auto", True, False}
            "auto" shows a bar for long work in a terminal or notebook, and none in a log.

        Returns
        -------
        list of Explanation
            A row on which the model or the search raised is not `valid`, and has the exception
            in ``meta["error"]``. One `NoCounterfactualWarning` sums up all failures.
        """
        if progress not in ("auto", True, False):
            raise ValueError(f"progress must be 'auto', True or False; got {progress!r}.")
        batch = self._input_layout.read_batch(X)
        targets = list(class_of_interest) if np.ndim(class_of_interest) else None
        if targets is not None and len(targets) != len(batch):
            raise ValueError(
                f"class_of_interest must be one label, or one for each of the {len(batch)} rows; "
                f"got {len(targets)}."
            )
        constraints = _checked(constraints, self.constraints)
        requests = [
            _Request(series, self._label(target, "class_of_interest"), constraints)
            for series, target in zip(batch, targets or [class_of_interest] * len(batch))
        ]
        if not requests:
            return []
        constraints.resolve(batch[0], self._range)  # Bad constraints are no one row's fault.
        max_chunk = rows_per_call(2 * batch[0].values.size)
        results = map_chunks(self._explain_apart, requests, max_chunk, n_jobs, progress)
        warn_of_failures(results)
        return results

    def _expected_labels(self, batch: Floats) -> list[Any] | None:
        """Return the model's labels if they are known without calling it. They get checked."""
        return None

    def _probabilities(self, batch: Floats) -> Floats:
        return self._classifier.probabilities(self._classifier.scores(batch))

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        """Return the method's keys for a series that needs no change or allows none."""
        return {}

    def _request(self, x: Any, y_pred: Any, target: Any, constraints: Any) -> _Request:
        return _Request(
            self._input_layout.read_series(x),
            self._label(target, "class_of_interest"),
            _checked(constraints, self.constraints),
            self._label(y_pred, "y_pred"),
        )

    def _query(self, x: Any, y_pred: Any, target: Any, constraints: Any) -> Query:
        request = self._request(x, y_pred, target, constraints)
        return self._queries([request], self._classifier.labels(request.series.values[None]))[0]

    def _label(self, wanted: Any, name: str) -> Any:
        return None if wanted is None else find_label(wanted, self._classifier.classes, name)

    def _explain_all(
        self, requests: Sequence[_Request], trust_expected: bool = True
    ) -> list[Explanation]:
        """Answer the requests, sharing the model calls before and after the searches."""
        started = time.perf_counter()
        originals = np.array([request.series.values for request in requests])
        expected = self._expected_labels(originals) if trust_expected else None
        queries = self._queries(requests, expected or self._classifier.labels(originals))
        found, seconds = [], []
        for query in queries:
            began = time.perf_counter()
            found.append(self._run_search(query))
            seconds.append(time.perf_counter() - began)
        results = self._judge.check(queries, found, recheck_originals=expected is not None)
        if expected is not None and expected != [result.original_label for result in results]:
            return self._explain_all(requests, trust_expected=False)
        shared = (time.perf_counter() - started - sum(seconds)) / len(requests)
        return [replace(result, seconds=own + shared) for result, own in zip(results, seconds)]

    def _explain_apart(self, requests: Sequence[_Request]) -> list[Explanation]:
        """Answer the requests so that an exception costs only the row that caused it."""
        try:
            return self._explain_all(requests)
        except Exception as error:
            if len(requests) == 1:
                return [self._judge.failed(requests[0].series, requests[0].target, error)]
        return [self._explain_apart([request])[0] for request in requests]

    def _queries(self, requests: Sequence[_Request], labels: list[Any]) -> list[Query]:
        classifier = self._classifier
        prototypes: dict[Any, tuple[Any, Any]] = {}
        queries = []
        for (series, target, constraints, y_pred), label in zip(requests, labels):
            if y_pred is not None and y_pred != label:
                raise ValueError(f"y_pred is {y_pred!r}, but the model predicts {label!r} for x.")
            target = self._runner_up(series.values, label) if target is None else target
            if target not in prototypes:
                number = classifier.classes.index(target)
                rows = np.flatnonzero(classifier.reference_classes == number)
                prototypes[target] = read_only(self._reference.series[rows]), read_only(rows)
            queries.append(
                Query(
                    read_only(series.values),
                    label,
                    target,
                    *prototypes[target],
                    constraints.resolve(series, self._range),
                    np.random.default_rng(self._seed),
                    series.axes,
                    classifier,
                )
            )
        return queries

    def _runner_up(self, x: Floats, label: Any) -> Any:
        classes = self._classifier.classes
        others = [number for number, other in enumerate(classes) if other != label]
        if len(others) > 1:
            scores = self._probabilities(x[None])[0]
            others = [number for number in others if scores[number] == scores[others].max()]
        if len(others) > 1:
            # The scores cannot tell, so the nearest reference series does.
            predicted = self._classifier.reference_classes
            rows = np.flatnonzero(np.isin(predicted, others))
            gaps = (((self._reference.series[rows] - x) / self._scale) ** 2).sum(axis=(1, 2))
            others = [predicted[rows[gaps.argmin()]]] if len(rows) else others
        return classes[others[0]]

    def _run_search(self, query: Query) -> SearchResult:
        if query.label == query.target:
            return SearchResult(None, "optimal", self._meta_without_search(query))
        if not (query.constraints.lower < query.constraints.upper).any():
            reason = "The constraints let no point change. Loosen them."
            return SearchResult(None, "infeasible", self._meta_without_search(query), reason)
        try:
            found = self.search(query)
        except (ValueError, IndexError) as error:
            if len(query.prototypes):
                raise
            # The plainest searches take the nearest prototype without asking if there is one.
            return SearchResult(None, reason=f"{no_prototypes(query)} search raised: {error}")
        record = found if isinstance(found, SearchResult) else SearchResult(found)  # type: ignore[arg-type]
        if record.counterfactual is None:
            return record
        name = f"What {type(self).__name__}.search returned"
        series = to_floats(record.counterfactual, name)
        if np.squeeze(series).shape != np.squeeze(query.x).shape:
            raise ValueError(f"{name} has shape {series.shape}; query.x has {query.x.shape}.")
        return replace(record, counterfactual=series.reshape(query.x.shape))

    @property
    def _judge(self) -> Judge:
        return Judge(type(self).__name__, self._reference.series, self._probabilities)


def no_prototypes(query: Query) -> str:
    """Return the reason to give when a search needs prototypes and there are none."""
    return f"No reference series is predicted in class {query.target!r}; add some to data."


def _checked(constraints: Any, default: Constraints) -> Constraints:
    if constraints is not None and not isinstance(constraints, Constraints):
        raise TypeError(f"constraints must be a tscf.Constraints or None; got {constraints!r}.")
    return default if constraints is None else constraints
