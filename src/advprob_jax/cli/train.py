"""`advprob train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import advprob_jax as ap
from advprob_jax.cli import options
from advprob_jax.cli.options import option


def command(
    architecture: Annotated[
        str, Argument(metavar="ARCHITECTURE", help="Such as resnet18, resnet20 or densenet100.")
    ],
    train: Annotated[str, option("Labelled images to learn from.", "IMAGES")],
    val: Annotated[str, option("Labelled images for the final accuracy.", "IMAGES")],
    out: Annotated[Path, option("The folder to save.", "CLASSIFIER")],
    epochs: Annotated[int, option("Passes over the images.", "N")] = 100,
    batch_size: Annotated[int, option("Images per step, over all devices.", "N")] = 128,
    learning_rate: Annotated[float, option("Where the cosine schedule starts.", "RATE")] = 0.1,
    weight_decay: Annotated[float, option("On every parameter.", "RATE")] = 5e-4,
    flip: Annotated[bool, option("Mirror half of the images. Not for digits.")] = True,
    resize: Annotated[int, option("The side that images are resized and cropped to.", "N")] = 32,
    seed: options.Seed = 0,
) -> None:
    """Train a CIFAR-style classifier. The same command again resumes."""
    ap.train(
        architecture,
        train,
        val,
        out=out,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        flip=flip,
        resize=resize,
        seed=seed,
    )
