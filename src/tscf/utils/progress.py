"""Show long work in a terminal or notebook, and never in a log."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

QUIET_SECONDS = 2.0
REFRESH_SECONDS = 0.5


@contextmanager
def progress(what: str, total: int | None = None, shown: bool | str = "auto") -> Iterator[Any]:
    """Yield a function that counts finished series. With no `total`, the time so far is shown."""
    watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not (watched if shown == "auto" else shown):
        yield lambda count: None
        return
    if "ipykernel" in sys.modules and "ipywidgets" in sys.modules:
        from tqdm.notebook import tqdm
    else:
        from tqdm import tqdm

    style = {"unit": "series"} if total else {"bar_format": "{desc}: {elapsed}", "leave": False}
    delay, done = QUIET_SECONDS if shown == "auto" else 0, threading.Event()
    with tqdm(desc=what, total=total, delay=delay, miniters=0, **style) as bar:

        def tick() -> None:  # One model call, or a compile, can outlast any number of updates.
            while not done.wait(REFRESH_SECONDS):
                bar.update(0)

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield bar.update
        finally:
            done.set()
            clock.join()
