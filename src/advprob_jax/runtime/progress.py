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
    if title is None:
        yield lambda _: None
        return
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total)
    last = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last
        bar.advance(task, count)
        waited = time.monotonic() - last
        if console.is_terminal and waited > _SECONDS_BEFORE_BAR:
            bar.start()
        elif not console.is_terminal and waited > _SECONDS_BETWEEN_LINES:
            logger.info("%s: %d of %d", title, bar.tasks[0].completed, total)
            last = time.monotonic()

    try:
        yield advance
    finally:
        bar.live.stop()
