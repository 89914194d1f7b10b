"""A detector's folder. It holds the resolved plan, so a later change of recipe cannot alter it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.classifiers.converted import ConvertedClassifier
from advprob_jax.classifiers.preprocessing import Preprocessing
from advprob_jax.classifiers.wrapped import agree, trial_images
from advprob_jax.detectors import heads, quantities
from advprob_jax.detectors.calibration import Calibration
from advprob_jax.detectors.detector import Detector
from advprob_jax.detectors.experts import Experts
from advprob_jax.errors import InputError
from advprob_jax.probes import objectives
from advprob_jax.probes.objectives import Custom
from advprob_jax.probes.plan import Measurement, Plan, Probe, Quantity
from advprob_jax.runtime import storage

# These names are stored in users' folders, and must keep their meaning.
_QUANTITIES: dict[str, type[Quantity]] = {
    "log_odds": objectives.LogOdds,
    "cosine": objectives.Cosine,
    "kept": objectives.Kept,
    "displacement": objectives.Displacement,
    "energy": quantities.Energy,
    "known_energy": quantities.KnownEnergy,
    "distance": quantities.Distance,
    "log_distance": quantities.LogDistance,
    "flatness": quantities.Flatness,
    "indecision": quantities.Indecision,
    "relative_distance": quantities.RelativeDistance,
    "distance_ratio": quantities.DistanceRatio,
    "neighbour_distance": quantities.NeighbourDistance,
    "gram_deviation": quantities.GramDeviation,
}
_HEADS: dict[str, type[heads.Head]] = {
    "linear": heads.Linear,
    "trees": heads.Trees,
    "experts": Experts,
}


def save_detector(detector: Detector, path: str | os.PathLike[str]) -> None:
    classifier = detector.classifier
    is_converted = isinstance(classifier, ConvertedClassifier)
    manifest = describe(detector)
    arrays = {"calibration": detector.calibration.scores, "digests": detector.digests}
    arrays |= {"statistics": detector.statistics, "head": detector.head.arrays()}
    if not is_converted:
        arrays["trial_logits"] = classifier.logits(trial_images(classifier.framing))
    arrays |= {f"trial_{each.label}": _trial(each, classifier) for each in _custom(detector.plan)}
    with storage.saving(
        path, "detector", manifest, {k: v for k, v in arrays.items() if len(v)}
    ) as folder:
        detector.head.write(folder)
        if is_converted:
            classifier.save(folder / "classifier")


def describe(detector: Detector) -> dict[str, Any]:
    """Return everything about a detector that is not an array."""
    return {
        "method": detector.method,
        "classifier": detector.classifier.name,
        "preprocessing": detector.classifier.preprocessing.to_json(),
        "epsilon": detector.epsilon,
        "precision": detector.precision,
        "false_alarm": detector.false_alarm,
        "fitted_on": detector.fitted_on,
        "head": _name_of(detector.head, _HEADS),
        "columns": [_describe_measurement(each) for each in detector.plan.measurements],
    }


def load_detector(
    path: str | os.PathLike[str],
    classifier: Classifier | None = None,
    *,
    objectives: Sequence[Callable[..., Any]] = (),
) -> Detector:
    """Open a saved detector. No code is loaded from the folder.

    Args:
        path: The folder.
        classifier: For a detector of a wrapped classifier, that classifier. It is checked.
        objectives: For a detector with objectives of your own, those functions. So are they.
    """
    manifest, arrays = storage.load(path, "detector")
    folder = Path(path).expanduser()
    classifier = _classifier(folder, manifest, arrays, classifier)
    reader = _PlanReader({Custom.of(function).label: function for function in objectives})
    try:
        plan = Plan(tuple(map(reader.measurement, manifest["columns"])))
        head = _HEADS[manifest["head"]].restore(arrays.get("head", {}), folder)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{folder} is damaged, or needs a newer advprob-jax ({error!r})."
        ) from error
    for each in _custom(plan):
        if not agree(_trial(each, classifier), arrays[f"trial_{each.label}"]):
            raise InputError(
                f"The objective {each.label} is not the one that {folder} was fitted with."
            )
    return Detector(
        classifier,
        manifest["method"],
        plan,
        arrays.get("statistics", {}),
        manifest["epsilon"],
        manifest["precision"],
        head,
        Calibration(arrays["calibration"], manifest["false_alarm"]),
        manifest["fitted_on"],
        arrays["digests"],
    )


def _classifier(
    folder: Path, manifest: dict[str, Any], arrays: dict[str, Any], given: Classifier | None
) -> Classifier:
    if "trial_logits" not in arrays:
        saved = ConvertedClassifier.load(folder / "classifier")
        is_same = given is None or given.fingerprint == saved.fingerprint
        given = given or saved
    elif given is None:
        raise InputError(
            f"{folder} was fitted to your own {manifest['classifier']}, which is not stored. "
            "Open it in Python with load_detector(path, classifier)."
        )
    else:
        is_same = given.preprocessing == Preprocessing.from_json(manifest["preprocessing"])
        is_same = is_same and agree(
            given.logits(trial_images(given.framing)), arrays["trial_logits"]
        )
    if not is_same:
        raise InputError(
            f"This is not the {manifest['classifier']} that {folder} was fitted to: its weights "
            "or its preprocessing differ. Pass the same classifier, or fit again."
        )
    return given


def _name_of(value: Any, kinds: dict[str, Any]) -> str:
    return next(name for name, kind in kinds.items() if type(value) is kind)


def _describe_measurement(measurement: Measurement) -> dict[str, Any]:
    probe = measurement.probe
    return {
        "name": measurement.name,
        "quantity": _describe_quantity(measurement.quantity),
        "probe": probe and vars(probe) | {"objective": _describe_quantity(probe.objective)},
    }


def _describe_quantity(quantity: Quantity) -> dict[str, Any]:
    if isinstance(quantity, Custom):
        return {"kind": "custom", "label": quantity.label}
    if isinstance(quantity, quantities.Minus):
        return {"kind": "minus", "quantity": _describe_quantity(quantity.quantity)}
    return {"kind": _name_of(quantity, _QUANTITIES), **asdict(quantity)}


@dataclass(frozen=True)
class _PlanReader:
    functions: dict[str, Callable[..., Any]]

    def measurement(self, column: dict[str, Any]) -> Measurement:
        probe = column["probe"]
        probe = probe and Probe(**probe | {"objective": self.quantity(**probe["objective"])})
        return Measurement(self.quantity(**column["quantity"]), probe or None)

    def quantity(self, kind: str, **fields: Any) -> Quantity:
        if kind == "minus":
            return quantities.Minus(self.quantity(**fields["quantity"]))
        if kind != "custom":
            return _QUANTITIES[kind](**fields)
        if fields["label"] not in self.functions:
            raise InputError(
                f"This detector uses your own objective {fields['label']}, which is not stored. "
                f"Open it in Python with load_detector(path, objectives=[{fields['label']}])."
            )
        return Custom.of(self.functions[fields["label"]])


def _custom(plan: Plan) -> list[Custom]:
    return [quantity for quantity in plan.quantities if isinstance(quantity, Custom)]


def _trial(objective: Custom, classifier: Classifier) -> np.ndarray:
    """Return the objective's values on made-up outputs, by which to know it again."""
    logits, embedding = (
        jnp.sin(jnp.arange(4.0 * width).reshape(4, width)) + 1
        for width in (classifier.classes, classifier.embedding_width)
    )
    return np.asarray(objective.function(logits, embedding, logits.argmax(axis=1)))
