"""Outliers made from in-distribution images, for users who have no real ones."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from advprob_jax.data.framing import Framing
from advprob_jax.data.source import Batch, Source, as_floats

Image = np.ndarray  # H×W×C floats in [0, 1]
Alter = Callable[[Image, Image, Generator], Image]  # the second image is some other one


def shuffle(image: Image, _: Image, random: Generator) -> Image:
    """Deal the picture out again as a grid of patches."""
    count = min(random.choice([2, 4, 8]), *image.shape[:2])
    height, width = (side // count for side in image.shape[:2])
    patches = image[: count * height, : count * width].reshape(count, height, count, width, -1)
    patches = patches.swapaxes(1, 2).reshape(count**2, height, width, -1)
    order = random.permutation(count**2)
    patches = patches[np.roll(order, 1)[np.argsort(order)]]  # no patch stays in its place
    grid = patches.reshape(count, count, height, width, -1).swapaxes(1, 2)
    return _resized(grid.reshape(count * height, count * width, -1), image)


def blur(image: Image, _: Image, random: Generator) -> Image:
    from scipy.ndimage import gaussian_filter

    return gaussian_filter(image, random.uniform(1, 3) * max(1, len(image) / 32), axes=(0, 1))


def noise(image: Image, _: Image, random: Generator) -> Image:
    return image + random.normal(0, random.uniform(0.08, 0.3), image.shape)


def mix(image: Image, other: Image, _: Generator) -> Image:
    return (image + other) / 2


def turn(image: Image, _: Image, random: Generator) -> Image:
    return _resized(np.rot90(image, int(random.integers(1, 4))), image)


def zoom(image: Image, _: Image, random: Generator) -> Image:
    share = random.uniform(0.25, 0.5)
    height, width = (max(1, round(side * share)) for side in image.shape[:2])
    top, left = (random.integers(n + 1) for n in np.subtract(image.shape[:2], (height, width)))
    return _resized(image[top : top + height, left : left + width], image)


def _resized(image: Image, like: Image) -> Image:
    height, width, channels = like.shape
    return Framing((height, width), channels=channels).frame_array(np.ascontiguousarray(image))


KINDS: dict[str, Alter] = {kind.__name__: kind for kind in (shuffle, blur, noise, mix, turn, zoom)}


class Synthetic(Source):
    """`count` alterations of one kind. Each depends only on the seed, the kind and its index."""

    def __init__(self, source: Source, kind: str, count: int, seed: int) -> None:
        self.source, self.kind, self.count, self.name = source, kind, count, f"synthetic:{kind}"
        self._key = [seed, *kind.encode()]
        self._order = np.random.default_rng(self._key).permutation(len(source))

    def __len__(self) -> int:
        return self.count

    def image_name(self, index: int) -> str:
        return f"{self.name}[{index}]"

    def read(self, indices: np.ndarray, framing: Framing) -> Batch:
        first, second = (
            self.source.read(self._order.take(at, mode="wrap"), framing)
            for at in (indices, indices + 1 + indices // len(self._order))
        )
        pairs = zip(as_floats(first.images), as_floats(second.images), indices, strict=True)
        altered = [
            KINDS[self.kind](image, other, np.random.default_rng([*self._key, 1 + index]))
            for image, other, index in pairs
        ]
        # Rounded like any real image, so that a head cannot tell them apart by that.
        return Batch((np.stack(altered).clip(0, 1) * 255).round().astype(np.uint8), first.errors)
