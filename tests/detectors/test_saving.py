import json
import shutil

import numpy as np
import pytest

import advprob_jax as ap
from advprob_jax.detectors.methods import METHODS
from tests import toy


@pytest.mark.parametrize("method", METHODS)
def test_a_copied_folder_holds_the_same_detector(method, fitted, classifier, val, tmp_path):
    detector = fitted(method)
    detector.save(tmp_path / "first")

    reopened = ap.load_detector(shutil.move(tmp_path / "first", tmp_path / "moved"), classifier)

    assert (reopened.plan, reopened.epsilon) == (detector.plan, detector.epsilon)
    np.testing.assert_equal(reopened.statistics, detector.statistics)
    signatures = detector.signatures(val[0])
    np.testing.assert_equal(reopened.judge(signatures), detector.judge(signatures))


def test_an_objective_is_handed_back_and_checked(classifier, train, val, tmp_path):
    def spread(logits, embedding, prediction):
        return logits.std(axis=1)

    def impostor(logits, embedding, prediction):
        return logits.max(axis=1)

    detector = ap.fit(classifier, train, val, method="advprob", probes=[spread], epsilon=0.002)
    detector.save(path := tmp_path / "detector")
    impostor.__name__ = "spread"

    assert ap.load_detector(path, objectives=[spread]).plan == detector.plan
    with pytest.raises(ap.InputError, match=r"objectives=\[spread\]"):
        ap.load_detector(path)
    with pytest.raises(ap.InputError, match="is not the one"):
        ap.load_detector(path, objectives=[impostor])


def test_a_newer_format_and_a_missing_file_are_named(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    (copy / "head.ubj").unlink()
    with pytest.raises(ap.InputError, match=r"head\.ubj is missing"):
        ap.load_detector(copy)

    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(ap.InputError, match=r"version 99.*Upgrade"):
        ap.load_detector(copy)


def test_saving_replaces_a_detector_but_nothing_else(fitted, tmp_path):
    fitted("msp").save(path := tmp_path / "detector")
    fitted("energy").save(path)
    (path / "notes.txt").write_text("mine")
    with pytest.raises(ap.InputError, match=r"notes\.txt"):
        fitted("msp").save(path)
    assert ap.load_detector(path).method == "energy"


def test_a_failed_save_leaves_the_old_folder(fitted, tmp_path, monkeypatch):
    fitted("msp").save(tmp_path / "detector")
    monkeypatch.setattr("advprob_jax.detectors.heads.Trees.write", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fitted("advprob").save(tmp_path / "detector")
    assert [path.name for path in tmp_path.iterdir()] == ["detector"]
    assert ap.load_detector(tmp_path / "detector").method == "msp"


def test_a_detector_fitted_in_mixed_precision_scores_on_a_cpu(classifier, fitted, val, tmp_path):
    ap.fit(classifier, val=val, method="odin", epsilon=0.002, precision="mixed").save(
        tmp_path / "d"
    )
    reopened, images = ap.load_detector(tmp_path / "d"), toy.static(200)
    assert reopened.precision == "mixed"
    expected = fitted("odin").score(images).score
    np.testing.assert_allclose(reopened.score(images).score, expected, atol=0.01)
