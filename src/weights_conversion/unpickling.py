"""Unpickling that imports nothing and calls nothing.

Every global that a pickle names becomes a subclass of `Record`, which only remembers what the
pickle asked of it. Tensors and modules are recognised among the records afterwards.
"""

import io
import mmap
import pickle
import pickletools
from typing import Any, NamedTuple, Self

MAX_INSTRUCTIONS = 5_000_000


class Record:
    """What a pickle wanted built: a callable's name, its arguments, state and items."""

    origin = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.entries = arguments, {}
        return record

    def __call__(self, *arguments: Any) -> Record:
        return Record(*arguments)  # a method is pickled as a call of what `getattr` gave

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class Storage(NamedTuple):
    """A reference to tensor bytes that lie outside the pickle."""

    kind: str
    key: str
    offset: int


class InertUnpickler(pickle.Unpickler):
    """Reads one pickle, and notes the element type of each storage that it refers to."""

    def __init__(self, stream: io.BytesIO | mmap.mmap) -> None:
        super().__init__(io.BytesIO(_checked_pickle(stream)), encoding="latin1")
        self.storage_kinds: dict[str, str] = {}

    def find_class(self, module_name: str, global_name: str, /) -> type[Record]:
        return type("Record", (Record,), {"origin": f"{module_name}.{global_name}"})

    def persistent_load(self, pid: Any, /) -> Any:
        if pid[0] == "module":  # a class with its source text, which is left unread
            return pid[1]
        _, kind, key, _device, _size, *view = pid
        offset = view[0][1] if view and view[0] else 0
        storage = Storage(kind.origin.rpartition(".")[2], str(key), offset)
        self.storage_kinds[storage.key] = storage.kind
        return storage


def _checked_pickle(stream: Any) -> bytes:
    """Return the next pickle's bytes, unless a damaged length in it would exhaust memory."""
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        is_absurd_slot = opcode.name.endswith("PUT") and (argument or 0) > MAX_INSTRUCTIONS
        if count > MAX_INSTRUCTIONS or is_absurd_slot:
            raise pickle.UnpicklingError(f"it has over {MAX_INSTRUCTIONS:,} pickle instructions")
    length = stream.tell() - start
    stream.seek(start)
    return stream.read(length)
