"""A source is a sequence of images that can be read by index, in any order, from any thread."""

import functools
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from advprob_jax.data.framing import Framing
from advprob_jax.runtime.hardware import usable_cores
from advprob_jax.runtime.threads import map_ahead

logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    """Framed images, as bytes or as floats in [0, 1]. One with an error is all zeros."""

    images: np.ndarray
    errors: list[str | None]

    @property
    def is_readable(self) -> np.ndarray:
        return np.array([error is None for error in self.errors], bool)

    def digests(self) -> np.ndarray:
        """Return a number per image that is equal for equal pixels, and 0 for an error."""
        levels = np.round(as_floats(self.images) * 65535).astype("<u2", order="C")
        hashes = b"".join(hashlib.blake2b(image, digest_size=8).digest() for image in levels)
        return np.frombuffer(hashes, "<i8") * self.is_readable


def as_floats(images: np.ndarray) -> np.ndarray:
    return images / np.float32(255) if images.dtype == np.uint8 else images


def join_images(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate batches of images, as bytes if they all are."""
    are_bytes = all(part.dtype == np.uint8 for part in parts)
    return np.concatenate(parts if are_bytes else [as_floats(part) for part in parts])


class Source(ABC):
    """Images, and their classes where known.

    Attributes:
        name: What the user called it.
        class_names: If labels come from names, such as folders, the name of each label.
    """

    name: str
    class_names: tuple[str, ...] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def image_name(self, index: int) -> str: ...

    @abstractmethod
    def read(self, indices: np.ndarray, framing: Framing) -> Batch: ...

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        """A number per image, negative where unknown."""
        return self.find_labels()

    def find_labels(self) -> np.ndarray | None:
        return None

    @property
    def success(self) -> np.ndarray | None:
        """For attacked images, whether each attack succeeded."""
        return None

    def successful(self) -> Source:
        """Leave out any failed attacks, which are not outliers."""
        if self.success is None or self.success.all():
            return self
        logger.info("Left out %d failed attacks in %s.", (~self.success).sum(), self.name)
        return self.select(np.flatnonzero(self.success))

    def select(self, indices: np.ndarray | range, name: str | None = None) -> Source:
        return Selection(self, indices, name or self.name)

    def batches(self, framing: Framing, size: int = 64) -> Iterator[Batch]:
        """Read everything in order, on every core and ahead of the consumer."""
        return map_ahead(lambda span: self.read(span, framing), self.spans(size), usable_cores())

    def spans(self, size: int) -> Iterator[np.ndarray]:
        return (np.arange(at, min(at + size, len(self))) for at in range(0, len(self), size))

    def digests(self, framing: Framing) -> np.ndarray:
        return np.concatenate([batch.digests() for batch in self.batches(framing)])

    def identity(self, framing: Framing) -> dict[str, Any]:
        """Describe it by every image's name and by the pixels of a few, to know it on resuming."""
        hasher = hashlib.sha256()
        for index in range(len(self)):
            hasher.update(self.image_name(index).encode(errors="backslashreplace") + b"\0")
        sample = np.unique(np.linspace(0, len(self) - 1, 16).astype(int))
        hasher.update(self.read(sample, framing).digests().tobytes())
        return {"name": self.name, "images": len(self), "digest": hasher.hexdigest()}


class Selection(Source):
    def __init__(self, source: Source, indices: np.ndarray | range, name: str) -> None:
        self.source, self.indices, self.name = source, indices, name
        self.class_names = source.class_names

    def find_labels(self) -> np.ndarray | None:
        labels = self.source.labels
        return None if labels is None else labels[np.asarray(self.indices, int)]

    @property
    def success(self) -> np.ndarray | None:
        success = self.source.success
        return None if success is None else success[np.asarray(self.indices, int)]

    def __len__(self) -> int:
        return len(self.indices)

    def image_name(self, index: int) -> str:
        return self.source.image_name(int(self.indices[index]))

    def read(self, indices: np.ndarray, framing: Framing) -> Batch:
        if isinstance(self.indices, range):
            return self.source.read(self.indices.start + self.indices.step * indices, framing)
        return self.source.read(self.indices[indices], framing)


class Concatenation(Source):
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.starts = np.cumsum([0, *map(len, sources)])
        names = [source.name for source in sources]
        self.name = " + ".join(names) if len(names) < 4 else f"{names[0]} + {len(names) - 1} more"
        self.class_names = sources[0].class_names

    def find_labels(self) -> np.ndarray | None:
        labels = [source.labels for source in self.sources if source.labels is not None]
        is_alike = all(source.class_names == self.class_names for source in self.sources)
        return np.concatenate(labels) if is_alike and len(labels) == len(self.sources) else None

    def __len__(self) -> int:
        return int(self.starts[-1])

    def image_name(self, index: int) -> str:
        part = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.sources[part].image_name(int(index - self.starts[part]))

    def read(self, indices: np.ndarray, framing: Framing) -> Batch:
        parts = np.searchsorted(self.starts, indices, side="right") - 1
        cuts = np.flatnonzero(np.diff(parts)) + 1
        batches = [
            self.sources[part].read(run - self.starts[part], framing)
            for part, run in zip(parts[[0, *cuts]], np.split(indices, cuts), strict=True)
        ]
        errors = [error for batch in batches for error in batch.errors]
        return Batch(join_images([batch.images for batch in batches]), errors)
