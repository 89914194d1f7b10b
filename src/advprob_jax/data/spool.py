"""A temporary file that gives random access to what was compressed as a stream."""

import shutil
import tempfile
import threading
import weakref
from typing import IO

from advprob_jax.errors import InputError

MAX_UNPACKED_BYTES = 64 * 2**30


class Spool:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, stream: IO[bytes], size: int) -> tuple[int, int]:
        """Append a stream of `size` bytes, and return where it starts and ends."""
        start = self._file.seek(0, 2)
        if start + size > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{self._name} unpacks past the limit of {MAX_UNPACKED_BYTES // 2**30} GiB. "
                "Store it uncompressed, which has no limit."
            )
        shutil.copyfileobj(stream, self._file)
        return start, self._file.tell()

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)
