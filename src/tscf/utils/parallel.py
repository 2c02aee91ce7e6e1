"""Work through a batch in chunks, here or on joblib's workers, behind a progress bar."""

import functools
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

# Long enough to share model calls between rows, short enough to keep the bar moving.
SECONDS_PER_CHUNK = 0.5
CHUNKS_PER_WORKER = 16
QUIET_SECONDS = 2.0


def map_chunks(
    work: Callable[[Sequence[Item]], list[Result]],
    items: Sequence[Item],
    max_chunk: int,
    n_jobs: int | None,
    progress: bool | str,
) -> list[Result]:
    """Return `work`'s results for all `items`, in order."""
    import joblib

    n_workers = joblib.effective_n_jobs(n_jobs)
    if n_workers > 1 and len(items) > 1:
        size = min(max_chunk, -(-len(items) // (n_workers * CHUNKS_PER_WORKER)))
        parts = _on_workers(work, items, size, n_jobs)
    else:
        parts = _in_turn(work, items, max_chunk)
    results: list[Result] = []
    with _progress_bar(len(items), progress) as bar:
        for part in parts:
            results += part
            bar.update(len(part))
    return results


def _in_turn(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], max_chunk: int
) -> Iterator[list[Result]]:
    start, size = 0, 1
    while start < len(items):
        began = time.perf_counter()
        yield work(items[start : start + size])
        start += size
        fitting = size * SECONDS_PER_CHUNK / max(time.perf_counter() - began, 1e-6)
        size = max(1, min(int(fitting), 8 * size, max_chunk))


def _on_workers(
    work: Callable[[Sequence[Item]], list[Result]],
    items: Sequence[Item],
    size: int,
    n_jobs: int | None,
) -> Iterator[list[Result]]:
    import cloudpickle
    import joblib

    # joblib ships a repeated array once: as a memory map to processes, and by scatter to Dask.
    packed = np.frombuffer(cloudpickle.dumps(work), dtype=np.uint8)
    key = uuid.uuid4().hex
    return joblib.Parallel(n_jobs=n_jobs, return_as="generator", batch_size=1, max_nbytes="64K")(
        joblib.delayed(_run_packed)(key, packed, items[start : start + size])
        for start in range(0, len(items), size)
    )


def _run_packed(key: str, packed: Any, items: Sequence[Any]) -> list[Any]:
    slot = _slot(key)
    if not slot:
        slot.append(pickle.loads(packed))
    return slot[0](items)


@functools.lru_cache(maxsize=1)
def _slot(key: str) -> list[Any]:
    """Return the place where a worker keeps the explainer of the current call."""
    return []


def _progress_bar(total: int, progress: bool | str) -> Any:
    if "ipykernel" in sys.modules and "ipywidgets" in sys.modules:
        from tqdm.notebook import tqdm
    else:
        from tqdm import tqdm

    watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if progress == "auto":
        return tqdm(total=total, unit="series", delay=QUIET_SECONDS, disable=not watched)
    return tqdm(total=total, unit="series", disable=not progress)
