import functools
import hashlib
import http.server
import pickle
import shutil
import sys
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import scipy.io

import advprob_jax as ap
from advprob_jax.data import archives, downloads, spool
from advprob_jax.data.framing import Framing
from advprob_jax.data.opening import open_images
from tests import toy

IMAGES, LABELS = toy.pictures(6)
IMAGES, LABELS = IMAGES[np.argsort(LABELS)], np.sort(LABELS)
PLANES = IMAGES.transpose(0, 3, 1, 2).reshape(6, -1)


def assert_holds(name, rows=slice(None), labels=LABELS):
    source = open_images(name)
    found = np.concatenate([batch.images for batch in source.batches(Framing(32), 4)])
    np.testing.assert_array_equal(found, IMAGES[rows])
    np.testing.assert_equal(source.labels, labels if labels is None else labels[rows])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("text", "rows"), [("", np.s_[:]), ("[:2]", np.s_[:2]), ("[-2::-2]", np.s_[-2::-2])]
)
def test_npz_files_and_slices(save, text, rows, tmp_path):
    save(tmp_path / "a.npz", images=IMAGES, labels=LABELS)
    assert_holds(f"{tmp_path}/a.npz{text}", rows)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_archives_of_class_folders(kind, tmp_path):
    toy.write_folder(tmp_path / "in/set", IMAGES, LABELS)
    toy.write_folder(tmp_path / "in/__MACOSX", IMAGES[:1])
    assert_holds(shutil.make_archive(tmp_path / "out", kind, tmp_path / "in"))


def test_archive_limits(tmp_path, monkeypatch):
    toy.write_folder(tmp_path / "in", IMAGES)
    monkeypatch.setattr(spool, "MAX_UNPACKED_BYTES", 5000)
    with pytest.raises(ap.InputError, match="Store it uncompressed"):
        open_images(shutil.make_archive(tmp_path / "out", "gztar", tmp_path / "in"))
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 5000)
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("big.png", bytes(5001))
    with pytest.raises(ap.InputError, match="limit for one file"):
        open_images(tmp_path / "big.zip")


@pytest.mark.parametrize(
    "name", ["a.npz", "a.npy", "a.zip", "a.tar.gz", "a.mat", "a.txt", "test_batch"]
)
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"\xff\xfe\x00" * 99])
def test_a_file_that_is_not_what_its_name_says(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ap.InputError, match=name):
        open_images(tmp_path / name)


def test_official_files(tmp_path):
    (tmp_path / "test_batch.bin").write_bytes(np.c_[LABELS, PLANES].astype(np.uint8).tobytes())
    (tmp_path / "test.bin").write_bytes(
        np.c_[LABELS + 9, LABELS, PLANES].astype(np.uint8).tobytes()
    )
    (tmp_path / "data_batch_1").write_bytes(
        pickle.dumps({"data": PLANES, "labels": LABELS.tolist()}, 3)
    )
    digits = np.where(LABELS, LABELS, 10)[:, None]
    scipy.io.savemat(tmp_path / "test_32x32.mat", {"X": IMAGES.transpose(1, 2, 3, 0), "y": digits})
    for path in tmp_path.iterdir():
        assert_holds(path)


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), (" \r\n\r\n", "utf-8-sig")])
def test_an_openood_list(ending, encoding, tmp_path):
    toy.write_folder(tmp_path / "images_classic/my set", IMAGES)
    (lists := tmp_path / "benchmark_imglist/toy").mkdir(parents=True)
    lines = (f"my set/{index:03d}.png {label}{ending}" for index, label in enumerate(LABELS))
    (lists / "test.txt").write_bytes("".join(lines).encode(encoding))
    assert_holds(lists / "test.txt")


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="TFDS cannot be installed")
def test_a_data_set_that_tfds_prepared(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    import tensorflow_datasets as tfds

    paths = sorted(toy.write_folder(tmp_path / "in", IMAGES).iterdir())
    features = {
        "image": tfds.features.Image(shape=(32, 32, 3)),
        "label": tfds.features.ClassLabel(num_classes=3),
    }

    class Shapes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return self.dataset_info_from_configs(
                features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, _):
            return {"test": self._generate_examples()}

        def _generate_examples(self):
            return ((n, {"image": paths[n], "label": LABELS[n]}) for n in range(6))

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    Shapes(file_format="array_record").download_and_prepare()
    assert_holds("tfds:shapes:test[1:]", np.s_[1:])


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Put a file on a local server, and return its address and digest."""
    monkeypatch.setenv("ADVPROB_DOWNLOADS", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def describe(name, digested=None):
            digest = hashlib.sha256((digested or tmp_path / name).read_bytes()).hexdigest()
            return f"http://127.0.0.1:{server.server_port}/{name}", f"sha256:{digest}"

        yield describe
        server.shutdown()


def test_a_named_set_is_fetched_once_and_loses_its_border(serve, tmp_path, monkeypatch):
    toy.write_folder(tmp_path / "in/test", np.pad(IMAGES, [(0, 0), (2, 2), (2, 2), (0, 0)]))
    shutil.make_archive(tmp_path / "LSUN", "gztar", tmp_path / "in")
    monkeypatch.setitem(downloads.DATA_SETS, "lsun_crop", downloads.Download(*serve("LSUN.tar.gz")))
    assert_holds("lsun_crop", labels=None)
    (tmp_path / "LSUN.tar.gz").unlink()
    assert_holds("lsun_crop[:2]", np.s_[:2], labels=None)


def test_named_weights_bring_their_normalisation(serve, checkpoint, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "w.tar.gz", "w:gz") as archive:
        archive.add(checkpoint, "densenet10.pth")
    download = downloads.Download(*serve("w.tar.gz", checkpoint), "densenet10.pth")
    monkeypatch.setitem(downloads.CHECKPOINTS, "odin-densenet-cifar10", download)
    assert ap.load_classifier("odin-densenet-cifar10").preprocessing.mean[0] == 125.3 / 255


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_download_says_where_to_put_a_copy(
    exists, serve, checkpoint, tmp_path, monkeypatch
):
    if exists:
        (tmp_path / "iSUN.tar.gz").write_text("<html>Please sign in</html>")
    download = downloads.Download(*serve("iSUN.tar.gz", checkpoint))
    monkeypatch.setitem(downloads.DATA_SETS, "isun", download)
    with pytest.raises(ap.InputError, match=r"iSUN.tar.gz from http.*put it at .*cache/iSUN"):
        open_images("isun")
    assert not list((tmp_path / "cache").iterdir())
