"""Split-conformal p-values, which turn any score into a known false-alarm rate."""

import math
from dataclasses import dataclass

import numpy as np

from advprob_jax.errors import InputError


def images_needed(false_alarm: float) -> int:
    """Return the fewest calibration images whose smallest p-value, 1/(n + 1), can raise an alarm.

    Examples:
        >>> images_needed(0.05)
        19
    """
    if not 0 < false_alarm < 1:
        raise InputError(f"The false-alarm rate must lie between 0 and 1, not {false_alarm}.")
    return math.ceil(1 / false_alarm - 1 - 1e-9)


@dataclass(frozen=True)
class Calibration:
    """The sorted scores of in-distribution images that nothing was fitted on."""

    scores: np.ndarray
    false_alarm: float

    def __post_init__(self) -> None:
        if len(self.scores) < (needed := images_needed(self.false_alarm)):
            raise InputError(
                f"A false-alarm rate of {self.false_alarm:g} needs {needed} calibration images, "
                f"but there are {len(self.scores)}."
            )

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """Return `(1 + #{calibration scores ≥ score}) / (n + 1)`, and NaN for NaN."""
        at_least = len(self.scores) - np.searchsorted(self.scores, scores, side="left")
        return np.where(np.isnan(scores), np.nan, (1 + at_least) / (len(self.scores) + 1))

    @property
    def threshold(self) -> float:
        """The score above which an image is flagged."""
        is_rare = self.p_values(np.nextafter(self.scores, np.inf)) <= self.false_alarm
        return float(self.scores[is_rare.argmax()])
