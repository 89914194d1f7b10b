import functools
import os
from pathlib import Path

# Before JAX starts, and for the processes that tests start too.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"

import logging

import hypothesis
import numpy as np
import pytest
import torch

import advprob_jax as ap
from advprob_jax.cli import main
from benchmarks.reference.networks import ResNet
from tests import toy

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # its idle threads spin


@pytest.fixture(autouse=True)
def logs_are_captured():
    logger = logging.getLogger("advprob_jax")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.INFO)


@pytest.fixture(scope="session")
def data():
    if "ADVPROB_DATA" not in os.environ:
        pytest.skip("ADVPROB_DATA is not set")
    return Path(os.environ["ADVPROB_DATA"]).resolve()


@pytest.fixture(scope="session")
def train():
    return toy.pictures(240, seed=1)


@pytest.fixture(scope="session")
def val():
    return toy.pictures(200, seed=2)


@pytest.fixture(scope="session")
def network(train):
    """A tiny ResNet that PyTorch has trained on the toy pictures."""
    torch.manual_seed(0)
    network, x, labels = ResNet([1, 1], 8, 3), toy.normalised(train[0]), torch.tensor(train[1])
    adam = torch.optim.Adam(network.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 150)
    for batch in torch.randint(len(x), (150, 16)):
        adam.zero_grad()
        torch.nn.functional.cross_entropy(
            network(x[batch].contiguous())[0], labels[batch]
        ).backward()
        adam.step()
        schedule.step()
    return network.eval().requires_grad_(False)


@pytest.fixture(scope="session")
def checkpoint(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.pth"
    torch.save(network.state_dict(), path)
    return path


@pytest.fixture(scope="session")
def classifier(checkpoint):
    return ap.load_classifier(checkpoint, preprocess="imagenet", class_names=toy.NAMES)


@pytest.fixture(scope="session")
def fitted(classifier, train, val):
    """Return the detector of a method, fitted once."""
    return functools.cache(
        lambda method: ap.fit(classifier, train, val, method=method, epsilon=0.002)
    )


@pytest.fixture(scope="session")
def saved(fitted, tmp_path_factory):
    fitted("advprob").save(path := tmp_path_factory.mktemp("saved") / "detector")
    return path


@pytest.fixture(scope="session")
def files(train, val, tmp_path_factory):
    """A folder with train.npz, val.npz, test.npz and static.npz."""
    folder = tmp_path_factory.mktemp("files")
    for name, (images, labels) in {"train": train, "val": val, "test": toy.pictures(90, 3)}.items():
        np.savez(folder / f"{name}.npz", images=images, labels=labels)
    np.savez(folder / "static.npz", images=toy.static(40))
    return folder


@pytest.fixture
def advprob(capsys):
    """Run the command in this process. Return its output, or with `fails` its last words."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert bool(stop.value.code) == fails, (stop.value.code, captured.err)
        return stop.value.code if fails else captured

    return run
