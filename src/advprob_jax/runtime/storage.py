"""Saved folders: a JSON manifest, an Orbax checkpoint of NumPy arrays, and any other files.

A folder appears whole or not at all, nothing in it is pickled, and saving replaces only a folder
that holds nothing but an earlier save of the same kind.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from advprob_jax.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def kind_of(folder: Path) -> str | None:
    """Return what the folder's manifest says it is, if it has one of ours."""
    try:
        return _manifest(folder)["kind"]
    except InputError:
        return None


def check_replaceable(folder: Path, kind: str) -> None:
    """Raise unless saving a `kind` at `folder` would destroy nothing else."""
    if not folder.exists():
        return
    ours = {MANIFEST, *_manifest(folder)["files"]} if kind_of(folder) == kind else set()
    others = [
        name for name in _files(folder) if name not in ours and Path(name).name != ".DS_Store"
    ]
    if others or not folder.is_dir():
        held = f"holds {others[0]}" if others else "is a file"
        raise InputError(f"{folder} {held}, which saving a {kind} would destroy. Use another path.")


@contextmanager
def saving(
    path: str | os.PathLike[str], kind: str, manifest: dict[str, Any], arrays: dict[str, Any]
) -> Iterator[Path]:
    """Yield a hidden folder for any further files, then seal it and move it to `path`."""
    folder = Path(path).expanduser().resolve()
    check_replaceable(folder, kind)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        draft = Path(scratch, "new")
        draft.mkdir()
        if arrays:
            ocp.PyTreeCheckpointer().save(draft / "arrays", arrays)
            for marker in draft.glob("arrays/commit_success.txt"):
                marker.write_bytes(b"")  # Orbax notes the absolute path there
        yield draft
        sizes = {name: (draft / name).stat().st_size for name in _files(draft)}
        manifest = {"kind": kind, "format_version": FORMAT_VERSION, **manifest, "files": sizes}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")
        old = folder.rename(Path(scratch, "old")) if folder.exists() else None
        try:
            draft.rename(folder)
        finally:
            if old and not folder.exists():
                old.rename(folder)


def load(path: str | os.PathLike[str], kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a folder's manifest and arrays."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise InputError(f"There is no {kind} folder at {folder}.")
    manifest = _manifest(folder)
    if manifest["kind"] != kind:
        raise InputError(f"{folder} holds a {manifest['kind']}, but a {kind} is needed.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {manifest['format_version']}, which is newer than this "
            f"release reads ({FORMAT_VERSION}). Upgrade advprob-jax."
        )
    for name, size in manifest["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise InputError(f"{folder / name} is missing or cut short. Copy the folder again.")
    if not (folder / "arrays").exists():
        return manifest, {}
    try:
        return manifest, ocp.PyTreeCheckpointer().restore((folder / "arrays").resolve())
    except Exception as error:  # Orbax wraps whatever its storage layer raised
        raise InputError(f"The arrays in {folder} are damaged. Copy the folder again.") from error


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return manifest | {key: manifest[key] for key in ("kind", "format_version")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is missing or damaged.") from error


def _files(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())
