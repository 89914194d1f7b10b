import csv

import numpy as np
import pytest
from pyarrow import parquet

import advprob_jax as ap
from advprob_jax.detectors.epsilon import parse_epsilons
from benchmarks.reference.probing import to_pixels
from tests import toy


def test_a_sweep_is_fit_and_evaluate_at_each_epsilon_and_resumes(
    checkpoint, network, fitted, train, files, advprob, tmp_path
):
    np.save(turned := tmp_path / "turned.npy", toy.pictures(60, seed=4)[0].swapaxes(1, 2))
    command = ["sweep", checkpoint, "--preprocess=imagenet", "--epsilons=0.02,0:0.002:0.002"]
    command += [f"--train={files}/train.npz", f"--val={files}/val.npz", f"--id={files}/test.npz"]
    command += [f"--ood={turned}", "--signatures", "--out", out := tmp_path / "out"]

    advprob(*command)

    text = (out / "sweep.csv").read_text()
    rows = {(row["epsilon"], row["set"]): row for row in csv.DictReader(text.splitlines())}
    evaluation = ap.evaluate(
        [fitted("advprob"), fitted("input-preprocessing")], files / "test.npz", turned
    )
    for column, method in [("advprob", "advprob"), ("preprocessing", "input-preprocessing")]:
        found = float(rows["0.002", "turned.npy"][f"auroc_{column}"])
        assert found == pytest.approx(evaluation.metrics(method, "turned.npy").auroc, abs=2e-3)

    expected = toy.prober(network, *train).paper_loop(to_pixels(np.load(turned)), 0.02)
    row = rows["0.02", "turned.npy"]
    assert float(row["flip_rate_x4"]) == pytest.approx(1 - expected[:, 8].mean().item(), abs=0.02)
    assert float(row["confidence_x5"]) == pytest.approx(
        expected[:, 6].sigmoid().mean().item(), abs=1e-3
    )
    assert (
        float(rows["0.0", "turned.npy"]["displacement_x1"]) < 1e-4 < float(row["displacement_x1"])
    )
    chosen = [("epsilon", "=", 0.02), ("set", "=", "turned.npy")]
    stored = parquet.read_table(out / "signatures.parquet", filters=chosen)
    toy.assert_probed_alike(stored["log_odds_x1"].to_numpy(), expected[:, 2].numpy(), atol=2e-3)
    assert len(list(out.glob("*.png"))) == 4

    (out / "shards/part-000001.parquet").unlink()
    assert "Resuming" in advprob(*command).err
    assert (out / "sweep.csv").read_text() == text
    assert "another list of epsilons" in advprob(*command, "--epsilons=0.1", fails=True)


@pytest.mark.parametrize(
    "text", ["", "a", "0:1", "0:1:0", "1:0:0.1", "0:1:1e-9", "nan", "-1", "0:inf:1"]
)
def test_bad_epsilons_are_refused(text):
    with pytest.raises(ap.InputError, match="psilon"):
        parse_epsilons(text)
