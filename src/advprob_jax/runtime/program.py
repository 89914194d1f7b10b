"""A function of a batch of images, compiled for a few batch sizes and run on any local device."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from jax.core import eval_jaxpr

from advprob_jax.runtime.hardware import Hardware

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Finish one chain of operations, while its data is in cache, before starting the next.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # The first pass would split loops between cores, which each have a batch of their own already.
    # The second would drop our optimisation barriers before they have kept fusions apart.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,cse_barrier_expander",
}


class Program:
    """Runs `function(pixels, *arguments)`, whose results have one row per image.

    Arrays that the function closes over, such as weights, are passed to the compiled code as
    arguments. They are not baked into it, so networks of one shape share a cached compilation.
    Calls are thread-safe.
    """

    def __init__(self, function: Callable[..., Any], hardware: Hardware, batch_size: int) -> None:
        self.function, self.hardware = function, hardware
        self.sizes = [2**power for power in range(batch_size.bit_length())]
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def size_for(self, count: int) -> int:
        """Return the one batch size that finishes `count` images soonest, padding included."""
        overhead = self.sizes[-1] / 8  # the cost of a call, in images

        def cost(size: int) -> float:
            return -(-count // (self.hardware.at_once * size)) * (size + overhead)

        return min(self.sizes, key=cost)

    def __call__(self, images: np.ndarray, *arguments: Any, size: int, turn: int = 0) -> Any:
        """Run on up to `size` images, on the device whose `turn` it is, and fetch the results."""
        count = len(images)
        if count < size:
            images = np.pad(images, [(0, size - count)] + [(0, 0)] * 3, mode="edge")
        device = self.hardware.devices[turn % len(self.hardware.devices)]
        pixels = to_pixels(jax.device_put(images, device))
        signature = (device, images.shape, *map(np.shape, jax.tree.leaves(arguments)))
        with self._lock:
            if signature not in self._compiled:
                self._compiled[signature] = self._compile(device, pixels, *arguments)
        results = jax.device_get(self._compiled[signature](pixels, *arguments))
        return jax.tree.map(lambda rows: rows[:count], results)

    def trace(self, *arguments: Any) -> tuple[Callable[..., Any], list[Any]]:
        """Return the function with its closed-over arrays as first argument, and those arrays."""
        with jax.default_matmul_precision("highest"), jax.enable_x64(False):
            traced, shapes = jax.make_jaxpr(self.function, return_shape=True)(*arguments)

        def step(constants: list[jax.Array], *arguments: Any) -> Any:
            results = eval_jaxpr(traced, constants, *jax.tree.leaves(arguments))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return step, list(traced.consts)

    def _compile(self, device: Any, *arguments: Any) -> Callable[..., Any]:
        cache_compilations()
        step, constants = self.trace(*arguments)
        options = _known_cpu_options() if device.platform == "cpu" else None
        return functools.partial(
            jax.jit(step, compiler_options=options).lower(constants, *arguments).compile(),
            jax.device_put(constants, device),
        )


@jax.jit
def to_pixels(images: jax.Array) -> jax.Array:
    """Bytes travel to the device as they are, and become floats there."""
    return images.astype(jnp.float32) / (255 if images.dtype == jnp.uint8 else 1)


@functools.cache
def cache_compilations() -> None:
    """Keep compilations on disk, unless the host program has chosen a place of its own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("advprob") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))


@functools.cache
def _known_cpu_options() -> dict[str, Any]:
    """XLA's options come and go between releases, and it refuses any that it does not know."""
    known = {}
    for name, value in _CPU_OPTIONS.items():
        try:
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
        except jax.errors.JaxRuntimeError:
            continue
    return known
