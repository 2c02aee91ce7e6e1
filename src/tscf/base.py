"""The contract that every explainer keeps."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from tscf.constraints import Constraints
from tscf.contract import verification
from tscf.contract.context import ExplainerContext, Request
from tscf.contract.failures import warn_if_failed, warn_of_failures
from tscf.contract.options import FixedOptions
from tscf.contract.runner import Runner, checked_search
from tscf.data.axes import Series
from tscf.data.reference import read_reference
from tscf.explanation import Explanation
from tscf.models.batching import rows_per_call
from tscf.models.declared import habits, masking_value
from tscf.models.model import Model
from tscf.models.networks import reduce_torchscript
from tscf.models.outputs import OUTPUTS
from tscf.query import Query, SearchResult
from tscf.result import DataForm
from tscf.utils.deadline import Allowance
from tscf.utils.options import check_choice, check_count, check_limit, check_number
from tscf.utils.parallel import map_chunks
from tscf.utils.progress import progress as show_progress


class CommonOptions(TypedDict, total=False):
    """The options that an explainer passes on to `Counterfactual`, `robustness` aside."""

    also_valid_for: Sequence[Any]
    output: str
    pad_value: float | str | None
    batch_size: int | None
    constraints: Constraints | None
    channels_last: bool
    random_state: int | None
    channel_names: Sequence[Any] | None


class Counterfactual(FixedOptions, ABC):
    """Base class of all explainers. A subclass writes `search` and inherits the rest.

    Whatever `search` returns, the model itself predicts it and the constraints are checked on
    it, so no subclass can report a false success.

    Parameters
    ----------
    model
        A fitted scikit-learn, aeon, sktime, XGBoost, LightGBM or Keras model, a torch module, or
        a function from a batch to labels, scores or values.
    data : X or (X, y)
        The reference series: ``(n, T)`` or ``(n, C, T)`` arrays, a wide table, a table indexed by
        (id, time), or a list of series. The model receives batches laid out the same way.
    robustness : float
        How far past the boundary an answer must lie. 0 is the boundary, and 1 is as clear as the
        median reference series of the target class.
    also_valid_for : sequence of models
        Further models, such as other seeds or folds, that must all agree.
    output : {"auto", "labels", "probabilities", "logits", "values"}
        What the model returns. "auto" reads that from the model and y, and raises if in doubt.
    pad_value : "auto", float or None
        Marks steps that are no part of a series. They never change and are never copied. "auto"
        takes a Keras `Masking` value, or one that fills all channels at one end and nowhere else.
    batch_size : int, optional
        The most series in one model call.
    constraints : Constraints, optional
        What may change, unless a call gives its own.
    channels_last : bool
        Whether arrays hold a series as ``(T, C)``.
    random_state : int or None
        Seeds each call afresh. None draws one seed for the explainer's lifetime.
    channel_names : sequence, optional
        Names for words, pictures and constraints, where the data has none.

    Attributes
    ----------
    refuses : tuple of str
        The fields of `Constraints` that this kind of explainer cannot hold. Giving one is an error.

    Examples
    --------
    >>> class NearestUnlike(Counterfactual):
    ...     def search(self, query):
    ...         gaps = ((query.prototypes - query.x) ** 2).sum(axis=(1, 2))
    ...         return query.prototypes[gaps.argmin()]
    """

    refuses: ClassVar[tuple[str, ...]] = ("linked_channels",)
    # What one search may spend, and whether a slow model may then see only part of the data.
    _allowance = Allowance()
    _samples_data: ClassVar[bool] = False

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        robustness: float = 0.0,
        also_valid_for: Sequence[Any] = (),
        output: str = "auto",
        pad_value: float | str | None = "auto",
        batch_size: int | None = None,
        constraints: Constraints | None = None,
        channels_last: bool = False,
        random_state: int | None = 0,
        channel_names: Sequence[Any] | None = None,
    ) -> None:
        robustness = check_number("robustness", robustness)
        output, batch_size = (
            check_choice("output", output, OUTPUTS),
            check_limit("batch_size", batch_size),
        )
        # A forest is a sequence too, of its trees.
        others = (
            tuple(also_valid_for) if isinstance(also_valid_for, list | tuple) else (also_valid_for,)
        )
        self.model, self.channels_last, self.random_state = model, channels_last, random_state
        self.constraints = self._checked(constraints, Constraints())
        # A subclass may have a context of its own by one of these names.
        vars(self).update(
            {"robustness": robustness, "also_valid_for": others, "output": output}
            | {"pad_value": pad_value, "batch_size": batch_size, "channel_names": channel_names}
            | vars(self)
        )
        if pad_value is not None and pad_value != "auto":
            check_number("pad_value, unless 'auto' or None,", pad_value, -np.inf, ends="()")
        elif pad_value == "auto" and masking_value(model) is not None:
            pad_value = masking_value(model)
        with show_progress("Reading the model"):
            reference = read_reference(
                data, bool(channels_last), channel_names, pad_value, habits(model)
            )
            allowance = self._allowance if self._samples_data else None
            first = Model(model, reference, output, batch_size, allowance)
            more = [Model(other, reference, output, batch_size, first.rows) for other in others]
        seed = int(np.random.default_rng(random_state).integers(2**63))
        form = DataForm(
            reference.reader, reference.container, reference.template, output, batch_size
        )
        self._context = ExplainerContext(reference, (first, *more), robustness, seed, form)
        self._is_built = True

    @property
    def classes(self) -> list[Any]:
        """The model's labels; none for a model of values."""
        return list(self._context.model.classes)

    @abstractmethod
    def search(self, query: Query) -> ArrayLike | SearchResult | None:
        """Return a ``(C, T)`` series for `query`, a `SearchResult`, or None if there is none."""

    def explain(
        self,
        x: Any,
        y_pred: Any = None,
        *,
        class_of_interest: Any = None,
        output_range: tuple[Any, Any] | None = None,
        constraints: Constraints | None = None,
    ) -> Explanation:
        """Find what would have to change in `x` for the model to decide otherwise.

        Parameters
        ----------
        x : array of shape (T,) or (C, T), or a labelled container
            One series. Leading axes of length one are allowed.
        y_pred : label, optional
            What the model predicts for `x`. A contradiction is an error.
        class_of_interest : label, optional
            The class to reach. The default is the runner-up.
        output_range : (low, high), optional
            For a model of values, where they must lie, ends included. Each end is None, a number,
            or one of those for each output.
        constraints : Constraints, optional
            Replaces the constructor's.

        Returns
        -------
        Explanation
            If it is not `valid`, a `NoCounterfactualWarning` says why.
        """
        series = self._context.read(x)[0]
        request = self._request(series, class_of_interest, output_range, constraints, y_pred)
        with show_progress("Searching"):
            result = self._finished(request, self._runner.answer([request])[0])
        warn_if_failed(result)
        return result

    def explain_k(
        self,
        x: Any,
        k: int = 5,
        y_pred: Any = None,
        *,
        class_of_interest: Any = None,
        output_range: tuple[Any, Any] | None = None,
        constraints: Constraints | None = None,
    ) -> list[Explanation]:
        """Return up to `k` valid and really different counterfactuals, best first.

        Later searches lose the prototypes, or the stretches and channels, that earlier answers
        used. If there is no counterfactual, the list is empty and a warning says why. The other
        parameters are those of `explain`.
        """
        check_count("k", k)
        series = self._context.read(x)[0]
        request = self._request(series, class_of_interest, output_range, constraints, y_pred)
        with show_progress("Searching"):
            first, found = self._runner.answer_k(request, k)
        warn_if_failed(first)
        return [self._finished(request, result) for result in found]

    def explain_batch(
        self,
        X: Any,
        *,
        class_of_interest: Any = None,
        output_range: tuple[Any, Any] | None = None,
        constraints: Constraints | Sequence[Constraints | None] | None = None,
        n_jobs: int | None = None,
        progress: bool | str = "auto",
    ) -> list[Explanation]:
        """Explain many series. The results are in order, and equal to those of `explain`.

        Parameters
        ----------
        X : many series, in any container that `data` may be
        class_of_interest : label, or one label a row, optional
        output_range : (low, high), optional
        constraints : Constraints, or one a row, optional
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
        batch = self._context.read(X, batch=True)
        labels = _for_each_row(class_of_interest, batch, "class_of_interest")
        rules = _for_each_row(constraints, batch, "constraints")
        requests = [
            self._request(*row[:2], output_range, row[2]) for row in zip(batch, labels, rules)
        ]
        if not requests:
            return []
        self._context.check_early(requests)
        max_chunk = rows_per_call(2 * max(series.values.size for series in batch))
        results: list[Explanation] = []
        with show_progress("Explaining", len(requests), progress) as count:
            for part in map_chunks(
                self._runner.answer_apart, requests, max_chunk, n_jobs, reduce_torchscript
            ):
                results += part
                count(len(part))
        warn_of_failures(results)
        return list(map(self._finished, requests, results))

    def check(
        self,
        x: Any,
        counterfactual: Any,
        *,
        class_of_interest: Any = None,
        output_range: tuple[Any, Any] | None = None,
        constraints: Constraints | None = None,
    ) -> Explanation:
        """Have the model judge an answer from anywhere, so that it can be shown and measured.

        The default target is the class that the model predicts for `counterfactual` or, if that
        has not changed, the runner-up. The other parameters are those of `explain`.
        """
        started, context = time.perf_counter(), self._context
        series = context.read(x)[0]
        answer = context.read_answer(counterfactual, series)
        if class_of_interest is None and output_range is None and context.model.classes:
            before, after = context.model.labels(context.model.output([series, answer]))
            class_of_interest = after if after != before and after in self.classes else None
        rules = self.constraints if constraints is None else _as_constraints(constraints)
        request = context.request(series, class_of_interest, output_range, rules)
        query = context.query(request)
        found = SearchResult(np.where(np.isnan(answer.values), query.x, answer.values))
        result = verification.verify(context, "check", [query], [found])[0][0]
        return self._finished(request, replace(result, seconds=time.perf_counter() - started))

    def _meta_without_search(self, query: Query) -> dict[str, Any]:
        """Return the method's keys for a series that needs no change or allows none."""
        return {}

    def _checked(self, constraints: Any, default: Constraints) -> Constraints:
        rules = default if constraints is None else _as_constraints(constraints)
        if refused := [name for name in rules.given if name in self.refuses]:
            raise ValueError(
                f"{type(self).__name__} cannot hold the constraint {' or '.join(refused)}. "
                "Use Splice, which holds them all."
            )
        return rules

    def _request(
        self, series: Series, label: Any, output_range: Any, constraints: Any, y_pred: Any = None
    ) -> Request:
        rules = self._checked(constraints, self.constraints)
        return self._context.request(series, label, output_range, rules, y_pred)

    @property
    def _runner(self) -> Runner:
        name = type(self).__name__
        return Runner(self._context, name, self._allowance, self._search, self._meta_without_search)

    def _search(self, query: Query) -> SearchResult:
        """Return the answer to one query, which may take more than one call of `search`."""
        return checked_search(self.search, query, type(self).__name__)

    def _finished(self, request: Request, result: Explanation) -> Explanation:
        """Return a result as the user gets it. This runs in the caller's own process."""
        return verification.with_noise_survival(self._context, request, result)


def _as_constraints(constraints: Any) -> Constraints:
    if not isinstance(constraints, Constraints):
        raise TypeError(f"constraints must be a tscf.Constraints or None; got {constraints!r}.")
    return constraints


def _for_each_row(given: Any, batch: list[Series], name: str) -> list[Any]:
    """Return one value for each series. A pandas Series of them is matched by the rows' names."""
    if not np.ndim(given):
        return [given] * len(batch)
    names = [series.name for series in batch]
    if hasattr(given, "loc") and given.index.is_unique and set(names) <= set(given.index):
        given = given.loc[names]
    if len(given) != len(batch):
        raise ValueError(
            f"{name} must be one value, or one for each of the {len(batch)} rows; got {len(given)}."
        )
    return list(given)
