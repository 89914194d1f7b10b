"""The named sets of images that detectors are evaluated on."""

import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from advprob_jax.data.opening import Images, is_collection, open_images
from advprob_jax.data.source import Source
from advprob_jax.errors import InputError
from advprob_jax.probes.attacks import ATTACKS

IN_DISTRIBUTION = "in-distribution"

OodSets = Mapping[str, Images] | Images
"""One set, a list of sets, or sets by name. An attack's name stands for attacked images."""


def open_ood(ood: OodSets) -> dict[str, Source | str]:
    """Open each set, but for attacks, which stay names until a classifier is at hand."""
    if not isinstance(ood, Mapping):
        is_several = isinstance(ood, list) and all(is_attack(o) or is_collection(o) for o in ood)
        items = list(ood) if is_several else [ood]
        ood = dict(zip(short_names(items, "set"), items, strict=True))
    if not ood or IN_DISTRIBUTION in ood:
        raise InputError(f"Give at least one OOD set, and call none {IN_DISTRIBUTION!r}.")
    return {
        name: images if is_attack(images) else open_images(images).successful()
        for name, images in ood.items()
    }


def is_attack(images: Images) -> bool:
    return isinstance(images, str) and images in ATTACKS


def short_names(items: Iterable[object], kind: str) -> list[str]:
    """Name paths by their last part, unless that would confuse two, and number everything else.

    Examples:
        >>> short_names(["a/svhn.npz", "a/test", "b/test", [1, 2]], "set")
        ['svhn.npz', 'a/test', 'b/test', 'set 4']
    """
    paths = [
        os.fspath(item) if isinstance(item, str | os.PathLike) else f"{kind} {number}"
        for number, item in enumerate(items, 1)
    ]
    ends = [PurePath(path).name or path for path in paths]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"The {kind} {twice[0]} is given twice.")
    return [end if ends.count(end) == 1 else path for end, path in zip(ends, paths, strict=True)]
