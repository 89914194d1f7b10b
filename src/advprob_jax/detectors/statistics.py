"""The pass over the training images, which learns a plan's class statistics."""

import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.classifiers.layers import Maps
from advprob_jax.data.source import Source
from advprob_jax.detectors.summaries import SUMMARIES, Summary
from advprob_jax.detectors.views import VIEWS
from advprob_jax.errors import InputError
from advprob_jax.probes.plan import Plan, Statistic, Statistics
from advprob_jax.runtime.threads import gather

logger = logging.getLogger(__name__)

_CHUNK = 512  # images per update, since a scatter matrix is slow to update a few at a time


def learn_statistics(
    classifier: Classifier, plan: Plan, train: Source, labels: np.ndarray | None
) -> Statistics:
    """Summarise the training images. Where a label is unknown, the prediction serves."""
    summaries: dict[Statistic, Summary] = {}
    counts = np.zeros(classifier.classes, int)
    for indices, predictions, vectors in _chunks(classifier, plan, train):
        known = predictions if labels is None else labels[indices]
        known = np.where(known < 0, predictions, known)
        counts += np.bincount(known, minlength=len(counts))
        for statistic in plan.statistics:
            values = vectors[statistic.view, statistic.tap].astype(np.float64)
            if not np.isfinite(values).all():
                raise InputError(f"The classifier gives NaN or infinity on {train.name}.")
            if statistic not in summaries:
                summaries[statistic] = SUMMARIES[statistic.summary](len(counts), values.shape[1])
            summaries[statistic].add(values, known, predictions)
    _report_absent(np.flatnonzero(counts == 0))
    arrays = {statistic.key: summary.finish() for statistic, summary in summaries.items()}
    return jax.tree.map(lambda array: array.astype(np.float32), arrays)


def _chunks(classifier: Classifier, plan: Plan, source: Source) -> Iterator[Any]:
    """Yield the indices, predictions and views of the readable images, some hundreds at a time."""
    wanted = frozenset((statistic.view, statistic.tap) for statistic in plan.statistics)

    def look(pixels: Maps) -> tuple[jax.Array, dict[tuple[str, str], jax.Array]]:
        logits, _, taps = classifier(pixels)
        return logits.argmax(axis=1), {
            (view, tap): VIEWS[view](taps[tap]) for view, tap in sorted(wanted)
        }

    runs = classifier.run(
        classifier.program(look, key=wanted), source, title="Learning the classes"
    )
    for group in gather(runs, _CHUNK, lambda done: len(done.indices)):
        is_readable = np.concatenate([done.batch.is_readable for done in group])
        rows = [(done.indices, *done.results) for done in group]
        if is_readable.any():
            yield jax.tree.map(lambda *parts, at=is_readable: np.concatenate(parts)[at], *rows)


def _report_absent(classes: np.ndarray) -> None:
    if len(classes):
        listed = ", ".join(map(str, classes[:8])) + (", ..." if len(classes) > 8 else "")
        logger.warning(
            "No training image is of class %s (%d in all). Images predicted so are compared with "
            "the nearest class that has some.",
            listed,
            len(classes),
        )
