import jax
import numpy as np
import optax
import pytest
import torch

import advprob_jax as ap
from advprob_jax.classifiers import training
from advprob_jax.classifiers.trainable import State, augment, descend
from benchmarks.reference.networks import DenseNet, ResNet, randomised
from tests import toy
from weights_conversion import convert

RECIPE = {"epochs": 3, "batch_size": 16, "resize": 8}


def assert_close(found, expected, tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), found, expected)


@pytest.mark.parametrize("build", [lambda: ResNet([1, 1], 4, 3), lambda: DenseNet(1, 2, 3)])
def test_two_steps_are_pytorchs(build, tmp_path):
    def snapshot():
        torch.save(network.state_dict(), tmp_path / "model.pth")
        return convert(tmp_path / "model.pth")

    network, (images, labels) = randomised(build).train().requires_grad_(), toy.pictures(8)
    for module in network.modules():
        module.momentum = 0.1
    start, x = snapshot(), toy.normalised(images).contiguous()
    theirs = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=0.01, nesterov=True)
    ours = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.1, 0.9, nesterov=True))
    state, step = State.of(start.weights, ours), jax.jit(descend, static_argnums=(0, 1))
    for _ in range(2):
        theirs.zero_grad()
        torch.nn.functional.cross_entropy(network(x)[0], torch.tensor(labels)).backward()
        theirs.step()
        state, _ = step(start.architecture, ours, state, x.permute(0, 2, 3, 1).numpy(), labels)

    assert_close(state.weights, snapshot().weights, 2e-3)


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_shifts_by_up_to_four_and_may_mirror(flip):
    dots = np.zeros((200, 32, 32, 1), np.float32)
    dots[:, 10, 8] = 1
    _, rows, columns, _ = np.nonzero(augment(dots, jax.random.key(0), flip=flip))
    assert set(rows.tolist()) == set(range(6, 15))
    assert set(columns.tolist()) == {*range(4, 13), *(range(19, 28) if flip else ())}


@pytest.fixture(scope="module")
def uninterrupted(files):
    return ap.train("resnet8", f"{files}/train.npz[:32]", files / "val.npz", **RECIPE).weights


def test_an_interrupted_run_resumes_to_the_same_weights(
    uninterrupted, files, tmp_path, monkeypatch, caplog
):
    def run(**changes):
        sources = f"{files}/train.npz[:32]", files / "val.npz"
        return ap.train("resnet8", *sources, out=tmp_path / "net", **RECIPE | changes)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training.logger, "info", interrupt)
        run()
    with pytest.raises(ap.InputError, match="differs in epochs"):
        run(epochs=4)
    run()

    assert "Resuming after epoch 1" in caplog.text
    assert_close(ap.load_classifier(tmp_path / "net").weights, uninterrupted, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["net"]


def test_four_devices_learn_what_one_does(uninterrupted, files, tmp_path):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in RECIPE.items()]
    options += [
        f"--train={files}/train.npz[:32]",
        f"--val={files}/val.npz",
        f"--out={tmp_path}/net",
    ]
    toy.succeed(
        toy.python("-m", "advprob_jax", "train", "resnet8", *options, JAX_NUM_CPU_DEVICES="4")
    )
    assert_close(ap.load_classifier(tmp_path / "net").weights, uninterrupted, 0.02)


def test_training_needs_labels(train):
    with pytest.raises(ap.InputError, match="no labels"):
        ap.train("resnet8", train[0], train)
