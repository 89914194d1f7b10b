import contextlib
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from benchmarks.reference.networks import ResNet, randomised
from weights_conversion import CheckpointError, convert


@pytest.fixture
def small():
    return randomised(lambda: ResNet([1, 1], 4, 3), size=8)


@pytest.fixture
def converted(tmp_path):
    def run(contents, **options):
        torch.save(contents, tmp_path / "model.pth")
        return convert(tmp_path / "model.pth", **options)

    return run


def under(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


def save_as_lost_class(network, path, **options):
    sys.modules["lost"] = lost = types.ModuleType("lost")
    network.__class__ = lost.Net = type("Net", (ResNet,), {"__module__": "lost"})
    torch.save(network, path, **options)
    del sys.modules["lost"]


LEGACY = {"_use_new_zipfile_serialization": False}
SAVERS = {
    "zip": lambda net, path: torch.save(net.state_dict(), path),
    "legacy": lambda net, path: torch.save(net.state_dict(), path, **LEGACY),
    "safetensors": lambda net, path: safetensors.torch.save_file(net.state_dict(), path),
    "module": save_as_lost_class,
    "legacy module": lambda net, path: save_as_lost_class(net, path, **LEGACY),
    "data parallel": lambda net, path: torch.save(
        {"state_dict": under("module.", net), "epoch": 3}, path
    ),
    "compiled": lambda net, path: torch.save(under("_orig_mod.", net), path),
    "channels last": lambda net, path: torch.save(
        net.to(memory_format=torch.channels_last).state_dict(), path
    ),
    "lightning": lambda net, path: torch.save(
        {
            "state_dict": under("model.", net),
            "optimizer_states": [{0: torch.ones(2)}],
            "dir": Path(),
        },
        path,
    ),
}


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
@pytest.mark.parametrize("form", SAVERS)
def test_every_way_to_save_gives_the_same_weights(form, small, tmp_path):
    SAVERS[form](small, tmp_path / "model")

    conversion = convert(tmp_path / "model")

    unit, block = conversion.weights["conv1_1_0"], small.layer2[0]
    assert conversion.architecture.widths == (4, 8)
    np.testing.assert_array_equal(unit["kernel"], block.conv1.weight.permute(2, 3, 1, 0))
    np.testing.assert_array_equal(unit["variance"], block.bn1.running_var)
    np.testing.assert_array_equal(conversion.weights["head"]["kernel"], small.fc.weight.T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_become_float32(dtype, small, converted):
    head = converted(small.to(dtype).state_dict()).weights["head"]["kernel"]
    np.testing.assert_array_equal(head, small.fc.weight.T.float().numpy(), strict=True)


def test_none_of_the_files_code_runs(small, converted, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    assert converted({"state_dict": small.state_dict(), "extra": Touch()}).architecture.classes == 3
    assert not (tmp_path / "touched").exists()


def test_plain_weights_are_taken_over_averaged_ones_and_that_can_be_changed(small, converted):
    averaged = {key: value * 2 for key, value in small.state_dict().items()}
    contents = {"state_dict": small.state_dict(), "state_dict_ema": averaged}

    plain, other = converted(contents), converted(contents, weights="state_dict_ema")

    assert "Taking 'state_dict'" in plain.note
    np.testing.assert_array_equal(plain.weights["head"]["bias"], small.fc.bias)
    np.testing.assert_array_equal(other.weights["head"]["bias"], 2 * small.fc.bias)


def test_missing_and_surplus_keys_come_in_one_error(small, converted):
    state = small.state_dict() | {"layer1.0.se.fc1.weight": torch.ones(2, 4)}
    del state["layer2.0.bn2.bias"]
    with pytest.raises(CheckpointError, match=r"Missing: layer2.0.bn2.bias. Surplus: layer1.0.se"):
        converted(state)


def test_a_sigmoid_logit_behind_dropout_becomes_two_logits(small, converted):
    small.fc = nn.Sequential(nn.Dropout(), nn.Linear(8, 1)).requires_grad_(False)
    head = converted(small.state_dict()).weights["head"]
    np.testing.assert_array_equal(head["kernel"], np.c_[np.zeros(8), small.fc[1].weight.T])
    np.testing.assert_array_equal(head["bias"], [0, small.fc[1].bias.item()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.add_module("out", nn.Softmax(1)), "gives logits"),
        (lambda net: net.add_module("act", nn.SiLU()), "SiLU"),
        (lambda net: setattr(net.bn1, "eps", 1e-3), "eps=0.001"),
        (lambda net: setattr(net.layer2[0].conv1, "stride", (1, 1)), "stride"),
        (lambda net: net.fc.bias.fill_(torch.nan), "NaN"),
    ],
)
def test_a_variant_whose_keys_fit_is_refused(change, message, small, converted):
    change(small)
    with pytest.raises(CheckpointError, match=message):
        converted(small)


@pytest.mark.parametrize("config", [{"architecture": "resnetblur50"}, {"hidden_act": "gelu"}])
def test_a_variant_in_the_config_is_refused(config, small, converted):
    with pytest.raises(CheckpointError, match="not supported"):
        converted(small.state_dict(), config=config)


def test_an_unsupported_architecture_lists_the_supported(converted):
    with pytest.raises(CheckpointError, match="Supported: ResNet-18 to 152"):
        converted(nn.TransformerEncoderLayer(4, 1, 4).state_dict())


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.pth").open("wb") as file:
        file.truncate(5 * 2**30)
    with pytest.raises(CheckpointError, match="limit is 4 GiB"):
        convert(tmp_path / "huge.pth")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors", "legacy module"])
def test_damage_gives_a_clear_error_or_nothing(form, small, tmp_path):
    SAVERS[form](small, path := tmp_path / "model")
    whole, random, survivors = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(150):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(len(whole) // 2, size=3)] = random.choice([0, 127, 255, trial], 3)
        path.write_bytes(damaged[: random.integers(len(whole)) if trial % 3 == 0 else None])
        with contextlib.suppress(CheckpointError):
            assert np.isfinite(convert(path).weights["head"]["kernel"]).all()
            survivors += 1
    assert survivors <= 100  # every third one was cut short
