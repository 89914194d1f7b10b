"""Contenders timed in turns, each framework in a process of its own.

Turns spread any drift in the machine's speed evenly. Separate processes keep one framework's
threads and memory out of the other's way.
"""

import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

_held: dict[str, Callable[[], Any]] = {}  # in a framework's process


class Entry(NamedTuple):
    """`prepare()` is called in the framework's process, and returns the function to time."""

    framework: str
    prepare: Callable[[], Callable[[], Any]]


@dataclass
class Timing:
    result: Any
    first: float  # the seconds to prepare and run once, compilation included
    seconds: list[float] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return float(np.mean(self.seconds))


class Arena:
    def __enter__(self) -> Self:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        self._pools: dict[str, ProcessPoolExecutor] = {}
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._pools.values():
            pool.shutdown()

    def call(self, framework: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if framework not in self._pools:
            self._pools[framework] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._pools[framework].submit(function, *arguments).result()

    def race(
        self,
        entries: dict[str, Entry],
        rounds: int,
        check: Callable[[dict[str, Any]], None] | None = None,
    ) -> dict[str, Timing]:
        """Run each once, let `check` refuse the results, and only then time them."""
        timings = {
            name: self.call(e.framework, _enter, name, e.prepare) for name, e in entries.items()
        }
        if check:
            check({name: timing.result for name, timing in timings.items()})
        for _ in range(rounds):
            for name, entry in entries.items():
                time.sleep(0.3)  # until the last contender's threads have stopped spinning
                timings[name].seconds.append(self.call(entry.framework, _time, name))
        return timings


def _enter(name: str, prepare: Callable[[], Callable[[], Any]]) -> Timing:
    start = time.perf_counter()
    _held[name] = prepare()
    return Timing(_held[name](), time.perf_counter() - start)


def _time(name: str) -> float:
    return seconds_per_call(_held[name])


def seconds_per_call(function: Callable[[], Any], least: float = 0.5) -> float:
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < least:
        function()
        count += 1
    return (time.perf_counter() - start) / count


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"


def photographs(count: int, side: int) -> np.ndarray:
    """Return seeded crops of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    step = 4 if side < 100 else 1
    crops = [
        extract_patches_2d(photo[::step, ::step], (side, side), max_patches=count, random_state=0)
        for photo in load_sample_images().images
    ]
    return np.stack(crops, axis=1).reshape(-1, side, side, 3)[:count]
