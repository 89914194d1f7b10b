"""What happens to a picture before the network sees it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Array

from advprob_jax.data.framing import Framing
from advprob_jax.errors import InputError

Normalisation = tuple[Sequence[float], Sequence[float]]

PRESETS: dict[str, Normalisation] = {
    "odin": ((125.3 / 255, 123.0 / 255, 113.9 / 255), (63.0 / 255, 62.1 / 255, 66.7 / 255)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "openood-cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "openood-cifar100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}


@dataclass(frozen=True)
class Preprocessing:
    """Framing, which happens on the host, then normalisation of [0, 1] pixels, on the device."""

    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if {len(self.mean), len(self.std)} - {1, self.framing.channels}:
            raise InputError(
                f"The classifier takes {self.framing.channels} channels, but the mean has "
                f"{len(self.mean)} values and the std {len(self.std)}."
            )
        if not all(0 <= m <= 1 for m in self.mean) or not all(0 < s <= 1 for s in self.std):
            raise InputError(
                f"The mean {self.mean} and std {self.std} must be for pixels in [0, 1]. "
                "Divide 8-bit values by 255."
            )

    def __str__(self) -> str:
        mean, std = (", ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return f"{self.framing}, scale to [0, 1], subtract ({mean}), divide by ({std})"

    def normalise(self, pixels: Array) -> Array:
        mean, std = (np.array(v, np.float32)[None, None, None] for v in (self.mean, self.std))
        return (pixels - mean) / std

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Self:
        framing = dict(description["framing"])
        if isinstance(framing["resize"], list):
            framing["resize"] = tuple(framing["resize"])
        return cls(Framing(**framing), tuple(description["mean"]), tuple(description["std"]))


def choose_preprocessing(
    framing: Framing,
    normalisation: Normalisation | None,
    *,
    preprocess: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    resize: int | tuple[int, int] | None = None,
    crop: int | None = None,
    interpolation: str | None = None,
) -> Preprocessing:
    """Lay the user's options over what is known about the classifier."""
    if (mean is None) != (std is None) or (preprocess and mean is not None):
        raise InputError("Give either --preprocess, or both --mean and --std.")
    if preprocess and preprocess not in PRESETS:
        raise InputError(f"Unknown preset {preprocess!r}. Choose from {', '.join(PRESETS)}.")
    if mean is not None and std is not None:
        normalisation = mean, std
    elif preprocess:
        normalisation = PRESETS[preprocess]
    if normalisation is None:
        raise InputError(
            "A checkpoint does not say how its inputs were normalised, and a wrong guess gives "
            f"wrong scores. Give --preprocess ({', '.join(PRESETS)}), or --mean and --std."
        )
    if resize is not None:  # a new size is not cropped unless that is asked for too
        size = resize if isinstance(resize, int) else (resize[0], resize[1])
        framing = replace(framing, resize=size, crop=crop)
    elif crop is not None:
        framing = replace(framing, crop=crop)
    framing = replace(framing, interpolation=interpolation or framing.interpolation)
    return Preprocessing(
        framing, *(tuple(np.ravel(v).astype(float).tolist()) for v in normalisation)
    )
