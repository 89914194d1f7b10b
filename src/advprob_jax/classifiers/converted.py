"""A ResNet or DenseNet whose weights we hold, and so can run on the fast path and save."""

import functools
import os
from dataclasses import replace
from typing import Any, Self

import jax

from advprob_jax.classifiers.classifier import Classifier, digest
from advprob_jax.classifiers.frozen import Convolve, Frozen, fold
from advprob_jax.classifiers.layers import Maps, units_of
from advprob_jax.classifiers.networks import Network
from advprob_jax.classifiers.preprocessing import Preprocessing
from advprob_jax.runtime import storage
from advprob_jax.runtime.hardware import Hardware
from weights_conversion import Architecture, Weights, architecture_from_json


class ConvertedClassifier(Classifier):
    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        preprocessing: Preprocessing,
        class_names: tuple[str, ...] | None = None,
        hardware: Hardware | None = None,
    ) -> None:
        self.architecture, self.weights = architecture, weights
        self.name, self.classes = architecture.name, architecture.classes
        self.embedding_width = len(weights["head"]["kernel"])
        self.network = Network(architecture, weights)
        self.tap_names = self.network.tap_names
        super().__init__(preprocessing, class_names, hardware)
        units = [unit for stage in self.network.stages for unit in units_of(stage)]
        self._folded = {unit.name: fold(unit, self.hardware) for unit in units}

    def with_hardware(self, **facts: Any) -> Self:
        """Return the same classifier, laid out as if these facts about the machine were so."""
        parts = self.architecture, self.weights, self.preprocessing, self.class_names
        return type(self)(*parts, replace(self.hardware, **facts))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save a folder that `load_classifier` opens with no options."""
        manifest = {
            "architecture": self.architecture.to_json(),
            "preprocessing": self.preprocessing.to_json(),
            "class_names": self.class_names,
        }
        with storage.saving(path, "classifier", manifest, self.weights):
            pass

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        manifest, weights = storage.load(path, "classifier")
        return cls(
            architecture_from_json(manifest["architecture"]),
            weights,
            Preprocessing.from_json(manifest["preprocessing"]),
            manifest["class_names"] and tuple(manifest["class_names"]),
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest([self.architecture.to_json(), self.preprocessing.to_json()], self.weights)

    @property
    def has_heavy_kernels(self) -> bool:
        return max(a.nbytes for a in jax.tree.leaves(self.weights)) > self.hardware.cache_bytes

    def _network(self, x: Maps, convolve: Convolve) -> tuple[jax.Array, dict[str, Maps]]:
        return self.network(x, Frozen(self._folded, self.hardware, convolve))

    def _bytes_per_pass(self) -> int:
        # A CPU's micro-batches hold only an image or two of the large, early maps at a time.
        return super()._bytes_per_pass() // (2 if self.hardware.is_cpu else 1)
