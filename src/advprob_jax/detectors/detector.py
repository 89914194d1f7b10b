"""A method fitted to one classifier: everything that turns images into verdicts."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.data.opening import Images, open_images
from advprob_jax.data.source import Source
from advprob_jax.detectors.calibration import Calibration
from advprob_jax.detectors.heads import Contrast, Head
from advprob_jax.detectors.methods import find_method
from advprob_jax.detectors.signer import Signed, Signer
from advprob_jax.detectors.splits import check_enough
from advprob_jax.errors import InputError
from advprob_jax.probes.plan import Plan, Statistics
from advprob_jax.runtime.tables import Columns


class Verdicts(NamedTuple):
    score: np.ndarray
    p_value: np.ndarray
    is_ood: np.ndarray


@dataclass(frozen=True)
class Result:
    """One entry per image, in input order.

    Attributes:
        image: Its path, or its index in an array.
        prediction: The classifier's class for it, or -1 if it has an error.
        class_name: That class's name. None for all if the classifier has no names.
        score: Higher means more out-of-distribution. NaN if it has an error.
        p_value: The chance that an in-distribution image scores at least as high.
        is_ood: Whether the p-value is within the false-alarm rate, or there is an error.
        error: Why it could not be scored, or None.
        signature: The measurements behind the score.
    """

    image: list[str]
    prediction: np.ndarray
    class_name: list[str | None] | None
    score: np.ndarray
    p_value: np.ndarray
    is_ood: np.ndarray
    error: list[str | None]
    signature: np.ndarray = field(repr=False)

    def __len__(self) -> int:
        return len(self.image)

    def columns(self) -> Columns:
        """Return the table that `advprob score` writes, which `pandas.DataFrame` takes too."""
        names = {} if self.class_name is None else {"class_name": self.class_name}
        verdicts = {"score": self.score, "p_value": self.p_value, "is_ood": self.is_ood}
        prediction = np.ma.masked_less(self.prediction, 0)
        return {
            "image": self.image,
            "prediction": prediction,
            **names,
            **verdicts,
            "error": self.error,
        }


@dataclass(frozen=True, repr=False, eq=False)
class Detector:
    """Made by `fit` or `load_detector`. It never changes, and may be shared between threads."""

    classifier: Classifier
    method: str
    plan: Plan
    statistics: Statistics
    epsilon: float
    precision: str
    head: Head
    calibration: Calibration
    fitted_on: dict[str, dict[str, int]]  # role → source → how many images
    digests: dict[str, np.ndarray]  # role → the images that were given for it

    def __repr__(self) -> str:
        return f"<{self.method} detector for {self.classifier.name}>"

    @property
    def signature_names(self) -> list[str]:
        return self.plan.names

    @property
    def false_alarm(self) -> float:
        return self.calibration.false_alarm

    @property
    def threshold(self) -> float:
        """The score above which an image is flagged."""
        return self.calibration.threshold

    @functools.cached_property
    def signer(self) -> Signer:
        return Signer(self.classifier, self.plan, self.statistics, self.precision)

    def score(self, images: Images) -> Result:
        """Judge each image. One that cannot be read is reported and flagged, and raises nothing."""
        source = open_images(images)
        return self._result(source, self.signer.sign(source, [self.epsilon], "Scoring"))

    def stream(self, images: Images, rows: int = 256) -> Iterator[Result]:
        """Like `score`, a few hundred images at a time, in memory that does not grow with them."""
        source = open_images(images)
        batches = map(Signed.of, self.signer.run(source, [self.epsilon], "Scoring"))
        return (self._result(source, signed) for signed in Signed.regroup(batches, rows))

    def signatures(self, images: Images) -> np.ndarray:
        """Return a row of measurements per image, named by `signature_names`. NaN marks errors."""
        return self.signer.sign(open_images(images), [self.epsilon], "Measuring").signatures[:, 0]

    def judge(self, signatures: np.ndarray) -> Verdicts:
        """Score signatures that were computed earlier, without the classifier."""
        signatures = self._checked(signatures)
        is_good = np.isfinite(signatures).all(axis=1)
        scores = np.full(len(signatures), np.nan)
        if is_good.any():
            scores[is_good] = self.head(signatures[is_good])
        p_values = self.calibration.p_values(scores)
        return Verdicts(scores, p_values, ~(p_values > self.false_alarm))

    def result(
        self,
        images: list[str],
        predictions: np.ndarray,
        signatures: np.ndarray,
        errors: list[str | None],
    ) -> Result:
        """Complete some measured rows with their class names and verdicts."""
        names = self.classifier.class_names
        classes = [names[top] if top >= 0 else None for top in predictions] if names else None
        return Result(images, predictions, classes, *self.judge(signatures), errors, signatures)

    def explain(self, signatures: np.ndarray, most: int = 3) -> list[list[str]]:
        """Name, for each signature, the measurements that raised its score most."""
        contributions = self.head.contributions(np.nan_to_num(self._checked(signatures)))
        ranked = np.argsort(-contributions, axis=1)[:, :most]
        names = self.signature_names
        return [
            [names[column] for column in columns if row[column] > 0 or column == columns[0]]
            for row, columns in zip(contributions, ranked, strict=True)
        ]

    def refit(self, inliers: np.ndarray, *outliers: np.ndarray, seed: int = 0) -> Self:
        """Return a detector with a new head and calibration, from signatures alone.

        Args:
            inliers: Signatures of in-distribution images that neither the classifier nor this
                detector's class statistics have seen. Half fit the head, and half calibrate.
            *outliers: The signatures of each kind of outlier.
            seed: For the split.
        """
        checked = map(self._checked, (inliers, *outliers))
        inliers, *kinds = (rows[np.isfinite(rows).all(axis=1)] for rows in checked)
        method, contrasts = find_method(self.method), [Contrast.of(k) for k in kinds if len(k)]
        if method.uses_outliers and not contrasts:
            raise InputError(f"{self.method} needs the signatures of some outliers.")
        check_enough(len(inliers), self.false_alarm, "")
        fitting, held = np.array_split(np.random.default_rng(seed).permutation(inliers), 2)
        head = method.fit_head(fitting, contrasts, self.plan, self.statistics)
        counts = {
            "fitting": len(fitting),
            "calibration": len(held),
            "outliers": sum(map(len, kinds)),
        }
        return replace(
            self,
            head=head,
            calibration=Calibration(np.sort(head(held)), self.false_alarm),
            fitted_on=self.fitted_on | {role: {"signatures": n} for role, n in counts.items()},
        )

    def with_false_alarm(self, rate: float) -> Self:
        """Return the same detector with its threshold at another false-alarm rate."""
        return replace(self, calibration=replace(self.calibration, false_alarm=rate))

    def warm_up(self, batch_sizes: Sequence[int] | None = None) -> Self:
        """Compile now for calls with so many images; by default, for calls of any size."""
        hardware = self.classifier.hardware
        every = [1, *(size * hardware.at_once for size in self.signer.program.sizes)]
        for count in every if batch_sizes is None else batch_sizes:
            self.score(np.zeros((count, *self.classifier.framing.shape), np.uint8))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save a folder that `load_detector` opens, on this machine or any other."""
        from advprob_jax.detectors.saving import save_detector

        save_detector(self, path)

    def _checked(self, signatures: np.ndarray) -> np.ndarray:
        signatures, width = np.asarray(signatures, np.float32), len(self.plan.measurements)
        if signatures.ndim != 2 or signatures.shape[1] != width:
            raise InputError(
                f"Signatures must have shape (images, {width}), not {signatures.shape}."
            )
        return signatures

    def _result(self, source: Source, signed: Signed) -> Result:
        images = [source.image_name(index) for index in signed.indices.tolist()]
        return self.result(
            images, signed.predictions, signed.signatures[:, 0], signed.errors.tolist()
        )
