"""Sources that decode one picture at a time: files, folders and lists."""

import io
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from advprob_jax.data.arrays import ArraySource
from advprob_jax.data.decoding import as_shown, decode, is_hidden, is_image_name
from advprob_jax.data.framing import Framing
from advprob_jax.data.source import Batch, Source, join_images
from advprob_jax.errors import InputError
from advprob_jax.runtime.locations import Location

logger = logging.getLogger(__name__)

Picture = Location | bytes | Image.Image | np.ndarray


class PictureSource(Source):
    """Pictures that `fetch` gives by index. One that cannot be decoded becomes an error row."""

    def __init__(self, name: str, names: Sequence[str], fetch: Callable[[int], Picture]) -> None:
        self.name, self.names, self.fetch = name, names, fetch

    def __len__(self) -> int:
        return len(self.names)

    def image_name(self, index: int) -> str:
        return self.names[index]

    def read(self, indices: np.ndarray, framing: Framing) -> Batch:
        batches = [self._read_one(index, framing) for index in indices.tolist()]
        return Batch(join_images([b.images for b in batches]), [b.errors[0] for b in batches])

    def _read_one(self, index: int, framing: Framing) -> Batch:
        try:
            picture = self.fetch(index)
            if not isinstance(picture, np.ndarray):
                return Batch(framing.frame(load(picture))[None], [None])
        except Exception as error:  # a damaged file can upset a decoder in any way at all
            reason = f"Cannot read the image: {getattr(error, 'strerror', None) or error}"
            return Batch(np.zeros((1, *framing.shape), np.uint8), [reason])
        return ArraySource(picture[None], self.names[index]).read(np.arange(1), framing)

    def label_by_folder(self, paths: Sequence[str]) -> PictureSource:
        """Take each picture's class from the first folder in which the relative `paths` differ."""
        folders = [path.split("/")[:-1] for path in paths]
        shared = len(os.path.commonprefix(folders))  # noqa: RUF071 (these are lists of parts)
        classes = [parts[shared] if len(parts) > shared else None for parts in folders]
        if names := tuple(sorted({name for name in classes if name})):
            numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
            self.labels = np.array([numbers.get(name, -1) for name in classes])
            self.class_names = names
        return self


def load(picture: Location | Image.Image | bytes) -> Image.Image:
    if isinstance(picture, Image.Image):
        return as_shown(picture)
    with picture.open() if isinstance(picture, Location) else io.BytesIO(picture) as file:
        return decode(file)


def open_folder(folder: Location) -> Source:
    files = sorted(path for path in folder.files() if not is_hidden(path))
    paths = [path for path in files if is_image_name(path)]
    if others := sorted(set(files) - set(paths)):
        count, example = len(others), others[0]
        logger.info(
            "Skipped %d files in %s that are not images, like %s.", count, folder.name, example
        )
    names = [(folder / path).name for path in paths]
    return PictureSource(folder.name, names, lambda i: folder / paths[i]).label_by_folder(paths)


def open_list(items: Sequence[Any]) -> Source:
    """Open paths, encoded bytes, PIL images and arrays, in any mixture."""
    for item in items:
        if not isinstance(item, str | os.PathLike | bytes | Image.Image | np.ndarray):
            raise InputError(
                f"A list of images holds paths, bytes, PIL images or arrays, not {type(item)}."
            )
    pictures = [Location.of(p) if isinstance(p, str | os.PathLike) else p for p in items]
    names = [p.name if isinstance(p, Location) else str(i) for i, p in enumerate(pictures)]
    return PictureSource(f"{len(names)} pictures", names, pictures.__getitem__)


def open_image_list(listing: Location) -> Source:
    """Open one of OpenOOD's lists, whose lines hold a relative path and a label."""
    paths, labels = [], []
    for line in filter(None, map(str.strip, listing.read().decode("utf-8-sig").splitlines())):
        *path, label = line.rsplit(None, 1)
        is_labelled = bool(path) and label.removeprefix("-").isdecimal()
        paths.append((path[0] if is_labelled else line).replace("\\", "/"))
        labels.append(int(label) if is_labelled else -1)
    root = _find_root(listing, paths[:100])
    files = [Location.of(path) if Path(path).is_absolute() else root / path for path in paths]
    source = PictureSource(listing.name, paths, files.__getitem__)
    source.labels = np.array(labels) if max(labels, default=-1) >= 0 else None
    return source


def _find_root(listing: Location, paths: list[str]) -> Location:
    """OpenOOD keeps lists in `benchmark_imglist/SET/`, beside `images_classic` and the like."""
    folder = listing.path.rpartition("/")[0]
    parents = [folder, folder.rpartition("/")[0], folder.rsplit("/", 2)[0]]
    children = ("", "/images_classic", "/images_largescale")
    roots = [Location(up + down, up + down, listing.system) for up in parents for down in children]
    for path in paths:
        for root in roots:
            if Path(path).is_absolute() or (root / path).exists():
                return root
    raise InputError(
        f"{listing.name} lists no image that exists (it starts with {paths[:1]}). Its paths must "
        "be relative to its own folder, to one above, or to images_classic or images_largescale."
    )
