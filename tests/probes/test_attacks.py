import numpy as np
import pytest
import torch

import advprob_jax as ap
from advprob_jax.probes.attacks import ATTACKS
from benchmarks.reference.probing import to_pixels
from tests import toy


@pytest.mark.parametrize(("name", "steps", "size"), [("fgsm", 1, 0.05), ("bim", 5, 0.01)])
def test_signed_attacks_climb_pytorchs_cross_entropy(name, steps, size, classifier, network, train):
    images, labels = toy.pictures(6, seed=4)
    oracle, x = toy.prober(network, *train), to_pixels(images)
    for _ in range(steps):
        x = x.detach().requires_grad_()
        loss = torch.nn.functional.cross_entropy(
            oracle.forward(x)[0].double(), torch.tensor(labels)
        )
        x = (x + size * torch.autograd.grad(loss, x)[0].sign()).clip(0, 1)

    attacked = ap.attack(classifier, (images, labels), name)

    assert np.isclose(attacked.images, x.detach().permute(0, 2, 3, 1), atol=1e-6).mean() > 0.98


@pytest.mark.parametrize("name", ["deepfool", "cw"])
def test_minimal_attacks_find_a_linear_boundary_and_mark_failures(name):
    # The logit is 4 × the distance past the plane on which the 16 pixels average 0.5.
    classifier = ap.wrap_classifier(lambda x: (x - 0.5).sum(axis=(1, 2)), (4, 4, 1))
    images = np.full((3, 4, 4, 1), [[[[0.4]]], [[[0.45]]], [[[0.58]]]], np.float32)

    attacked = ap.attack(classifier, images, name)

    distances = np.linalg.norm((attacked.images - images).reshape(3, -1), axis=1)
    assert attacked.success.all()
    np.testing.assert_allclose(distances, [0.4, 0.2, 0.32], rtol=0.05)

    unreachable = ap.wrap_classifier(lambda x: x.sum(axis=(1, 2)) + 5, (4, 4, 1))
    failed = ap.attack(unreachable, images, name)
    assert not failed.success.any()
    assert np.isfinite(failed.images).all()


@pytest.mark.parametrize("name", ATTACKS)
def test_successes_survive_saving_and_do_not_depend_on_the_batch(
    name, classifier, checkpoint, files, advprob, tmp_path
):
    options = "--preprocess", "imagenet", "--attack", name, "--out", tmp_path / "out.npz"
    advprob("attack", checkpoint, f"{files}/test.npz[:9]", *options)

    stored = np.load(tmp_path / "out.npz")
    images, labels = (stored[key][stored["success"]] for key in ("images", "labels"))
    assert images.dtype == np.float32
    assert len(images) >= 3
    assert (classifier.predict(images) != labels).all()
    assert all(
        classifier.predict(x[None]) != label for x, label in zip(images, labels, strict=True)
    )
    alone = ap.attack(classifier, f"{files}/test.npz[2:3]", name)
    assert np.abs(alone.images[0] - stored["images"][2]).mean() < 2e-4
