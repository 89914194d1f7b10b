"""Tell whether an image is of a kind that a classifier was trained on.

Names are imported when first used, so that importing the package does not start JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advprob_jax.classifiers.classifier import Classifier as Classifier
    from advprob_jax.classifiers.loading import load_classifier as load_classifier
    from advprob_jax.classifiers.training import train as train
    from advprob_jax.classifiers.wrapped import wrap_classifier as wrap_classifier
    from advprob_jax.detectors.detector import Detector as Detector
    from advprob_jax.detectors.detector import Result as Result
    from advprob_jax.detectors.extraction import extract as extract
    from advprob_jax.detectors.extraction import load_extraction as load_extraction
    from advprob_jax.detectors.fitting import fit as fit
    from advprob_jax.detectors.saving import load_detector as load_detector
    from advprob_jax.errors import InputError as InputError
    from advprob_jax.evaluation.comparison import evaluate as evaluate
    from advprob_jax.evaluation.metrics import metrics as metrics
    from advprob_jax.evaluation.plots import plot_drivers as plot_drivers
    from advprob_jax.evaluation.plots import plot_roc as plot_roc
    from advprob_jax.evaluation.plots import plot_scores as plot_scores
    from advprob_jax.evaluation.plots import plot_sweep as plot_sweep
    from advprob_jax.evaluation.report import write_report as write_report
    from advprob_jax.evaluation.sweeps import sweep as sweep
    from advprob_jax.probes.attacks import attack as attack
    from advprob_jax.runtime.hosts import join_hosts as join_hosts

_MODULES = {
    "classifiers.classifier": ["Classifier"],
    "classifiers.loading": ["load_classifier"],
    "classifiers.training": ["train"],
    "classifiers.wrapped": ["wrap_classifier"],
    "detectors.detector": ["Detector", "Result"],
    "detectors.extraction": ["extract", "load_extraction"],
    "detectors.fitting": ["fit"],
    "detectors.saving": ["load_detector"],
    "errors": ["InputError"],
    "evaluation.comparison": ["evaluate"],
    "evaluation.metrics": ["metrics"],
    "evaluation.plots": ["plot_drivers", "plot_roc", "plot_scores", "plot_sweep"],
    "evaluation.report": ["write_report"],
    "evaluation.sweeps": ["sweep"],
    "probes.attacks": ["attack"],
    "runtime.hosts": ["join_hosts"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
