"""How each library names a network's tensors, and the architecture that the names imply."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

from weights_conversion.architectures import (
    Architecture,
    DenseNetArchitecture,
    ResNetArchitecture,
)

SUPPORTED = (
    "ResNet-18 to 152 (torchvision, timm, Transformers), DenseNet-121 to 201 (torchvision, timm), "
    "ODIN's DenseNet-BC, the 32-pixel ResNets of OpenOOD and Lee et al., and He's ResNet-20 to 110"
)

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    """For each role of a layer, the names of its convolution and of its norm.

    In a name, `{s}` and `{b}` count stages and blocks from 0, and `{S}` and `{B}` from 1.
    """

    name: str
    modules: dict[str, tuple[str, str]]

    def locate(self, role: str, stage: int = 0, block: int = 0) -> tuple[str, ...]:
        numbers = {"s": stage, "b": block, "S": stage + 1, "B": block + 1}
        return tuple(name.format(**numbers) for name in self.modules[role])

    def kernel(self, role: str, stage: int = 0, block: int = 0) -> str:
        return f"{self.locate(role, stage, block)[0]}.weight"

    def recognise(self, shapes: Shapes, classes: int) -> Architecture:
        """Read off the sizes. Whether every tensor agrees with them is checked later."""

        def has_block(stage: int, block: int) -> bool:
            return any(self.kernel(role, stage, block) in shapes for role in ("conv1", "conv2"))

        def depth(stage: int) -> int:
            return len(list(takewhile(lambda block: has_block(stage, block), count())))

        def widths(role: str) -> tuple[int, ...]:
            return tuple(shapes.get(self.kernel(role, stage), (0,))[0] for stage in stages)

        stages = list(takewhile(depth, count()))
        stem_width, channels, _, stem_size = shapes[self.kernel("stem")]
        sizes: dict[str, Any] = {
            "depths": tuple(map(depth, stages)),
            "stem_width": stem_width,
            "stem_size": 7 if stem_size > 3 else 3,
            "max_pool": stem_size > 3,
            "channels": channels,
            "classes": classes,
        }
        if "transition" in self.modules:
            return DenseNetArchitecture(**sizes, growth=widths("conv2")[0])
        if any(widths("conv3")):
            return ResNetArchitecture(**sizes, widths=widths("conv3"), bottlenecks=widths("conv1"))
        projection = any(widths("shortcut")) or len(stages) != 3
        return ResNetArchitecture(**sizes, widths=widths("conv1"), projection=projection)


def _resnet(name: str, shortcut: str) -> Layout:
    block = "layer{S}.{b}"
    convolutions = {f"conv{i}": (f"{block}.conv{i}", f"{block}.bn{i}") for i in (1, 2, 3)}
    projection = (f"{block}.{shortcut}.0", f"{block}.{shortcut}.1")
    return Layout(name, {"stem": ("conv1", "bn1"), "shortcut": projection, **convolutions})


def _transformers() -> Layout:
    block = "resnet.encoder.stages.{s}.layers.{b}"
    units = {"stem": "resnet.embedder.embedder", "shortcut": f"{block}.shortcut"}
    units |= {f"conv{i + 1}": f"{block}.layer.{i}" for i in range(3)}
    pairs = {role: (f"{at}.convolution", f"{at}.normalization") for role, at in units.items()}
    return Layout("transformers", pairs)


CIFAR_RESNET = _resnet("cifar", "shortcut")
TORCHVISION_RESNET = _resnet("torchvision", "downsample")
TRANSFORMERS_RESNET = _transformers()
ODIN_DENSENET = Layout(
    "odin",
    {
        "stem": ("conv1", ""),
        "norm": ("", "block{S}.layer.{b}.bn1"),
        "conv1": ("block{S}.layer.{b}.conv1", "block{S}.layer.{b}.bn2"),
        "conv2": ("block{S}.layer.{b}.conv2", ""),
        "exit": ("", "trans{S}.bn1"),
        "transition": ("trans{S}.conv1", ""),
        "final": ("", "bn1"),
    },
)
_DENSE_LAYER = "features.denseblock{S}.denselayer{B}"
TORCHVISION_DENSENET = Layout(
    "torchvision",
    {
        "stem": ("features.conv0", "features.norm0"),
        "norm": ("", f"{_DENSE_LAYER}.norm1"),
        "conv1": (f"{_DENSE_LAYER}.conv1", f"{_DENSE_LAYER}.norm2"),
        "conv2": (f"{_DENSE_LAYER}.conv2", ""),
        "exit": ("", "features.transition{S}.norm"),
        "transition": ("features.transition{S}.conv", ""),
        "final": ("", "features.norm5"),
    },
)


def find_layout(shapes: Shapes, prefix: str = "") -> Layout | None:
    """Return the layout of the network whose keys start with `prefix`, if there is one."""
    has_downsample = f"{prefix}{TORCHVISION_RESNET.kernel('shortcut', 1)}" in shapes
    resnet = TORCHVISION_RESNET if has_downsample else CIFAR_RESNET
    for layout in (resnet, TRANSFORMERS_RESNET, ODIN_DENSENET, TORCHVISION_DENSENET):
        kernels = (shapes.get(prefix + layout.kernel(role), ()) for role in ("stem", "conv1"))
        if all(len(shape) == 4 for shape in kernels):
            return layout
    return None
