"""Tables written a part at a time, as CSV, JSON Lines or Parquet, into files that appear whole."""

import csv
import io
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from advprob_jax.errors import InputError
from advprob_jax.runtime.locations import Location

if TYPE_CHECKING:
    import pyarrow

Columns = dict[str, Sequence[Any] | np.ndarray]
"""Arrays are numbers, in which NaN or a mask marks a gap. Lists are text, with None for a gap."""

SUFFIXES = (".csv", ".jsonl", ".parquet")


def check_output(path: str | os.PathLike[str], *suffixes: str) -> Location:
    """Refuse, before any work, a path that could not be written."""
    place = Location.of(path)
    if not place.path.lower().endswith(suffixes) or place.is_folder():
        raise InputError(f"{place.name} must be a file whose name ends in {' or '.join(suffixes)}.")
    if place.is_local:
        Path(place.path).parent.mkdir(parents=True, exist_ok=True)
    return place


@contextmanager
def whole_file(place: Location) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of any old one only once it is complete."""
    if not place.is_local:  # an object store takes an object whole or not at all
        yield (buffer := io.BytesIO())
        place.system.pipe_file(place.path, buffer.getvalue())
        return
    target = Path(place.path).resolve()
    draft = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_table(place: Location, parts: Iterable[Columns]) -> None:
    write = {"csv": write_csv, "jsonl": _write_jsonl, "parquet": _write_parquet}
    with whole_file(place) as file:
        write[place.path.rpartition(".")[2].lower()](file, parts)


def write_csv(file: IO[bytes], parts: Iterable[Columns]) -> None:
    for number, part in enumerate(parts):
        writer = csv.writer(text := io.StringIO())
        if number == 0:
            writer.writerow(part)
        writer.writerows(map(_cell, row) for row in _rows(part))
        file.write(text.getvalue().encode())
        file.flush()


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")):
        return f"'{value}"  # a spreadsheet would run it as a formula
    return str(value).lower() if isinstance(value, bool) else value


def _write_jsonl(file: IO[bytes], parts: Iterable[Columns]) -> None:
    for part in parts:
        lines = (json.dumps(dict(zip(part, row, strict=True))) + "\n" for row in _rows(part))
        file.write("".join(lines).encode())


def _rows(part: Columns) -> Iterator[tuple[Any, ...]]:
    def values(column: Any) -> list[Any]:
        if not isinstance(column, np.ndarray):
            return list(map(printable, column))
        return [None if isinstance(v, float) and math.isnan(v) else v for v in column.tolist()]

    return zip(*map(values, part.values()), strict=True)


def printable(text: str | None) -> str | None:
    """Spell out any bytes of a file's name that are not UTF-8."""
    return text and text.encode(errors="backslashreplace").decode()


def _write_parquet(file: IO[bytes], parts: Iterable[Columns]) -> None:
    from pyarrow import parquet

    tables = map(_arrow, parts)
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _arrow(part: Columns) -> pyarrow.Table:
    import pyarrow

    def convert(column: Any) -> pyarrow.Array:
        if not isinstance(column, np.ndarray):
            return pyarrow.array(map(printable, column), pyarrow.string())
        if column.ndim == 2:
            return pyarrow.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
        return pyarrow.array(column, from_pandas=True)

    return pyarrow.table({name: convert(column) for name, column in part.items()})
