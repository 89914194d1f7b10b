import errno
import os
import socket
import time

import fsspec
import numpy as np
import pytest
from pyarrow import parquet

import advprob_jax as ap
from tests import toy

COUNT, SHARD = 1500, 50


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("many") / "images.npy", toy.pictures(COUNT, seed=9)[0])
    return str(path)


@pytest.fixture(scope="module")
def whole(fitted, source, tmp_path_factory):
    ap.extract(fitted("advprob"), source, out := tmp_path_factory.mktemp("whole"), shard_size=SHARD)
    return out


def shards(folder):
    return len(list(folder.glob("part-*.parquet")))


def start(saved, source, out, *options):
    return toy.python(
        "-m", "advprob_jax", "extract", saved, source, "--out", out, "--shard-size", SHARD, *options
    )


def start_hosts(saved, source, *outs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        team = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--hosts", len(outs)
    return [start(saved, source, out, *team, "--host", host) for host, out in enumerate(outs)]


def kill_after(process, out, count):
    while shards(out) < count and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.communicate()


def test_parquet_readers_see_the_signatures(whole, fitted, source):
    table, result = parquet.read_table(whole), fitted("advprob").score(source)
    names = fitted("advprob").signature_names
    assert table.column_names == ["index", "image", "prediction", *names, "error"]
    assert table["index"].to_pylist() == list(range(COUNT))
    assert table["image"].to_pylist() == result.image
    np.testing.assert_array_equal(
        np.column_stack([table[name] for name in names]), result.signature
    )


def test_embeddings_and_errors_through_an_object_store(fitted, network, caplog):
    images = toy.pictures(5)[0] / np.float32(255)
    images[3, 0, 0] = np.nan
    with fsspec.open("memory://bucket/images.npy", "wb") as file:
        np.save(file, images)

    ap.extract(fitted("msp"), "memory://bucket/images.npy", "memory://bucket/out", embeddings=True)

    rows = parquet.read_table("/bucket/out", filesystem=fsspec.filesystem("memory")).to_pylist()
    expected = network(toy.normalised(images[:1]))[1][-1].mean((2, 3))[0]
    np.testing.assert_allclose(rows[0]["embedding"], expected, atol=1e-4)
    assert [row["prediction"] is None for row in rows] == [False, False, False, True, False]
    assert "NaN" in rows[3]["error"]
    assert "Method msp, epsilon 0.002. Columns: index, image, prediction, log_odds" in caplog.text


def test_killed_runs_add_up_to_an_uninterrupted_one(whole, saved, source, tmp_path):
    kills = int(os.environ.get("ADVPROB_KILLS", 2))
    for count in sorted(np.random.default_rng(0).choice(np.arange(1, 25), kills, replace=False)):
        kill_after(start(saved, source, tmp_path), tmp_path, max(count, shards(tmp_path) + 1))
    assert shards(tmp_path) >= kills

    ap.extract(ap.load_detector(saved), source, tmp_path)

    assert parquet.read_table(tmp_path).equals(parquet.read_table(whole))
    assert not list(tmp_path.glob(".*"))


def test_a_full_disk_loses_nothing(whole, fitted, source, tmp_path, monkeypatch):
    def sync(_):
        if shards(tmp_path) >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(ap.InputError, match=r"No space.*are safe"):
        patch.setattr(os, "fsync", sync)
        ap.extract(fitted("advprob"), source, tmp_path, shard_size=SHARD)
    assert len(parquet.read_table(tmp_path)) == 3 * SHARD
    with pytest.raises(ap.InputError, match="lacks 27 of its 30 shards"):
        ap.load_extraction(tmp_path).signatures()

    ap.extract(fitted("advprob"), source, tmp_path)
    assert parquet.read_table(tmp_path).equals(parquet.read_table(whole))


def test_jobs_are_never_mixed(whole, fitted, source, tmp_path):
    with pytest.raises(ap.InputError, match="another detector"):
        ap.extract(fitted("msp"), source, whole)
    with pytest.raises(ap.InputError, match="another source"):
        ap.extract(fitted("advprob"), f"{source}[1:]", whole)
    with pytest.raises(ap.InputError, match="another classifier, method"):
        ap.load_extraction(whole).signatures(fitted("odin-advprob"))
    (tmp_path / "mine.txt").touch()
    with pytest.raises(ap.InputError, match=r"already holds mine\.txt"):
        ap.extract(fitted("advprob"), source, tmp_path)


def test_a_head_is_fitted_and_applied_without_the_network(
    whole, saved, fitted, advprob, tmp_path, monkeypatch
):
    ap.extract(fitted("advprob"), toy.static(200), odd := tmp_path / "odd")
    monkeypatch.setattr("advprob_jax.runtime.program.Program.__call__", None)

    advprob("refit", saved, "--val", whole, "--outliers", odd, "--out", tmp_path / "new")
    advprob("score", tmp_path / "new", whole, odd, "--out", tmp_path / "scores.parquet")

    is_ood = parquet.read_table(tmp_path / "scores.parquet")["is_ood"].to_numpy()
    assert 0.01 < is_ood[:COUNT].mean() < 0.07
    assert is_ood[COUNT:].mean() > 0.95


def test_two_hosts_write_the_rows_of_one(whole, saved, source, tmp_path):
    for process in start_hosts(saved, source, tmp_path, tmp_path):
        toy.succeed(process)
    assert parquet.read_table(tmp_path).equals(parquet.read_table(whole))


def test_a_host_outlives_its_partner_only_briefly_and_one_can_finish(
    whole, saved, source, tmp_path
):
    survivor, victim = start_hosts(saved, source, tmp_path, tmp_path)
    kill_after(victim, tmp_path, 2)
    _, errors = survivor.communicate(timeout=60)
    assert survivor.returncode
    assert "run the job again to resume" in errors

    ap.extract(ap.load_detector(saved), source, tmp_path)
    assert parquet.read_table(tmp_path).equals(parquet.read_table(whole))


def test_hosts_that_see_different_folders_refuse(saved, source, tmp_path):
    for process in start_hosts(saved, source, tmp_path / "a", tmp_path / "b"):
        assert "Host 1 does not see host 0's" in process.communicate(timeout=120)[1]
        assert process.returncode == 1
