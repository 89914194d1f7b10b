"""The usual CIFAR recipe, data-parallel over the local devices, and resumable."""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from advprob_jax.classifiers.converted import ConvertedClassifier
from advprob_jax.classifiers.preprocessing import Preprocessing
from advprob_jax.classifiers.trainable import State, augment, descend, initial_weights
from advprob_jax.data.framing import Framing
from advprob_jax.data.opening import Images, open_images
from advprob_jax.data.source import Source, as_floats
from advprob_jax.errors import InputError
from advprob_jax.runtime import storage
from advprob_jax.runtime.hardware import usable_cores
from advprob_jax.runtime.program import to_pixels
from advprob_jax.runtime.progress import progress
from advprob_jax.runtime.threads import map_ahead
from weights_conversion import Architecture, DenseNetArchitecture, ResNetArchitecture

logger = logging.getLogger(__name__)

_WIDE: dict[str, Any] = {"stem_width": 64, "widths": (64, 128, 256, 512)}
_NARROW: dict[str, Any] = {"stem_width": 16, "widths": (16, 32, 64), "projection": False}
ARCHITECTURES: dict[str, Architecture] = {
    "resnet18": ResNetArchitecture(depths=(2, 2, 2, 2), **_WIDE),
    "resnet34": ResNetArchitecture(depths=(3, 4, 6, 3), **_WIDE),
    **{
        f"resnet{6 * n + 2}": ResNetArchitecture(depths=(n,) * 3, **_NARROW)
        for n in (1, 3, 5, 7, 9, 18)
    },
    "densenet100": DenseNetArchitecture(depths=(16, 16, 16), stem_width=24, growth=12),
}


def train(
    architecture: str,
    train: Images,
    val: Images,
    *,
    out: str | os.PathLike[str] | None = None,
    epochs: int = 100,
    batch_size: int = 128,
    learning_rate: float = 0.1,
    weight_decay: float = 5e-4,
    flip: bool = True,
    resize: int = 32,
    seed: int = 0,
) -> ConvertedClassifier:
    """Train a classifier by SGD with Nesterov momentum, a cosine schedule, shifts and flips.

    Args:
        architecture: `resnet18`, `resnet34`, `densenet100`, or He's `resnet8` to `resnet110`.
        train: Labelled images. Their mean and std become the classifier's normalisation.
        val: Labelled images for the final accuracy. Nothing is chosen on them.
        out: Where to save it. Each epoch is then kept beside it, and the same call resumes.
        flip: Whether a mirrored image has the same class. A digit does not.
        resize: The side of the square that images are resized and cropped to.
    """
    if architecture not in ARCHITECTURES:
        names = ", ".join(ARCHITECTURES)
        raise InputError(f"Unknown architecture {architecture!r}. Choose from {names}.")
    if min(epochs, batch_size - 1, resize - 7) < 1 or not (learning_rate > 0 <= weight_decay):
        raise InputError(
            "Training needs an epoch, batches of 2, images of 8 pixels, a learning rate above 0 "
            "and a weight decay of 0 or more."
        )
    folder = None if out is None else Path(out).expanduser().resolve()
    if folder:
        storage.check_replaceable(folder, "classifier")
    source, val = open_images(train), open_images(val)
    val_labels = _labels(val, source.class_names)
    source, preprocessing = _survey(source, Framing(resize))
    labels = _labels(source, source.class_names)
    classes = max(2, len(source.class_names or ()), int(labels.max()) + 1)
    sizes = replace(ARCHITECTURES[architecture], classes=classes)
    recipe = _Recipe(epochs, min(batch_size, len(source)), learning_rate, weight_decay, flip, seed)

    partial = folder and folder.with_name(f"{folder.name}.training")
    weights = _Run(sizes, preprocessing, recipe, source, labels).finish(partial)
    classifier = ConvertedClassifier(sizes, weights, preprocessing, source.class_names)
    if folder and partial:
        classifier.save(folder)
        shutil.rmtree(partial)
    is_right = (classifier.predict(val) == val_labels)[val_labels >= 0]
    logger.info("Accuracy is %.1f%% on %d validation images.", 100 * is_right.mean(), len(is_right))
    return classifier


def _labels(source: Source, names: tuple[str, ...] | None) -> np.ndarray:
    """Return the labels, numbered as the training images' class `names` are."""
    if source.labels is None or (source.labels < 0).all():
        raise InputError(f"{source.name} has no labels. Give class folders, or a `labels` array.")
    if not (names and source.class_names):
        return source.labels
    if unknown := set(source.class_names) - set(names):
        raise InputError(f"{source.name} has a class {min(unknown)} that no training image has.")
    return np.array([*map(names.index, source.class_names), -1])[source.labels]


def _survey(source: Source, framing: Framing) -> tuple[Source, Preprocessing]:
    """Return the images that are readable and labelled, and their normalisation."""
    is_labelled, sums, readable = _labels(source, None) >= 0, np.zeros((2, 3)), []
    for batch in source.batches(framing):
        pixels = as_floats(batch.images[batch.is_readable]).astype(np.float64)
        sums += [(pixels**power).mean(axis=(1, 2)).sum(axis=0) for power in (1, 2)]
        readable += batch.is_readable.tolist()
    kept = np.flatnonzero(is_labelled & readable)
    if len(kept) < 2:
        raise InputError(f"{source.name} has fewer than two readable, labelled images.")
    if len(kept) < len(source):
        logger.warning("Left out %d unreadable or unlabelled images.", len(source) - len(kept))
    mean, square = sums / sum(readable)
    std = np.sqrt(np.maximum(square - mean**2, 1e-6))
    return source.select(kept), Preprocessing(
        framing, *(tuple(v.round(4).tolist()) for v in (mean, std))
    )


@dataclass(frozen=True)
class _Recipe:
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    flip: bool
    seed: int


class _Run:
    """Order and augmentation depend only on the seed and the step, so a resumed run is the same."""

    def __init__(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        recipe: _Recipe,
        source: Source,
        labels: np.ndarray,
    ) -> None:
        self.architecture, self.preprocessing, self.recipe = architecture, preprocessing, recipe
        self.source, self.labels = source, labels.astype(np.int32)
        self.steps = len(source) // recipe.batch_size
        schedule = optax.cosine_decay_schedule(recipe.learning_rate, recipe.epochs * self.steps)
        self.optimiser = optax.chain(
            optax.add_decayed_weights(recipe.weight_decay), optax.sgd(schedule, 0.9, nesterov=True)
        )
        # Norms see the whole batch, however many devices share it.
        devices = jax.local_devices()
        count = max(n for n in range(1, len(devices) + 1) if recipe.batch_size % n == 0)
        mesh = Mesh(np.array(devices[:count]), "batch")
        whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("batch",)))
        self.step = jax.jit(
            self._step, in_shardings=(whole, split, split, whole), out_shardings=whole
        )

    def finish(self, partial: Path | None) -> Any:
        """Train, from and into the checkpoint at `partial`, and return the weights."""
        job = {"architecture": self.architecture.to_json(), **asdict(self.recipe)}
        job["images"] = self.source.identity(self.preprocessing.framing)["digest"]
        state, done = (
            State.of(initial_weights(self.architecture, self.recipe.seed), self.optimiser),
            0,
        )
        if partial and partial.exists():
            state, done = _resume(partial, job, state)
        for epoch in range(done, self.recipe.epochs):
            losses = []
            for batch in self._batches(epoch):
                state, loss = self.step(state, *batch)
                losses.append(loss)
                jax.block_until_ready(losses[-3:-2])  # the host stays only two steps ahead
            if not math.isfinite(loss := float(np.mean(losses))):
                if partial and partial.exists():
                    shutil.rmtree(partial)
                raise InputError("Training diverged. Lower --learning-rate.")
            if partial:
                arrays = {str(n): np.asarray(a) for n, a in enumerate(jax.tree.leaves(state))}
                with storage.saving(
                    partial, "training run", {"job": job, "done": epoch + 1}, arrays
                ):
                    pass
            logger.info("Epoch %d of %d: loss %.3f.", epoch + 1, self.recipe.epochs, loss)
        return jax.device_get(state.weights)

    def _batches(self, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        order = np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.source))

        def read(step: int) -> tuple[np.ndarray, np.ndarray, int]:
            indices = order[step * self.recipe.batch_size :][: self.recipe.batch_size]
            images = self.source.read(indices, self.preprocessing.framing).images
            return images, self.labels[indices], epoch * self.steps + step

        with progress(f"Epoch {epoch + 1}", self.steps) as advance:
            for batch in map_ahead(read, range(self.steps), usable_cores()):
                yield batch
                advance(1)

    def _step(self, state: State, images: jax.Array, labels: jax.Array, step: int) -> Any:
        key = jax.random.fold_in(jax.random.key(self.recipe.seed), step)
        x = self.preprocessing.normalise(augment(to_pixels(images), key, flip=self.recipe.flip))
        return descend(self.architecture, self.optimiser, state, x, labels)


def _resume(partial: Path, job: dict[str, Any], fresh: State) -> tuple[State, int]:
    manifest, arrays = storage.load(partial, "training run")
    job = json.loads(json.dumps(job))
    if changed := [key for key, value in job.items() if manifest["job"][key] != value]:
        raise InputError(
            f"{partial} holds a run that differs in {' and '.join(changed)}. Run the original "
            "command to finish it, delete it, or use another --out."
        )
    logger.info("Resuming after epoch %d.", manifest["done"])
    leaves = [arrays[str(number)] for number in range(len(arrays))]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves), manifest["done"]
