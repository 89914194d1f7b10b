"""Zip and tar archives of image files. Nothing is extracted under a name from the archive."""

import tarfile
import zipfile
from collections.abc import Callable

from advprob_jax.data.decoding import is_image_name
from advprob_jax.data.pictures import PictureSource
from advprob_jax.data.spool import Spool
from advprob_jax.errors import InputError
from advprob_jax.runtime.locations import Location

MAX_MEMBER_BYTES = 2**29


def open_zip(file: Location) -> PictureSource:
    archive = zipfile.ZipFile(file.path if file.is_local else file.open())
    members = [member for member in archive.infolist() if is_image_name(member.filename)]
    for member in members:
        check_size(file, member.filename, member.file_size)
    paths = [member.filename for member in members]
    return _in_order(file, paths, lambda index: archive.read(members[index]))


def open_tar(file: Location) -> PictureSource:
    spool = None if file.path.lower().endswith(".tar") else Spool(file.name)
    paths, spans = [], []
    with file.open() as stream, tarfile.open(fileobj=stream, mode="r" if spool else "r:") as tar:
        for member in tar:
            check_size(file, member.name, member.size)
            if member.isfile() and is_image_name(member.name):
                paths.append(member.name.removeprefix("./"))
                if spool and (content := tar.extractfile(member)):
                    spans.append(spool.add(content, member.size))
                else:
                    spans.append((member.offset_data, member.offset_data + member.size))
    return _in_order(file, paths, lambda index: (spool or file).read(*spans[index]))


def check_size(file: Location, name: str, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise InputError(
            f"{name} in {file.name} unpacks to {size / 2**20:,.0f} MiB, and the limit for one file "
            f"is {MAX_MEMBER_BYTES // 2**20} MiB. Remove it from the archive."
        )


def _in_order(file: Location, paths: list[str], read: Callable[[int], bytes]) -> PictureSource:
    order = sorted(range(len(paths)), key=paths.__getitem__)
    paths = sorted(paths)
    names = [(file / path).name for path in paths]
    return PictureSource(file.name, names, lambda index: read(order[index])).label_by_folder(paths)
