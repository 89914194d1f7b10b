"""Winograd's minimal filtering along one axis: `tile` outputs from `tile + taps - 1` products."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

# Points near the unit circle round less than the textbook's 0, ±1 and ±2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
MAX_PRODUCTS = len(_POINTS) + 1


@dataclass(frozen=True, eq=False)
class Winograd:
    """The matrices for which `correlate(x, k) == output @ ((kernel @ k) * (data @ x))`.

    `x` is one of several overlapping windows, which begin `step` apart.
    """

    data: np.ndarray
    kernel: np.ndarray
    output: np.ndarray
    step: int

    def span(self, outputs: int) -> int:
        """Return the length of the windows that give at least so many outputs."""
        return (outputs - 1) // len(self.output) * self.step + self.data.shape[1]

    def square(self, kernel: np.ndarray) -> np.ndarray:
        """Transform a square kernel along both axes."""
        both, products = np.kron(self.kernel, self.kernel).astype(np.float32), len(self.kernel)
        return np.tensordot(both.reshape(products, products, *kernel.shape[:2]), kernel, 2)

    def windows(self, x: Array, axis: int) -> list[Array]:
        """Return the first value of every window along `axis`, then the second, and so on."""
        size = self.data.shape[1]
        end = x.shape[axis] - size + 1
        return [lax.slice_in_dim(x, i, end + i, self.step, axis) for i in range(size)]

    def split(self, x: Array, axis: int) -> Array:
        """Transform the windows along `axis`, stacking the products on a new first axis."""
        return combine(self.data, self.windows(x, axis), 0)

    def join(self, y: Array | Sequence[Array], into: int) -> Array:
        """Turn the products along the first axis into a tile's outputs, stacked at `into`."""
        return combine(self.output, list(y), into)


@functools.cache
def winograd(tile: int, taps: int) -> Winograd:
    """Derive the algorithm by transposing polynomial interpolation.

    Examples:
        >>> w = winograd(tile=2, taps=3)
        >>> (w.output @ ((w.kernel @ [1, 0, -1]) * (w.data @ [1, 2, 4, 8]))).round(6).tolist()
        [-3.0, -6.0]
    """
    products = tile + taps - 1

    def evaluate(terms: int) -> np.ndarray:
        finite = np.vander(_POINTS[: products - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])  # the last point is at infinity

    data = np.linalg.inv(evaluate(products)).T.round(12)
    # Scaling each row to end in 1 saves multiplications; the kernel makes up for it.
    scale = np.array([[row[row != 0][-1]] for row in data])
    return Winograd(data / scale, evaluate(taps) * scale, evaluate(tile).T, tile)


@functools.cache
def halving(tile: int) -> Winograd:
    """Three taps at stride 2, in `2 * tile + 1` products.

    The outer taps meet every other input, as two taps do at stride 1. The middle one meets the
    rest, and needs no transform.
    """
    outer, inputs, taps = winograd(tile, 2), np.eye(2 * tile + 1), np.eye(3)
    data = np.vstack([outer.data @ inputs[::2], inputs[1::2]])
    kernel = np.vstack([outer.kernel @ taps[::2], taps[[1] * tile]])
    return Winograd(data, kernel, np.hstack([outer.output, np.eye(tile)]), 2 * tile)


@functools.cache
def doubling(tile: int) -> Winograd:
    """The pullback of `halving`, for a flipped kernel: the two parts give alternate outputs."""
    outer, outputs = winograd(tile, 2), np.eye(2 * tile)
    data = np.vstack([outer.data, np.eye(tile, tile + 1)])
    output = np.hstack([outputs[:, 1::2] @ outer.output, outputs[:, ::2]])
    return Winograd(data, halving(tile).kernel, output, tile)


def combine(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Multiply by a small sparse matrix, as sums: a matrix product would be slower."""
    rows = [[float(c) * part for c, part in zip(row, parts, strict=True) if c] for row in matrix]
    return jnp.stack([functools.reduce(jnp.add, terms) for terms in rows], axis)
