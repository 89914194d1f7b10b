"""Choosing epsilon on in-distribution images alone, as Generalized ODIN does."""

import logging
import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from scipy.special import expit

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.data.source import Source
from advprob_jax.detectors.methods import after_x1
from advprob_jax.detectors.quantities import Distance
from advprob_jax.detectors.signer import Signer
from advprob_jax.errors import InputError
from advprob_jax.probes.plan import Plan, Statistics

logger = logging.getLogger(__name__)

GRID = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)
_MOST_IMAGES, _MOST_EPSILONS = 1000, 1000


def check_epsilon(epsilon: float) -> None:
    if not (math.isfinite(epsilon) and 0 <= epsilon <= 1):
        raise InputError(f"Epsilon is a step in pixels of [0, 1], such as 0.00125, not {epsilon}.")


def parse_epsilons(epsilons: Sequence[float] | str) -> list[float]:
    """Return the distinct epsilons in order, from a list or from text with ranges.

    Examples:
        >>> parse_epsilons("0.01, 0:0.002:0.001")
        [0.0, 0.001, 0.002, 0.01]
    """
    if isinstance(epsilons, str):
        epsilons = [value for part in epsilons.split(",") for value in _expand(part)]
    values = sorted(set(map(float, epsilons)))
    if not 0 < len(values) <= _MOST_EPSILONS:
        raise InputError(f"A sweep takes 1 to {_MOST_EPSILONS} epsilons, not {len(values)}.")
    for value in values:
        check_epsilon(value)
    return values


def _expand(text: str) -> list[float]:
    try:
        if ":" not in text:
            return [float(text)]
        start, stop, step = map(Decimal, text.split(":"))
        if step > 0 and 0 <= (count := (stop - start) // step) < _MOST_EPSILONS and start <= stop:
            return [float(start + n * step) for n in range(int(count) + 1)]
    except ValueError, ArithmeticError:
        pass
    raise InputError(
        f"Cannot read the epsilons {text!r}. Write values, and rising START:STOP:STEP ranges of up "
        f"to {_MOST_EPSILONS} values, with commas between: 0.0005,0.001:0.01:0.001."
    )


def choose_epsilon(
    classifier: Classifier, plan: Plan, statistics: Statistics, precision: str, images: Source
) -> float:
    """Return half of the step that most raises the mean confidence, or lowers the mean distance."""
    follows_distance = isinstance(plan.probes[-1].objective, Distance)
    criterion = plan.measurements[-1] if follows_distance else after_x1(classifier.tap_names)[0]
    signer = Signer(classifier, Plan((criterion,)), statistics, precision)
    sample = images.select(range(min(len(images), _MOST_IMAGES)))
    values = signer.sign(sample, GRID, "Choosing epsilon").signatures[:, :, 0].astype(np.float64)
    # The shortfall from certainty keeps its digits where the confidence would round to 1.
    losses = np.nanmean(values if follows_distance else expit(-values), axis=0)
    best = int(losses.argmin())

    what, curve = ("distance", losses) if follows_distance else ("confidence", 1 - losses)
    shown = ", ".join(f"{step:g}: {value:.5g}" for step, value in zip(GRID, curve, strict=True))
    logger.info("Mean %s after a step of %s.", what, shown)
    edge = " That is at the edge of the grid; --epsilon sets another." * (
        best in (0, len(GRID) - 1)
    )
    logger.info("Epsilon is %g, half of the best step.%s", GRID[best] / 2, edge)
    return GRID[best] / 2
