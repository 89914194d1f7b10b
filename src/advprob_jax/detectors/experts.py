"""The head of our own methods: one small linear expert per kind of outlier, and a soft maximum.

A single linear head must trade far outliers against near ones, and trees learn nothing about the
empty regions where new kinds of image fall. Here each expert may only rise with each measurement,
so that moving further from the training images never lowers a score, and any one expert can
raise the alarm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from advprob_jax.detectors.heads import Arrays, Contrast, Head
from advprob_jax.detectors.quantities import Distance, RelativeDistance
from advprob_jax.probes.plan import Plan, Statistics

_PENALTY = 5e-3
# An expert whose outliers are easy would put its boundary far out, and stay silent on milder
# cases. So no boundary lies more than this many in-distribution standard deviations away.
_FURTHEST_BOUNDARY = 2.5
# These kinds keep an image's textures, as an unseen class does.
_NEAR_KINDS = ("synthetic:mix", "synthetic:turn")
_FAR_SHARPNESS = 1.5
_STRANGER_SLOPE = 3


@dataclass(frozen=True)
class Experts(Head):
    """The score is `logsumexp((signature - centre) @ weights + biases)`."""

    weights: np.ndarray  # columns × experts
    biases: np.ndarray
    centre: np.ndarray

    def __call__(self, signatures: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self._opinions(signatures), axis=1)

    def contributions(self, signatures: np.ndarray) -> np.ndarray:
        shares = np.exp(self._opinions(signatures) - self(signatures)[:, None])
        return (signatures - self.centre) * (shares @ self.weights.T)

    def arrays(self) -> Arrays:
        return vars(self)

    @classmethod
    def restore(cls, arrays: Arrays, folder: Path) -> Self:
        return cls(**arrays)

    def _opinions(self, signatures: np.ndarray) -> np.ndarray:
        return (signatures - self.centre) @ self.weights + self.biases


def experts(
    inliers: np.ndarray, contrasts: Sequence[Contrast], plan: Plan, statistics: Statistics
) -> Experts:
    centre, spread = inliers.mean(axis=0, dtype=np.float64), inliers.std(axis=0, dtype=np.float64)
    varies = spread > 1e-6 * np.abs(centre)
    weights, biases = [], []
    for outliers, lookalikes, rarity, name in contrasts:
        ignored, sharpness = _speciality(name)
        is_read = varies & [not isinstance(each.quantity, ignored) for each in plan.measurements]
        units = np.where(is_read, spread, np.inf)
        normal = (np.concatenate([inliers, lookalikes]) - centre) / units
        slopes, bias = _rising_logistic(normal, (outliers - centre) / units)
        opinions = normal @ slopes
        bias = max(bias, -opinions.mean() - _FURTHEST_BOUNDARY * opinions.std())
        weights.append(sharpness * slopes / units)
        biases.append(sharpness * bias - rarity)
    if share := _share_ruled_out(plan, statistics):
        # No outlier that we can make looks like a class that the network knows and the user does
        # not want. Such an image is classified with confidence, but its embedding points elsewhere.
        is_read = varies & [
            getattr(m.quantity, "view", "") == "direction" for m in plan.measurements
        ]
        weights.append(_STRANGER_SLOPE / np.where(is_read, spread, np.inf))
        biases.append(np.log(share) - _STRANGER_SLOPE)
    return Experts(np.stack(weights, axis=1), np.array(biases), centre)


def _share_ruled_out(plan: Plan, statistics: Statistics) -> float:
    """Return the share of the classifier's classes that the training images rule out."""
    priors = [statistics[each.key] for each in plan.statistics if each.summary == "class_priors"]
    return float(1 - np.exp(priors[0]["offsets"]).mean()) if priors else 0


def _speciality(name: str) -> tuple[tuple[type, ...], float]:
    """Return the quantities that an expert ignores, and the factor on its opinion.

    Plain distances notice odd textures and miss unseen classes, and relative ones do the opposite.
    Far experts are sharpened, so that they stay out of the ranking of images that look normal.
    """
    if name in _NEAR_KINDS:
        return (Distance,), 1
    return ((RelativeDistance,), _FAR_SHARPNESS) if name.startswith("synthetic:") else ((), 1)


def _rising_logistic(inliers: np.ndarray, outliers: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit a logistic regression that weighs both sides equally and has no negative slope."""
    from scipy.optimize import minimize
    from scipy.special import expit

    sides = [np.c_[inliers, np.ones(len(inliers))], -np.c_[outliers, np.ones(len(outliers))]]
    rows = np.concatenate(sides)
    shares = np.concatenate([np.full(len(side), 0.5 / len(side)) for side in sides])
    penalties = np.r_[np.full(inliers.shape[1], _PENALTY), 0]

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        errors = rows @ parameters
        value = shares @ np.logaddexp(0, errors) + penalties @ parameters**2
        return value, (shares * expit(errors)) @ rows + 2 * penalties * parameters

    bounds = [(0, None)] * inliers.shape[1] + [(None, None)]
    best = minimize(loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return best[:-1], float(best[-1])
