"""Lining up a source's labels with the classifier's outputs, and checking that the two agree."""

import logging
from collections.abc import Iterator

import numpy as np

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.data.source import Source
from advprob_jax.errors import InputError

logger = logging.getLogger(__name__)

_SAMPLE, _LEAST_PER_CLASS, _LEAST_TO_JUDGE = 1000, 3, 20


def class_indices(classifier: Classifier, source: Source) -> np.ndarray | None:
    """Return each image's class as an index of the classifier's outputs, negative if unknown.

    The classifier is tried on a sample. An accuracy near chance nearly always means wrong
    preprocessing or wrong labels, and either would give a detector that merely looks right.
    """
    labels, names = source.labels, source.class_names
    if labels is None or (labels < 0).all():
        return None
    if names and len(names) == 1:
        return None  # one folder names a place, not a class
    if (count := len(names) if names else labels.max() + 1) > classifier.classes:
        raise InputError(
            f"{source.name} has {count} classes, but the classifier has {classifier.classes}. "
            "Correct the labels, or give the images without them."
        )
    sample = _balanced_sample(labels)
    predictions = classifier.predict(source.select(sample))
    sample, predictions = sample[predictions >= 0], predictions[predictions >= 0]
    if names:
        mapping = _match_names(classifier, names, labels[sample], predictions)
        labels = np.where(labels < 0, -1, mapping[labels])
    if len(sample):
        _check_accuracy(classifier, source, labels[sample], predictions)
    return labels


def _balanced_sample(labels: np.ndarray) -> np.ndarray:
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))
    ordered = shuffled[np.argsort(labels[shuffled], kind="stable")]
    classes = np.split(ordered, np.flatnonzero(np.diff(labels[ordered])) + 1)
    each = max(_LEAST_PER_CLASS, _SAMPLE // len(classes))
    return np.sort(np.concatenate([members[:each] for members in classes]))


def _match_names(
    classifier: Classifier, names: tuple[str, ...], labels: np.ndarray, predictions: np.ndarray
) -> np.ndarray:
    """Take the reading of the names that fits best, unless the predictions clearly differ."""
    from scipy.optimize import linear_sum_assignment

    votes = np.zeros((len(names), classifier.classes))
    np.add.at(votes, (labels, predictions), 1)

    def support(reading: tuple[str, np.ndarray]) -> float:
        return votes[np.arange(len(names)), reading[1]].sum()

    voted = ("the classifier's own predictions", linear_sum_assignment(votes, maximize=True)[1])
    how, mapping = max(_readings(classifier, names), key=support, default=voted)
    if support((how, mapping)) < 0.7 * support(voted):
        how, mapping = voted
    pairs = [
        f"{name} → {_describe(classifier, index)}"
        for name, index in zip(names, mapping, strict=True)
    ]
    rest = f", and {len(pairs) - 20} more" if len(pairs) > 20 else ""
    logger.info("Classes, matched by %s: %s%s.", how, ", ".join(pairs[:20]), rest)
    return mapping


def _readings(classifier: Classifier, names: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
    known = classifier.class_names or ()
    if set(names) <= set(known):
        yield "name", np.array([known.index(name) for name in names])
    if all(name.isdecimal() and int(name) < classifier.classes for name in names):
        yield "number", np.array([int(name) for name in names])
    if len(names) == classifier.classes:
        yield "sorted order", np.arange(len(names))


def _describe(classifier: Classifier, index: int) -> str:
    return f"{index} ({classifier.class_names[index]})" if classifier.class_names else str(index)


def _check_accuracy(
    classifier: Classifier, source: Source, labels: np.ndarray, predictions: np.ndarray
) -> None:
    classes = np.unique(labels)
    accuracy = np.mean([np.mean(predictions[labels == each] == each) for each in classes])
    summary = f"accuracy is {accuracy:.1%} on {len(labels):,} images of {source.name}"
    chance = 1 / (len(classes) if len(classes) > 1 else classifier.classes)
    if len(labels) >= _LEAST_TO_JUDGE and accuracy < chance + np.clip(chance, 0.05, 0.1):
        raise InputError(
            f"The classifier's {summary}, which is near chance. Check the labels, and the "
            f"preprocessing: {classifier.preprocessing}."
        )
    logger.info("The classifier's %s.", summary)
