import csv
import io
import json

import numpy as np
import pytest
from PIL import Image
from pyarrow import parquet

import advprob_jax as ap
from tests import toy


def test_from_a_checkpoint_to_an_evaluation(
    advprob, checkpoint, files, fitted, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.txt").write_text("bar\r\ncross\r\ndisc\r\n\r\n", "utf-8-sig")
    advprob(
        "convert",
        checkpoint,
        "--preprocess",
        "imagenet",
        "--class-names",
        "names.txt",
        "--out",
        "net",
    )
    sets = "--train", files / "train.npz", "--val", files / "val.npz"
    log = advprob("fit", "net", *sets, "--method", "advprob", "--epsilon", 0.002, "--out", "d").err
    sets = "--id", files / "test.npz", "--ood", f"far={files}/static.npz", "--ood", "fgsm"
    table = advprob("evaluate", "d", *sets, "--json", "e.json").out

    assert "Preprocessing: resize the shorter side to 32" in log
    assert "accuracy is" in log
    assert ap.load_detector("d").classifier.class_names == toy.NAMES
    summary = json.loads((tmp_path / "e.json").read_text())["d"]
    sides = (fitted("advprob").score(files / name).score for name in ("test.npz", "static.npz"))
    assert summary["groups"]["far"]["auroc"] == pytest.approx(ap.metrics(*sides).auroc, abs=2e-3)
    assert "11 passes per image" in table
    assert "synthetic:noise" in table


def test_a_messy_folder_gives_a_row_for_each_image(advprob, saved, fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = toy.pictures(2)
    (folder := tmp_path / "=1+1").mkdir()
    Image.fromarray(images[0]).save(folder / 'a <b>, "é".PNG')
    Image.fromarray(images[1]).save(folder / "d.png")
    (folder / "b.png").write_bytes((folder / "d.png").read_bytes()[:200])
    for name in ("c.jpg", ".hidden.png", "notes.txt"):
        (folder / name).touch()

    rows = list(csv.DictReader(io.StringIO(advprob("score", saved, "=1+1").out)))

    assert list(rows[0]) == [
        "image",
        "prediction",
        "class_name",
        "score",
        "p_value",
        "is_ood",
        "error",
    ]
    names = ['a <b>, "é".PNG', "b.png", "c.jpg", "d.png"]
    assert [row["image"] for row in rows] == [f"'=1+1/{name}" for name in names]
    assert [row["class_name"] for row in rows] == [
        toy.NAMES[labels[0]],
        "",
        "",
        toy.NAMES[labels[1]],
    ]
    assert [(row["score"], row["is_ood"]) for row in rows[1:3]] == [("", "true")] * 2
    assert "truncated" in rows[1]["error"]
    assert "empty" in rows[2]["error"]
    scores = [float(row["score"]) for row in rows[::3]]
    np.testing.assert_allclose(scores, fitted("advprob").score(images).score, atol=1e-3)


def test_the_three_formats_agree_and_explain_only_flagged_images(advprob, saved, files, tmp_path):
    for suffix in ("csv", "jsonl", "parquet"):
        sources = files / "test.npz", files / "static.npz"
        advprob("score", saved, *sources, "--explain", "--out", tmp_path / f"s.{suffix}")

    rows = parquet.read_table(tmp_path / "s.parquet").to_pylist()
    assert rows == list(map(json.loads, (tmp_path / "s.jsonl").read_text().splitlines()))
    as_text = csv.DictReader((tmp_path / "s.csv").read_text().splitlines())
    assert [float(row["p_value"]) for row in as_text] == [row["p_value"] for row in rows]
    assert [row["image"] for row in rows[89:91]] == [
        f"{files}/test.npz[89]",
        f"{files}/static.npz[0]",
    ]
    assert {(row["is_ood"], bool(row["explanation"])) for row in rows} == {
        (True, True),
        (False, False),
    }


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert {checkpoint} --out out", "--preprocess"),
        ("convert {checkpoint} --mean 125,123,114 --std 63,62,67 --out out", "Divide 8-bit"),
        ("convert {checkpoint} --mean 0.5;0.5 --std 1 --out out", "--mean is written like"),
        ("convert {checkpoint} --preprocess odin --resize 32 --crop 64 --out out", "--crop"),
        (
            "convert {checkpoint} --preprocess odin --class-names none.txt --out out",
            "none.txt: No such",
        ),
        ("convert {files}/val.npz --preprocess odin --out out", "not a PyTorch"),
        ("fit {checkpoint} --preprocess odin --val {files}/val.npz[:5] --out out", "at least 38"),
        ("fit {checkpoint} --preprocess odin --val {files}/val.npz --out {files}", "would destroy"),
        ("score {checkpoint} {files}/val.npz", "no detector folder"),
        ("score {saved}/classifier {files}/val.npz", "a detector is needed"),
        ("score {saved} nowhere", "no file or folder"),
        ("score {saved} {files}/val.npz[5:5]", "holds no images"),
        ("score {saved} {files}/val.npz --out scores.xlsx", ".csv or .jsonl or .parquet"),
        ("score {saved} {files}/val.npz --false-alarm 0.001", "needs 999"),
        ("evaluate {saved} {saved} --id {files}/val.npz --ood fgsm", "given twice"),
        ("extract {saved} {files}/val.npz --out out --hosts 2", "together"),
        ("extract {saved} {files}/val.npz --out nope://bucket", "Cannot reach"),
        ("attack {checkpoint} {files}/val.npz --attack pgd --out out.npz", "Choose from fgsm"),
        ("attack {checkpoint} {files}/val.npz[:9] --attack bim --out {files}/val.npz", "destroy"),
        (
            "train vgg --train {files}/val.npz --val {files}/val.npz --out out",
            "Choose from resnet18",
        ),
    ],
)
def test_a_mistake_gives_one_short_message(
    command, message, advprob, checkpoint, files, saved, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arguments = (
        word.format(checkpoint=checkpoint, files=files, saved=saved) for word in command.split()
    )
    said = advprob(*arguments, fails=True)
    assert message in said
    assert "\n" not in said
    assert not list(tmp_path.iterdir())


def test_the_demo_flags_what_it_should(advprob, tmp_path):
    lines = advprob("demo", "--out", tmp_path).out.splitlines()
    held_out, unseen, photos = (
        int(line.split()[-1][:-1]) for line in lines if line.endswith("%  ")
    )
    assert held_out < 12
    assert unseen > 50
    assert photos > 95
    assert ap.load_detector(tmp_path / "detector").classifier.classes == 6
