"""Work through a batch in chunks, here or on joblib's workers."""

import functools
import io
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

# Long enough to share model calls between rows, short enough to keep the bar moving.
SECONDS_PER_CHUNK = 0.5
# More chunks even out the workers' loads, and send the explainer more often.
CHUNKS_PER_WORKER = 16


def map_chunks(
    work: Callable[[Sequence[Item]], list[Result]],
    items: Sequence[Item],
    least: int,
    most: int,
    n_jobs: int | None,
    reduce: Callable[[Any], Any],
) -> Iterator[list[Result]]:
    """Yield `work`'s results for all `items`, in order, in chunks of `least` to `most` items.

    `reduce` pickles what cannot pickle itself, and returns NotImplemented for all else.
    """
    import joblib

    n_workers = joblib.effective_n_jobs(n_jobs)
    if n_workers == 1 or len(items) == 1:
        return _in_turn(work, items, least, most)
    from sklearn.utils.parallel import Parallel, delayed  # These carry scikit-learn's config.

    each = -(-len(items) // n_workers)
    size = min(most, max(min(least, each), -(-each // CHUNKS_PER_WORKER)))
    # joblib ships a repeated array once: as a memory map to processes, and by scatter to Dask.
    packed, key = np.frombuffer(_pack(work, reduce), dtype=np.uint8), uuid.uuid4().hex
    streams = joblib.parallel.get_active_backend()[0].supports_return_generator
    return Parallel(
        n_jobs, return_as="generator" if streams else "list", batch_size=1, max_nbytes="64K"
    )(
        delayed(_run_packed)(key, packed, _pack(items[start : start + size], reduce))
        for start in range(0, len(items), size)
    )


def _in_turn(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], least: int, most: int
) -> Iterator[list[Result]]:
    start, size = 0, least
    while start < len(items):
        began = time.perf_counter()
        yield work(items[start : start + size])
        start += size
        fitting = size * SECONDS_PER_CHUNK / max(time.perf_counter() - began, 1e-6)
        size = max(least, min(int(fitting), 8 * size, most))


def _pack(value: Any, reduce: Callable[[Any], Any]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            reduced = reduce(part)
            return super().reducer_override(part) if reduced is NotImplemented else reduced

    packed = io.BytesIO()
    Pickler(packed).dump(value)
    return packed.getvalue()


def _run_packed(key: str, packed: Any, items: bytes) -> list[Any]:
    slot = _slot(key)
    if not slot:
        slot.append(pickle.loads(packed))
    return slot[0](pickle.loads(items))


@functools.lru_cache(maxsize=1)
def _slot(key: str) -> list[Any]:
    """Return the place where a worker keeps the explainer of the current call."""
    return []
