"""Winograd's minimal filtering along one axis: `tile` outputs from `tile + taps - 1` products."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

# Points near the unit circle round less than the textbook's 0, ±1 and ±2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
MAX_PRODUCTS = len(_POINTS) + 1


class Winograd(NamedTuple):
    """The matrices for which `correlate(x, k) == output @ ((kernel @ k) * (data @ x))`."""

    data: np.ndarray
    kernel: np.ndarray
    output: np.ndarray

    def split(self, x: Array, axis: int, into: int) -> Array:
        """Transform the overlapping windows along `axis`, stacking the products at `into`."""
        tile, products = self.output.shape
        end = x.shape[axis] - products + 1
        windows = [lax.slice_in_dim(x, i, end + i, tile, axis) for i in range(products)]
        return combine(self.data, windows, into)

    def join(self, y: Array, into: int) -> Array:
        """Turn the products along the first axis into a tile's outputs, stacked at `into`."""
        return combine(self.output, list(y), into)


@functools.cache
def winograd(tile: int, taps: int) -> Winograd:
    """Derive the algorithm by transposing polynomial interpolation.

    Examples:
        >>> data, kernel, output = winograd(tile=2, taps=3)
        >>> (output @ ((kernel @ [1, 0, -1]) * (data @ [1, 2, 4, 8]))).round(6).tolist()
        [-3.0, -6.0]
    """
    products = tile + taps - 1

    def evaluate(terms: int) -> np.ndarray:
        finite = np.vander(_POINTS[: products - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])  # the last point is at infinity

    data = np.linalg.inv(evaluate(products)).T.round(12)
    # Scaling each row to end in 1 saves multiplications; the kernel makes up for it.
    scale = np.array([[row[row != 0][-1]] for row in data])
    return Winograd(data / scale, evaluate(taps) * scale, evaluate(tile).T)


def combine(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Multiply by a small sparse matrix, as sums: a matrix product would be slower."""
    rows = [[float(c) * part for c, part in zip(row, parts, strict=True) if c] for row in matrix]
    return jnp.stack([functools.reduce(jnp.add, terms) for terms in rows], axis)
