"""From a classifier and images to a calibrated detector."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.classifiers.labels import class_indices
from advprob_jax.classifiers.precision import check_precision
from advprob_jax.data.opening import Images, open_images
from advprob_jax.data.source import Source
from advprob_jax.detectors.calibration import Calibration
from advprob_jax.detectors.detector import Detector
from advprob_jax.detectors.epsilon import check_epsilon, choose_epsilon
from advprob_jax.detectors.heads import Contrast
from advprob_jax.detectors.methods import DEFAULT_METHOD, ProbeChoice, find_method, make_plan
from advprob_jax.detectors.outliers import Outliers, make_outliers, parse_outliers, worth_fitting
from advprob_jax.detectors.signer import Signer
from advprob_jax.detectors.splits import readable_digests, split
from advprob_jax.detectors.statistics import learn_statistics
from advprob_jax.errors import InputError
from advprob_jax.probes.plan import Plan, Statistics

logger = logging.getLogger(__name__)


def fit(
    classifier: Classifier,
    train: Images | None = None,
    val: Images | None = None,
    *,
    outliers: Images | None = None,
    method: str = DEFAULT_METHOD,
    epsilon: float | None = None,
    false_alarm: float = 0.05,
    precision: str = "float32",
    probes: Sequence[ProbeChoice] | None = None,
    steps: int = 1,
    seed: int = 0,
) -> Detector:
    """Fit and calibrate a detector.

    Args:
        classifier: From `load_classifier` or `wrap_classifier`.
        train: In-distribution images for the class statistics. If None, part of `val` serves.
        val: In-distribution images that the classifier never trained on. Half of them fit the
            head, and the other half set the threshold.
        outliers: Images, `"synthetic"`, `"synthetic:blur,mix"`, an attack's name, or a list of
            these. A method that needs some makes synthetic ones if there are none.
        method: See docs/methods.md.
        epsilon: The probes' step, for pixels in [0, 1]. By default it is chosen on `val`.
        false_alarm: The share of in-distribution images that may be flagged.
        precision: `"float32"`, or `"mixed"` to use a GPU's or TPU's bfloat16 units.
        probes: The probes to keep, such as `["x1", "x4"]`, and any objectives of your own, each
            a function `(logits, embedding, prediction)` with one value per image.
        steps: How many steps each probe divides epsilon into.
        seed: For the split of `val` and for made outliers.
    """
    if not isinstance(classifier, Classifier):
        raise InputError("Make the classifier with load_classifier or wrap_classifier first.")
    if epsilon is not None:
        check_epsilon(epsilon)
    plan = make_plan(method, classifier.tap_names, probes, steps)
    groundwork = prepare(
        classifier, train, val, outliers, method, plan, false_alarm, precision, seed
    )
    if epsilon is None and plan.probes:
        epsilon = choose_epsilon(
            classifier, plan, groundwork.statistics, precision, groundwork.fitting
        )
    epsilon = float(epsilon or 0)

    signer = Signer(classifier, plan, groundwork.statistics, precision)
    signatures = signer.sign_each(groundwork.all_sources, [epsilon], "Measuring")
    return groundwork.finish(epsilon, [part[:, 0] for part in signatures])


@dataclass(frozen=True)
class Groundwork:
    """All of a fit that does not depend on epsilon.

    Attributes:
        fitting: The validation images that epsilon, made outliers and the head may see.
        calibration: The others, which set the threshold.
    """

    classifier: Classifier
    method: str
    plan: Plan
    precision: str
    false_alarm: float
    statistics: Statistics
    train: Source | None
    fitting: Source
    calibration: Source
    outliers: list[Outliers]
    digests: dict[str, np.ndarray]

    @property
    def all_sources(self) -> list[Source]:
        pairs = ((each.images, each.lookalikes) for each in self.outliers)
        return [self.fitting, self.calibration, *(source for pair in pairs for source in pair)]

    def finish(self, epsilon: float, measured: Sequence[np.ndarray]) -> Detector:
        """Fit the head and calibrate it, given the signatures of each of `all_sources`."""
        inliers, held, *rest = (part[np.isfinite(part).all(axis=1)] for part in measured)
        if not len(inliers):
            raise InputError("The classifier gives NaN or infinity on every validation image.")
        contrasts = [
            Contrast(rows, lookalikes, each.rarity, each.images.name)
            for each, rows, lookalikes in zip(self.outliers, rest[::2], rest[1::2], strict=True)
        ]
        kept = worth_fitting(inliers, contrasts)
        fit_head = find_method(self.method).fit_head
        head = fit_head(inliers, [contrasts[n] for n in kept], self.plan, self.statistics)
        calibration = Calibration(np.sort(head(held)), self.false_alarm)

        used = {
            "train": [self.train] if self.train else [],
            "fitting": [self.fitting],
            "outliers": [self.outliers[index].images for index in kept],
            "calibration": [self.calibration],
        }
        fitted_on = {role: {s.name: len(s) for s in each} for role, each in used.items() if each}
        return Detector(
            self.classifier,
            self.method,
            self.plan,
            self.statistics,
            epsilon,
            self.precision,
            head,
            calibration,
            fitted_on,
            self.digests,
        )


def prepare(
    classifier: Classifier,
    train: Images | None,
    val: Images | None,
    outliers: Images | None,
    method: str,
    plan: Plan,
    false_alarm: float,
    precision: str,
    seed: int,
) -> Groundwork:
    """Check all that can be checked, then split `val`, learn statistics and make outliers."""
    check_precision(precision)
    if val is None:
        raise InputError(
            "Give val: in-distribution images that the classifier never trained on. They cannot be "
            "taken from train, or the false-alarm rate would be wrong."
        )
    request = parse_outliers(outliers, method)
    known, val = None if train is None else open_images(train), open_images(val)
    borrow = known is None and bool(plan.statistics)
    splits = split(known, val, classifier.framing, false_alarm, seed, borrow)
    digests = dict(splits.digests)
    if request.real:
        parts = [readable_digests(source, classifier.framing) for source in request.real]
        digests["outliers"] = np.concatenate(parts)
    logger.info("Preprocessing: %s.", classifier.preprocessing)

    val_labels = class_indices(classifier, val)

    def labels_of(indices: np.ndarray) -> np.ndarray | None:
        return None if val_labels is None else val_labels[indices]

    if not plan.statistics:
        known, statistics = None, {}
    elif known is None:
        known = val.select(splits.borrowed)
        logger.info("With no training images, %d validation images serve instead.", len(known))
        statistics = learn_statistics(classifier, plan, known, labels_of(splits.borrowed))
    else:
        statistics = learn_statistics(classifier, plan, known, class_indices(classifier, known))

    fitting = val.select(splits.fitting)
    return Groundwork(
        classifier,
        method,
        plan,
        precision,
        false_alarm,
        statistics,
        known,
        fitting,
        val.select(splits.calibration),
        make_outliers(request, classifier, fitting, labels_of(splits.fitting), seed),
        digests,
    )
