"""The rival methods against pytorch-ood's, which needs an environment with torchvision."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

import advprob_jax as ap
from benchmarks import samples
from benchmarks.markdown import table
from benchmarks.race import Arena, Entry, processor, seconds_per_call
from benchmarks.reference.probing import to_pixels

METHODS, EPSILON, IMAGES, TRAIN = ["odin", "mahalanobis", "knn", "rmds", "gram"], 0.00125, 128, 500


def ours(network: str, method: str) -> Callable[[], Any]:
    images, outliers = (
        samples.images("cifar10_test", IMAGES)[0],
        samples.images("cifar100_test", 64),
    )
    settings = {"outliers": outliers[0]} if method == "mahalanobis" else {}
    train = samples.images("cifar10_train", TRAIN)
    detector = ap.fit(
        _classifier(network), train, images, method=method, epsilon=EPSILON, **settings
    )
    return lambda: detector.score(images).score


_classifier = functools.cache(samples.classifier)


def theirs(network: str, method: str) -> Callable[[], Any]:
    """Their `MahalanobisODIN` reads the last tap alone, so ours does more."""
    from pytorch_ood import detector as library

    model, (images, labels) = (
        samples.TorchClassifier(network),
        samples.images("cifar10_train", TRAIN),
    )

    def embed(pixels: torch.Tensor) -> torch.Tensor:
        return model.outputs(pixels)[1][-1].mean((2, 3))

    make = {
        "odin": lambda: library.ODIN(model, eps=EPSILON, temperature=1000),
        "mahalanobis": lambda: library.MahalanobisODIN(embed, eps=EPSILON),
        "knn": lambda: library.KNN(embed),
        "rmds": lambda: library.RMD(embed),
        "gram": lambda: library.Gram(*_layers(model), 10, list(range(1, 11))),
    }
    detector = make[method]()
    if method != "odin":
        train = torch.utils.data.TensorDataset(to_pixels(images), torch.tensor(labels))
        detector.fit(torch.utils.data.DataLoader(train, 50))
    tested = samples.images("cifar10_test", IMAGES)[0]

    def score(size: int) -> torch.Tensor:
        with torch.no_grad():
            return torch.cat([detector(part) for part in to_pixels(tested).split(size)]).detach()

    return min((functools.partial(score, size) for size in (16, 64)), key=seconds_per_call)


def _layers(model: samples.TorchClassifier) -> tuple[Any, list[Any]]:
    """Return the head, and a function per tap that takes the tap before. The network runs once."""
    held: list[Any] = []

    def stem(pixels: torch.Tensor) -> torch.Tensor:
        held[:] = model.outputs(pixels)
        return held[1][0]

    return lambda _: held[0], [stem, *(lambda _, n=n: held[1][n] for n in (1, 2, 3))]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rivals", description=__doc__)
    parser.add_argument("--network", choices=samples.CHECKPOINTS, default="resnet20")
    network, rows = parser.parse_args().network, []
    with Arena() as arena:
        for method in METHODS:
            entries = {
                f.__name__: Entry(f.__name__, functools.partial(f, network, method))
                for f in (theirs, ours)
            }
            times = [1e3 * timing.mean / IMAGES for timing in arena.race(entries, 3).values()]
            rows.append(
                [f"`{method}`", *(f"{ms:.2f}" for ms in times), f"**{times[0] / times[1]:.1f}×**"]
            )
    print(f"{processor()}. {network}, ms per image.\n")
    print(table(["Method", "pytorch-ood", "Ours", "Speed-up"], rows))


if __name__ == "__main__":
    main()
