"""Summaries of training vectors, accumulated in float64 in memory that does not grow with them."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

BANK_SIZE = 10_000

Arrays = dict[str, np.ndarray]


class Summary(Protocol):
    def add(self, vectors: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> None: ...

    def finish(self) -> Arrays: ...


class ClassMeans:
    """Each class's mean. A class with no images gets zeros."""

    def __init__(self, classes: int, width: int) -> None:
        self.counts, self.sums = np.zeros(classes), np.zeros((classes, width))

    def add(self, vectors: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> None:
        self.counts += np.bincount(labels, minlength=len(self.counts))
        np.add.at(self.sums, labels, vectors)

    def finish(self) -> Arrays:
        return {"means": self.sums / np.maximum(self.counts, 1)[:, None]}


class ClassPriors(ClassMeans):
    """By how much to lower the logit of a class that has no images, as a logarithm.

    By Good and Turing, such classes together are about as likely as those that were seen once. So
    five classes of a thousand, seen often, rule out the rest, and a thin sample rules out nothing.
    """

    def finish(self) -> Arrays:
        is_seen = self.counts > 0
        missing = ((self.counts == 1).sum() + 0.5) / (self.counts.sum() + 1)
        odds = missing / max((~is_seen).sum(), 1) / ((1 - missing) / is_seen.sum())
        return {"offsets": np.where(is_seen, 0, np.log(min(odds, 1)))}


class Gaussians(ClassMeans):
    """One Gaussian per class that has images, with a tied and shrunk covariance.

    The distance to class c is the length of `(x - centre) @ whitening - means[c]`.
    """

    def __init__(self, classes: int, width: int) -> None:
        super().__init__(classes, width)
        self.scatter, self.centre = np.zeros((width, width)), np.zeros(width)

    def add(self, vectors: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> None:
        if not self.counts.any():  # any point near the data keeps the sums from cancelling
            self.centre = vectors.mean(axis=0).astype(np.float32).astype(np.float64)
        vectors = vectors - self.centre
        super().add(vectors, labels, predictions)
        self.scatter += vectors.T @ vectors

    def finish(self) -> Arrays:
        counts, sums = self.counts[self.counts > 0], self.sums[self.counts > 0]
        means, total = sums / counts[:, None], sums.sum(axis=0)
        overall = (self.scatter - np.outer(total, total) / counts.sum()) / counts.sum()
        # The overall covariance counts as one more image, for when no class has two.
        freedom = counts.sum() - len(counts) + 1
        whitening = _whitening((self.scatter - sums.T @ means + overall) / freedom, freedom)
        return {"centre": self.centre, "whitening": whitening, "means": means @ whitening}


class Background(Gaussians):
    """One Gaussian for all classes together."""

    def add(self, vectors: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> None:
        super().add(vectors, np.zeros_like(labels), predictions)


def _whitening(covariance: np.ndarray, count: float) -> np.ndarray:
    """Invert the square root of a covariance, after oracle-approximating shrinkage.

    The correlations are what is shrunk, so that loud channels do not drown the quiet ones.
    """
    variances = np.maximum(np.diag(covariance), 0)
    spreads = np.sqrt(variances + 1e-3 * variances.mean() + 1e-30)
    values, vectors = np.linalg.eigh(covariance / np.outer(spreads, spreads))
    values = np.maximum(values, 0) / (scale := max(values.mean(), 1e-3))
    width, squares = len(values), np.square(values).sum()
    shrinkage = (squares + width**2) / ((count + 1) * max(squares - width, 1e-12))
    shrinkage = np.clip(shrinkage, 1e-6, 1)
    return vectors / np.sqrt(scale * ((1 - shrinkage) * values + shrinkage)) / spreads[:, None]


class Bank:
    """A seeded, uniform sample of at most `BANK_SIZE` vectors."""

    def __init__(self, classes: int, width: int) -> None:
        self.vectors, self.tickets = np.zeros((0, width), np.float32), np.zeros(0)
        self.random = np.random.default_rng(0)

    def add(self, vectors: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> None:
        tickets = np.concatenate([self.tickets, self.random.random(len(vectors))])
        kept = np.argsort(tickets)[:BANK_SIZE]
        self.vectors = np.concatenate([self.vectors, vectors], dtype=np.float32)[kept]
        self.tickets = tickets[kept]

    def finish(self) -> Arrays:
        return {"vectors": self.vectors}


class Bounds:
    """The range of each value, per predicted class. An unseen class takes the overall range."""

    def __init__(self, classes: int, width: int) -> None:
        self.lows = np.full((classes, width), np.inf, np.float32)
        self.highs = -self.lows

    def add(self, vectors: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> None:
        np.minimum.at(self.lows, predictions, vectors.astype(np.float32))
        np.maximum.at(self.highs, predictions, vectors.astype(np.float32))

    def finish(self) -> Arrays:
        return {
            "lows": np.where(np.isfinite(self.lows), self.lows, self.lows.min(axis=0)),
            "highs": np.where(np.isfinite(self.highs), self.highs, self.highs.max(axis=0)),
        }


SUMMARIES: dict[str, Callable[[int, int], Summary]] = {
    "class_means": ClassMeans,
    "class_priors": ClassPriors,
    "gaussians": Gaussians,
    "background": Background,
    "bank": Bank,
    "bounds": Bounds,
}
