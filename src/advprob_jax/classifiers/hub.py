"""Models as timm and Transformers save them, on the Hugging Face hub or in a folder."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from advprob_jax.classifiers.preprocessing import Normalisation
from advprob_jax.data.framing import Framing
from advprob_jax.errors import InputError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")

Find = Callable[[str], Path | None]


class Model(NamedTuple):
    """A checkpoint, with what the files beside it say."""

    checkpoint: Path
    config: dict[str, Any]
    framing: Framing | None = None
    normalisation: Normalisation | None = None
    class_names: tuple[str, ...] | None = None


def from_hub(repository: str) -> Model:
    import huggingface_hub

    failures = []

    def find(name: str) -> Path | None:
        try:
            return Path(str(huggingface_hub.hf_hub_download(repository, name)))
        except (OSError, ValueError) as error:
            failures.append(str(error).splitlines()[0])
            return None

    if not (find("config.json") and (checkpoint := next(filter(None, map(find, _WEIGHTS)), None))):
        raise InputError(
            f"Could not get {repository} from huggingface.co ({failures[0]}). Check its name, or "
            "download its config.json and weights to a folder and give that."
        )
    return _describe(checkpoint, find)


def from_path(path: Path) -> Model:
    """Take a folder that holds a model, or any checkpoint. Only a model's own config is read."""
    folder = path if path.is_dir() else path.parent

    def find(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    if not path.is_dir():
        return _describe(path, find) if path.name in _WEIGHTS else Model(path, {})
    if not (checkpoint := next(filter(None, map(find, _WEIGHTS)), None)):
        raise InputError(f"{path} holds neither a classifier's manifest.json nor {_WEIGHTS[0]}.")
    return _describe(checkpoint, find)


def _describe(checkpoint: Path, find: Find) -> Model:
    def read(name: str) -> dict[str, Any]:
        return json.loads(file.read_bytes()) if (file := find(name)) else {}

    try:
        config = read("config.json")
        if "pretrained_cfg" in config:
            return _timm(checkpoint, config)
        if "model_type" in config:
            return _transformers(checkpoint, config, read("preprocessor_config.json"))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The configuration beside {checkpoint} is unusable: {error}") from error
    return Model(checkpoint, {})


def _timm(checkpoint: Path, config: dict[str, Any]) -> Model:
    inputs = config["pretrained_cfg"]
    channels, size, width = inputs["input_size"]
    mode = inputs.get("crop_mode", "center")
    if size != width or mode not in ("center", "squash"):
        raise ValueError(f"it asks for a {mode} crop to {size}×{width}")
    side = math.floor(size / inputs.get("crop_pct", 0.875))
    framing = Framing(
        (side, side) if mode == "squash" else side, size, inputs["interpolation"], channels
    )
    names = config.get("label_names")
    return Model(
        checkpoint, config, framing, (inputs["mean"], inputs["std"]), names and tuple(names)
    )


def _transformers(checkpoint: Path, config: dict[str, Any], inputs: dict[str, Any]) -> Model:
    labels = config.get("id2label", {})
    names = tuple(labels[str(index)] for index in range(len(labels)))
    model = Model(checkpoint, config, class_names=names if len(names) > 1 else None)
    if not inputs or config["model_type"] != "resnet":
        return model
    size = inputs["size"] if isinstance(inputs["size"], dict) else {"shortest_edge": inputs["size"]}
    crop = size.get("shortest_edge")
    if crop is None:
        resize = (size["height"], size["width"])
    else:  # from 384 pixels up, Transformers stretches and does not crop
        resize = int(crop / inputs.get("crop_pct", 0.875)) if crop < 384 else (crop, crop)
    interpolation = Image.Resampling(inputs.get("resample", 2)).name.lower()
    is_normalised = inputs.get("do_normalize", True)
    return model._replace(
        framing=Framing(
            resize, crop, interpolation, config.get("num_channels", 3), rounds_crop=False
        ),
        normalisation=(inputs["image_mean"], inputs["image_std"]) if is_normalised else ([0], [1]),
    )
