"""What each format version stored must keep opening, with the same results.

The samples are never rewritten. A new version gets a new folder.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import advprob_jax as ap
from advprob_jax.runtime import shards, storage

HERE = Path(__file__).parent
VERSIONS = sorted(HERE.glob("v*"))


def test_the_current_version_has_samples():
    assert {f"v{storage.FORMAT_VERSION}", f"v{shards.FORMAT_VERSION}"} <= {v.name for v in VERSIONS}


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_stored_data_opens_whole(folder):
    expected, images = json.loads((folder / "expected.json").read_text()), folder / "images.npy"
    for family in ("resnet", "densenet"):
        logits = ap.load_classifier(folder / family).logits(images)
        np.testing.assert_allclose(logits, expected[family], atol=1e-4)

    for head in ("linear", "trees", "experts"):
        detector, stored = ap.load_detector(folder / head), expected[head]
        np.testing.assert_allclose(detector.signatures(images), stored["signatures"], 2e-3, 2e-3)
        scores, p_values, _ = detector.judge(stored["signatures"])
        np.testing.assert_allclose([scores, p_values], stored["verdicts"], atol=1e-5)

    (result,) = ap.load_extraction(folder / "extraction").score(detector)
    np.testing.assert_allclose(result.score, stored["verdicts"][0], atol=1e-3)
