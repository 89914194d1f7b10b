"""Ways to compute a stride-1 convolution on a CPU, each with an estimate of its cost.

Costs are counted in vector multiply-adds, from the machine's vector width and cache size, so the
cheapest form can differ from one machine, layer and batch size to the next.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from advprob_jax.classifiers.layers import Maps
from advprob_jax.classifiers.winograd import MAX_PRODUCTS, winograd
from advprob_jax.runtime.hardware import Hardware

# Multiply-adds that fit in the time to write a vector to cache, and to fetch a float from memory.
_WRITE, _FETCH = 14, 3.75


class Problem(NamedTuple):
    """The sizes of a convolution with a square kernel. Height and width are the output's."""

    batch: int
    height: int
    width: int
    taps: int
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Direct:
    """XLA's own convolution, or a matrix product for a 1×1 kernel."""

    def extent(self, size: int, axis: int) -> int:
        """Return how many outputs this form computes along an axis in order to give `size`."""
        return size

    def prepare(self, kernel: np.ndarray) -> np.ndarray:
        return kernel[0, 0] if len(kernel) == 1 else kernel

    def __call__(self, x: Maps, kernel: Array, taps: int) -> Maps:
        """Convolve `x`, which is already padded."""
        if taps == 1:
            return _multiply(x[None], kernel[None])[0]
        return native(x, kernel, 1, 0)

    def cost(self, p: Problem, hardware: Hardware) -> float:
        return 1.15 * _product_cost(hardware, 1, math.prod(p[:3]), p.taps**2 * p.inputs, p.outputs)


@dataclass(frozen=True)
class Tiles:
    """Winograd along both axes. It has the fewest multiplications, and suits wide layers."""

    tile: int

    def extent(self, size: int, axis: int) -> int:
        return _round_up(size, self.tile)

    def prepare(self, kernel: np.ndarray) -> np.ndarray:
        transform = winograd(self.tile, len(kernel)).kernel
        both = np.kron(transform, transform).astype(np.float32)
        return np.tensordot(both, kernel.reshape(-1, *kernel.shape[2:]), 1)

    def __call__(self, x: Maps, kernel: Array, taps: int) -> Maps:
        algorithm = winograd(self.tile, taps)
        x = algorithm.split(algorithm.split(x, 1, into=0), 3, into=1)
        y = _multiply(x.reshape(-1, *x.shape[2:]), kernel).reshape(*x.shape[:-1], -1)
        y = algorithm.join(algorithm.join(y, into=3), into=4)
        n, rows, _, columns, _, c = y.shape
        return y.reshape(n, rows * self.tile, columns * self.tile, c)

    def cost(self, p: Problem, hardware: Hardware) -> float:
        products = self.tile + p.taps - 1
        tiles = p.batch * -(-p.height // self.tile) * -(-p.width // self.tile)
        written = tiles * (products**2 + products * self.tile + self.tile**2)
        moves = written * (_vectors(p.inputs, hardware) + _vectors(p.outputs, hardware))
        return _product_cost(hardware, products**2, tiles, p.inputs, p.outputs) + _WRITE * moves


@dataclass(frozen=True)
class Rows:
    """Winograd down the rows only, for layers too narrow to fill a vector.

    The kernel's columns widen the matrix product instead. With `spread` they join the output
    channels, and shifted sums follow. Without it they join the input channels.
    """

    tile: int
    spread: bool

    def extent(self, size: int, axis: int) -> int:
        return _round_up(size, self.tile) if axis == 1 else size

    def prepare(self, kernel: np.ndarray) -> np.ndarray:
        rows = np.tensordot(winograd(self.tile, len(kernel)).kernel, kernel, 1)
        if self.spread:
            return rows.swapaxes(1, 2).reshape(len(rows), kernel.shape[2], -1)
        return rows.reshape(len(rows), -1, kernel.shape[3])

    def __call__(self, x: Maps, kernel: Array, taps: int) -> Maps:
        algorithm, width = winograd(self.tile, taps), x.shape[2] - taps + 1
        if not self.spread:
            x = jnp.concatenate([x[:, :, j : j + width] for j in range(taps)], axis=-1)
        y = algorithm.join(_multiply(algorithm.split(x, 1, into=0), kernel), into=2)
        y = y.reshape(len(y), -1, *y.shape[3:])
        if not self.spread:
            return y
        parts = jnp.split(y, taps, axis=-1)
        return sum((parts[j][:, :, j : j + width] for j in range(1, taps)), parts[0][:, :, :width])

    def cost(self, p: Problem, hardware: Hardware) -> float:
        products = self.tile + p.taps - 1
        strips = p.batch * -(-p.height // self.tile) * (p.width + self.spread * (p.taps - 1))
        inputs = p.inputs * (1 if self.spread else p.taps)
        outputs = p.outputs * (p.taps if self.spread else 1)
        moves = strips * (products + self.tile) * (inputs + outputs) / hardware.lanes
        return _product_cost(hardware, products, strips, inputs, outputs) + _WRITE * moves


Form = Direct | Tiles | Rows


def candidates(taps: int) -> list[Form]:
    tiles = range(2, min(4, MAX_PRODUCTS - taps + 1) + 1) if taps > 1 else ()
    forms = [form for n in tiles for form in (Tiles(n), Rows(n, True), Rows(n, False))]
    return [Direct(), *forms]


def native(x: Maps, kernel: Array, stride: int, padding: int) -> Maps:
    layouts, sides = ("NHWC", "HWIO", "NHWC"), [(padding, padding)] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), sides, None, None, layouts)


def _multiply(x: Array, kernel: Array) -> Array:
    """Multiply each `x[i]` by `kernel[i]`."""
    return (x.reshape(len(x), -1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)


def _product_cost(hardware: Hardware, count: int, rows: int, inputs: int, outputs: int) -> float:
    # A product one vector wide waits for its loads, and each starts with a little overhead.
    vectors = max(_vectors(outputs, hardware), 1.5)
    is_cached = 4 * count * inputs * outputs <= 4 * hardware.cache_bytes
    load = _WRITE if is_cached else _FETCH * hardware.lanes
    return count * vectors * (rows * (inputs + 4) + inputs * load)


def _vectors(channels: int, hardware: Hardware) -> int:
    return -(-channels // hardware.lanes)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
