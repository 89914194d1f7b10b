"""The real weights and images that some benchmarks need, from the folder `ADVPROB_DATA`."""

import os
from pathlib import Path

import numpy as np
from torch import Tensor, nn

import advprob_jax as ap
from advprob_jax.classifiers.preprocessing import PRESETS
from benchmarks.reference.networks import NETWORKS, pretrained, tuned

CHECKPOINTS = {
    "resnet20": ("resnet20_cifar10.th", "imagenet"),
    "densenet100": ("densenet100_cifar10.pth", "odin"),
}


def path(name: str) -> Path:
    if "ADVPROB_DATA" not in os.environ:
        raise SystemExit("Set ADVPROB_DATA to the folder of sample weights and images.")
    return Path(os.environ["ADVPROB_DATA"], name)


def images(name: str, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the last images of a file, and their labels if it has any."""
    with np.load(path(f"images/{name}.npz")) as file:
        rows, labels = slice(-(count or 0), None), file.get("labels", np.zeros(0))
        return file["images"][rows], labels[rows].astype(np.int64)


def classifier(network: str) -> ap.Classifier:
    name, preset = CHECKPOINTS[network]
    return ap.load_classifier(path(f"weights/{name}"), preprocess=preset)


class TorchClassifier(nn.Module):
    """The same network in PyTorch, with norms folded and channels last, from pixels to logits."""

    def __init__(self, network: str) -> None:
        super().__init__()
        name, preset = CHECKPOINTS[network]
        self.network = tuned(pretrained(NETWORKS[network](), path(f"weights/{name}")))
        self.mean, self.std = (Tensor(values)[:, None, None] for values in PRESETS[preset])
        self.eval()

    def outputs(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.network((pixels - self.mean) / self.std)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.outputs(pixels)[0]
