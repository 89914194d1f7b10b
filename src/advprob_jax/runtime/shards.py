"""A Parquet data set that is filled a shard at a time, by any number of hosts, over many runs."""

import json
import secrets
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax

from advprob_jax.errors import InputError
from advprob_jax.runtime.hosts import from_every_host, is_first_host
from advprob_jax.runtime.locations import Location
from advprob_jax.runtime.tables import Columns, whole_file, write_table

if TYPE_CHECKING:
    import pyarrow

FORMAT_VERSION = 1
MANIFEST = "_manifest.json"  # Parquet readers pass over names that start with an underscore


class Shards:
    """Shard n holds the images from `n * size`, so no result depends on who computed it."""

    def __init__(self, folder: Location, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest
        self.images, self.size = manifest["images"], manifest["shard_size"]
        self.count = -(-self.images // self.size)

    @classmethod
    def open(cls, folder: Location) -> Self:
        try:
            manifest = json.loads((folder / MANIFEST).read())
            if manifest["format_version"] <= FORMAT_VERSION:
                return cls(folder, manifest)
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{(folder / MANIFEST).name} is missing or damaged.") from error
        raise InputError(f"{folder.name} has a newer format version. Upgrade advprob-jax.")

    @classmethod
    def begin(cls, folder: Location, job: dict[str, Any], images: int, size: int | None) -> Self:
        """Start or resume the job that `job` describes. Every host calls this."""
        if size is not None and size < 1:
            raise InputError(f"A shard holds at least one image, not {size}.")
        job = json.loads(json.dumps(job))
        folder.system.makedirs(folder.path, exist_ok=True)
        _check_shared(folder, job)
        is_new = not (folder / MANIFEST).exists()
        if is_new and (names := [name for name in _names(folder) if not name.startswith(".")]):
            raise InputError(f"{folder.name} already holds {names[0]}. Use an empty folder.")
        from_every_host(0)
        if is_new and is_first_host():
            size = size or 1 << min(16, max(8, (images // 256).bit_length()))
            manifest = {"format_version": FORMAT_VERSION, "images": images, "shard_size": size}
            with whole_file(folder / MANIFEST) as file:
                file.write(json.dumps(manifest | {"job": job}, indent=1).encode())
        from_every_host(0)
        shards = cls.open(folder)
        if changed := [
            key for key, value in job.items() if shards.manifest["job"].get(key) != value
        ]:
            raise InputError(
                f"{folder.name} was begun with another {' and '.join(changed)}, and results must "
                "not be mixed. Run the original command, or use another --out."
            )
        return shards

    def span(self, shard: int) -> range:
        return range(self.images)[shard * self.size : (shard + 1) * self.size]

    def missing(self) -> list[int]:
        present = set(_names(self.folder))
        return [shard for shard in range(self.count) if _file_name(shard) not in present]

    def claim(self) -> list[int]:
        """Return this host's share of the missing shards. Every host calls this."""
        missing = self.missing()
        from_every_host(0)  # nobody writes until all have looked
        return missing[jax.process_index() :: jax.process_count()]

    def write(self, shard: int, columns: Columns) -> None:
        try:
            write_table(self.folder / _file_name(shard), [columns])
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder.name}: {error.strerror or error}. Finished shards "
                "are safe. Put that right, and run the same command again."
            ) from error

    def finish(self) -> None:
        """Wait for the other hosts' shards, then clear away what killed runs left half-written."""
        while jax.process_count() > 1 and self.missing():
            time.sleep(0.2 if self.folder.is_local else 5)
        if self.folder.is_local:
            for draft in Path(self.folder.path).glob(".*.draft"):
                draft.unlink(missing_ok=True)

    def tables(self, columns: list[str] | None = None) -> Iterator[pyarrow.Table]:
        from pyarrow import parquet

        if missing := self.missing():
            raise InputError(
                f"{self.folder.name} lacks {len(missing)} of its {self.count} shards. "
                "Run the command that began it again."
            )
        for shard in range(self.count):
            with (self.folder / _file_name(shard)).open() as file:
                yield parquet.ParquetFile(file).read(columns)


def _file_name(shard: int) -> str:
    return f"part-{shard:06d}.parquet"


def _names(folder: Location) -> list[str]:
    folder.system.invalidate_cache()
    paths = folder.system.ls(folder.path, detail=False) if folder.exists() else []
    return [path.rstrip("/").rpartition("/")[2] for path in paths]


def _check_shared(folder: Location, job: dict[str, Any]) -> None:
    """Raise on every host unless all run the same job, and see a file that the first writes."""
    if jax.process_count() == 1:
        return
    if len(set(from_every_host(zlib.crc32(json.dumps(job).encode()) >> 1))) > 1:
        raise InputError("The hosts were given different jobs. Run the same command on each.")
    token = folder / f".host-check-{from_every_host(secrets.randbits(31))[0]}"
    if is_first_host():
        token.system.pipe_file(token.path, b"")
    from_every_host(0)
    sightings = from_every_host(token.exists())
    if is_first_host():
        token.system.rm_file(token.path)
    if not all(sightings):
        raise InputError(
            f"Host {sightings.index(0)} does not see host 0's {folder.name}. Give --out a shared "
            "folder, or a URL such as gs://BUCKET/NAME."
        )
