"""The supported networks in PyTorch, under the keys that their checkpoints use.

Each maps normalised N×C×H×W images to logits and a list of taps.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

Outputs = tuple[Tensor, list[Tensor]]


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class ResidualBlock(nn.Module):
    """`shortcut` names the projection's key, or is empty for He's zero padding."""

    def __init__(self, inputs: int, width: int, stride: int, shortcut: str, expand: int) -> None:
        super().__init__()
        outputs = width * expand
        shapes = [(inputs, width, 3, stride), (width, width, 3)]
        if expand > 1:
            shapes = [(inputs, width, 1), (width, width, 3, stride), (width, outputs, 1)]
        self.folds = [(f"conv{n}", f"bn{n}") for n in range(1, len(shapes) + 1)]
        for (convolution, norm), shape in zip(self.folds, shapes, strict=True):
            self.add_module(convolution, conv(*shape))
            self.add_module(norm, nn.BatchNorm2d(shape[1]))
        self.projection = shortcut if stride > 1 or inputs != outputs else ""
        if self.projection:
            layers = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
            layers.folds = [("0", "1")]
            self.add_module(shortcut, layers)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index, (convolution, norm) in enumerate(self.folds):
            y = getattr(self, norm)(getattr(self, convolution)(y.relu_() if index else y))
        if self.projection:
            x = getattr(self, self.projection)(x)
        elif x.shape != y.shape:
            extra = y.shape[1] // 4
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, extra, extra))
        return y.add_(x).relu_()


class ResNet(nn.Module):
    def __init__(
        self,
        depths: Sequence[int],
        width: int = 64,
        classes: int = 10,
        *,
        shortcut: str = "shortcut",
        head: str = "fc",
        expand: int = 1,
        imagenet: bool = False,
    ) -> None:
        super().__init__()
        self.conv1 = conv(3, width, 7, 2) if imagenet else conv(3, width, 3)
        self.bn1, self.folds = nn.BatchNorm2d(width), [("conv1", "bn1")]
        self.maxpool = nn.MaxPool2d(3, 2, 1) if imagenet else nn.Identity()
        self.stages, self.head, inputs = len(depths), head, width
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for block in range(depth):
                stride = 2 if stage and not block else 1
                blocks.append(ResidualBlock(inputs, width << stage, stride, shortcut, expand))
                inputs = (width << stage) * expand
            self.add_module(f"layer{stage + 1}", blocks)
        self.add_module(head, nn.Linear(inputs, classes))

    def forward(self, x: Tensor) -> Outputs:
        taps = [self.maxpool(self.bn1(self.conv1(x)).relu_())]
        for stage in range(self.stages):
            taps.append(getattr(self, f"layer{stage + 1}")(taps[-1]))
        return getattr(self, self.head)(taps[-1].mean((2, 3))), taps


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, 4 * growth, 1)
        self.bn2, self.conv2 = nn.BatchNorm2d(4 * growth), conv(4 * growth, growth, 3)
        self.folds = [("conv1", "bn2")]

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.bn2(self.conv1(self.bn1(x).relu_())).relu_())
        return torch.cat([x, y], 1)


class Transition(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, inputs // 2, 1)
        self.pools_first = False

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(x).relu_()
        if self.pools_first:
            return self.conv1(functional.avg_pool2d(x, 2))
        return functional.avg_pool2d(self.conv1(x), 2)


class DenseNet(nn.Module):
    """ODIN's DenseNet-BC, or with `imagenet` torchvision's under ODIN's keys."""

    def __init__(
        self, depth: int = 16, growth: int = 12, classes: int = 10, *, imagenet: bool = False
    ) -> None:
        super().__init__()
        width = 2 * growth
        self.conv1 = conv(3, width, 7, 2) if imagenet else conv(3, width, 3)
        stem = [nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)] if imagenet else []
        self.stem = nn.Sequential(*stem)
        for stage in (1, 2, 3):
            layers = nn.Sequential(*(DenseLayer(width + n * growth, growth) for n in range(depth)))
            self.add_module(f"block{stage}", nn.Sequential(OrderedDict(layer=layers)))
            width += depth * growth
            if stage < 3:
                self.add_module(f"trans{stage}", Transition(width))
                width //= 2
        self.bn1, self.fc = nn.BatchNorm2d(width), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Outputs:
        taps = [self.stem(self.conv1(x))]
        taps.append(self.trans1(self.block1(taps[-1])))
        taps.append(self.trans2(self.block2(taps[-1])))
        taps.append(self.bn1(self.block3(taps[-1])).relu_())
        return self.fc(taps[-1].mean((2, 3))), taps


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": lambda: ResNet([2, 2, 2, 2]),
    "densenet100": DenseNet,
    "resnet20": lambda: ResNet([3, 3, 3], 16, shortcut="", head="linear"),
    "resnet34": lambda: ResNet([3, 4, 6, 3], head="linear"),
    "densenet100-cifar100": lambda: DenseNet(classes=100),
    "resnet18-224": lambda: ResNet([2] * 4, classes=1000, shortcut="downsample", imagenet=True),
    "resnet50-224": lambda: ResNet(
        [3, 4, 6, 3], classes=1000, shortcut="downsample", expand=4, imagenet=True
    ),
}


def randomised(build: Callable[[], nn.Module], size: int = 32, seed: int = 0) -> nn.Module:
    """Return a frozen random network whose norms have scales, shifts and fitted statistics."""
    torch.manual_seed(seed)
    network = build()
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, 0.3, 0.2)
            module.momentum = None
    with torch.no_grad():
        network(torch.randn(8, 3, size, size))
    return network.eval().requires_grad_(False)


def pretrained(network: nn.Module, path: Path) -> nn.Module:
    """Load one of the CIFAR checkpoints, whose norms keep no count of batches.

    PyTorch reads their old format only by running the pickle, so the file must be trusted.
    """
    state = torch.load(path, map_location="cpu", weights_only=False)
    state = state.get("state_dict", state)
    network.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
    return network.eval().requires_grad_(False)


def tuned(network: nn.Module) -> nn.Module:
    """Return a copy with norms folded, transitions pooled first, and channels last."""
    network = copy.deepcopy(network)
    for module in list(network.modules()):
        for convolution, norm in getattr(module, "folds", []):
            folded = fuse_conv_bn_eval(getattr(module, convolution), getattr(module, norm))
            module.add_module(convolution, folded)
            module.add_module(norm, nn.Identity())
        if isinstance(module, Transition):
            module.pools_first = True
    return network.to(memory_format=torch.channels_last).requires_grad_(False)
