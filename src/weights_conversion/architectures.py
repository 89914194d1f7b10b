"""The supported networks, as sizes and as lists of layers."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

Weights = dict[str, dict[str, np.ndarray]]
"""By layer name: a `kernel` (HWIO) and a norm's `scale`, `bias`, `mean` and `variance`.

The layer `head` has a `kernel` (embedding × classes) and a `bias`.
"""


class Layer(NamedTuple):
    """A convolution, a batch norm, or the first followed by the second."""

    role: str
    stage: int
    block: int
    inputs: int
    outputs: int
    size: int  # the kernel's side, or 0 for a norm alone
    has_norm: bool = True

    @property
    def name(self) -> str:
        return f"{self.role}_{self.stage}_{self.block}"


@dataclass(frozen=True, kw_only=True)
class _Sizes:
    depths: tuple[int, ...]
    stem_width: int
    stem_size: int = 3  # a 7×7 stem has stride 2
    max_pool: bool = False
    channels: int = 3
    classes: int = 10

    def to_json(self) -> dict[str, Any]:
        family = next(name for name, kind in _FAMILIES.items() if isinstance(self, kind))
        return {"family": family, **asdict(self)}

    def _stem(self, *, has_norm: bool) -> Layer:
        return Layer("stem", 0, 0, self.channels, self.stem_width, self.stem_size, has_norm)


@dataclass(frozen=True, kw_only=True)
class ResNetArchitecture(_Sizes):
    """A residual network whose stages after the first each halve the resolution."""

    widths: tuple[int, ...]
    bottlenecks: tuple[int, ...] = ()  # each stage's inner width; empty for basic blocks
    projection: bool = True  # otherwise shortcuts subsample and pad channels with zeros
    stride_first: bool = False  # a bottleneck strides in its first 1×1, not in its 3×3

    @property
    def name(self) -> str:
        return f"ResNet-{sum(self.depths) * (3 if self.bottlenecks else 2) + 2}"

    def layers(self) -> Iterator[Layer]:
        yield self._stem(has_norm=True)
        inputs = self.stem_width
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
            for block in range(depth):
                if self.projection and (inputs != width or (stage and not block)):
                    yield Layer("shortcut", stage, block, inputs, width, 1)
                if self.bottlenecks:
                    inner = self.bottlenecks[stage]
                    yield Layer("conv1", stage, block, inputs, inner, 1)
                    yield Layer("conv2", stage, block, inner, inner, 3)
                    yield Layer("conv3", stage, block, inner, width, 1)
                else:
                    yield Layer("conv1", stage, block, inputs, width, 3)
                    yield Layer("conv2", stage, block, width, width, 3)
                inputs = width


@dataclass(frozen=True, kw_only=True)
class DenseNetArchitecture(_Sizes):
    """A DenseNet-BC: bottleneck layers, and transitions that halve channels and resolution."""

    growth: int

    @property
    def name(self) -> str:
        return f"DenseNet-{2 * sum(self.depths) + len(self.depths) + 1}"

    def layers(self) -> Iterator[Layer]:
        yield self._stem(has_norm=self.max_pool)
        width = self.stem_width
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                yield Layer("norm", stage, block, width, width, 0)
                yield Layer("conv1", stage, block, width, 4 * self.growth, 1)
                yield Layer("conv2", stage, block, 4 * self.growth, self.growth, 3, has_norm=False)
                width += self.growth
            if stage == len(self.depths) - 1:
                yield Layer("final", stage, 0, width, width, 0)
            else:
                yield Layer("exit", stage, 0, width, width, 0)
                yield Layer("transition", stage, 0, width, width // 2, 1, has_norm=False)
                width //= 2


Architecture = ResNetArchitecture | DenseNetArchitecture
_FAMILIES = {"resnet": ResNetArchitecture, "densenet": DenseNetArchitecture}


def architecture_from_json(description: dict[str, Any]) -> Architecture:
    """Invert `to_json`."""
    sizes: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in description.items()
    }
    return _FAMILIES[sizes.pop("family")](**sizes)
