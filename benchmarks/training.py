"""`advprob train` against the same short recipe in PyTorch: a ResNet-20 on the CIFAR-10 sample."""

import argparse
import time

import numpy as np
import torch
from torch.nn import functional

import advprob_jax as ap
from benchmarks import samples
from benchmarks.markdown import table
from benchmarks.reference.networks import NETWORKS
from benchmarks.reference.probing import to_pixels

BATCH = 128


def ours(epochs: int, seed: int) -> float:
    train, (images, labels) = samples.images("cifar10_train"), samples.images("cifar10_test")
    classifier = ap.train("resnet20", train, (images[:8], labels[:8]), epochs=epochs, seed=seed)
    return float((classifier.predict(images) == labels).mean())


def pytorch(epochs: int, seed: int) -> float:
    torch.manual_seed(seed)
    (images, labels), test = samples.images("cifar10_train"), samples.images("cifar10_test")
    pixels, network, steps = to_pixels(images), NETWORKS["resnet20"](), len(images) // BATCH
    std, mean = torch.std_mean(pixels, (0, 2, 3), keepdim=True)
    for kernel in (each for each in network.parameters() if each.ndim == 4):
        torch.nn.init.kaiming_normal_(kernel)
    network = network.to(memory_format=torch.channels_last)
    sgd = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, epochs * steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH)[:steps]:
            padded, corners = functional.pad(pixels[batch], (4,) * 4), torch.randint(9, (BATCH, 2))
            x = torch.stack(
                [x[:, i : i + 32, j : j + 32] for x, (i, j) in zip(padded, corners, strict=True)]
            )
            x = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, x.flip(3), x)
            sgd.zero_grad()
            functional.cross_entropy(
                network((x - mean) / std)[0], torch.tensor(labels)[batch]
            ).backward()
            sgd.step()
            schedule.step()
    with torch.no_grad():
        logits = torch.cat(
            [network.eval()((x - mean) / std)[0] for x in to_pixels(test[0]).split(BATCH)]
        )
    return float((logits.argmax(1).numpy() == test[1]).mean())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=1)
    arguments, rows = parser.parse_args(), []
    for trainer in (pytorch, ours):
        start = time.perf_counter()
        accuracies = [trainer(arguments.epochs, seed) for seed in range(arguments.seeds)]
        seconds = (time.perf_counter() - start) / arguments.seeds
        rows.append([trainer.__name__, f"{np.mean(accuracies):.1%}", f"{seconds:.0f}"])
    print(table(["Trainer", "Test accuracy", "Seconds"], rows))


if __name__ == "__main__":
    main()
