"""A network while it learns: fresh weights, batch statistics, augmentation and one SGD step."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from advprob_jax.classifiers.forms import native
from advprob_jax.classifiers.layers import NORM_EPSILON, Maps, Operations, Unit
from advprob_jax.classifiers.networks import Network
from weights_conversion import Architecture, Weights

_RUNNING = ("mean", "variance")
_NORM_MOMENTUM = 0.1


class State(NamedTuple):
    parameters: Any
    running: Any  # each norm's mean and variance
    optimiser: Any

    @classmethod
    def of(cls, weights: Weights, optimiser: optax.GradientTransformation) -> State:
        parameters, running = (
            {
                name: {key: a for key, a in arrays.items() if (key in _RUNNING) == is_running}
                for name, arrays in weights.items()
            }
            for is_running in (False, True)
        )
        return cls(parameters, running, optimiser.init(parameters))

    @property
    def weights(self) -> Weights:
        return {name: arrays | self.running[name] for name, arrays in self.parameters.items()}


def initial_weights(architecture: Architecture, seed: int) -> Weights:
    """He's normal kernels, neutral norms, and a head as PyTorch starts one."""
    random, weights = np.random.default_rng(seed), {}
    layers = list(architecture.layers())
    for layer in layers:
        arrays = weights[layer.name] = {}
        if layer.size:
            shape = (layer.size, layer.size, layer.inputs, layer.outputs)
            arrays["kernel"] = random.normal(0, math.sqrt(2 / math.prod(shape[:3])), shape)
        if layer.has_norm:
            ones, zeros = np.ones(layer.outputs), np.zeros(layer.outputs)
            arrays |= {"scale": ones, "bias": zeros, "mean": zeros, "variance": ones}
    width = layers[-1].outputs
    kernel = random.uniform(-1, 1, (width, architecture.classes)) / math.sqrt(width)
    weights["head"] = {"kernel": kernel, "bias": np.zeros(architecture.classes)}
    return jax.tree.map(lambda array: array.astype(np.float32), weights)


@dataclass
class Learning(Operations):
    """Normalises by the batch's own statistics, and notes the new running ones as PyTorch does."""

    running: dict[str, dict[str, Array]] = field(default_factory=dict)

    def __call__(self, unit: Unit, x: Maps) -> Maps:
        arrays = unit.arrays()
        if "kernel" in arrays:
            x = native(x, arrays["kernel"], unit.stride, len(arrays["kernel"]) // 2)
        if "scale" not in arrays:
            return x
        count, mean, variance = math.prod(x.shape[:3]), x.mean((0, 1, 2)), x.var((0, 1, 2))
        seen = {"mean": mean, "variance": variance * count / max(1, count - 1)}
        self.running[unit.name] = {
            key: arrays[key] + _NORM_MOMENTUM * (seen[key] - arrays[key]) for key in _RUNNING
        }
        scale = arrays["scale"] * lax.rsqrt(variance + NORM_EPSILON)
        return x * scale[None, None, None] + (arrays["bias"] - mean * scale)[None, None, None]


def augment(pixels: Maps, key: Array, *, flip: bool) -> Maps:
    """Shift each image by up to an eighth of its size, and mirror half of them."""
    shift_key, flip_key = jax.random.split(key)
    reach = min(pixels.shape[1:3]) // 8
    padded = jnp.pad(pixels, [(0, 0), (reach, reach), (reach, reach), (0, 0)])
    corners = jax.random.randint(shift_key, (len(pixels), 3), 0, 2 * reach + 1).at[:, 2].set(0)
    shifted = jax.vmap(lambda x, at: lax.dynamic_slice(x, at, pixels.shape[1:]))(padded, corners)
    is_mirrored = jax.random.bernoulli(flip_key, 0.5 * flip, (len(pixels), 1, 1, 1))
    return jnp.where(is_mirrored, shifted[:, :, ::-1], shifted)


def descend(
    architecture: Architecture,
    optimiser: optax.GradientTransformation,
    state: State,
    x: Maps,
    labels: Array,
) -> tuple[State, Array]:
    """Take one step down the cross-entropy of normalised images. Return the loss too."""

    def loss(parameters: Any) -> tuple[Array, Any]:
        network = Network(architecture, state._replace(parameters=parameters).weights)
        logits, _ = network(x, operations := Learning())
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.mean(losses), operations.running

    (value, running), gradients = jax.value_and_grad(loss, has_aux=True)(state.parameters)
    updates, moments = optimiser.update(gradients, state.optimiser, state.parameters)
    return State(
        optax.apply_updates(state.parameters, updates), state.running | running, moments
    ), value
