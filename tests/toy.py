"""A small world: 32×32 pictures of a disc, a bar or a cross below a bright sky."""

import os
import subprocess
import sys

import numpy as np
import torch
from PIL import Image

from advprob_jax.classifiers.preprocessing import PRESETS
from benchmarks.reference.probing import Prober, to_pixels

NAMES = ("bar", "cross", "disc")
MEAN, STD = map(torch.tensor, PRESETS["imagenet"])


def pictures(count, seed=0):
    random = np.random.default_rng(seed)
    labels = random.permutation(count) % 3
    y, x = np.indices((32, 32))[:, None] - random.uniform(11, 21, (2, count, 1, 1))
    bar, upright = (abs(y) < 2) & (abs(x) < 9), (abs(x) < 2) & (abs(y) < 9)
    shapes = np.choose(labels[:, None, None], [bar, bar | upright, x**2 + y**2 < 36])
    colours = random.uniform(0.08, 0.16, (count, 1, 1, 3))
    sky = np.linspace(0.6, 0.3, 32)[:, None, None]
    images = sky + shapes[..., None] * colours + random.normal(0, 0.02, (count, 32, 32, 3))
    return (255 * images.clip(0, 1)).astype(np.uint8), labels


def static(count, seed=0, side=32):
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), np.uint8)


def write_folder(folder, images, labels=None, names=NAMES):
    for index, image in enumerate(images):
        place = folder if labels is None else folder / names[labels[index]]
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"{index:03d}.png")
    return folder


def normalised(images):
    return (to_pixels(images) - MEAN[:, None, None]) / STD[:, None, None]


def prober(network, images, labels, temperature=1.0, mean=MEAN, std=STD):
    """The PyTorch oracle, with class means that PyTorch computed."""
    blank = Prober(network, mean, std, torch.empty(0))
    logits, embeddings = blank.forward(to_pixels(images))
    means = torch.stack([embeddings[labels == c].mean(0) for c in range(logits.shape[1])])
    return Prober(network, mean, std, means, temperature)


def python(*arguments, **environment):
    """Start another process, with its output captured as text."""
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=pipe, stderr=pipe, text=True
    )


def succeed(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


def assert_probed_alike(found, expected, **tolerances):
    """Spare one image in ten: rounding can tip a ReLU or a gradient's sign, and so move a probe."""
    is_close = np.isclose(found, expected, **tolerances).reshape(len(expected), -1).all(axis=1)
    assert is_close.mean() >= 0.9, f"images {np.flatnonzero(~is_close)} differ"
