"""A CPU layout for narrow layers, such as DenseNet's, whose channels cannot keep vectors busy.

Each image is cut into 4×4 tiles, and maps are held as (16, tiles, channels). Winograd's transforms
then add long runs of memory, however few the channels, and nothing is padded between layers.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from advprob_jax.classifiers.convolution import FrozenConvolution, flip, linear
from advprob_jax.classifiers.forms import fence, multiply
from advprob_jax.classifiers.layers import Maps, Operations, Unit, average_pool
from advprob_jax.classifiers.winograd import combine, winograd

Planes = Float[Array, "positions tiles channels"]
Grid = tuple[int, int, int]  # images, and tiles down and across

_WINOGRAD = winograd(tile=4, taps=3)


class Tiled(Operations):
    """The operations for one pass through one run of layers."""

    def __init__(self, units: dict[str, Any], grid: Grid) -> None:
        self.units, self.grid = units, grid

    def enter(self, x: Maps, room: int = 0) -> Planes:
        n, rows, columns = self.grid
        x = fence(x).reshape(n, rows, 4, columns, 4, -1).transpose(2, 4, 0, 1, 3, 5)
        x = fence(x.reshape(16, -1, x.shape[-1]))
        self.buffer = jnp.pad(lax.stop_gradient(x), [(0, 0), (0, 0), (0, room)])
        return x

    def leave(self, x: Planes, *, pool: bool = False) -> Maps:
        n, rows, columns = self.grid
        side = 2 if pool else 4
        x = average_pool(x.reshape(1, 4, 4, -1)) if pool else x
        x = fence(x).reshape(side, side, n, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
        return fence(x).reshape(n, rows * side, columns * side, -1)

    def concatenate(self, x: Planes, y: Planes) -> Planes:
        """Write `y` into the buffer, which copies nothing, but differentiate a concatenation."""
        y, used = fence(y), x.shape[-1]
        self.buffer = lax.dynamic_update_slice(self.buffer, lax.stop_gradient(y), (0, 0, used))
        both = fence(lax.concatenate([x, y], 2))
        return _with_derivative_of(self.buffer[..., : both.shape[-1]], both)

    def __call__(self, unit: Unit, x: Planes) -> Planes:
        return self.units[unit.name].apply(x, self._convolve)

    def _convolve(self, convolution: FrozenConvolution, x: Planes) -> Planes:
        kernel, grid = convolution.kernel, self.grid
        forward, backward = convolution.constant("tiled", jnp.float32, lambda: _prepare(kernel))
        if len(kernel) == 1:
            return linear(lambda x: _pointwise(x, forward), lambda y: _pointwise(y, backward))(x)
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


def _pointwise(x: Planes, matrix: Array) -> Planes:
    return (x.reshape(-1, len(matrix)) @ matrix).reshape(*x.shape[:-1], -1)


@functools.partial(jax.jit, static_argnums=2)  # layers of one shape are traced once
def _spread(x: Planes, kernels: Array, grid: Grid) -> Planes:
    """Winograd transposed: each 4×4 tile spreads to 6×6, and its rim is added to its neighbours.

    The usual form would need the neighbours on the input side, which is four times as wide.
    """
    x = fence(x.reshape(4, 4, -1))
    for axis in (0, 1):
        x = fence(combine(_WINOGRAD.output.T, jnp.unstack(x, axis=axis), axis))
    y = _products(x, kernels)
    for axis in (0, 1):
        before, first, second, third, last, after = fence(combine(_WINOGRAD.data.T, list(y), 0))
        first += _from_neighbour(after, grid, axis, 1)
        last += _from_neighbour(before, grid, axis, -1)
        y = fence(jnp.stack([first, second, third, last], axis=1))
    return y.reshape(16, -1, kernels.shape[-1])


@functools.partial(jax.jit, static_argnums=2)
def _gather(x: Planes, kernels: Array, grid: Grid) -> Planes:
    """Winograd as usual, which is the pullback of `_spread`."""
    x = fence(x.reshape(4, 4, -1))
    for axis in (0, 1):
        inner = jnp.unstack(x, axis=axis)
        before, after = (_from_neighbour(inner[i], grid, axis, -i or -1) for i in (-1, 0))
        x = fence(combine(_WINOGRAD.data, [before, *inner, after], axis))
    y = _products(x, kernels)
    for _ in range(2):
        y = fence(_WINOGRAD.join(y, into=1))
    return y.reshape(16, -1, kernels.shape[-1])


def _products(x: Array, kernels: Array) -> Array:
    """Multiply each of the 6×6 planes by its own matrix."""
    inputs = kernels.shape[1]
    x = fence(x.reshape(36, -1, inputs))
    if inputs > 48:
        return fence(multiply(x, kernels).reshape(6, 6, -1))
    # A library call for products this small is mostly overhead. Summing in two levels takes few
    # operations to compile, and XLA makes one loop of them if the outer has no more than 15 terms.
    groups = inputs // math.gcd(inputs, 8)
    pairs = zip(jnp.split(x, groups, 2), jnp.split(kernels, groups, 1), strict=True)
    sums = sum(values[..., None] * rows[:, None] for values, rows in pairs)
    return fence(sum(jnp.unstack(sums, axis=2))).reshape(6, 6, -1)


def _from_neighbour(rim: Array, grid: Grid, axis: int, distance: int) -> Array:
    """Give each tile the value of the tile `distance` before it, or 0 at the image's edge."""
    channels = rim.shape[-1] // math.prod(grid)
    position = np.indices(grid)[axis + 1].repeat(channels)[None] - distance
    shift = distance * channels * (1 if axis else grid[2])
    moved = fence(lax.pad(rim, np.float32(0), [(0, 0, 0), (shift, -shift, 0)]))
    return jnp.where((position >= 0) & (position < grid[axis + 1]), moved, 0)
