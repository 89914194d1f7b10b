"""TensorFlow Datasets, read without TensorFlow."""

import threading
from typing import Any

import numpy as np

from advprob_jax.data.pictures import PictureSource
from advprob_jax.data.source import Source
from advprob_jax.errors import InputError


class _TfdsSource(PictureSource):
    """Its labels lie beside its images, so they are read only if someone asks for them."""

    def __init__(self, name: str, records: Any, has_labels: bool) -> None:
        self._records, self._has_labels, self._lock = records, has_labels, threading.Lock()
        names = [f"{name}[{index}]" for index in range(len(records))]
        super().__init__(name, names, lambda index: self._record(index)["image"])

    def _record(self, index: int) -> dict[str, Any]:
        with self._lock:
            return self._records[index]

    def find_labels(self) -> np.ndarray | None:
        if not self._has_labels:
            return None
        return np.array([self._record(index)["label"] for index in range(len(self))])


def open_tfds(name: str) -> Source:
    """Open `tfds:NAME:SPLIT`, which must already be prepared under `TFDS_DATA_DIR`."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError('tfds: sources need Python 3.14, and pip install ".[tfds]".') from error
    data_set, _, split = name.removeprefix("tfds:").rpartition(":")
    if not data_set:
        raise InputError(f"{name} names no split. Write tfds:NAME:SPLIT.")
    try:
        builder: Any = tfds.builder(data_set)
        records = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
    except Exception as error:  # TFDS has an exception of its own for each way to be absent
        raise InputError(
            f"Cannot open {name} ({str(error).splitlines()[0]}). Prepare it with `tfds build "
            f"{data_set} --file_format array_record`, and set TFDS_DATA_DIR."
        ) from error
    return _TfdsSource(name, records, "label" in builder.info.features)
