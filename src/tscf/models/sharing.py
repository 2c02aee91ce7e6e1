"""Join the model calls of many searches into one.

Most models cost by the call, and not by the row. So each search of a batch runs in a thread of its
own until it asks for the model. When all have asked, the caller's thread makes one call, and hands
each search its rows. Searches take turns, so they do not compete for the processor, and the clock
of each stands still while it is not its turn.
"""

import contextlib
import contextvars
import queue
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tscf.models.batching import join_batches
from tscf.utils.deadline import stop_clock
from tscf.utils.errors import apart, raise_if_interrupted

Result = TypeVar("Result")

# A search that uses no processor for this many seconds waits for something, perhaps for a lock that
# another one holds, so the others go on without it.
IDLE_SECONDS = 0.05


class _Stopped(BaseException):
    """Unwinds a search whose batch has ended."""


class _Search(threading.Thread):
    """A task that can pause at a model call. It puts itself on `paused` then, and when it ends."""

    def __init__(self, task: Callable[[], Any], paused: "queue.SimpleQueue[_Search]") -> None:
        super().__init__(daemon=True)
        self._task, self._paused, self._variables = task, paused, contextvars.copy_context()
        # scikit-learn's config is local to a thread, and a search may call an estimator itself.
        self._config = sys.modules["sklearn"].get_config() if "sklearn" in sys.modules else None
        self.replies: queue.SimpleQueue[tuple[Any, float]] = queue.SimpleQueue()
        self.request: tuple[Any, ...] | None = None
        self.outcome: Any = None

    def run(self) -> None:
        try:
            if self._config is not None:
                sys.modules["sklearn"].set_config(**self._config)
            self.outcome = self._variables.run(self._task)
        except BaseException as error:
            self.outcome = error
        self.request = None
        self._paused.put(self)

    def ask(self, *request: Any) -> Any:
        """Wait for the reply to a request, and be charged for a share of the call's time."""
        began, self.request = time.perf_counter(), request
        self._paused.put(self)
        reply, seconds = self.replies.get()
        stop_clock(time.perf_counter() - began - seconds)
        if isinstance(reply, _Stopped):
            self.replies.put((reply, 0.0))  # It may ask again as it unwinds.
        if isinstance(reply, BaseException):
            raise reply
        return reply


def call_jointly(method: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
    """Return ``method(batch, *arguments)``, which has one result for each row of the batch.

    Inside `run_together`, that is part of a larger call, with the rows of the other tasks.
    """
    thread = threading.current_thread()
    if isinstance(thread, _Search):
        return thread.ask(batch, method, *arguments)
    return method(batch, *arguments)


def run_together(tasks: Sequence[Callable[[], Result]]) -> list[Result | Exception]:
    """Return each task's result or exception, and join the calls they make by `call_jointly`."""
    paused: queue.SimpleQueue[_Search] = queue.SimpleQueue()
    searches = [_Search(task, paused) for task in tasks]
    turns: list[Callable[[], None]] = [search.start for search in searches]
    n_running, asking = 0, []
    try:
        while turns or n_running:
            for turn in turns or [None]:  # type: ignore[list-item]
                if turn is not None:
                    turn()
                    n_running += 1
                if (search := _next_paused(paused)) is None:
                    continue
                n_running -= 1
                if search.request is not None:
                    asking.append(search)
                elif isinstance(search.outcome, BaseException):
                    raise_if_interrupted(search.outcome)
            turns, asking = _answer(asking), []
    finally:
        for search in searches:
            search.replies.put((_Stopped(), 0.0))
    return [search.outcome for search in searches]


def _next_paused(paused: "queue.SimpleQueue[_Search]") -> _Search | None:
    """Wait for a search to pause or end, for as long as any is at work."""
    while True:
        used = time.process_time()
        with contextlib.suppress(queue.Empty):
            return paused.get(timeout=IDLE_SECONDS)
        if time.process_time() - used < IDLE_SECONDS / 50:
            return None


def _answer(asking: list[_Search]) -> list[Callable[[], None]]:
    """Make one call for each kind of request. Return what gives each search its next turn."""
    groups: dict[Any, list[tuple[_Search, Any]]] = defaultdict(list)
    for search in asking:
        assert search.request is not None
        batch, *call = search.request
        groups[tuple(call), getattr(batch, "shape", ())[1:]].append((search, batch))
    turns: list[Callable[[], None]] = []
    for (call, _), group in groups.items():
        began, batches = time.perf_counter(), [batch for _, batch in group]
        replies = apart(partial(_joined, *call), batches)
        pace = (time.perf_counter() - began) / sum(map(len, batches))
        for (search, batch), reply in zip(group, replies):
            turns.append(partial(search.replies.put, (reply, pace * len(batch))))
    return turns


def _joined(method: Callable[..., Any], *arguments: Any) -> list[Any]:
    *others, batches = arguments
    results, stops = method(join_batches(batches), *others), np.cumsum(list(map(len, batches)))
    return [results[stop - len(batch) : stop] for batch, stop in zip(batches, stops)]
