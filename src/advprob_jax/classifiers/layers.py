"""The parts that networks are written in, and the operations that give those parts meaning."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from weights_conversion import Weights

Maps = Float[Array, "batch height width channels"]

NORM_EPSILON = 1e-5


class Unit(nnx.Module):
    """A convolution, a batch norm, or the first followed by the second: weights alone."""

    def __init__(self, weights: Weights, name: str, *, stride: int = 1) -> None:
        self.name, self.stride = name, stride
        self.weights = nnx.Dict(
            {
                key: (nnx.BatchStat if key in ("mean", "variance") else nnx.Param)(array)
                for key, array in weights[name].items()
            }
        )

    def arrays(self) -> dict[str, Any]:
        return {name: variable.get_value() for name, variable in self.weights.items()}


def units_of(module: nnx.Module) -> list[Unit]:
    return [unit for _, unit in nnx.iter_modules(module) if isinstance(unit, Unit)]


class Stage(nnx.Module):
    """A run of layers that ends in a tap."""

    shrink: int  # by how much it divides each side
    late_shrink: int = 1  # the part of that which comes after most of its work

    def __call__(self, x: Maps, operations: Operations) -> Maps:
        raise NotImplementedError


class Operations:
    """How units are computed: for training, frozen, or as differences from a clean pass."""

    def __call__(self, unit: Unit, x: Maps) -> Maps:
        raise NotImplementedError

    def chain(self, stages: Sequence[Stage], x: Maps) -> list[Maps]:
        """Run the stages one after another, and return the output of each."""
        outputs = [x]
        for stage in stages:
            outputs.append(stage(outputs[-1], self))
        return outputs[1:]

    def for_layers(self, x: Maps, width: int) -> Operations:
        """Return the operations for a run of stride-1 layers on `x`, each with `width` outputs.

        They may have a layout of their own.
        """
        return self

    def enter(self, x: Maps, room: int = 0) -> Array:
        """Convert to this layout, with room for so many more channels."""
        return x

    def leave(self, x: Array, *, pool: bool = False) -> Maps:
        """Convert from this layout, averaging 2×2 pixels on the way if asked."""
        return average_pool(x) if pool else x

    def concatenate(self, x: Array, y: Array) -> Array:
        return jnp.concatenate([x, y], axis=-1)


@jax.custom_vjp
def relu(x: Array) -> Array:
    """A ReLU that keeps one byte per value for its pullback, and passes NaN on."""
    return lax.max(x, 0.0)  # `jnp` would trace a function anew for every layer's shape


relu.defvjp(
    lambda x: (relu(x), lax.gt(x, 0.0)),
    lambda is_on, cotangent: (lax.select(is_on, cotangent, lax.full_like(cotangent, 0)),),
)


def average_pool(x: Maps) -> Maps:
    """PyTorch's `AvgPool2d(2)`."""
    n, h, w, c = x.shape
    x = x[:, : h // 2 * 2, : w // 2 * 2].reshape(n, h // 2, 2, w // 2, 2, c)
    return jnp.add(*jnp.unstack(jnp.add(*jnp.unstack(x, axis=2)), axis=3)) / 4


def max_pool(x: Maps) -> Maps:
    """PyTorch's `MaxPool2d(3, 2, 1)`, down to which of several equal values takes the gradient.

    Written with slices because the gradient of XLA's own pooling is very slow on a CPU.
    """
    for axis in (2, 1):
        size = -(-x.shape[axis] // 2)
        padding = [(1, 2 * size + 1 - x.shape[axis]) if i == axis else (0, 0) for i in range(4)]
        x = jnp.pad(x, padding, constant_values=-jnp.inf)
        pairs = x.reshape(*x.shape[:axis], size + 1, 2, *x.shape[axis + 1 :])
        even, odd = jnp.unstack(pairs, axis=axis + 1)
        windows = [
            lax.slice_in_dim(values, start, start + size, axis=axis)
            for values, start in ((even, 0), (odd, 0), (even, 1))
        ]
        x = functools.reduce(lambda a, b: jnp.where(a >= b, a, b), windows)
    return x
