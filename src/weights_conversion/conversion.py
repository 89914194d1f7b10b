"""From a checkpoint's tensors to one classifier's weights."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weights_conversion.architectures import Architecture, Weights
from weights_conversion.errors import CheckpointError
from weights_conversion.files import Contents, Tensor, read_contents
from weights_conversion.layouts import SUPPORTED, Layout, find_layout
from weights_conversion.variants import settle, variants

_NORM = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
_HEAD = re.compile(r"(fc|linear|classifier)(\.\d+)?\.weight")
_STEM = re.compile(r"(.*?)(conv1|features\.conv0|resnet\.embedder\.embedder\.convolution)\.weight")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_COUNTERS = ("num_batches_tracked", "n_averaged")

Wanted = dict[str, tuple[str, str, tuple[int, ...]]]  # key → layer, array, shape in PyTorch


@dataclass(frozen=True)
class Conversion:
    """A classifier read from a checkpoint.

    Attributes:
        architecture: The likeliest network.
        weights: Its arrays, in float32.
        alternatives: Other networks that the same weights fit.
        doubt: What the file leaves open, if `architecture` is no better than a guess.
        note: Which weights were taken, if there was a choice.
    """

    architecture: Architecture
    weights: Weights
    alternatives: tuple[Architecture, ...]
    doubt: str | None
    note: str | None


def convert(
    path: str | Path, *, weights: str | None = None, config: dict[str, Any] | None = None
) -> Conversion:
    """Read the classifier in a PyTorch or safetensors checkpoint.

    Args:
        path: The checkpoint.
        weights: Which network to take from a file with several, such as `"state_dict_ema"`.
        config: The `config.json` that timm or Transformers saved with it.

    Raises:
        CheckpointError: The file is damaged, or its network is not supported.
    """
    try:
        return _convert(read_contents(Path(path)), weights, config or {})
    except CheckpointError, FileNotFoundError, IsADirectoryError, PermissionError:
        raise
    except Exception as error:  # damaged bytes can upset a parser in any way at all
        raise CheckpointError(
            f"{path} is damaged or is not a PyTorch or safetensors checkpoint ({error}). "
            "Download or save it again."
        ) from error


def _convert(contents: Contents, choice: str | None, config: dict[str, Any]) -> Conversion:
    # Early torchvision DenseNets wrote norm.1 for norm1.
    everything = {
        re.sub(r"(denselayer\d+\.(norm|conv))\.", r"\1", key): tensor
        for key, tensor in contents.tensors.items()
        if not key.endswith(_COUNTERS)
    }
    networks = _find_networks(everything)
    prefix, note = _choose(list(networks), choice)
    tensors, layout = _under(prefix, everything), networks[prefix]

    head = next((key for key in tensors if _HEAD.fullmatch(key)), "fc.weight")
    classes = tensors[head].shape[0] if head in tensors else 2
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    sizes = layout.recognise(shapes, max(classes, 2))
    wanted = _wanted(sizes, layout, head.removesuffix(".weight"), classes)
    if (bias := head.replace(".weight", ".bias")) not in tensors:
        tensors[bias] = Tensor((classes,), lambda: np.zeros(classes))
    _check_keys(sizes, wanted, tensors, _strays(prefix, list(networks), everything))

    architecture, doubt = settle(sizes, layout, config, _under(prefix, contents.modules))
    alternatives = tuple(other for other in variants(sizes) if other != architecture)
    return Conversion(architecture, _read_weights(wanted, tensors), alternatives, doubt, note)


def _under(prefix: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in entries.items() if key.startswith(prefix)}


def _find_networks(tensors: dict[str, Tensor]) -> dict[str, Layout]:
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    prefixes = (match[1] for key in tensors if (match := _STEM.fullmatch(key)))
    networks = {prefix: layout for prefix in prefixes if (layout := find_layout(shapes, prefix))}
    if not networks:
        raise CheckpointError(
            f"The checkpoint's architecture is not supported (its keys: {_some(list(tensors))}). "
            f"Supported: {SUPPORTED}. Any JAX classifier can be wrapped with wrap_classifier."
        )
    return networks


def _choose(prefixes: list[str], choice: str | None) -> tuple[str, str | None]:
    names = {prefix: prefix.rstrip(".") or "." for prefix in prefixes}
    if choice is None:
        matches = [prefix for prefix in prefixes if not _AVERAGED.search(prefix)] or prefixes
    else:
        matches = [prefix for prefix in prefixes if names[prefix] == choice]
        matches = matches or [prefix for prefix in prefixes if choice in prefix.split(".")]
    held = f"The checkpoint holds weights under {' and '.join(map(repr, names.values()))}"
    if len(matches) != 1:
        raise CheckpointError(f"{held}. Name one of them with --weights.")
    note = f"{held}. Taking {names[matches[0]]!r}; --weights takes another."
    return matches[0], note if len(prefixes) > 1 else None


def _strays(prefix: str, prefixes: list[str], tensors: dict[str, Tensor]) -> list[str]:
    """Return the layers that a wrapper module adds around the network, such as a second head."""
    wrapper = prefix.rstrip(".").rpartition(".")[0]
    return [
        key
        for key, tensor in tensors.items()
        if key.startswith(f"{wrapper}." if wrapper else "")
        and key.endswith(".weight")
        and len(tensor.shape) > 1
        and not key.startswith(tuple(prefixes))
    ]


def _wanted(architecture: Architecture, layout: Layout, head: str, classes: int) -> Wanted:
    wanted: Wanted = {}
    layers = list(architecture.layers())
    for layer in layers:
        convolution, norm = layout.locate(layer.role, layer.stage, layer.block)
        if layer.size:
            shape = (layer.outputs, layer.inputs, layer.size, layer.size)
            wanted[f"{convolution}.weight"] = (layer.name, "kernel", shape)
        if layer.has_norm:
            for ours, theirs in _NORM.items():
                wanted[f"{norm}.{theirs}"] = (layer.name, ours, (layer.outputs,))
    wanted[f"{head}.weight"] = ("head", "kernel", (classes, layers[-1].outputs))
    wanted[f"{head}.bias"] = ("head", "bias", (classes,))
    return wanted


def _check_keys(
    architecture: Architecture, wanted: Wanted, tensors: dict[str, Tensor], strays: list[str]
) -> None:
    faults = {
        "Missing": [key for key in wanted if key not in tensors],
        "Surplus": [key for key in tensors if key not in wanted] + strays,
        "Wrong shape": [
            f"{key} is {tensors[key].shape}, not {shape}"
            for key, (_, _, shape) in wanted.items()
            if key in tensors and tensors[key].shape != shape
        ],
    }
    if found := " ".join(f"{fault}: {_some(keys)}." for fault, keys in faults.items() if keys):
        raise CheckpointError(
            f"The checkpoint resembles a {architecture.name} but does not fit it. {found} "
            f"Supported: {SUPPORTED}."
        )


def _some(keys: list[str], most: int = 8) -> str:
    rest = f" and {len(keys) - most} more" if len(keys) > most else ""
    return ", ".join(keys[:most]) + rest or "none"


def _read_weights(wanted: Wanted, tensors: dict[str, Tensor]) -> Weights:
    weights: Weights = {}
    for key, (layer, name, _) in wanted.items():
        with np.errstate(all="ignore"):
            array = tensors[key].read().astype(np.float32)
        if not np.isfinite(array).all() or (name == "variance" and (array < 0).any()):
            raise CheckpointError(f"{key} holds NaN or impossible values. Use another checkpoint.")
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        if layer == "head" and array.shape[-1] == 1:  # sigmoid(z) is softmax(0, z)
            array = np.concatenate([np.zeros_like(array), array], axis=-1)
        weights.setdefault(layer, {})[name] = np.ascontiguousarray(array)
    return weights
