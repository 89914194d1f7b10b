"""The published checkpoints and sample images in `ADVPROB_DATA`."""

import numpy as np
import pytest
import torch

import advprob_jax as ap
from advprob_jax.classifiers.preprocessing import PRESETS
from advprob_jax.data.opening import open_images
from advprob_jax.detectors.methods import make_plan
from advprob_jax.detectors.signer import Signer
from benchmarks.reference.networks import NETWORKS, pretrained
from benchmarks.reference.probing import Prober, to_pixels
from tests import toy

CHECKPOINTS = {
    "densenet100_cifar10.pth": ("densenet100", "odin"),
    "densenet100_cifar100.pth": ("densenet100-cifar100", "odin"),
    "densenet100_svhn.pth": ("densenet100", "odin"),
    "resnet20_cifar10.th": ("resnet20", "imagenet"),
}


def both(data, name):
    network, preset = CHECKPOINTS[name]
    theirs = pretrained(NETWORKS[network](), data / "weights" / name)
    prober = Prober(theirs, *map(torch.tensor, PRESETS[preset]), torch.empty(0))
    return ap.load_classifier(data / "weights" / name, preprocess=preset), prober


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_are_pytorchs(name, data):
    (classifier, prober), images = (
        both(data, name),
        np.load(data / "images/cifar10_test.npz")["images"][:16],
    )
    np.testing.assert_allclose(
        classifier.logits(images), prober.forward(to_pixels(images))[0], atol=1e-3
    )


@pytest.mark.parametrize("name", ["densenet100_cifar10.pth", "resnet20_cifar10.th"])
def test_signatures_are_pytorchs_on_confident_images_too(name, data):
    classifier, prober = both(data, name)
    with np.load(data / "images/cifar10_test.npz") as file:
        images, labels = file["images"][:56], file["labels"][:56]
    prober = toy.prober(prober.network, images, labels, mean=prober.mean, std=prober.std)
    expected = torch.cat([prober.shared(x, [0.00125]) for x in to_pixels(images).split(8)]).numpy()
    plan = make_plan("advprob", classifier.tap_names)
    statistics = {plan.statistics[0].key: {"means": prober.class_means.numpy()}}

    found = Signer(classifier, plan, statistics, "float32").sign(open_images(images), [0.00125])

    errors = np.abs(found.signatures[:, 0] - expected)
    log_odds, cosines = errors[:, [0, 2, 3, 4, 5, 6]], errors[:, [1, 7]]
    assert expected[:, 0].max() > 12
    assert np.median(log_odds) < 1e-3
    assert ((log_odds.max(axis=1) < 0.1) & (cosines.max(axis=1) < 1e-3)).mean() >= 0.98


def test_the_default_detects_real_ood_sets_with_no_outliers(data):
    classifier, images = both(data, "resnet20_cifar10.th")[0], data / "images"
    detector = ap.fit(
        classifier, f"{images}/cifar10_train.npz[:3000]", f"{images}/cifar10_test.npz[:1000]"
    )
    sets = [f"{images}/{name}.npz[-300:]" for name in ("lsun_resize", "svhn_test")]

    summary = ap.evaluate(detector, f"{images}/cifar10_test.npz[3000:]", sets).to_json()["one-pass"]

    assert summary["groups"]["mean"]["auroc"] > 0.98
    assert 0.02 < summary["id"]["flagged"] < 0.09
