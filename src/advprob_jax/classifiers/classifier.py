"""The frozen network under watch, with its preprocessing, and how it runs over a source."""

import functools
import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from advprob_jax.classifiers.frozen import Convolve, in_float32
from advprob_jax.classifiers.layers import Maps
from advprob_jax.classifiers.preprocessing import Preprocessing
from advprob_jax.data.opening import Images, open_images
from advprob_jax.data.source import Batch, Source
from advprob_jax.errors import InputError
from advprob_jax.runtime.hardware import Hardware
from advprob_jax.runtime.program import Program
from advprob_jax.runtime.progress import progress
from advprob_jax.runtime.threads import map_ahead


class Outputs(NamedTuple):
    """One pass of a classifier over a batch.

    Attributes:
        logits: The outputs before softmax.
        embedding: The input of the last linear layer: the spatial mean of the last tap.
        taps: Activations by name, from the earliest to the latest.
    """

    logits: Float[Array, "batch classes"]
    embedding: Float[Array, "batch width"]
    taps: dict[str, Maps]


class Done(NamedTuple):
    """A program's results for the images at `indices`."""

    indices: np.ndarray
    batch: Batch
    results: Any

    def check(self, source: Source) -> None:
        """Raise if any of the images could not be read."""
        for index, error in zip(self.indices, self.batch.errors, strict=True):
            if error:
                raise InputError(f"{source.image_name(index)}: {error}.")


class Classifier(ABC):
    """A frozen network that normalises its own input. See `load_classifier`, `wrap_classifier`."""

    name: str
    classes: int
    embedding_width: int
    tap_names: tuple[str, ...]

    def __init__(
        self,
        preprocessing: Preprocessing,
        class_names: tuple[str, ...] | None,
        hardware: Hardware | None = None,
    ) -> None:
        if class_names is not None and len(class_names) != self.classes:
            raise InputError(
                f"There are {len(class_names)} class names for {self.classes} classes."
            )
        self.preprocessing, self.framing = preprocessing, preprocessing.framing
        self.class_names, self.hardware = class_names, hardware or Hardware.detect()
        self._programs: dict[Any, Program] = {}

    def __repr__(self) -> str:
        return f"<{self.name} with {self.classes} classes>"

    def __call__(self, pixels: Maps, convolve: Convolve = in_float32) -> Outputs:
        """Trace one pass over framed images in [0, 1]."""
        logits, taps = self._network(self.preprocessing.normalise(pixels), convolve)
        return Outputs(logits, taps[self.tap_names[-1]].mean(axis=(1, 2)), taps)

    def logits(self, images: Images) -> Float[np.ndarray, "images classes"]:
        """Return the logits of each image. One that cannot be read is an error."""
        source = open_images(images)
        parts = [np.zeros((0, self.classes), np.float32)]
        for done in self._logits(source):
            done.check(source)
            parts.append(done.results)
        return np.concatenate(parts)

    def predict(self, images: Images) -> np.ndarray:
        """Return the top class of each image, or -1 if it cannot be read."""
        runs = self._logits(open_images(images))
        parts = [
            np.where(batch.is_readable, logits.argmax(axis=1), -1) for _, batch, logits in runs
        ]
        return np.concatenate([np.zeros(0, int), *parts])

    def program(self, function: Callable[..., Any], passes: int = 1, key: Any = None) -> Program:
        """Prepare a function that holds about so many passes of this classifier per image.

        A program with a `key` is kept, and so is compiled only once.
        """
        fitting = self.hardware.memory_bytes // (self._bytes_per_pass() * passes)
        wanted = self._cpu_batch_size(passes) if self.hardware.is_cpu else 2048 // passes
        program = Program(function, self.hardware, max(1, min(wanted, fitting)))
        return program if key is None else self._programs.setdefault(key, program)

    def run(
        self,
        program: Program,
        source: Source,
        *arguments: Any,
        rows: np.ndarray | None = None,
        size: int | None = None,
        title: str | None = None,
    ) -> Iterator[Done]:
        """Run a program over a source, in order. Images are decoded ahead of the devices.

        The program gets a batch of images, then their part of `rows` if given, then `arguments`.
        """
        size = size or program.size_for(len(source))

        def run_one(job: tuple[int, tuple[np.ndarray, Batch]]) -> Done:
            turn, (indices, batch) = job
            own = [] if rows is None else [np.pad(rows[indices], (0, size - len(indices)), "edge")]
            results = program(batch.images, *own, *arguments, size=size, turn=turn)
            return Done(indices, batch, results)

        jobs = zip(source.spans(size), source.batches(self.framing, size), strict=True)
        with progress(title, len(source)) as advance:
            for done in map_ahead(run_one, enumerate(jobs), self.hardware.workers):
                advance(len(done.indices))
                yield done

    def _logits(self, source: Source) -> Iterator[Done]:
        program = self.program(lambda pixels: self(pixels).logits, key="logits")
        return self.run(program, source, title="Classifying")

    @functools.cached_property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that differs between classifiers that compute different things."""

    @property
    def has_heavy_kernels(self) -> bool:
        """Whether fetching kernels costs a CPU more than keeping many images in cache does."""
        return True

    @abstractmethod
    def _network(self, x: Maps, convolve: Convolve) -> tuple[jax.Array, dict[str, Maps]]: ...

    def _bytes_per_pass(self) -> int:
        return 256 * math.prod(self.framing.shape)

    def _cpu_batch_size(self, passes: int) -> int:
        return 32 if self.has_heavy_kernels else max(4, 16 // passes)


def digest(description: Any, arrays: Any) -> str:
    """Hash some JSON and a tree of arrays."""
    hasher = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for array in jax.tree.leaves(arrays):
        hasher.update(np.asarray(array).tobytes())
    return hasher.hexdigest()
