"""Our attacks against Foolbox's, with the same settings and steps."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from advprob_jax.data.opening import open_images
from advprob_jax.probes.attacks import ATTACKS, Attacked, attack_batches
from benchmarks import samples
from benchmarks.markdown import table
from benchmarks.race import Arena, Entry, processor
from benchmarks.reference.probing import to_pixels

Run = Callable[[], tuple[np.ndarray, np.ndarray]]  # the attacked images, and their success


def ours(network: str, name: str, count: int) -> Run:
    classifier, (images, labels) = (
        samples.classifier(network),
        samples.images("cifar10_test", count),
    )

    def run() -> tuple[np.ndarray, np.ndarray]:
        attacked = Attacked.join(attack_batches(classifier, open_images(images), labels, name))
        return attacked.images, attacked.success

    return run


def theirs(network: str, name: str, count: int) -> Run:
    from foolbox import PyTorchModel, attacks

    model = PyTorchModel(samples.TorchClassifier(network), bounds=(0, 1), device="cpu")
    images, labels = samples.images("cifar10_test", count)
    attack, epsilon = {
        "fgsm": (attacks.FGSM(), 0.05),
        "bim": (attacks.LinfBasicIterativeAttack(abs_stepsize=0.01, steps=5), 0.05),
        "deepfool": (attacks.L2DeepFoolAttack(steps=50, candidates=10, overshoot=0.02), None),
        "cw": (attacks.L2CarliniWagnerAttack(1, 100, 0.01, 0, 1.0, abort_early=False), None),
    }[name]

    def run() -> tuple[np.ndarray, np.ndarray]:
        _, attacked, success = attack(
            model, to_pixels(images), torch.tensor(labels), epsilons=epsilon
        )
        return attacked.permute(0, 2, 3, 1).numpy(), success.numpy()

    return run


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.attacks", description=__doc__)
    parser.add_argument("--network", choices=samples.CHECKPOINTS, default="resnet20")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    clean, rows = samples.images("cifar10_test", arguments.images)[0] / 255, []
    with Arena() as arena:
        for name in ATTACKS:
            job = arguments.network, name, arguments.images
            entries = {
                side.__name__: Entry(side.__name__, partial(side, *job)) for side in (theirs, ours)
            }
            timings = list(arena.race(entries, arguments.rounds).values())
            attacked, successes = zip(*(timing.result for timing in timings), strict=True)
            both = np.logical_and(*successes)
            sizes = [
                np.sqrt(np.square(x - clean)[both].sum(axis=(1, 2, 3))).mean() for x in attacked
            ]
            cells = [
                " / ".join(f"{success.mean():.1%}" for success in successes),
                " / ".join(f"{size:.3f}" for size in sizes),
                " / ".join(f"{1e3 * timing.mean / len(clean):.1f}" for timing in timings),
            ]
            rows.append([f"`{name}`", *cells, f"**{timings[0].mean / timings[1].mean:.1f}×**"])
    print(f"{processor()}. Each cell is Foolbox's / ours.\n")
    print(table(["Attack", "Success", "Mean L2 distance", "ms per image", "Speed-up"], rows))


if __name__ == "__main__":
    main()
