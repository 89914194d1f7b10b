"""Ways to compute a convolution on a CPU, each with an estimate of its cost.

Costs are counted in vector multiply-adds, from the machine's vector width and cache size, so the
cheapest form can differ from one machine, layer and batch size to the next.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from advprob_jax.classifiers.layers import Maps
from advprob_jax.classifiers.winograd import (
    MAX_PRODUCTS,
    Winograd,
    combine,
    doubling,
    halving,
    winograd,
)
from advprob_jax.runtime.hardware import Hardware

# Multiply-adds that fit in the time to write a vector to cache, and to fetch a float from memory.
_WRITE, _FETCH = 14, 3.75
_SHARED_CACHE_BYTES = 2**22  # how much of the last level one layer's kernel can count on
_TILES = (2, 3, 4)

fence = lax.optimization_barrier  # keeps XLA from fusing what comes before with what comes after


class Problem(NamedTuple):
    """The sizes of a convolution. Height and width are the output's."""

    batch: int
    height: int
    width: int
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Direct:
    """XLA's own convolution, or a matrix product for a 1×1 kernel."""

    taps: int
    stride: int = 1

    def span(self, outputs: int, axis: int) -> int:
        """Return how many inputs this form reads along an axis in order to give `outputs`."""
        return (outputs - 1) * self.stride + self.taps

    def prepare(self, kernel: np.ndarray) -> np.ndarray:
        return kernel[0, 0] if self.taps == 1 else kernel

    def __call__(self, x: Maps, kernel: Array) -> Maps:
        """Convolve `x`, which is already padded."""
        if self.taps == 1:
            return multiply(x, kernel)
        return native(x, kernel, self.stride, 0)

    def cost(self, p: Problem, hardware: Hardware) -> float:
        inputs = self.taps**2 * p.inputs
        return 1.15 * _product_cost(hardware, 1, math.prod(p[:3]), inputs, p.outputs)


@dataclass(frozen=True)
class Tiles:
    """Winograd along both axes. It has the fewest multiplications, and suits wide layers."""

    algorithm: Winograd

    def span(self, outputs: int, axis: int) -> int:
        return self.algorithm.span(outputs)

    def prepare(self, kernel: np.ndarray) -> list[np.ndarray]:
        return list(self.algorithm.square(kernel))

    def __call__(self, x: Maps, kernels: list[Array]) -> Maps:
        """Take one row of products at a time, so that it is still in cache when it is joined."""
        algorithm, rows = self.algorithm, []
        windows = algorithm.windows(x, 1)
        for weights, kernel in zip(algorithm.data, kernels, strict=True):
            row = combine(weights[None], windows, 0)[0]
            row = fence(row) if np.count_nonzero(weights) > 1 else row
            rows.append(fence(algorithm.join(multiply(algorithm.split(row, 2), kernel), into=3)))
        y = algorithm.join(rows, into=2)
        return y.reshape(len(y), y.shape[1] * y.shape[2], -1, y.shape[-1])

    def cost(self, p: Problem, hardware: Hardware) -> float:
        (tile, products), step = self.algorithm.output.shape, self.algorithm.step
        tiles = p.batch * -(-p.height // tile) * -(-p.width // tile)
        moves = sum(
            tiles * (products**2 + products * side + side**2) * _vectors(channels, hardware)
            for side, channels in [(step, p.inputs), (tile, p.outputs)]
        )
        return _product_cost(hardware, products**2, tiles, p.inputs, p.outputs) + _WRITE * moves


@dataclass(frozen=True)
class Rows:
    """Winograd down the rows only, for layers too narrow to fill a vector.

    The kernel's columns widen the matrix product instead. With `spread` they join the output
    channels, and shifted sums follow. Without it they join the input channels.
    """

    algorithm: Winograd
    spread: bool

    @property
    def taps(self) -> int:
        return self.algorithm.kernel.shape[1]

    def span(self, outputs: int, axis: int) -> int:
        return self.algorithm.span(outputs) if axis == 1 else outputs + self.taps - 1

    def prepare(self, kernel: np.ndarray) -> np.ndarray:
        rows = np.tensordot(self.algorithm.kernel, kernel, 1)
        if self.spread:
            return rows.swapaxes(1, 2).reshape(len(rows), kernel.shape[2], -1)
        return rows.reshape(len(rows), -1, kernel.shape[3])

    def __call__(self, x: Maps, kernel: Array) -> Maps:
        algorithm, taps, width = self.algorithm, self.taps, x.shape[2] - self.taps + 1
        if not self.spread:
            x = jnp.concatenate([x[:, :, j : j + width] for j in range(taps)], axis=-1)
        y = algorithm.join(multiply(algorithm.split(x, 1), kernel), into=2)
        y = y.reshape(len(y), -1, *y.shape[3:])
        if not self.spread:
            return y
        parts = jnp.split(y, taps, axis=-1)
        return sum((parts[j][:, :, j : j + width] for j in range(1, taps)), parts[0][:, :, :width])

    def cost(self, p: Problem, hardware: Hardware) -> float:
        tile, products = self.algorithm.output.shape
        strips = p.batch * -(-p.height // tile) * (p.width + self.spread * (self.taps - 1))
        inputs = p.inputs * (1 if self.spread else self.taps)
        outputs = p.outputs * (self.taps if self.spread else 1)
        moves = strips * (products + tile) * (inputs + outputs) / hardware.lanes
        return _product_cost(hardware, products, strips, inputs, outputs) + _WRITE * moves


@dataclass(frozen=True)
class Parities:
    """Stride 2, or its pullback, at stride 1: the four parities of a pixel become channels.

    It multiplies by some zeros, but makes a narrow layer's products four times as wide.
    """

    form: Direct | Tiles | Rows
    is_pullback: bool

    def span(self, outputs: int, axis: int) -> int:
        if self.is_pullback:
            return self.form.span(-(-outputs // 2), axis)
        return 2 * self.form.span(outputs, axis)

    def prepare(self, kernel: np.ndarray) -> Any:
        taps, (inputs, outputs) = len(kernel) // 2 + 1, kernel.shape[2:]
        kernel = np.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])
        kernel = kernel.reshape(taps, 2, taps, 2, inputs, outputs)
        if self.is_pullback:
            kernel = kernel[:, ::-1, :, ::-1].transpose(0, 2, 4, 1, 3, 5)
            return self.form.prepare(kernel.reshape(taps, taps, inputs, -1))
        return self.form.prepare(kernel.swapaxes(1, 2).reshape(taps, taps, -1, outputs))

    def __call__(self, x: Maps, kernel: Any) -> Maps:
        if self.is_pullback:
            n, h, w, c = (y := self.form(x, kernel)).shape
            return y.reshape(n, h, w, 2, -1).swapaxes(2, 3).reshape(n, 2 * h, 2 * w, c // 4)
        n, h, w, c = x.shape
        x = x.reshape(n, h // 2, 2, w // 2, -1).swapaxes(2, 3).reshape(n, h // 2, w // 2, 4 * c)
        return self.form(x, kernel)

    def cost(self, p: Problem, hardware: Hardware) -> float:
        if self.is_pullback:
            height, width = -(-p.height // 2), -(-p.width // 2)
            p = p._replace(height=height, width=width, outputs=4 * p.outputs)
        else:
            p = p._replace(inputs=4 * p.inputs)
        moves = math.prod(p[:3]) * _vectors(p.outputs if self.is_pullback else p.inputs, hardware)
        return self.form.cost(p, hardware) + 2 * _WRITE * moves


@dataclass(frozen=True)
class Skipping:
    """A 1×1 kernel at stride 2, which reads one pixel in four. Its pullback gives the rest 0."""

    is_pullback: bool

    def span(self, outputs: int, axis: int) -> int:
        return -(-outputs // 2) if self.is_pullback else 2 * outputs

    def prepare(self, kernel: np.ndarray) -> np.ndarray:
        return kernel[0, 0]

    def __call__(self, x: Maps, kernel: Array) -> Maps:
        if not self.is_pullback:
            return multiply(x[:, ::2, ::2], kernel)
        n, h, w, c = (y := multiply(x, kernel)).shape
        y = jnp.pad(y[:, :, None], [(0, 0), (0, 0), (0, 1), (0, 0), (0, c)])
        return y.reshape(n, 2 * h, 2 * w, c)

    def cost(self, p: Problem, hardware: Hardware) -> float:
        return Direct(1).cost(p, hardware) / (4 if self.is_pullback else 1)


Form = Direct | Tiles | Rows | Parities | Skipping


@functools.cache
def candidates(taps: int, stride: int, *, is_pullback: bool) -> list[Form]:
    """Return the forms for a convolution or its pullback."""
    if stride == 1:
        return [*_unstrided(taps)]
    if taps == 1:
        return [Skipping(is_pullback)]
    forms: list[Form] = [Parities(form, is_pullback) for form in _unstrided(taps // 2 + 1)]
    if taps == 3:
        forms += [Tiles((doubling if is_pullback else halving)(tile)) for tile in _TILES]
    return forms if is_pullback else [Direct(taps, stride), *forms]


def _unstrided(taps: int) -> list[Direct | Tiles | Rows]:
    fitting = [winograd(tile, taps) for tile in _TILES if 1 < taps <= MAX_PRODUCTS - tile + 1]
    forms = [
        form for each in fitting for form in (Tiles(each), Rows(each, True), Rows(each, False))
    ]
    return [Direct(taps), *forms]


def native(x: Maps, kernel: Array, stride: int, padding: int) -> Maps:
    layouts, sides = ("NHWC", "HWIO", "NHWC"), [(padding, padding)] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), sides, None, None, layouts)


def multiply(x: Array, kernel: Array) -> Array:
    """Multiply the channels of `x` by a matrix, or those of each `x[i]` by `kernel[i]`."""
    return (x.reshape(*kernel.shape[:-2], -1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)


def _product_cost(hardware: Hardware, count: int, rows: int, inputs: int, outputs: int) -> float:
    # A product one vector wide waits for its loads, and each starts with a little overhead.
    vectors = max(_vectors(outputs, hardware), 1.5)
    is_cached = 4 * count * inputs * outputs <= _SHARED_CACHE_BYTES
    load = _WRITE if is_cached else _FETCH * hardware.lanes
    return count * vectors * (rows * (inputs + 4) + inputs * load)


def _vectors(channels: int, hardware: Hardware) -> int:
    return -(-channels // hardware.lanes)
