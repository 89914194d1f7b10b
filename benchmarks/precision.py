"""What each precision does to real classifiers' signatures, AUROC and verdicts, against PyTorch."""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import samples
from benchmarks.markdown import table
from benchmarks.race import Arena
from benchmarks.timing.job import EPSILON, errors

SETS = ("cifar10_test", "lsun_resize", "tinyimagenet_crop")


def tested(name: str, count: int) -> np.ndarray:
    """Return the last images of a set: `count` outliers, or twice as many in-distribution."""
    return samples.images(name, count * (2 if name == SETS[0] else 1))[0]


def ours(network: str, count: int) -> dict[str, tuple[np.ndarray, float, np.ndarray]]:
    """Fit one detector in float32. Return its signatures, AUROC and verdicts in each precision.

    Mixed precision takes an accelerator's settings, which a CPU emulates.
    """
    import advprob_jax as ap

    cifar, isun = (samples.path(f"images/{name}.npz") for name in (SETS[0], "isun"))
    detector = ap.fit(
        samples.classifier(network),
        f"{cifar}[:1000]",
        f"{cifar}[1000:2000]",
        method="advprob",
        outliers=f"{isun}[:750]",
        epsilon=EPSILON,
        precision="float32",
    )
    images, found = np.concatenate([tested(name, count) for name in SETS]), {}
    usual = detector.classifier
    rounding = usual.with_hardware(is_cpu=False)
    for precision, classifier in {"float32": usual, "mixed": rounding}.items():
        result = replace(detector, classifier=classifier, precision=precision).score(images)
        auroc = ap.metrics(*np.split(result.score, [2 * count])).auroc
        found[precision] = result.signature, auroc, result.is_ood
    return found


def pytorch(network: str, count: int) -> np.ndarray:
    """Return the paper's loop's signatures of some in-distribution images, with no rounding."""
    import torch

    from benchmarks.reference.probing import Prober, to_pixels
    from benchmarks.timing.pytorch import DEVICE

    model = samples.TorchClassifier(network).to(DEVICE)
    # The class means serve only the cosines, which are not compared.
    means = torch.ones_like(list(model.network.modules())[-1].weight)
    prober = Prober(
        model.network, *(v.flatten().to(DEVICE) for v in (model.mean, model.std)), means
    )
    loop = partial(prober.paper_loop, epsilon=EPSILON)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        pixels = to_pixels(tested(SETS[0], count)[: count // 2], DEVICE)
        return torch.cat([loop(part) for part in pixels.split(32)]).cpu().numpy()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(samples.CHECKPOINTS))
    parser.add_argument("--count", type=int, default=750, help="images of each OOD set")
    arguments, rows = parser.parse_args(), []
    with Arena() as arena:
        for network in arguments.networks:
            expected = arena.call("torch", pytorch, network, arguments.count)
            found = arena.call("jax", ours, network, arguments.count)
            for precision, (signatures, auroc, verdicts) in found.items():
                median, share = errors(signatures[: len(expected)], expected)
                same = (verdicts == found["float32"][2]).mean()
                cells = f"{median:.0e}", f"{share:.1%}", f"{100 * auroc:.2f}", f"{same:.2%}"
                rows.append([network, precision, *cells])
    titles = ["Median log-odds error", "Within 0.1", "AUROC", "Same verdicts"]
    print(table(["Network", "Precision", *titles], rows))


if __name__ == "__main__":
    main()
