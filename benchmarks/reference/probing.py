"""AdvProb's signature in PyTorch: as the paper computes it, and as an expert would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.reference.networks import Outputs

# x1 to x6: the objective (0 top, 1 second, 2 least, 3 cosine) and the direction of the step.
PROBES = ((0, 1), (1, -1), (2, -1), (1, 1), (2, 1), (3, 1))


def to_pixels(images: np.ndarray, device: str = "cpu") -> Tensor:
    """Return N×H×W×C images as N×C×H×W floats that are still channels-last in memory."""
    pixels = torch.tensor(images, device=device).permute(0, 3, 1, 2)
    return pixels / 255 if images.dtype == np.uint8 else pixels


def log_odds(logits: Tensor, target: Tensor) -> Tensor:
    rivals = logits.scatter(1, target[:, None], -torch.inf)
    return logits.gather(1, target[:, None])[:, 0] - rivals.logsumexp(1)


@dataclass
class Prober:
    """A network with its normalisation and class means."""

    network: Callable[[Tensor], Outputs]
    mean: Tensor
    std: Tensor
    class_means: Tensor
    temperature: float = 1.0

    def normalise(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean[:, None, None]) / self.std[:, None, None]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        logits, taps = self.network(self.normalise(pixels))
        return logits.float() / self.temperature, taps[-1].mean((2, 3)).float()

    def objective(self, number: int, outputs: Sequence[Tensor], ranking: Tensor) -> Tensor:
        logits, embedding = outputs
        if number == 3:
            return functional.cosine_similarity(embedding, self.class_means[ranking[:, 0]])
        return log_odds(logits, ranking[:, (0, 1, -1)[number]])

    def paper_loop(self, pixels: Tensor, epsilon: float, probes: int = 6) -> Tensor:
        """A clean pass, then per probe a forward pass, a gradient and a forward pass: 19 in all."""
        pixels = pixels.contiguous()
        with torch.no_grad():
            clean = self.forward(pixels)
        ranking = clean[0].argsort(1, descending=True)
        probed = []
        for objective, direction in PROBES[:probes]:
            x = pixels.clone().requires_grad_()
            value = self.objective(objective, self.forward(x), ranking).sum()
            (gradient,) = torch.autograd.grad(value, x)
            with torch.no_grad():
                probed.append(self.forward(pixels + direction * epsilon * gradient.sign()))
        return self.signature(clean, probed, ranking)

    def shared(
        self, pixels: Tensor, epsilons: Sequence[float], probes: int = 6, *, stack: bool = False
    ) -> Tensor:
        """One pass, four gradients, and six passes per epsilon: as one batch if `stack`."""
        x = pixels.detach().requires_grad_(probes > 0)
        with torch.set_grad_enabled(probes > 0):
            clean = self.forward(x)
        ranking = clean[0].argsort(1, descending=True)
        signs = {}
        for objective in {objective for objective, _ in PROBES[:probes]}:
            value = self.objective(objective, clean, ranking).sum()
            signs[objective] = torch.autograd.grad(value, x, retain_graph=True)[0].sign()
        signatures = []
        with torch.no_grad():
            for epsilon in epsilons:
                moved = [pixels + d * epsilon * signs[o] for o, d in PROBES[:probes]]
                if stack and moved:
                    outputs = (y.chunk(probes) for y in self.forward(torch.cat(moved)))
                    probed = list(zip(*outputs, strict=True))
                else:
                    probed = [self.forward(x) for x in moved]
                signatures.append(self.signature(clean, probed, ranking))
        return torch.cat(signatures, 1)

    def signature(self, clean: Sequence[Tensor], probed: list, ranking: Tensor) -> Tensor:
        """The paper's ten columns; with fewer probes, the log-odds after the last pass alone."""
        if len(probed) < 6:
            return self.objective(0, [clean, *probed][-1], ranking)[:, None]
        columns = [self.objective(0, clean, ranking), self.objective(3, clean, ranking)]
        columns += [self.objective(0, outputs, ranking) for outputs in probed[:5]]
        columns += [self.objective(3, probed[5], ranking)]
        columns += [(logits.argmax(1) == ranking[:, 0]).float() for logits, _ in probed[3:5]]
        return torch.stack(columns, 1)
