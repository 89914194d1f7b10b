"""From a checkpoint, a hub name or a saved folder to a classifier."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import weights_conversion
from advprob_jax.classifiers import hub
from advprob_jax.classifiers.converted import ConvertedClassifier
from advprob_jax.classifiers.preprocessing import PRESETS, Preprocessing, choose_preprocessing
from advprob_jax.data import downloads
from advprob_jax.data.framing import Framing
from advprob_jax.data.opening import Images
from advprob_jax.errors import InputError
from advprob_jax.runtime import storage
from weights_conversion import Architecture

logger = logging.getLogger(__name__)

Check = str | os.PathLike[str] | tuple[Images, Any]


def load_classifier(
    source: str | os.PathLike[str],
    *,
    preprocess: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    resize: int | tuple[int, int] | None = None,
    crop: int | None = None,
    interpolation: str | None = None,
    class_names: Sequence[str] | None = None,
    weights: str | None = None,
    check: Check | None = None,
) -> ConvertedClassifier:
    """Load a ResNet or DenseNet, with no need for torch.

    Args:
        source: A PyTorch or safetensors checkpoint, a converted folder, `hf:OWNER/NAME`, a folder
            saved by timm or Transformers, `odin-densenet-cifar10` or `odin-densenet-cifar100`.
        preprocess: The normalisation: `odin`, `imagenet`, `openood-cifar10` or `openood-cifar100`.
        mean: In place of `preprocess`, the mean of each channel, for pixels in [0, 1].
        std: The standard deviation that goes with `mean`.
        resize: The length of the shorter side, or an exact height and width.
        crop: The side of the central square that is kept.
        interpolation: The name of a Pillow filter.
        class_names: The name of each output.
        weights: Which network to take from a checkpoint with several, such as `"ema"`.
        check: `(images, logits)` from the original network, or an `.npz` with those two arrays.
            The classifier must reproduce them, and they decide between look-alike networks.
    """

    def preprocessing(framing: Framing, normalisation: Any) -> Preprocessing:
        return choose_preprocessing(
            framing,
            normalisation,
            preprocess=preprocess,
            mean=mean,
            std=std,
            resize=resize,
            crop=crop,
            interpolation=interpolation,
        )

    if class_names is not None and not len(class_names):
        raise InputError("The list of class names is empty. Give a name per output, or no list.")
    name, names = os.fspath(source), None if class_names is None else tuple(class_names)
    if (Path(name).expanduser() / storage.MANIFEST).exists():
        saved = ConvertedClassifier.load(name)
        known = saved.preprocessing
        chosen = preprocessing(known.framing, (known.mean, known.std))
        architectures, arrays = [saved.architecture], saved.weights
        names = names or saved.class_names
    else:
        model = _locate(name)
        conversion = _convert(model, weights, is_checked=check is not None)
        architectures = [conversion.architecture, *conversion.alternatives]
        framing = model.framing or default_framing(conversion.architecture)
        chosen = preprocessing(framing, model.normalisation)
        arrays, names = conversion.weights, names or model.class_names
    candidates = (ConvertedClassifier(each, arrays, chosen, names) for each in architectures)
    return next(candidates) if check is None else _reproducing(list(candidates), check)


def default_framing(architecture: Architecture) -> Framing:
    sizes = (256, 224) if architecture.stem_size > 3 else (32, None)
    return Framing(*sizes, channels=architecture.channels)


def _locate(name: str) -> hub.Model:
    path = Path(name).expanduser()
    if name.startswith("hf:"):
        return hub.from_hub(name.removeprefix("hf:"))
    if not path.exists() and name in downloads.CHECKPOINTS:
        path = downloads.fetch(downloads.CHECKPOINTS[name])
    if not path.exists():
        raise InputError(f"There is no checkpoint or classifier at {name}.")
    model = hub.from_path(path)
    if downloads.is_known_checkpoint(model.checkpoint):
        return model._replace(normalisation=PRESETS["odin"])
    return model


def _convert(
    model: hub.Model, weights: str | None, *, is_checked: bool
) -> weights_conversion.Conversion:
    try:
        conversion = weights_conversion.convert(
            model.checkpoint, weights=weights, config=model.config
        )
    except weights_conversion.CheckpointError as error:
        raise InputError(str(error)) from error
    if conversion.doubt and not is_checked:
        raise InputError(
            f"This {conversion.architecture.name}'s keys do not say {conversion.doubt}. Save a few "
            "images and their logits as `images` and `logits` in an .npz, and give it to --check."
        )
    if conversion.note:
        logger.warning("%s", conversion.note)
    return conversion


def _reproducing(candidates: list[ConvertedClassifier], check: Check) -> ConvertedClassifier:
    """Return the first candidate whose logits are the user's, to 1% of their spread."""
    images, expected = check if isinstance(check, tuple) else (check, _stored_logits(check))
    expected = np.asarray(expected, np.float32).reshape(len(expected), -1)
    if expected.shape[1] == 1:
        expected = np.pad(expected, [(0, 0), (1, 0)])
    if (expected >= 0).all() and np.allclose(expected.sum(axis=1), 1, atol=1e-3):
        raise InputError("The check holds probabilities. Give logits, from before the softmax.")
    errors = []
    for candidate in candidates:
        logits = candidate.logits(images)
        if logits.shape != expected.shape:
            raise InputError(f"The check's logits have shape {expected.shape}, not {logits.shape}.")
        errors.append(np.abs(logits - expected).max())
        if errors[-1] <= 0.01 * np.ptp(expected):
            logger.info("The logits match the check to %.1e.", errors[-1])
            return candidate
    raise InputError(
        f"The logits differ from the check's by {min(errors):.3g}. Either the preprocessing is not "
        f"the original's ({candidates[0].preprocessing}), or the network is an unsupported variant."
    )


def _stored_logits(path: str | os.PathLike[str]) -> np.ndarray:
    try:
        return np.load(path)["logits"]
    except (LookupError, ValueError, EOFError) as error:
        raise InputError(f"{path} must be an .npz that holds `images` and `logits`.") from error
