"""CIFAR and SVHN, in the files that their authors publish."""

import io
import re
import tarfile

import numpy as np

from advprob_jax.data.archives import check_size
from advprob_jax.data.arrays import ArraySource, attach_labels
from advprob_jax.data.source import Source
from advprob_jax.errors import InputError
from advprob_jax.runtime.locations import Location
from weights_conversion.unpickling import InertUnpickler

CIFAR_BATCH = re.compile(r"(?:.*/)?(data_batch_\d|test_batch|train|test)(\.bin)?")
CIFAR_SET = re.compile(r"(.*/)?cifar-100?-(python|binary|batches-py|batches-bin)(\.tar\.gz|/)?")


def open_svhn(file: Location) -> Source:
    import scipy.io

    try:
        arrays = scipy.io.loadmat(io.BytesIO(file.read()), variable_names=["X", "y"])
    except (scipy.io.matlab.MatReadError, OSError) as error:
        raise ValueError(error) from error
    images = np.ascontiguousarray(arrays["X"].transpose(3, 0, 1, 2))
    return attach_labels(ArraySource(images, file.name), arrays["y"] % 10)  # 10 stands for 0


def open_cifar_batch(file: Location) -> Source:
    return _from_batches(file.name, {file.path: file.read()})


def open_cifar_split(place: Location, split: str | None) -> Source:
    """Open the training or test images in a CIFAR archive or in its unpacked folder."""
    if split is None:
        raise InputError(f"{place.name} holds two splits. Add :train or :test to its name.")

    def is_wanted(name: str) -> bool:
        match = CIFAR_BATCH.fullmatch(name)
        return match is not None and match[1].startswith("test") == (split == "test")

    if place.is_folder():
        batches = {name: (place / name).read() for name in place.files() if is_wanted(name)}
    else:
        batches = {}
        with place.open() as stream, tarfile.open(fileobj=stream) as archive:
            for member in archive:
                check_size(place, member.name, member.size)
                if is_wanted(member.name) and (content := archive.extractfile(member)):
                    batches[member.name] = content.read()
    return _from_batches(f"{place.name}:{split}", batches)


def _from_batches(name: str, batches: dict[str, bytes]) -> Source:
    pixels, labels = zip(*(_parse(*batch) for batch in sorted(batches.items())), strict=True)
    images = np.concatenate(pixels).reshape(-1, 3, 32, 32)
    return attach_labels(ArraySource(images, name), np.concatenate(labels))


def _parse(name: str, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        # A record is its label and its pixels. CIFAR-100 puts a coarse label in front.
        labels = 2 if name.endswith(("train.bin", "test.bin")) else 1
        records = np.frombuffer(data, np.uint8).reshape(-1, labels + 3072)
        return records[:, labels:], records[:, labels - 1]
    batch = InertUnpickler(io.BytesIO(data)).load()
    # NumPy pickles an array's bytes last in its state, and Python 2 pickles bytes as text.
    pixels = batch["data"].state[-1]
    pixels = pixels.encode("latin1") if isinstance(pixels, str) else pixels
    labels = np.array(batch.get("labels") or batch["fine_labels"])
    return np.frombuffer(pixels, np.uint8).reshape(-1, 3072), labels
