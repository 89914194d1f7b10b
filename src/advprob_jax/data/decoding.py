"""Image files, decoded to the picture that a viewer would show."""

from pathlib import PurePosixPath
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from advprob_jax.data.framing import MAX_PIXELS
from advprob_jax.errors import InputError

# Formats that Pillow would hand to another program, such as EPS, are left out.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
# Pictures that cannot be decoded are listed too, so that each gets a row that says so.
_SUFFIXES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp", ".gif", ".tif"),
    *(".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".jxl", ".dcm"),
}


def is_hidden(path: str) -> bool:
    parts = path.split("/")
    return any(part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in parts)


def is_image_name(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in _SUFFIXES and not is_hidden(path)


def decode(file: IO[bytes]) -> Image.Image:
    try:
        picture = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(0)
        reason = f"it is none of {', '.join(_FORMATS)}" if file.read(1) else "the file is empty"
        raise InputError(reason) from None
    if picture.width * picture.height > MAX_PIXELS:
        raise InputError(f"it has {picture.width}×{picture.height} pixels, over {MAX_PIXELS:,}")
    picture.load()
    return as_shown(picture)


def as_shown(picture: Image.Image) -> Image.Image:
    """Return the picture upright, in 8-bit RGB or grey, with any transparency over white."""
    if picture.format == "TIFF" or "exif" in picture.info or "xmp" in picture.info:
        picture = ImageOps.exif_transpose(picture)
    if picture.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        values, top = np.asarray(picture), 1 if picture.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise InputError(
                f"its values span [{values.min():g}, {values.max():g}], not [0, {top}]"
            )
        picture = Image.fromarray((values * (255 / top)).round().astype(np.uint8))
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture if picture.mode in ("RGB", "L") else picture.convert("RGB")
