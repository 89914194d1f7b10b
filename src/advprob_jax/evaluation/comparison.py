"""Detectors compared on in-distribution images and OOD sets."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from advprob_jax.data.opening import Images, open_images
from advprob_jax.data.source import Concatenation, Source
from advprob_jax.detectors.detector import Detector
from advprob_jax.detectors.sharing import Team, form_teams
from advprob_jax.detectors.signer import Signed
from advprob_jax.errors import InputError
from advprob_jax.evaluation.metrics import Metrics, metrics
from advprob_jax.evaluation.sets import IN_DISTRIBUTION, OodSets, open_ood
from advprob_jax.probes.attacks import attack

logger = logging.getLogger(__name__)


class Scored(NamedTuple):
    """One detector's results for the readable images of one set.

    Attributes:
        overlap: For `train`, `val` and `outliers`, how many of the images were given as such.
    """

    source: Source
    indices: np.ndarray
    signatures: np.ndarray
    scores: np.ndarray
    is_ood: np.ndarray
    overlap: dict[str, int]


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. `scored[detector][set]` holds the scores behind the metrics."""

    detectors: dict[str, Detector]
    scored: dict[str, dict[str, Scored]]
    groups: dict[str, list[str]]

    @property
    def ood_names(self) -> list[str]:
        return [name for name in next(iter(self.scored.values())) if name != IN_DISTRIBUTION]

    def sides(self, detector: str, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a detector's in-distribution scores, and those of one OOD set."""
        return self.scored[detector][IN_DISTRIBUTION].scores, self.scored[detector][name].scores

    def metrics(self, detector: str, name: str) -> Metrics:
        """Return the metrics on one OOD set, or their means over a group."""
        each = [metrics(*self.sides(detector, member)) for member in self.groups.get(name, [name])]
        return Metrics(*np.mean(each, axis=0).tolist())

    def to_json(self) -> dict[str, Any]:
        return {name: self._describe(name, detector) for name, detector in self.detectors.items()}

    def _describe(self, name: str, detector: Detector) -> dict[str, Any]:
        def counts(scored: Scored) -> dict[str, Any]:
            flagged = float(scored.is_ood.mean())
            return {"images": len(scored.scores), "flagged": flagged, "overlap": scored.overlap}

        sets = self.scored[name]
        return {
            "method": detector.method,
            "classifier": detector.classifier.name,
            "epsilon": detector.epsilon,
            "precision": detector.precision,
            "false_alarm": detector.false_alarm,
            "passes_per_image": detector.plan.passes,
            "fitted_on": detector.fitted_on,
            "id": counts(sets[IN_DISTRIBUTION]),
            "ood": {n: counts(sets[n]) | self.metrics(name, n)._asdict() for n in self.ood_names},
            "groups": {n: self.metrics(name, n)._asdict() for n in self.groups},
        }


def evaluate(
    detectors: Detector | Sequence[Detector] | Mapping[str, Detector],
    id: Images,
    ood: OodSets,
    *,
    groups: Mapping[str, Sequence[str]] | None = None,
) -> Evaluation:
    """Measure how well detectors tell OOD sets from in-distribution images.

    Args:
        detectors: One, a list, or several by name. They share the passes they have in common.
        id: In-distribution images that nothing was fitted on.
        ood: One set, a list, or several by name. An attack's name stands for `id`, attacked.
        groups: Sets whose metrics are to be averaged, such as `{"near": ["cifar100"]}`.
    """
    named = _named([detectors] if isinstance(detectors, Detector) else detectors)
    sets = {IN_DISTRIBUTION: open_images(id), **open_ood(ood)}
    members = {group: list(names) for group, names in (groups or {}).items()}
    if len(sets) > 2 and "mean" not in sets:
        members.setdefault("mean", list(sets)[1:])
    for group, names in members.items():
        if group in sets or not names or not set(names) <= set(list(sets)[1:]):
            raise InputError(f"The group {group!r} needs a name of its own, and OOD sets' names.")

    scored: dict[str, dict[str, Scored]] = {name: {} for name in named}
    for team in form_teams(named):
        for detector, name, result in _score(team, sets):
            scored[detector][name] = result
    return Evaluation(named, scored, members)


def _named(detectors: Sequence[Detector] | Mapping[str, Detector]) -> dict[str, Detector]:
    if not detectors:
        raise InputError("Give at least one detector.")
    if isinstance(detectors, Mapping):
        return dict(detectors)
    methods = [detector.method for detector in detectors]
    return {
        each.method if methods.count(each.method) == 1 else f"{each.method} {number}": each
        for number, each in enumerate(detectors, 1)
    }


def _score(team: Team, sets: dict[str, Source | str]) -> Iterator[tuple[str, str, Scored]]:
    classifier, clean = team.leader.classifier, sets[IN_DISTRIBUTION]
    sources = [
        open_images(attack(classifier, clean, each)).successful() if isinstance(each, str) else each
        for each in sets.values()
    ]
    everything = Concatenation(sources)
    runs = team.signer().run(everything, [1.0], "Evaluating")
    parts = [(Signed.of(done).signatures[:, 0], done.batch.digests()) for done in runs]
    if not parts:
        raise InputError("There are no images to evaluate.")
    columns = (
        np.split(np.concatenate(c), everything.starts[1:-1]) for c in zip(*parts, strict=True)
    )
    for name, source, signatures, digests in zip(sets, sources, *columns, strict=True):
        kept = scorable(name, signatures)
        for member, rows in team.deal(signatures[kept]):
            detector = team.members[member]
            scores, _, is_ood = detector.judge(rows)
            overlap = _overlap(member, detector, name, digests[kept])
            yield member, name, Scored(source, kept, rows, scores, is_ood, overlap)


def scorable(name: str, signatures: np.ndarray) -> np.ndarray:
    """Return the indices of a set's images that have a signature, and report the rest."""
    kept = np.flatnonzero(np.isfinite(signatures).all(axis=1))
    if not len(kept):
        raise InputError(f"The set {name} has no image that can be scored.")
    if len(kept) < len(signatures):
        logger.warning("Left out %d unreadable images of %s.", len(signatures) - len(kept), name)
    return kept


def _overlap(member: str, detector: Detector, name: str, digests: np.ndarray) -> dict[str, int]:
    counts = {role: int(np.isin(digests, seen).sum()) for role, seen in detector.digests.items()}
    overlap = {role: count for role, count in counts.items() if count}
    for role, count in overlap.items():
        message = "%d images of %s were given to %s as %s, which may flatter its figures."
        logger.warning(message, count, name, member, role)
    return overlap
