"""Signatures for very many images, as a Parquet data set that survives interruption."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from advprob_jax.classifiers.classifier import digest
from advprob_jax.data.opening import Images, open_images
from advprob_jax.data.source import Concatenation, Source
from advprob_jax.detectors.detector import Detector, Result
from advprob_jax.detectors.saving import describe
from advprob_jax.detectors.signer import Signed, Signer
from advprob_jax.errors import InputError
from advprob_jax.runtime.locations import Location
from advprob_jax.runtime.shards import MANIFEST, Shards
from advprob_jax.runtime.tables import Columns

logger = logging.getLogger(__name__)


def extract(
    detector: Detector,
    images: Images,
    out: str | os.PathLike[str],
    *,
    embeddings: bool = False,
    shard_size: int | None = None,
) -> "Extraction":
    """Write each image's signature to a folder or URL. The same call again resumes.

    Args:
        detector: Whose signature to compute.
        images: Any number of images.
        out: An empty folder, or one that the same call began.
        embeddings: Whether to add each image's embedding.
        shard_size: Images per file. An interruption loses at most one file's work per host.
    """
    source, classifier = open_images(images), detector.classifier
    if not len(source):
        raise InputError("There are no images to extract.")
    job = {
        "detector": _signature_identity(detector),
        "source": source.identity(classifier.framing),
        "choice of embeddings": embeddings,
    }
    shards = Shards.begin(Location.of(out), job, len(source), shard_size)
    names = ["index", "image", "prediction", *detector.signature_names]
    names += ["embedding", "error"] if embeddings else ["error"]
    logger.info(
        "Method %s, epsilon %g. Columns: %s.", detector.method, detector.epsilon, ", ".join(names)
    )

    def columns(signed: Signed) -> Columns:
        values = [signed.indices, [source.image_name(index) for index in signed.indices.tolist()]]
        values += [np.ma.masked_less(signed.predictions, 0), *signed.signatures[:, 0].T]
        values += [signed.embeddings] * embeddings + [signed.errors.tolist()]
        return dict(zip(names, values, strict=True))

    signer = detector.signer
    if embeddings:
        arguments = classifier, detector.plan, detector.statistics, detector.precision
        signer = Signer(*arguments, keeps_embeddings=True)
    fill(shards, signer, source, [detector.epsilon], columns)
    return Extraction(shards)


def fill(
    shards: Shards,
    signer: Signer,
    source: Source,
    epsilons: Sequence[float],
    columns: Callable[[Signed], Columns],
) -> None:
    """Compute this host's share of the missing shards in one stream, and wait for the rest."""
    if done := shards.count - len(shards.missing()):
        logger.info("Resuming: %d of %d shards are done.", done, shards.count)
    mine = shards.claim()
    pending = Concatenation([source.select(shards.span(shard)) for shard in mine or [shards.count]])
    # The batch size follows the whole job and not what is left, so a resumed run rounds alike.
    batches = map(
        Signed.of, signer.run(pending, epsilons, "Extracting", signer.program.size_for(len(source)))
    )
    for shard, signed in zip(mine, Signed.regroup(batches, shards.size), strict=True):
        shards.write(shard, columns(signed._replace(indices=np.array(shards.span(shard)))))
    shards.finish()


def _signature_identity(detector: Detector) -> dict[str, Any]:
    """Describe all that a signature depends on. The head and the calibration are no part of it."""
    weights = digest(detector.classifier.fingerprint, detector.statistics)
    description = describe(detector)
    kept = ("method", "classifier", "epsilon", "precision", "columns")
    return {key: description[key] for key in kept} | {"digest": weights}


@dataclass(frozen=True)
class Extraction:
    """A finished extraction. pandas and DuckDB can open its folder too."""

    shards: Shards

    def __len__(self) -> int:
        return self.shards.images

    @property
    def signature_names(self) -> list[str]:
        return [column["name"] for column in self.shards.manifest["job"]["detector"]["columns"]]

    def signatures(self, detector: Detector | None = None) -> np.ndarray:
        """Return every signature, having checked that they are `detector`'s if one is given."""
        if detector is not None:
            self._check(detector)
        return np.concatenate([self._signatures(table) for table in self.shards.tables()])

    def score(self, detector: Detector) -> Iterator[Result]:
        """Apply a detector's head, a shard at a time, without running its classifier."""
        self._check(detector)
        for table in self.shards.tables():
            predictions = table["prediction"].fill_null(-1).to_numpy()
            images, errors = (table[name].to_pylist() for name in ("image", "error"))
            yield detector.result(images, predictions, self._signatures(table), errors)

    def _signatures(self, table: Any) -> np.ndarray:
        return np.column_stack([table[name].to_numpy() for name in self.signature_names])

    def _check(self, detector: Detector) -> None:
        if self.shards.manifest["job"]["detector"] != _signature_identity(detector):
            raise InputError(
                f"{self.shards.folder.name} was extracted with another classifier, method, epsilon "
                "or training set. Use the detector that extracted it."
            )


def is_extraction(path: str) -> bool:
    return (Location.of(path) / MANIFEST).exists()


def load_extraction(path: str | os.PathLike[str]) -> Extraction:
    """Open what `extract` wrote."""
    return Extraction(Shards.open(Location.of(path)))
