"""ResNet and DenseNet, each written once for inference, probing and training."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from advprob_jax.classifiers.layers import (
    Maps,
    Operations,
    Stage,
    Unit,
    max_pool,
    relu,
    units_of,
)
from weights_conversion import Architecture, DenseNetArchitecture, ResNetArchitecture, Weights


class Network(nnx.Module):
    """A stem, stages and a linear head. It maps normalised images to logits and taps."""

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        numbers = range(len(architecture.depths))
        if isinstance(architecture, ResNetArchitecture):
            stages = [ResidualStage(architecture, weights, number) for number in numbers]
        else:
            stages = [DenseStage(architecture, weights, number) for number in numbers]
        self.stages = nnx.List([Stem(architecture, weights), *stages])
        self.head = Unit(weights, "head")
        self.tap_names = ("stem", *(f"stage{number + 1}" for number in numbers))

    def __call__(
        self, x: Maps, operations: Operations
    ) -> tuple[Float[Array, "batch classes"], dict[str, Maps]]:
        outputs = operations.chain(list(self.stages), x)
        head = self.head.arrays()
        logits = outputs[-1].mean(axis=(1, 2)) @ head["kernel"] + head["bias"]
        return logits, dict(zip(self.tap_names, outputs, strict=True))

    def weights(self) -> Weights:
        return {unit.name: jax.device_get(unit.arrays()) for unit in units_of(self)}


class Stem(Stage):
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.unit = Unit(weights, "stem_0_0", stride=2 if architecture.stem_size > 3 else 1)
        self.is_activated = "scale" in weights["stem_0_0"]
        self.pools = architecture.max_pool
        self.shrink = self.unit.stride * (2 if self.pools else 1)

    def __call__(self, x: Maps, operations: Operations) -> Maps:
        x = operations(self.unit, x)
        x = max_pool(x) if self.pools else x  # it commutes with the ReLU, and shrinks its work
        return relu(x) if self.is_activated else x


class ResidualBlock(nnx.Module):
    def __init__(
        self, architecture: ResNetArchitecture, weights: Weights, stage: int, block: int
    ) -> None:
        self.stride = 2 if stage and not block else 1
        count = 3 if architecture.bottlenecks else 2
        strided = 2 if architecture.bottlenecks and not architecture.stride_first else 1
        self.units = nnx.List(
            Unit(weights, f"conv{n}_{stage}_{block}", stride=self.stride if n == strided else 1)
            for n in range(1, count + 1)
        )
        shortcut = f"shortcut_{stage}_{block}"
        self.shortcut = Unit(weights, shortcut, stride=self.stride) if shortcut in weights else None

    def __call__(self, x: Maps, operations: Operations) -> Maps:
        first, *rest = self.units
        y = operations(first, x)
        for unit in rest:
            y = operations(unit, relu(y))
        if self.shortcut is not None:
            x = operations(self.shortcut, x)
        elif x.shape != y.shape:
            extra = (y.shape[-1] - x.shape[-1]) // 2
            x = jnp.pad(x[:, :: self.stride, :: self.stride], [(0, 0)] * 3 + [(extra, extra)])
        return relu(x + y)


class ResidualStage(Stage):
    def __init__(self, architecture: ResNetArchitecture, weights: Weights, stage: int) -> None:
        blocks = range(architecture.depths[stage])
        self.blocks = nnx.List(ResidualBlock(architecture, weights, stage, n) for n in blocks)
        self.shrink = 2 if stage else 1

    def __call__(self, x: Maps, operations: Operations) -> Maps:
        blocks = list(self.blocks)
        if self.shrink > 1:
            x = blocks.pop(0)(x, operations)
        if not blocks:
            return x
        even = operations.for_layers(x, x.shape[-1])
        x = even.enter(x)
        for block in blocks:
            x = block(x, even)
        return even.leave(x)


class DenseLayer(nnx.Module):
    def __init__(self, weights: Weights, stage: int, block: int) -> None:
        self.norm, self.conv1, self.conv2 = (
            Unit(weights, f"{role}_{stage}_{block}") for role in ("norm", "conv1", "conv2")
        )

    def __call__(self, x: Maps, operations: Operations) -> Maps:
        y = operations(self.conv1, relu(operations(self.norm, x)))
        return operations.concatenate(x, operations(self.conv2, relu(y)))


class DenseStage(Stage):
    """A dense block, then its transition or, in the last stage, the final activation."""

    def __init__(self, architecture: DenseNetArchitecture, weights: Weights, stage: int) -> None:
        blocks = range(architecture.depths[stage])
        self.layers = nnx.List(DenseLayer(weights, stage, n) for n in blocks)
        self.growth = architecture.growth
        is_last = stage == len(architecture.depths) - 1
        self.norm = Unit(weights, f"{'final' if is_last else 'exit'}_{stage}_0")
        self.transition = None if is_last else Unit(weights, f"transition_{stage}_0")
        self.shrink = self.late_shrink = 1 if is_last else 2

    def __call__(self, x: Maps, operations: Operations) -> Maps:
        dense = operations.for_layers(x, self.growth)
        x = dense.enter(x, room=self.growth * len(self.layers))
        for layer in self.layers:
            x = layer(x, dense)
        x = relu(dense(self.norm, x))
        if self.transition is None:
            return dense.leave(x)
        # Pooling commutes with a 1×1 convolution, and going first quarters its work.
        return operations(self.transition, dense.leave(x, pool=True))
