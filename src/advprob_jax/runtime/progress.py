"""Progress bars, which appear on a terminal once a job has lasted a moment."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

logger = logging.getLogger(__name__)

_SECONDS_BEFORE_BAR, _SECONDS_BETWEEN_LINES = 0.5, 30


@contextmanager
def progress(title: str | None, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished items. Without a terminal, log now and then."""
    done, last, bar = 0, time.monotonic(), None

    def advance(count: int) -> None:
        nonlocal done, last, bar
        done += count
        waited = time.monotonic() - last
        if title is None or waited < _SECONDS_BEFORE_BAR:
            return
        if bar is None:
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            console = Console(stderr=True)
            bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
            bar.add_task(title, total=total, completed=done)
        if bar.console.is_terminal:
            bar.update(bar.task_ids[0], completed=done)
            bar.start()
        elif waited > _SECONDS_BETWEEN_LINES:
            logger.info("%s: %d of %d", title, done, total)
            last = time.monotonic()

    try:
        yield advance
    finally:
        if bar is not None:
            bar.live.stop()
