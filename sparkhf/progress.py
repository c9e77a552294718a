"""A job's progress, on stderr."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from sparkhf.log import is_interactive

SECONDS_BETWEEN_LOG_LINES = 15
LAYOUT = (
    "{desc}: {percentage:3.0f}% {n:,}/{total:,} rows, {rate_noinv_fmt}{postfix}, {elapsed} so far, {remaining} left"
)


class _Lines:
    """Turns tqdm's redrawing into one line for each update, for logs."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


@contextmanager
def progress(
    title: str, total: int, done: Callable[[], int], note: Callable[[], str] = str, starts_late: bool = False
) -> Iterator[None]:
    """Shows `done()` of `total` rows, with the rate, `note()` and the time left, while the block runs.

    If it `starts_late`, the clock starts with the first rows done, so that start-up does not skew the time left.
    """
    live = is_interactive()
    stop = threading.Event()
    waiting = starts_late
    file = sys.stderr if live else _Lines()
    with tqdm(
        desc=title,
        total=total,
        unit=" rows",
        bar_format=LAYOUT,
        smoothing=0,
        initial=done(),
        file=file,
        disable=not total,
    ) as bar:

        def catch_up() -> None:
            nonlocal waiting
            bar.n = min(done(), total)
            if waiting and bar.initial < bar.n < total:
                waiting = False
                bar.initial = bar.n
                bar.start_t = time.time()
            bar.set_postfix_str(note(), refresh=False)

        def follow() -> None:
            while not stop.wait(1 if live else SECONDS_BETWEEN_LOG_LINES):
                catch_up()
                if live or bar.n < total:  # a log gets its one last line as the bar closes
                    bar.refresh()

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            stop.set()
            follower.join()
            catch_up()
