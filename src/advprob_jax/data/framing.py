"""Resizing and cropping, as torchvision, timm and Transformers do them."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from advprob_jax.errors import InputError

MAX_PIXELS = 150_000_000


@dataclass(frozen=True)
class Framing:
    """How a picture of any size becomes one of the classifier's size.

    Attributes:
        resize: The length of the shorter side, or an exact height and width.
        crop: The side of the central square that is kept. Without it, a picture resized by its
            shorter side is cropped to that side.
        interpolation: The name of a Pillow filter.
        channels: 3 for colour, 1 for grey.
        rounds_crop: Whether an odd margin is rounded as torchvision does, or floored.
    """

    resize: int | tuple[int, int]
    crop: int | None = None
    interpolation: str = "bilinear"
    channels: int = 3
    rounds_crop: bool = True

    def __post_init__(self) -> None:
        if self.interpolation.upper() not in Image.Resampling.__members__:
            names = ", ".join(Image.Resampling.__members__).lower()
            raise InputError(f"Unknown interpolation {self.interpolation!r}. Choose from {names}.")
        if not 0 < (self.crop or 1) <= np.min(self.resize) or np.max(self.resize) > 8192:
            raise InputError(
                f"Cannot resize to {self.resize} and crop to {self.crop}. Sizes run from 1 to "
                "8192, and --crop must not exceed --resize."
            )
        if self.channels not in (1, 3):
            raise InputError(f"Images have 1 or 3 channels, but {self.channels} are asked for.")

    def __str__(self) -> str:
        size = f"the shorter side to {self.resize}"
        if isinstance(self.resize, tuple):
            size = "to {}×{}".format(*self.resize)
        return "resize {} ({}), centre-crop to {}×{}".format(size, self.interpolation, *self.shape)

    @property
    def shape(self) -> tuple[int, int, int]:
        sides = self.crop or self.resize
        return (*(sides if isinstance(sides, tuple) else (sides, sides)), self.channels)

    def frame(self, picture: Image.Image) -> np.ndarray:
        """Frame a picture of mode RGB or L."""
        mode = "RGB" if self.channels == 3 else "L"
        picture = picture if picture.mode == mode else picture.convert(mode)
        return np.asarray(self._resize_and_crop(picture)).reshape(self.shape)

    def frame_array(self, image: np.ndarray) -> np.ndarray:
        """Frame an H×W×C array of bytes or floats. One of the right size is taken as framed."""
        if image.shape[-1] != self.channels:
            grey = image if image.shape[-1] == 1 else image @ np.array([[0.299], [0.587], [0.114]])
            grey = grey.round() if image.dtype == np.uint8 else grey
            image = grey.astype(image.dtype).repeat(self.channels, axis=-1)
        if image.shape == self.shape:
            return image
        planes = [
            self._resize_and_crop(Image.fromarray(plane)) for plane in image.transpose(2, 0, 1)
        ]
        image = np.stack([np.asarray(plane) for plane in planes], axis=-1)
        return image if image.dtype == np.uint8 else image.clip(0, 1)

    def _resize_and_crop(self, picture: Image.Image) -> Image.Image:
        if isinstance(self.resize, tuple):
            height, width = self.resize
        else:
            width, height = (self.resize * side // min(picture.size) for side in picture.size)
        if width * height > MAX_PIXELS:
            raise InputError("at {}×{} it is too thin to resize".format(*picture.size))
        if picture.size != (width, height):
            picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        kept_height, kept_width, _ = self.shape
        if picture.size == (kept_width, kept_height):
            return picture
        halve = round if self.rounds_crop else int
        left, top = halve((width - kept_width) / 2), halve((height - kept_height) / 2)
        return picture.crop((left, top, left + kept_width, top + kept_height))
