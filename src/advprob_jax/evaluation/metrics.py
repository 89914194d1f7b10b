"""How well scores separate in-distribution from OOD images. Tied scores move together."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from advprob_jax.errors import InputError


class Metrics(NamedTuple):
    """Each is a fraction.

    Attributes:
        auroc: The chance that an OOD image outscores an in-distribution one.
        fpr95_id_positive: The OOD images accepted when 95% of in-distribution images are.
        fpr95_ood_positive: The in-distribution images flagged when 95% of OOD images are.
        tnr90: The OOD images flagged when 90% of in-distribution images are accepted.
        detection_accuracy: The best mean of the two sides' accuracies, over all thresholds.
        aupr_in: The area under precision against recall, with in-distribution as positive.
        aupr_out: The same with OOD as positive.
    """

    auroc: float
    fpr95_id_positive: float
    fpr95_ood_positive: float
    tnr90: float
    detection_accuracy: float
    aupr_in: float
    aupr_out: float


TITLES = {
    "auroc": "AUROC",
    "fpr95_id_positive": "FPR@95 ID positive",
    "fpr95_ood_positive": "FPR@95 OOD positive",
    "tnr90": "TNR@90",
    "detection_accuracy": "Detection accuracy",
    "aupr_in": "AUPR in",
    "aupr_out": "AUPR out",
}


def flagged_counts(id_scores: ArrayLike, ood_scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Count each side's flagged images as the threshold falls from above all to below all."""
    sides = [np.sort(np.ravel(scores)).astype(np.float64) for scores in (id_scores, ood_scores)]
    if any(len(side) == 0 or np.isnan(side[-1]) for side in sides):
        raise InputError("Metrics need at least one score on each side, and no NaN.")
    thresholds = np.unique(np.concatenate(sides))[::-1]
    false, true = (np.r_[0, len(side) - np.searchsorted(side, thresholds)] for side in sides)
    return false, true


def metrics(id_scores: ArrayLike, ood_scores: ArrayLike) -> Metrics:
    """Compare two sets of scores, in which higher means more out-of-distribution.

    Examples:
        >>> metrics([1, 2, 3, 4], [3.5, 5]).auroc
        0.875
    """
    false, true = flagged_counts(id_scores, ood_scores)
    false_rate, true_rate = false / false[-1], true / true[-1]
    values = (
        np.trapezoid(true_rate, false_rate),
        1 - true_rate[100 * false <= 5 * false[-1]].max(),
        false_rate[100 * true >= 95 * true[-1]].min(),
        true_rate[100 * false <= 10 * false[-1]].max(),
        (1 + true_rate - false_rate).max() / 2,
        _area_under_precision(false[-1] - false[::-1], true[-1] - true[::-1]),
        _area_under_precision(true, false),
    )
    return Metrics(*map(float, values))


def _area_under_precision(hits: np.ndarray, misses: np.ndarray) -> float:
    """By trapezoids, starting from a precision of 1, as OpenOOD does."""
    precision = np.r_[1, hits[1:] / (hits[1:] + misses[1:])]
    return float(np.trapezoid(precision, hits / hits[-1]))


def intervals(
    id_scores: ArrayLike, ood_scores: ArrayLike, resamples: int = 200
) -> dict[str, tuple[float, float]]:
    """Return a seeded 95% bootstrap interval for each metric."""
    random, sides = np.random.default_rng(0), (np.ravel(id_scores), np.ravel(ood_scores))
    draws = [metrics(*(random.choice(side, len(side)) for side in sides)) for _ in range(resamples)]
    ends = np.quantile(draws, [0.025, 0.975], axis=0).T.tolist()
    return {name: (low, high) for name, (low, high) in zip(Metrics._fields, ends, strict=True)}
