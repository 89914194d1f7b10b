"""A CPU layout for narrow layers, such as DenseNet's, whose channels cannot keep vectors busy.

Maps are held as (channels, 16, tiles): each image is cut into 4×4 tiles, and vectors run across
tiles. Appending channels is then contiguous, every product is full however few the channels, and
Winograd's transforms add whole vectors.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from advprob_jax.classifiers.convolution import FrozenConvolution, flip, linear
from advprob_jax.classifiers.layers import Maps, Operations, Unit
from advprob_jax.classifiers.winograd import combine, winograd

Planes = Float[Array, "channels positions tiles"]
Grid = tuple[int, int, int]  # images, and tiles down and across

_WINOGRAD = winograd(tile=4, taps=3)
_fence = lax.optimization_barrier  # fused with its neighbours, a transpose is not vectorised


class Planar(Operations):
    """The operations for one pass through one run of layers."""

    def __init__(self, units: dict[str, Any], grid: Grid) -> None:
        self.units, self.grid = units, grid

    def enter(self, x: Maps, room: int = 0) -> Planes:
        n, rows, columns = self.grid
        x = _fence(x).reshape(n, rows, 4, columns, 4, -1).transpose(2, 4, 0, 1, 3, 5)
        x = _fence(_fence(x).reshape(-1, x.shape[-1]).T).reshape(x.shape[-1], 16, -1)
        self.buffer = jnp.pad(lax.stop_gradient(x), [(0, room), (0, 0), (0, 0)])
        return x

    def leave(self, x: Planes, *, pool: bool = False) -> Maps:
        n, rows, columns = self.grid
        side = 2 if pool else 4
        if pool:
            x = x.reshape(len(x), 2, 2, 2, 2, -1)
            x = functools.reduce(jnp.add, jnp.unstack(x, axis=2))
            x = functools.reduce(jnp.add, jnp.unstack(x, axis=3)) / 4
        x = _fence(_fence(x).reshape(len(x), -1).T).reshape(side, side, n, rows, columns, -1)
        return _fence(x.transpose(2, 3, 0, 4, 1, 5)).reshape(n, rows * side, columns * side, -1)

    def concatenate(self, x: Planes, y: Planes) -> Planes:
        """Write `y` into the buffer, which copies nothing, but differentiate a concatenation."""
        y = _fence(y)
        self.buffer = lax.dynamic_update_slice(self.buffer, lax.stop_gradient(y), (len(x), 0, 0))
        return _with_derivative_of(self.buffer[: len(x) + len(y)], _fence(jnp.concatenate([x, y])))

    def __call__(self, unit: Unit, x: Planes) -> Planes:
        convolution, scale, bias = self.units[unit.name]
        if convolution is not None:
            x = self._convolve(convolution, x)
        if scale is not None:
            x = x * scale[:, None, None]
        return x if bias is None else x + bias[:, None, None]

    def _convolve(self, convolution: FrozenConvolution, x: Planes) -> Planes:
        kernel = convolution.kernel

        @functools.cache
        def matrices() -> np.ndarray:
            if len(kernel) == 1:
                return kernel[0, 0].T
            return np.concatenate(_WINOGRAD.square(flip(kernel)))

        forward = convolution.constant("planar", jnp.float32, matrices)
        backward = convolution.constant("planar.T", jnp.float32, lambda: matrices().mT)
        forms = (_pointwise, _pointwise) if len(kernel) == 1 else (_spread, _gather)
        return linear(
            lambda x: forms[0](x, forward, self.grid), lambda y: forms[1](y, backward, self.grid)
        )(x)


@jax.custom_jvp
def _with_derivative_of(value: Array, _equal: Array) -> Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _pointwise(x: Planes, matrix: Array, _: Grid) -> Planes:
    return (matrix @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


@functools.partial(jax.jit, static_argnums=2)  # layers of one shape are traced once
def _spread(x: Planes, kernels: Array, grid: Grid) -> Planes:
    """Winograd transposed: each 4×4 tile spreads to 6×6, and its rim is added to its neighbours.

    The usual form would need the neighbours on the input side, which is four times as wide.
    """
    x = _fence(x.reshape(len(x), 4, 4, -1))
    for axis, into in [(1, 0), (2, 1)]:
        x = _fence(combine(_WINOGRAD.output.T, jnp.unstack(x, axis=axis), into))
    y = (kernels @ x.reshape(36, *x.shape[2:])).reshape(6, 6, -1, x.shape[-1])
    for axis in (0, 1):
        before, first, second, third, last, after = _fence(combine(_WINOGRAD.data.T, list(y), 0))
        first += _from_neighbour(after, grid, axis, 1)
        last += _from_neighbour(before, grid, axis, -1)
        y = _fence(jnp.stack([first, second, third, last], axis=2))
    return y.reshape(len(y), 16, -1)


@functools.partial(jax.jit, static_argnums=2)
def _gather(x: Planes, kernels: Array, grid: Grid) -> Planes:
    """Winograd as usual, which is the pullback of `_spread`."""
    x = _fence(x.reshape(len(x), 4, 4, -1))
    for axis in (0, 1):
        inner = jnp.unstack(x, axis=axis + 1)
        before, after = (_from_neighbour(inner[i], grid, axis, -i or -1) for i in (-1, 0))
        x = _fence(combine(_WINOGRAD.data, [before, *inner, after], axis))
    y = (kernels @ x.reshape(36, *x.shape[2:])).reshape(6, 6, -1, x.shape[-1])
    for _ in range(2):
        y = _fence(combine(_WINOGRAD.output, list(y), 2))
    return y.reshape(len(y), 16, -1)


def _from_neighbour(rim: Array, grid: Grid, axis: int, distance: int) -> Array:
    """Give each tile the value of the tile `distance` before it, or 0 at the image's edge."""
    position = np.indices(grid)[axis + 1].reshape(1, 1, -1) - distance
    shift = distance * (1 if axis else grid[2])
    moved = _fence(lax.pad(rim, np.float32(0), [(0, 0, 0), (0, 0, 0), (shift, -shift, 0)]))
    return jnp.where((position >= 0) & (position < grid[axis + 1]), moved, 0)
