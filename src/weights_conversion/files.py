"""The three containers that checkpoints come in: zip, legacy pickle and safetensors."""

import io
import math
import mmap
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from weights_conversion.errors import CheckpointError
from weights_conversion.unpickling import InertUnpickler, Record, Storage

MAX_CHECKPOINT_BYTES = 4 * 2**30
_MAX_ENTRIES = 1_000_000
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

_ELEMENTS = [
    ("DoubleStorage", "F64", np.float64),
    ("FloatStorage", "F32", np.float32),
    ("HalfStorage", "F16", np.float16),
    ("BFloat16Storage", "BF16", ml_dtypes.bfloat16),
    ("LongStorage", "I64", np.int64),
    ("IntStorage", "I32", np.int32),
    ("ShortStorage", "I16", np.int16),
    ("CharStorage", "I8", np.int8),
    ("ByteStorage", "U8", np.uint8),
    ("BoolStorage", "BOOL", np.bool_),
]
_DTYPES = {name: np.dtype(dtype) for *names, dtype in _ELEMENTS for name in names}

Read = Callable[[str], bytes]


@dataclass(frozen=True)
class Tensor:
    """A tensor whose values are read only if they turn out to be needed."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@dataclass
class Contents:
    """Everything in a checkpoint, by dotted path.

    Attributes:
        tensors: Every tensor, however deeply nested.
        modules: For a file that holds whole modules, each one's class name and attributes.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    modules: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)


def read_contents(path: Path) -> Contents:
    """List a checkpoint. A damaged file may raise any exception."""
    _check_size(path.stat().st_size)
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if data[:4] == b"PK\x03\x04":
        return _collect(*_open_zip(path))
    if data[:1] == b"\x80" and data[8:9] != b"{":
        return _collect(*_open_legacy(data))
    if data[8:9] == b"{":
        tensors = safetensors.deserialize(data[:])
        return Contents({name: _from_safetensors(**entry) for name, entry in tensors})
    raise ValueError(f"it starts with {data[:24]!r}")


def _check_size(size: int) -> None:
    if size > MAX_CHECKPOINT_BYTES:
        raise CheckpointError(
            f"The checkpoint holds {size / 2**30:.1f} GiB, and the limit is "
            f"{MAX_CHECKPOINT_BYTES // 2**30} GiB. Save the classifier's state_dict() alone."
        )


def _from_safetensors(dtype: str, shape: list[int], data: bytes) -> Tensor:
    return Tensor(tuple(shape), lambda: np.frombuffer(data, _DTYPES[dtype]).reshape(shape))


def _open_zip(path: Path) -> tuple[Any, Read]:
    archive = zipfile.ZipFile(path)
    _check_size(sum(member.file_size for member in archive.infolist()))
    root = archive.namelist()[0].partition("/")[0]
    if f"{root}/constants.pkl" in archive.namelist():
        raise CheckpointError(
            "This is a TorchScript archive. Save torch.jit.load(path).state_dict() instead."
        )
    tree = InertUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl"))).load()
    return tree, lambda key: archive.read(f"{root}/data/{key}")


def _open_legacy(data: mmap.mmap) -> tuple[Any, Read]:
    """Read five pickles (magic, version, platform, tree, keys), then locate each key's bytes."""
    if InertUnpickler(data).load() != _LEGACY_MAGIC:
        raise ValueError("it is a pickle, but torch.save did not write it")
    _version, _platform, unpickler, keys = (InertUnpickler(data) for _ in range(4))
    tree = unpickler.load()
    spans = {}
    for key in map(str, keys.load()):
        count = int.from_bytes(data.read(8), "little")
        start = data.tell()
        data.seek(count * _DTYPES[unpickler.storage_kinds[key]].itemsize, io.SEEK_CUR)
        spans[key] = slice(start, data.tell())
    return tree, lambda key: data[spans[key]]


def _collect(tree: Any, read: Read) -> Contents:
    contents = Contents()
    for count, (path, node) in enumerate(_walk(tree, "", ())):
        if count > _MAX_ENTRIES:
            raise ValueError(f"it has over {_MAX_ENTRIES:,} entries")
        if view := _as_view(node):
            contents.tensors[path.removesuffix(".")] = _from_view(read, *view)
        elif _is_module(node):
            contents.modules[path] = (node.origin.rpartition(".")[2], node.state)
    return contents


def _walk(node: Any, path: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if id(node) not in ancestors:
        yield path, node
        for key, child in _children(node).items():
            yield from _walk(child, f"{path}{key}.", (*ancestors, id(node)))


def _children(node: Any) -> dict[Any, Any]:
    if _is_module(node):
        groups = [node.state.get(name) for name in ("_parameters", "_buffers", "_modules")]
        return {key: child for group in groups for key, child in _children(group).items()}
    if isinstance(node, Record):
        # Python 2 passed an OrderedDict its items as an argument.
        has_pairs = node.origin == "collections.OrderedDict" and node.arguments
        return dict(node.arguments[0]) if has_pairs else node.entries
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _is_module(node: Any) -> bool:
    return isinstance(node, Record) and isinstance(node.state, dict) and "_modules" in node.state


def _as_view(node: Any) -> tuple[Any, ...] | None:
    """Return the storage, offset, shape and strides of a tensor or parameter of any vintage."""
    if not (isinstance(node, Record) and node.origin.startswith("torch.")):
        return None
    fields = node.arguments or node.state  # before 0.2, PyTorch pickled tensors by their state
    if not (isinstance(fields, tuple) and fields):
        return None
    return fields[:4] if isinstance(fields[0], Storage) else _as_view(fields[0])


def _from_view(read: Read, storage: Storage, offset: int, size: Any, strides: Any) -> Tensor:
    shape = tuple(map(int, size.arguments[0] if isinstance(size, Record) else size))

    def values() -> np.ndarray:
        dtype, data = _DTYPES[storage.kind], read(storage.key)
        if math.prod(shape) * dtype.itemsize > len(data):
            raise ValueError(f"a tensor of shape {shape} has only {len(data)} bytes")
        start, *steps = (n * dtype.itemsize for n in (storage.offset + offset, *strides))
        return np.ndarray(shape, dtype, data, start, steps)  # NumPy checks the bounds

    return Tensor(shape, values)
