"""Local paths and object-store URLs, behind one interface."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import fsspec

from advprob_jax.errors import InputError


@dataclass(frozen=True)
class Location:
    """A file or folder. `name` is what the user wrote, and `path` what `system` calls it."""

    name: str
    path: str
    system: Any

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> Self:
        name = os.fspath(name)
        if "://" not in name:
            return cls(name, str(Path(name).expanduser().absolute()), fsspec.filesystem("file"))
        try:
            system, path = fsspec.url_to_fs(name)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot reach {name}: {error}") from error
        return cls(name, path, system)

    def __truediv__(self, part: str) -> Self:
        name, path = (f"{start.rstrip('/')}/{part}" for start in (self.name, self.path))
        return replace(self, name=name, path=path)

    @property
    def is_local(self) -> bool:
        return "file" in self.system.protocol

    def exists(self) -> bool:
        return self.system.exists(self.path)

    def is_folder(self) -> bool:
        return self.system.isdir(self.path)

    def open(self) -> BinaryIO:
        return open(self.path, "rb") if self.is_local else self.system.open(self.path)  # noqa: PTH123

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        return self.system.cat_file(self.path, start, end)

    def files(self) -> Iterator[str]:
        """Yield the relative path of every file below this folder, through symbolic links too."""
        start = len(self.path.rstrip("/")) + 1
        if not self.is_local:
            yield from (path[start:] for path in self.system.find(self.path))
            return
        for folder, children, names in os.walk(self.path, onerror=_fail, followlinks=True):
            ancestors = {parent.resolve() for parent in Path(folder).parents}
            if Path(folder).resolve() in ancestors:  # a link back up the tree
                children.clear()
            else:
                yield from (f"{folder}/{name}"[start:].replace(os.sep, "/") for name in names)


def _fail(error: OSError) -> None:
    raise error
