"""A CPU layout for narrow layers, such as DenseNet's, whose channels cannot keep vectors busy.

Each image is cut into 4×4 tiles, and a plane holds one of the 16 pixels of every tile in a row of
tiles. Winograd's transforms then add whole planes, however few the channels, one row's planes stay
in the first-level cache while they do, and nothing is padded between layers.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from advprob_jax.classifiers.convolution import FrozenConvolution, flip, linear
from advprob_jax.classifiers.forms import fence, multiply
from advprob_jax.classifiers.layers import Maps, Operations, Unit, average_pool
from advprob_jax.classifiers.winograd import winograd

Planes = Float[Array, "rows*16 columns*images channels"]
Grid = tuple[int, int, int]  # images, and tiles down and across

_WINOGRAD = winograd(tile=4, taps=3)
# A tile's four pixels, from its six products and then from the last product of the tile before and
# the first of the tile after. No other product of theirs reaches it.
_OVERLAPPING = np.column_stack(
    [_WINOGRAD.data.T[1:5], [_WINOGRAD.data[5, 5], 0, 0, 0], [0, 0, 0, _WINOGRAD.data[0, 0]]]
)


class Tiled(Operations):
    """The operations for one pass through one run of layers."""

    def __init__(self, units: dict[str, Any], grid: Grid) -> None:
        self.units, self.grid = units, grid

    def enter(self, x: Maps, room: int = 0) -> Planes:
        n, rows, columns = self.grid
        x = fence(x).reshape(n, rows, 4, columns, 4, -1).transpose(1, 2, 4, 3, 0, 5)
        x = fence(x.reshape(16 * rows, -1, x.shape[-1]))
        self.buffer = jnp.pad(lax.stop_gradient(x), [(0, 0), (0, 0), (0, room)])
        return x

    def leave(self, x: Planes, *, pool: bool = False) -> Maps:
        n, rows, columns = self.grid
        side = 2 if pool else 4
        x = average_pool(x.reshape(rows, 4, 4, -1)) if pool else x
        x = fence(x).reshape(rows, side, side, columns, n, -1).transpose(4, 0, 1, 3, 2, 5)
        return fence(x).reshape(n, rows * side, columns * side, -1)

    def concatenate(self, x: Planes, y: Planes) -> Planes:
        """Write `y` into the buffer, which copies nothing, but differentiate a concatenation."""
        y, used = fence(y), x.shape[-1]
        self.buffer = lax.dynamic_update_slice(self.buffer, lax.stop_gradient(y), (0, 0, used))
        both = fence(lax.concatenate([x, y], 2))
        return _with_derivative_of(self.buffer[..., : both.shape[-1]], both)

    def __call__(self, unit: Unit, x: Planes) -> Planes:
        folded = self.units[unit.name]
        if folded.convolution is None or folded.bias is None:
            return folded.apply(x, self._convolve)
        # The next transform reads whole planes, and would divide to find each value's channel.
        y = self._convolve(folded.convolution, x)
        biases = fence(jnp.tile(folded.bias, (1, y.shape[1])))
        return (y.reshape(len(y), -1) + biases).reshape(y.shape)

    def _convolve(self, convolution: FrozenConvolution, x: Planes) -> Planes:
        kernel, grid = convolution.kernel, self.grid
        forward, backward = convolution.constant("tiled", jnp.float32, lambda: _prepare(kernel))
        if len(kernel) == 1:
            return linear(lambda x: multiply(x, forward), lambda y: multiply(y, backward))(x)
        inputs, outputs = kernel.shape[2:]
        return linear(
            lambda x: _spread(x, forward, grid)[..., :outputs],
            lambda y: _gather(y, backward, grid)[..., :inputs],
        )(x)


@jax.custom_jvp
def _with_derivative_of(value: Array, _equal: Array) -> Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _prepare(kernel: np.ndarray) -> list[np.ndarray]:
    """Return a matrix per product, for the convolution and then for its pullback.

    Winograd's get zero columns, up to a whole number of vectors.
    """
    if len(kernel) == 1:
        return [kernel[0, 0], kernel[0, 0].T]
    matrices = np.concatenate(_WINOGRAD.square(flip(kernel)))
    return [np.pad(m, [(0, 0), (0, 0), (0, -m.shape[-1] % 8)]) for m in (matrices.mT, matrices)]


@functools.partial(jax.jit, static_argnums=2)  # layers of one shape are traced once
def _spread(x: Planes, kernels: Array, grid: Grid) -> Planes:
    """Winograd transposed: each 4×4 tile spreads to 6×6, and its rim is added to its neighbours.

    The usual form would need the neighbours on the input side, which is four times as wide.
    """
    x = fence(x.reshape(grid[1], 4, 4, -1))
    for _ in range(2):
        x = _transform(_WINOGRAD.output.T, jnp.unstack(x, axis=1))
    y = _products(x, kernels)
    for axis in (0, 1):
        parts = jnp.unstack(y, axis=1)
        y = _transform(_OVERLAPPING, [*parts, *_rims(parts, grid, axis)])
    return y.reshape(16 * grid[1], -1, kernels.shape[-1])


@functools.partial(jax.jit, static_argnums=2)
def _gather(x: Planes, kernels: Array, grid: Grid) -> Planes:
    """Winograd as usual, which is the pullback of `_spread`."""
    x = fence(x.reshape(grid[1], 4, 4, -1))
    for axis in (0, 1):
        parts = jnp.unstack(x, axis=1)
        before, after = _rims(parts, grid, axis)
        x = _transform(_WINOGRAD.data, [before, *parts, after])
    y = _products(x, kernels)
    for _ in range(2):
        y = _transform(_WINOGRAD.output, jnp.unstack(y, axis=1))
    return y.reshape(16 * grid[1], -1, kernels.shape[-1])


def _transform(matrix: np.ndarray, parts: Sequence[Array]) -> Array:
    """Mix the parts from a tile's first axis into a new second one. Twice restores their order.

    Skipping the matrix's zeros would take a loop per output, and each would fetch the parts again.
    """
    columns = matrix.T.astype(np.float32)[:, None, None, :, None]
    terms = (column * part[:, :, None] for column, part in zip(columns, parts, strict=True))
    return fence(functools.reduce(jnp.add, terms))


def _rims(parts: Sequence[Array], grid: Grid, axis: int) -> tuple[Array, Array]:
    """Return the last part of the tile before and the first of the tile after, or 0 at an edge."""

    def shift(part: Array, tiles: int) -> Array:
        if axis == 0:
            return lax.pad(part, 0.0, [(tiles, -tiles, 0), (0, 0, 0), (0, 0, 0)])
        # Fused with its reader, a shift along the last axis would keep that from using vectors.
        values = tiles * part.shape[-1] // grid[2]
        return fence(lax.pad(part, 0.0, [(0, 0, 0), (0, 0, 0), (values, -values, 0)]))

    return shift(parts[-1], 1), shift(parts[0], -1)


def _products(x: Array, kernels: Array) -> Array:
    """Multiply each of a row's 6×6 planes by its own matrix.

    A library call for products this small is mostly overhead. Summing in two levels takes few
    operations to compile, and XLA makes one loop of them if the outer has no more than 15 terms.
    """
    rows, inputs = len(x), kernels.shape[1]
    x, groups = fence(x.reshape(rows, 36, -1, inputs)), inputs // math.gcd(inputs, 8)
    pairs = zip(jnp.split(x, groups, 3), jnp.split(kernels, groups, 1), strict=True)
    sums = sum(values[..., None] * weights[None, :, None] for values, weights in pairs)
    return fence(fence(sum(jnp.unstack(sums, axis=3))).reshape(rows, 6, 6, -1))
