"""From whatever the user calls images to a `Source`."""

import os
import pickle
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
from PIL import Image, ImageOps

from advprob_jax.data import archives, numpy_files, official, pictures
from advprob_jax.data.arrays import ArraySource, attach_labels
from advprob_jax.data.downloads import DATA_SETS, fetch
from advprob_jax.data.source import Concatenation, Source
from advprob_jax.data.tfds import open_tfds
from advprob_jax.errors import InputError
from advprob_jax.runtime.locations import Location

Images = Any
"""A path, URL or name; an array; `(images, labels)`; or a list of paths, bytes or PIL images."""

_SLICE = re.compile(r"(.+)\[\s*(-?\d+)?\s*:\s*(-?\d+)?\s*(?::\s*(-?\d+)?\s*)?\]", re.DOTALL)
_SPLIT = re.compile(r"(.+?)(?::(train|test))?", re.DOTALL)
_OPENERS: dict[tuple[str, ...], Callable[[Location], Source]] = {
    (".npz",): numpy_files.open_npz,
    (".npy",): numpy_files.open_npy,
    (".mat",): official.open_svhn,
    (".txt",): pictures.open_image_list,
    (".zip",): archives.open_zip,
    (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"): archives.open_tar,
}
_DAMAGE = (ValueError, LookupError, EOFError, NotImplementedError, zlib.error)
_DAMAGE += (zipfile.BadZipFile, tarfile.TarError, pickle.UnpicklingError)


def open_images(images: Images) -> Source:
    """Return `images` as a source. Nothing is decoded yet."""
    if isinstance(images, Source):
        return images
    if isinstance(images, str | os.PathLike):
        source = _open_name(os.fspath(images))
        if not len(source):
            raise InputError(f"{source.name} holds no images. Check the path and any slice.")
        return source
    if isinstance(images, bytes | Image.Image):
        return pictures.open_list([images])
    if hasattr(images, "success"):  # what `attack` returns
        return attach_labels(ArraySource(images.images, "attacked", images.success), images.labels)
    if hasattr(images, "__array__"):
        return ArraySource(np.asarray(images))
    if isinstance(images, tuple) and len(images) == 2 and _are_labels(images[1]):
        return attach_labels(open_images(images[0]), images[1])
    if not hasattr(images, "__iter__") or isinstance(images, dict):
        raise InputError(f"Images are a path, an array or a list, not {type(images)}.")
    items = list(images)
    if any(map(is_collection, items)):
        return Concatenation([open_images(item) for item in items])
    return pictures.open_list(items)


def _are_labels(value: Any) -> bool:
    return isinstance(value, list | range) or 0 < len(getattr(value, "shape", ())) < 3


def is_collection(item: Any) -> bool:
    """Whether an item of a list stands for many images. A missing file is one, with an error."""
    if not isinstance(item, str | os.PathLike):
        is_set = isinstance(item, Source | tuple | list) or hasattr(item, "success")
        return is_set or getattr(item, "ndim", 0) == 4
    name = os.fspath(item)
    is_named = _SLICE.fullmatch(name) or name.startswith(("tfds:", *DATA_SETS))
    return bool(is_named or _opener(name)) or os.path.isdir(name)  # noqa: PTH112


def _opener(name: str) -> Callable[[Location], Source] | None:
    return next((f for endings, f in _OPENERS.items() if name.lower().endswith(endings)), None)


def _open_name(name: str) -> Source:
    if (match := _SLICE.fullmatch(name)) and not Location.of(name).exists():
        source = _open_name(match[1])
        start, stop, step = (None if n is None else int(n) for n in match.groups()[1:])
        if step == 0:
            raise InputError(f"The slice in {name} has a step of zero.")
        return source.select(range(len(source))[start:stop:step], name)
    if name.startswith("tfds:"):
        return open_tfds(name)
    try:
        return _open_place(name)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{name} is damaged, or is not what its name says: {error}") from error


def _open_place(name: str) -> Source:
    match = _SPLIT.fullmatch(name)
    stem, split = match.groups() if match else ("", None)
    place = Location.of(stem)
    if not place.exists() and (download := DATA_SETS.get(name) or DATA_SETS.get(stem)):
        place = replace(Location.of(fetch(download)), name=name if name in DATA_SETS else stem)
        if stem.endswith("_crop"):
            return _without_borders(archives.open_tar(place))
    if not (stem and place.exists()):
        names = ", ".join(DATA_SETS)
        raise InputError(f"There is no file or folder {name!r}, nor is it one of {names}.")
    if official.CIFAR_SET.fullmatch(place.path):
        return official.open_cifar_split(place, split)
    if place.is_folder():
        return pictures.open_folder(place / split if split else place)
    if official.CIFAR_BATCH.fullmatch(place.path):
        return official.open_cifar_batch(place)
    opener = _opener(place.path)
    return opener(place) if opener else pictures.PictureSource(name, [name], lambda _: place)


def _without_borders(source: pictures.PictureSource) -> Source:
    """ODIN's cropped sets are 36×36 with a black border of 2, which would give them away."""

    def fetch_centre(index: int) -> Image.Image:
        return ImageOps.crop(pictures.load(cast(Location | bytes, source.fetch(index))), 2)

    return pictures.PictureSource(source.name, source.names, fetch_centre)
