"""Networks that share their keys but compute different things.

Keys say nothing of strides, pooling or activations. A hub configuration or a pickled module
does, and where neither is at hand the usual reading is taken only if there is a usual one.
"""

import re
from dataclasses import replace
from typing import Any

from weights_conversion.architectures import Architecture, ResNetArchitecture
from weights_conversion.errors import CheckpointError
from weights_conversion.layouts import (
    SUPPORTED,
    TORCHVISION_RESNET,
    TRANSFORMERS_RESNET,
    Layout,
)

Modules = dict[str, tuple[str, dict[str, Any]]]

_PLAIN_TIMM = re.compile(r"(tv_|wide_)?(resnet|densenet)\d+(_2)?")
_PLAIN_LEAVES = re.compile(
    r"Conv2d|(Sync|Frozen)?BatchNorm(2d|Act2d)?|ReLU|Linear|Identity|Sequential|Flatten"
    r"|Dropout(2d)?|(Max|Avg|AdaptiveAvg)Pool2d|LambdaLayer"
)


def variants(architecture: Architecture) -> list[Architecture]:
    """Return `architecture` first, then the other supported networks that have its keys."""
    if isinstance(architecture, ResNetArchitecture):
        strides = (False, True) if architecture.bottlenecks else (False,)
        pools = (architecture.max_pool, not architecture.max_pool)
        return [replace(architecture, max_pool=p, stride_first=s) for p in pools for s in strides]
    return [architecture]


def settle(
    architecture: Architecture, layout: Layout, config: dict[str, Any], modules: Modules
) -> tuple[Architecture, str | None]:
    """Return the variant that the evidence points to, and any question that it leaves open."""
    _check_config(config)
    _check_modules(modules)
    if not isinstance(architecture, ResNetArchitecture):
        return architecture, None
    if modules:
        return _from_modules(architecture, layout, modules), None
    if layout is TRANSFORMERS_RESNET and architecture.bottlenecks:
        if not config:
            return architecture, "which convolution of a bottleneck strides (config.json does)"
        stride_first = bool(config.get("downsample_in_bottleneck"))
        return replace(architecture, stride_first=stride_first), None
    is_adapted = architecture.stem_size == 3 and len(architecture.depths) == 4
    if layout is TORCHVISION_RESNET and is_adapted:
        return architecture, "whether a max-pool follows its 3×3 stem"
    return architecture, None


def _refuse(finding: str) -> CheckpointError:
    return CheckpointError(f"{finding}, which is not supported. Supported: {SUPPORTED}.")


def _check_config(config: dict[str, Any]) -> None:
    if not _PLAIN_TIMM.fullmatch(name := config.get("architecture", "resnet18")):
        raise _refuse(f"config.json describes a {name}")
    if changes := set(config.get("model_args", {})) - {"num_classes", "in_chans", "drop_rate"}:
        raise _refuse(f"config.json changes the network's {', '.join(sorted(changes))}")
    for key, plain in [("hidden_act", "relu"), ("global_pool", "avg")]:
        if config.get(key, plain) != plain:
            raise _refuse(f"config.json sets {key} to {config[key]}")


def _check_modules(modules: Modules) -> None:
    for path, (kind, attributes) in modules.items():
        where = f"The module {path.rstrip('.')}"
        if kind.endswith(("Softmax", "Sigmoid")):
            raise CheckpointError(f"{where} is a {kind}. Save the classifier so it gives logits.")
        is_leaf = not any(other.startswith(path) and other != path for other in modules)
        if is_leaf and not _PLAIN_LEAVES.fullmatch(kind):
            raise _refuse(f"{where} is a {kind}")
        for key, plain in [("eps", 1e-5), ("padding_mode", "zeros"), ("dilation", (1, 1))]:
            if attributes.get(key, plain) not in (plain, 1):
                raise _refuse(f"{where} has {key}={attributes[key]}")


def _from_modules(sizes: ResNetArchitecture, layout: Layout, modules: Modules) -> Architecture:
    def stride(role: str, stage: int = 0) -> int:
        _, attributes = modules.get(f"{layout.locate(role, stage)[0]}.", ("", {}))
        return attributes.get("stride", (1,))[0]

    strides = [stride("conv1", s) * stride("conv2", s) for s in range(len(sizes.depths))]
    if strides != [1] + [2] * (len(strides) - 1) or stride("stem") != 1 + (sizes.stem_size > 3):
        raise _refuse(f"The stem has stride {stride('stem')} and the stages have {strides}")
    return replace(
        sizes,
        max_pool=any(kind == "MaxPool2d" for kind, _ in modules.values()),
        stride_first=bool(sizes.bottlenecks) and stride("conv1", 1) == 2,
    )
