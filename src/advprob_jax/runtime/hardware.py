"""The few facts about this machine that decide how the step is laid out."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

_CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


@dataclass(frozen=True)
class Hardware:
    """The local devices.

    Attributes:
        devices: JAX's local devices.
        is_cpu: Whether to use the CPU's settings. An accelerator's also run on a CPU, slowly.
        cores: The CPU cores that this process may use.
        lanes: The float32 values in one of the CPU's vectors.
        cache_bytes: One core's second-level cache.
        memory_bytes: What one batch may occupy on a device.
    """

    devices: tuple[Any, ...]
    is_cpu: bool
    cores: int
    lanes: int
    cache_bytes: int
    memory_bytes: int

    @classmethod
    def detect(cls) -> Self:
        devices = tuple(jax.local_devices())
        is_cpu = devices[0].platform == "cpu"
        memory = (devices[0].memory_stats() or {}).get("bytes_limit", 8 * 2**30)
        cache = int(_CACHE_SIZE.read_text().rstrip("K\n")) if _CACHE_SIZE.exists() else 1024
        budget = 2**29 if is_cpu else memory // 4
        return cls(devices, is_cpu, usable_cores(), _vector_lanes(), cache * 1024, budget)

    @property
    def at_once(self) -> int:
        """How many batches are computed at the same time."""
        return self.cores if self.is_cpu else len(self.devices)

    @property
    def workers(self) -> int:
        """How many batches are in flight at once.

        Each core runs its own batch, since splitting small operations between cores costs more
        than it gains. An accelerator runs one batch while the next is sent.
        """
        return self.cores if self.is_cpu else 2 * len(self.devices)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _vector_lanes() -> int:
    extensions = str(np.show_config(mode="dicts")["SIMD Extensions"].get("found", []))
    if "AVX512" in extensions or "X86_V4" in extensions:
        return 16
    return 8 if "AVX" in extensions or "X86_V3" in extensions else 4
