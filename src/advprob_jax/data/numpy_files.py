"""`.npy` and `.npz` files, read a few rows at a time."""

import io
import math
import struct
import zipfile
from collections.abc import Callable, Iterable

import numpy as np
from numpy.lib import format as npy

from advprob_jax.data.arrays import ArraySource, Rows, attach_labels
from advprob_jax.data.source import Source
from advprob_jax.data.spool import Spool
from advprob_jax.errors import InputError
from advprob_jax.runtime.locations import Location
from advprob_jax.runtime.tables import whole_file

Read = Callable[[int, int], bytes]


class _FileRows:
    """Rows are read, not mapped: mapped pages would stay resident, and URLs cannot be mapped."""

    def __init__(self, read: Read, start: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.read, self.start, self.shape, self.dtype = read, start, shape, dtype
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        spans = [self.start + self.row_bytes * np.array([run[0], run[-1] + 1]) for run in runs]
        data = b"".join(self.read(*span.tolist()) for span in spans)
        return np.frombuffer(data, self.dtype).reshape(len(indices), *self.shape[1:])


def _open_rows(read: Read, start: int, end: int) -> Rows:
    header = io.BytesIO(read(start, min(end, start + 2**14)))
    is_first_version = npy.read_magic(header) == (1, 0)
    parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = parse(header)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects; save one array of equally sized images")
    start += header.tell()
    if start + math.prod(shape) * dtype.itemsize > end:
        raise ValueError(f"it is too short for an array of shape {shape}")
    if is_fortran:  # its rows are not contiguous, so it is read whole
        return np.ndarray(shape, dtype, read(start, end), order="F")
    return _FileRows(read, start, shape, dtype)


def open_npy(file: Location) -> Source:
    return ArraySource(_open_rows(file.read, 0, file.system.size(file.path)), file.name)


def open_npz(file: Location) -> Source:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if "images" not in members and len(members) != 1:
            raise InputError(
                f"{file.name} holds {', '.join(members) or 'nothing'}. Name its arrays `images` "
                "and `labels`."
            )
        member = members.get("images") or archive.infolist()[0]
        if member.compress_type == zipfile.ZIP_STORED:
            # The data follows a 30-byte header that ends with the lengths of two more fields.
            after = member.header_offset + 30
            start = after + sum(struct.unpack("<HH", file.read(after - 4, after)))
            rows = _open_rows(file.read, start, start + member.file_size)
        else:
            spool = Spool(file.name)
            rows = _open_rows(spool.read, *spool.add(archive.open(member), member.file_size))
        labels, success = (
            npy.read_array(archive.open(members[name])) if name in members else None
            for name in ("labels", "success")
        )
    source = ArraySource(rows, file.name, success)
    return source if labels is None else attach_labels(source, labels)


def write_npz(
    place: Location, parts: Iterable[dict[str, np.ndarray]], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Write float32 `images` of that shape as they come, then the rest, and return the rest."""
    held: list[dict[str, np.ndarray]] = []
    with whole_file(place) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as member:
            npy.write_array_header_1_0(
                member, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            for part in parts:
                member.write(part["images"].astype("<f4").tobytes())
                held.append({name: array for name, array in part.items() if name != "images"})
        others = {name: np.concatenate([part[name] for part in held]) for name in held[0]}
        for name, array in others.items():
            with archive.open(f"{name}.npy", "w") as member:
                npy.write_array(member, array)
    return others
