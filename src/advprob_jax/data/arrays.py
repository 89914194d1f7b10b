"""Images that are already arrays of pixels, in memory or in a file."""

from typing import Any, Protocol

import numpy as np

from advprob_jax.data.framing import Framing
from advprob_jax.data.source import Batch, Source, as_floats
from advprob_jax.errors import InputError


class Rows(Protocol):
    """An array, or something that reads an array's rows on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


class ArraySource(Source):
    """N×H×W×C, N×C×H×W or grey N×H×W images: bytes, or floats in [0, 1]."""

    def __init__(self, rows: Rows, name: str = "", success: np.ndarray | None = None) -> None:
        self.rows, self.name, self._prefix = rows, name or "the array", name
        self._success = success
        if rows.dtype != np.uint8 and rows.dtype.kind != "f":
            raise InputError(
                f"{self.name} holds {rows.dtype} values. Give uint8 pixels, or floats in [0, 1]."
            )
        if len(rows.shape) == 3 and rows.shape[2] in (1, 3, 4):
            self.rows = rows[np.arange(rows.shape[0])][None]  # a single H×W×C image
        shape = self.rows.shape
        is_grey = len(shape) == 3 and shape[0] != 3  # 3×H×W might be one image in colour
        has_channels = len(shape) == 4 and (shape[3] in (1, 3, 4) or shape[1] in (1, 3))
        if not (is_grey or has_channels) or 0 in shape[1:]:
            raise InputError(
                f"{self.name} has shape {shape}. Give images as N×H×W×C or N×C×H×W, with 1 or 3 "
                "channels."
            )

    def __len__(self) -> int:
        return self.rows.shape[0]

    @property
    def success(self) -> np.ndarray | None:
        return self._success

    def image_name(self, index: int) -> str:
        return f"{self._prefix}[{index}]" if self._prefix else str(index)

    def read(self, indices: np.ndarray, framing: Framing) -> Batch:
        images = self.rows[indices]
        if images.ndim == 3:
            images = images[..., None]
        elif images.shape[3] not in (1, 3, 4):
            images = images.transpose(0, 2, 3, 1)
        errors: list[str | None] = [None] * len(images)
        if images.dtype != np.uint8:
            images = images.astype(np.float32)
            for index in np.flatnonzero(~np.isfinite(images).all(axis=(1, 2, 3))):
                images[index], errors[index] = 0, "The image has NaN or infinite pixels"
            self._check_range(images)
        if images.shape[3] == 4:
            colour, alpha = np.split(as_floats(images), [3], axis=3)
            images = colour * alpha + 1 - alpha
        if images.shape[1:] != framing.shape:
            images = np.stack([framing.frame_array(image) for image in images])
        return Batch(images, errors)

    def _check_range(self, images: np.ndarray) -> None:
        if images.min() < -1e-5 or images.max() > 1 + 1e-5:
            raise InputError(
                f"Float pixels must be in [0, 1], but {self.name} spans [{images.min():.3g}, "
                f"{images.max():.3g}]. Divide 8-bit pixels by 255, and leave the mean and std to "
                "the classifier."
            )


def attach_labels(source: Source, labels: Any) -> Source:
    """Return `source` with a class index or a class name for each image."""
    labels = np.asarray(labels)
    if labels.shape not in ((len(source),), (len(source), 1)):
        raise InputError(
            f"{source.name} has {len(source)} images but labels of shape {labels.shape}. "
            "Give one class index per image."
        )
    source, labels = source.select(range(len(source))), labels.reshape(-1)
    if labels.dtype.kind in "USO":
        names, source.labels = np.unique(labels.astype(str), return_inverse=True)
        source.class_names = tuple(names.tolist())
    elif (labels % 1 == 0).all():
        source.labels, source.class_names = labels.astype(np.int64), None
    else:
        raise InputError(f"The labels of {source.name} must be whole numbers or class names.")
    return source
