"""Streams of work, done ahead of their consumer, in order and in bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Like `map`, on `workers` threads, with at most two items per thread under way.

    A lone item is done on the caller's thread: starting another takes as long as a GPU's step.

    Examples:
        >>> list(map_ahead(abs, [-1, 2, -3], workers=2))
        [1, 2, 3]
    """
    items = iter(items)
    first = list(itertools.islice(items, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="advprob")
    pending: deque[Future[Result]] = deque()
    try:
        for item in itertools.chain((first.pop(0) for _ in range(2)), items):
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def gather[Item](
    items: Iterable[Item], least: int, size: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Group consecutive items until their sizes add up to `least`, or the items end.

    Examples:
        >>> list(gather(["ab", "c", "def", "g"], least=3, size=len))
        [['ab', 'c'], ['def'], ['g']]
    """
    group, total = [], 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= least:
            yield group
            group, total = [], 0
    if group:
        yield group
