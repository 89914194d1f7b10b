"""Dividing the user's in-distribution images between statistics, the head and calibration."""

import logging
from typing import NamedTuple

import numpy as np

from advprob_jax.data.framing import Framing
from advprob_jax.data.source import Source
from advprob_jax.detectors.calibration import images_needed
from advprob_jax.errors import InputError

logger = logging.getLogger(__name__)

_LEAST_TO_FIT = 8


class Splits(NamedTuple):
    """Which images serve what. The three index arrays point into `val` and do not overlap."""

    borrowed: np.ndarray  # for statistics, when there are no training images
    fitting: np.ndarray
    calibration: np.ndarray
    digests: dict[str, np.ndarray]  # of every image given, by role


def check_enough(count: int, false_alarm: float, what: str) -> None:
    if count < (needed := 2 * max(images_needed(false_alarm), _LEAST_TO_FIT)):
        raise InputError(
            f"A false-alarm rate of {false_alarm:g} needs at least {needed} validation images "
            f"(half fit, and {images_needed(false_alarm)} or more calibrate), but there are "
            f"{count}{what}. Add images, or raise --false-alarm."
        )


def split(
    train: Source | None, val: Source, framing: Framing, false_alarm: float, seed: int, borrow: bool
) -> Splits:
    """Shuffle `val` and halve it, or with `borrow` cut it in three."""
    check_enough(len(val), false_alarm, "")
    digests = {"val": readable_digests(val, framing)}
    is_usable = digests["val"] != 0
    if train is not None:
        digests["train"] = readable_digests(train, framing)
        if (is_seen := is_usable & np.isin(digests["val"], digests["train"])).any():
            logger.warning("Left out %d validation images that are also in train.", is_seen.sum())
        is_usable &= ~is_seen
    check_enough(int(is_usable.sum()), false_alarm, " that are readable and are not in train")
    order = np.random.default_rng(seed).permutation(np.flatnonzero(is_usable))
    count = max(len(order) // 3, images_needed(false_alarm)) if borrow else len(order) // 2
    calibration, rest = np.split(order, [count])
    borrowed, fitting = np.split(rest, [len(rest) // 2 if borrow else 0])
    return Splits(np.sort(borrowed), fitting, np.sort(calibration), digests)


def readable_digests(source: Source, framing: Framing) -> np.ndarray:
    """Return each image's digest, and report those that cannot be read."""
    if not len(source):
        raise InputError(f"{source.name} holds no images.")
    digests = source.digests(framing)
    if len(unreadable := np.flatnonzero(digests == 0)):
        error = source.read(unreadable[:1], framing).errors[0]
        example = f"{source.image_name(int(unreadable[0]))}: {error}"
        if len(unreadable) == len(source):
            raise InputError(f"No image of {source.name} can be read. {example}.")
        logger.warning(
            "Left out %d images of %s, such as %s.", len(unreadable), source.name, example
        )
    return digests
