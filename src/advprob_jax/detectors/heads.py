"""Heads: the small fitted models that map signatures to scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

Arrays = dict[str, np.ndarray]


class Contrast(NamedTuple):
    """The signatures of one kind of outlier, and of any in-distribution lookalikes of them.

    Attributes:
        rarity: The log-odds against meeting this kind, compared with the others.
        name: The name of the outliers' source.
    """

    outliers: np.ndarray
    lookalikes: np.ndarray
    rarity: float = 0
    name: str = ""

    @classmethod
    def of(cls, outliers: np.ndarray) -> Contrast:
        return cls(outliers, outliers[:0])


class Head(Protocol):
    def __call__(self, signatures: np.ndarray) -> np.ndarray:
        """Return a score per row. Higher means more out-of-distribution."""
        ...

    def contributions(self, signatures: np.ndarray) -> np.ndarray:
        """Return by how much each column raises each row's score above a typical one's."""
        ...

    def arrays(self) -> Arrays: ...

    def write(self, folder: Path) -> None:
        """Write any file that is not an array."""

    @classmethod
    def restore(cls, arrays: Arrays, folder: Path) -> Head: ...


@dataclass(frozen=True)
class Linear(Head):
    """A weighted sum of each column's distance from its centre."""

    weights: np.ndarray
    centre: np.ndarray

    def __call__(self, signatures: np.ndarray) -> np.ndarray:
        return self.contributions(signatures).sum(axis=1)

    def contributions(self, signatures: np.ndarray) -> np.ndarray:
        return (signatures - self.centre) * self.weights

    def arrays(self) -> Arrays:
        return {"weights": self.weights, "centre": self.centre}

    @classmethod
    def restore(cls, arrays: Arrays, folder: Path) -> Self:
        return cls(**arrays)


def as_it_is(*_: object) -> Linear:
    """The one measurement is the score."""
    return Linear(np.ones(1), np.zeros(1))


def negated(*_: object) -> Linear:
    """The one measurement is a confidence, so its negative is the score."""
    return Linear(-np.ones(1), np.zeros(1))


def relative_sum(inliers: np.ndarray, *_: object) -> Linear:
    """Each measurement is divided by its in-distribution mean, as Sastry and Oore do."""
    means = inliers.mean(axis=0, dtype=np.float64)
    return Linear(1 / np.maximum(means, 1e-7), np.zeros_like(means))


def logistic(inliers: np.ndarray, contrasts: Sequence[Contrast], *_: object) -> Linear:
    """Logistic regression on standardised measurements."""
    from sklearn.linear_model import LogisticRegression

    signatures, is_outlier = _labelled(inliers, contrasts)
    centre, spread = inliers.mean(axis=0, dtype=np.float64), signatures.std(axis=0) + 1e-12
    model = LogisticRegression(alpha=0.01, class_weight="balanced", max_iter=1000)
    model.fit((signatures - centre) / spread, is_outlier)
    return Linear(model.coef_[0] / spread, centre)


@dataclass(frozen=True)
class Trees(Head):
    """XGBoost. The score is its margin, which does not saturate into ties as probabilities do."""

    booster: Any

    def __call__(self, signatures: np.ndarray) -> np.ndarray:
        return self.booster.inplace_predict(signatures, predict_type="margin").astype(np.float64)

    def contributions(self, signatures: np.ndarray) -> np.ndarray:
        import xgboost

        return self.booster.predict(xgboost.DMatrix(signatures), pred_contribs=True)[:, :-1]

    def arrays(self) -> Arrays:
        return {}

    def write(self, folder: Path) -> None:
        (folder / "head.ubj").write_bytes(self.booster.save_raw("ubj"))

    @classmethod
    def restore(cls, arrays: Arrays, folder: Path) -> Self:
        import xgboost

        return cls(
            xgboost.Booster(
                {"nthread": 1}, model_file=bytearray((folder / "head.ubj").read_bytes())
            )
        )


def trees(inliers: np.ndarray, contrasts: Sequence[Contrast], *_: object) -> Trees:
    import xgboost

    signatures, is_outlier = _labelled(inliers, contrasts)
    settings = {
        "objective": "binary:logistic",
        "max_depth": 4,
        "learning_rate": 0.05,
        "subsample": 0.7,
        "min_child_weight": 0.5,
        "scale_pos_weight": (~is_outlier).sum() / is_outlier.sum(),
        "nthread": 1,  # its threads would spin on the cores that the step needs
    }
    return Trees(xgboost.train(settings, xgboost.DMatrix(signatures, is_outlier), 300))


def _labelled(inliers: np.ndarray, contrasts: Sequence[Contrast]) -> tuple[np.ndarray, np.ndarray]:
    outliers, lookalikes, *_ = zip(*contrasts, strict=True)
    signatures = np.concatenate([*outliers, inliers, *lookalikes], dtype=np.float64)
    return signatures, np.arange(len(signatures)) < sum(map(len, outliers))
