"""A network's operations for inference and probing: norms folded, and work kept in cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from advprob_jax.classifiers.convolution import FrozenConvolution
from advprob_jax.classifiers.layers import NORM_EPSILON, Maps, Operations, Stage, Unit, units_of
from advprob_jax.classifiers.tiled import Tiled
from advprob_jax.runtime.hardware import Hardware

Convolve = Callable[[FrozenConvolution, Maps], Maps]


def in_float32(convolution: FrozenConvolution, x: Maps) -> Maps:
    return convolution(x, jnp.float32, jnp.float32)


class Folded(NamedTuple):
    """A unit whose norm has become a bias, and a scale that went into the kernel if it could."""

    convolution: FrozenConvolution | None
    scale: Array | None
    bias: Array | None

    def apply(self, x: Array, convolve: Convolve) -> Array:
        if self.convolution is not None:
            x = convolve(self.convolution, x)
        if self.scale is not None:
            x = lax.mul(x, lax.broadcast_to_rank(self.scale, x.ndim))
        return x if self.bias is None else lax.add(x, lax.broadcast_to_rank(self.bias, x.ndim))


def fold(unit: Unit, hardware: Hardware) -> Folded:
    arrays = {name: np.asarray(array) for name, array in unit.arrays().items()}
    if "scale" not in arrays:
        return Folded(FrozenConvolution(arrays["kernel"], unit.stride, hardware), None, None)
    scale = arrays["scale"] / np.sqrt(arrays["variance"] + NORM_EPSILON)
    bias = jax.device_put(arrays["bias"] - arrays["mean"] * scale)
    if "kernel" not in arrays:
        return Folded(None, jax.device_put(scale), bias)
    return Folded(FrozenConvolution(arrays["kernel"] * scale, unit.stride, hardware), None, bias)


@dataclass(frozen=True)
class Frozen(Operations):
    units: dict[str, Folded]
    hardware: Hardware
    convolve: Convolve = in_float32

    def __call__(self, unit: Unit, x: Maps) -> Maps:
        return self.units[unit.name].apply(x, self.convolve)

    def chain(self, stages: Sequence[Stage], x: Maps) -> list[Maps]:
        """On a CPU, nest one loop per stage, so that each works on as many images as suits it.

        Early stages have large maps and small kernels, and are fastest on an image or two that
        stay in cache. Late stages are the opposite, and need many images per fetch of a kernel.
        """
        if not self.hardware.is_cpu or not stages:
            return super().chain(stages, x)

        def run(x: Maps) -> list[Maps]:
            outputs = self.chain(stages[:-1], x)
            return [*outputs, stages[-1](outputs[-1] if outputs else x, self)]

        most = self.micro_batch(stages, x.shape[1] * x.shape[2])
        size = max(size for size in range(1, min(most, len(x)) + 1) if len(x) % size == 0)
        if size == len(x):
            return run(x)
        outputs = lax.map(run, x.reshape(-1, size, *x.shape[1:]))
        return [y.reshape(len(x), *y.shape[2:]) for y in outputs]

    def for_layers(self, x: Maps, width: int) -> Operations:
        n, rows, columns, _ = x.shape
        is_narrow = self.hardware.is_cpu and width <= 16
        is_tiled = rows % 4 == columns % 4 == 0 and n * rows * columns >= 16 * self.hardware.lanes
        if is_narrow and is_tiled:
            return Tiled(self.units, (n, rows // 4, columns // 4))
        return self

    def micro_batch(self, stages: Sequence[Stage], pixels: int) -> int:
        """Return how many images of so many pixels the last of `stages` should take at once."""
        kernels = [u.arrays()["kernel"] for u in units_of(stages[-1]) if "kernel" in u.arrays()]
        width = math.isqrt(max(kernel.size for kernel in kernels) // 9)
        wanted = max(
            8 * width,  # enough pixels to be worth fetching the widest kernel for,
            2048 if width >= 64 else 1024,  # and a call to a matrix library, which wide layers make
            self.hardware.cache_bytes // (4 * 256),  # and as many as fit in cache at 256 channels
        )
        pixels //= (math.prod(stage.shrink for stage in stages) // stages[-1].late_shrink) ** 2
        return max(1, wanted // max(1, pixels))
