"""A job's progress, on stderr."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

SECONDS_BETWEEN_LOG_LINES = 15
LAYOUT = "{desc}: {percentage:3.0f}% {n:,}/{total:,} rows, {rate_noinv_fmt}, {elapsed} so far, {remaining} left"


class _Lines:
    """Turns tqdm's redrawing into one line for each update, for logs."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


@contextmanager
def progress(title: str, total: int, done: Callable[[], int]) -> Iterator[None]:
    """Shows `done()` of `total` rows, with the rate and the time left, while the block runs."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    stop = threading.Event()
    file = sys.stderr if live else _Lines()
    with tqdm(
        desc=title, total=total, unit=" rows", bar_format=LAYOUT, smoothing=0, file=file, disable=not total
    ) as bar:

        def follow() -> None:
            while not stop.wait(1 if live else SECONDS_BETWEEN_LOG_LINES):
                bar.n = min(done(), total)
                bar.refresh()

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            stop.set()
            follower.join()
            bar.n = min(done(), total)
