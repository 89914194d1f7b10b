"""The papers' data sets and weights, fetched by name and kept in the user's cache."""

import hashlib
import os
import tarfile
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from advprob_jax.errors import InputError


class Download(NamedTuple):
    """A file to fetch. If `member` is set, that file inside the archive is kept and checked."""

    url: str
    digest: str
    member: str | None = None


_TORONTO = "https://www.cs.toronto.edu/~kriz"
_STANFORD = "http://ufldl.stanford.edu/housenumbers"
_ODIN = "https://www.dropbox.com/s/raw"

DATA_SETS = {
    "cifar10": Download(
        f"{_TORONTO}/cifar-10-binary.tar.gz",
        "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": Download(
        f"{_TORONTO}/cifar-100-binary.tar.gz",
        "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "svhn:test": Download(
        f"{_STANFORD}/test_32x32.mat",
        "sha256:cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
    ),
    "svhn:train": Download(
        f"{_STANFORD}/train_32x32.mat",
        "sha256:435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
    ),
    "tinyimagenet_crop": Download(
        f"{_ODIN}/avgm2u562itwpkl/Imagenet.tar.gz", "md5:7c0827e4246c3718a5ee076e999e52e5"
    ),
    "tinyimagenet_resize": Download(
        f"{_ODIN}/kp3my3412u5k9rl/Imagenet_resize.tar.gz", "md5:0f9ff11d45babf2eff5fe12281d1ac31"
    ),
    "lsun_crop": Download(
        f"{_ODIN}/fhtsw1m3qxlwj6h/LSUN.tar.gz", "md5:458a0a0ab8e5f1cb4516d7400568e460"
    ),
    "lsun_resize": Download(
        f"{_ODIN}/moqh2wh8696c3yl/LSUN_resize.tar.gz", "md5:278b7b31c8cb7e804a1465a8ce03a2dc"
    ),
    "isun": Download(
        f"{_ODIN}/ssz7qxfqae0cca5/iSUN.tar.gz", "md5:be77b0f2c26fda898afac5f99645ee70"
    ),
}

CHECKPOINTS = {
    "odin-densenet-cifar10": Download(
        f"{_ODIN}/wr4kjintq1tmorr/densenet10.pth.tar.gz",
        "sha256:3211ffc3f6107d0605b5914d58fd352318b7af6464e99eb875b88e5c38fdcb31",
        "densenet10.pth",
    ),
    "odin-densenet-cifar100": Download(
        f"{_ODIN}/vxuv11jjg8bw2v9/densenet100.pth.tar.gz",
        "sha256:cc65b9aa2b58a73ea50280eb5db875341c7300ef29aed6b56fc140f3e2c66d25",
        "densenet100.pth",
    ),
}


def fetch(download: Download) -> Path:
    """Return the cached file, downloading it first if it is missing or damaged."""
    import pooch

    folder = Path(os.environ.get("ADVPROB_DOWNLOADS") or platformdirs.user_cache_path("advprob"))
    name = download.member or download.url.rpartition("/")[2]

    def download_member(url: str, target: str, _: object) -> None:
        pooch.HTTPDownloader()(url, target, None)
        with tarfile.open(target) as archive:
            member = next((m for m in archive if Path(m.name).name == name), name)
            content = archive.extractfile(member)
            data = content.read() if content else b""
        Path(target).write_bytes(data)

    downloader: Any = download_member if download.member else None
    try:
        return Path(
            str(pooch.retrieve(download.url, download.digest, name, folder, None, downloader))
        )
    except (OSError, ValueError, KeyError, EOFError, tarfile.TarError) as error:
        (folder / name).unlink(missing_ok=True)
        reason = str(error) if isinstance(error, OSError) else "what came was not that file"
        raise InputError(
            f"Could not download {name} from {download.url} ({reason}). "
            f"Get a copy another way and put it at {folder / name}."
        ) from error


def is_known_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    return any(download.digest == digest for download in CHECKPOINTS.values())
