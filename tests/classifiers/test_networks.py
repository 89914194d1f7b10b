import json
import re

import numpy as np
import pytest
import safetensors.torch
import torch

import advprob_jax as ap
from benchmarks.reference.networks import NETWORKS, DenseNet, ResNet, randomised
from tests import toy


def imagenet(**options):
    return ResNet([1, 1, 1, 1], 4, 3, shortcut="downsample", imagenet=True, **options)


def renamed(network, *rules):
    state = network.state_dict()
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def assert_same_logits(network, path, side, **options):
    classifier, images = ap.load_classifier(path, **options), toy.static(3, side=side)
    expected, _ = network(toy.normalised(images))
    np.testing.assert_allclose(classifier.logits(images), expected, atol=1e-3)
    return classifier


@pytest.mark.parametrize(
    ("build", "side"),
    [
        (NETWORKS["resnet18"], 32),
        (NETWORKS["resnet34"], 32),
        (lambda: ResNet([1, 2, 1], 4, shortcut=""), 32),
        (lambda: DenseNet(2, 4), 32),
        (imagenet, 32),
        (imagenet, 33),
        (lambda: imagenet(expand=4), 50),
    ],
)
def test_logits_are_pytorchs(build, side, tmp_path):
    network = randomised(build, side)
    torch.save(network.state_dict(), tmp_path / "model.pth")
    assert_same_logits(network, tmp_path / "model.pth", side, preprocess="imagenet", resize=side)


def test_a_timm_densenet_brings_its_preprocessing_and_names(tmp_path):
    network = randomised(lambda: DenseNet(2, 4, 3, imagenet=True), 64)
    state = renamed(
        network,
        (
            r"^block(\d).layer.(\d)",
            lambda m: f"features.denseblock{m[1]}.denselayer{int(m[2]) + 1}",
        ),
        (r"^trans(\d).bn1", r"features.transition\1.norm"),
        (r"^trans(\d).conv1", r"features.transition\1.conv"),
        *[("^conv1", "features.conv0"), ("^stem.0", "features.norm0"), ("^bn1", "features.norm5")],
        *[(r"\.bn", ".norm"), ("^fc", "classifier")],
    )
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    inputs = {"input_size": [3, 64, 64], "crop_pct": 0.9, "interpolation": "bicubic"}
    inputs |= {"mean": toy.MEAN.tolist(), "std": toy.STD.tolist()}
    config = {"architecture": "densenet121", "pretrained_cfg": inputs, "label_names": toy.NAMES}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")

    classifier = assert_same_logits(network, tmp_path, 64)

    assert (classifier.framing.resize, classifier.framing.interpolation) == (71, "bicubic")
    assert classifier.class_names == toy.NAMES


def test_a_transformers_resnet_needs_its_config_or_a_check(tmp_path):
    network = randomised(lambda: imagenet(expand=4))
    state = renamed(
        network,
        (r"^layer(\d)\.", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers."),
        (r"\.conv(\d)", lambda m: f".layer.{int(m[1]) - 1}.convolution"),
        (r"\.bn(\d)", lambda m: f".layer.{int(m[1]) - 1}.normalization"),
        *[("downsample.0", "shortcut.convolution"), ("downsample.1", "shortcut.normalization")],
        ("^conv1", "resnet.embedder.embedder.convolution"),
        *[("^bn1", "resnet.embedder.embedder.normalization"), ("^fc", "classifier.1")],
    )
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ap.InputError, match=r"which convolution.*--check"):
        ap.load_classifier(tmp_path, preprocess="imagenet")

    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    inputs = {
        "size": 32,
        "resample": 3,
        "image_mean": toy.MEAN.tolist(),
        "image_std": toy.STD.tolist(),
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(inputs))
    assert assert_same_logits(network, tmp_path, 32).framing.resize == 36


def test_a_check_settles_what_the_keys_leave_open_and_refuses_the_rest(tmp_path):
    network = randomised(lambda: ResNet([1, 1, 1, 1], 4, shortcut="downsample"))
    network.maxpool = torch.nn.MaxPool2d(3, 2, 1)
    torch.save(network.state_dict(), path := tmp_path / "model.pth")
    images = toy.static(3, seed=1)
    np.savez(
        check := tmp_path / "check.npz", images=images, logits=network(toy.normalised(images))[0]
    )

    with pytest.raises(ap.InputError, match="max-pool"):
        ap.load_classifier(path, preprocess="imagenet")
    with pytest.raises(ap.InputError, match="logits differ"):
        ap.load_classifier(path, mean=[0], std=[1], check=check)
    assert_same_logits(network, path, 32, preprocess="imagenet", check=check)


def test_normalisation_is_never_guessed(checkpoint):
    with pytest.raises(ap.InputError, match="--preprocess"):
        ap.load_classifier(checkpoint)


def test_a_saved_classifier_keeps_its_resizing(checkpoint, tmp_path):
    options = {"resize": 40, "crop": 32, "interpolation": "nearest"}
    classifier, photos = (
        ap.load_classifier(checkpoint, preprocess="odin", **options),
        toy.static(2, side=90),
    )
    classifier.save(tmp_path / "saved")
    reopened = ap.load_classifier(tmp_path / "saved")
    np.testing.assert_array_equal(reopened.logits(photos), classifier.logits(photos))
    assert reopened.framing.interpolation == "nearest"
