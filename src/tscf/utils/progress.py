"""Show long work in a terminal or notebook, and never in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 2.0
REFRESH_SECONDS = 0.25


@contextmanager
def progress(
    what: str, total: int | None = None, shown: bool | str = "auto"
) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished series. With no `total`, the time so far is shown."""
    counts: list[int] = []
    watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not (watched if shown == "auto" else shown):
        yield counts.append
        return
    done, started = threading.Event(), time.time()

    # A thread draws, because one model call or one compile can take most of the time.
    def draw() -> None:
        if shown == "auto" and done.wait(QUIET_SECONDS):
            return
        if "ipykernel" in sys.modules and "ipywidgets" in sys.modules:
            from tqdm.notebook import tqdm
        else:
            from tqdm import tqdm
        style = {"unit": "series"} if total else {"bar_format": "{desc}: {elapsed}", "leave": False}
        with tqdm(desc=what, total=total, miniters=0, smoothing=0, **style) as bar:
            bar.start_t = started
            while not done.wait(REFRESH_SECONDS):
                bar.update(sum(counts) - bar.n)
            bar.update(sum(counts) - bar.n)

    drawer = threading.Thread(target=draw, daemon=True)
    drawer.start()
    try:
        yield counts.append
    finally:
        done.set()
        drawer.join()
