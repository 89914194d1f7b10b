"""PyTorch's side: the paper's loop with PyTorch's defaults, and the best that we can make of it."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch._functorch.config
import torch._inductor.config
from torch import Tensor, nn

from benchmarks.race import seconds_per_call
from benchmarks.reference.networks import NETWORKS, randomised, tuned
from benchmarks.reference.probing import Prober, to_pixels
from benchmarks.timing.job import MEAN, STD, Job, class_means

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Run = Callable[[], np.ndarray]


def start() -> tuple[str, str]:
    """Return the kind of device, and the version."""
    torch._functorch.config.donated_buffer = False  # one forward pass is pulled back four times
    torch._inductor.config.freezing = True
    torch._dynamo.config.recompile_limit = 64
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    return name, f"PyTorch {torch.__version__}"


def save_checkpoint(job: Job) -> None:
    torch.save(_network(job.network, job.side, "plain").state_dict(), job.checkpoint)


@functools.cache
def _network(name: str, side: int, form: str) -> nn.Module:
    if form == "plain":
        return randomised(NETWORKS[name], side).to(DEVICE)
    if form == "eager":
        return tuned(_network(name, side, "plain"))
    mode = "max-autotune-no-cudagraphs" if DEVICE == "cuda" else None
    return torch.compile(_network(name, side, "eager"), dynamic=False, mode=mode)


def _prober(job: Job, form: str) -> Prober:
    head = list(_network(job.network, job.side, "plain").modules())[-1]
    arrays = MEAN, STD, class_means(*head.weight.shape)
    network = _network(job.network, job.side, form)
    return Prober(network, *(torch.tensor(array, device=DEVICE) for array in arrays))


def paper_loop(job: Job, *, is_exact: bool = False) -> Run:
    """By default a GPU rounds its convolutions to TF32, which `is_exact` turns off."""
    prober, images = _prober(job, "plain"), job.images()

    def run() -> np.ndarray:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=not is_exact):
            pixels = to_pixels(images, DEVICE)
            parts = [prober.paper_loop(pixels, epsilon, job.probes) for epsilon in job.epsilons]
            return torch.cat(parts, 1).cpu().numpy()

    return run


def tuned_step(job: Job, form: str, *, autocast: bool = False) -> Run:
    """Eleven passes, `eager` or `compiled`, at the micro-batch that is fastest when eager."""
    return _step(job, form, *_best_layout(job._replace(epsilons=job.epsilons[:1])), autocast)


@functools.cache
def _best_layout(job: Job) -> tuple[int, bool]:
    """Return the micro-batch, and whether the six probed passes go as one batch."""
    sizes = [2, 4, 8] if job.side > 32 else [8, 16, 32, 64]
    sizes = [job.batch] if DEVICE == "cuda" else sorted({min(n, job.batch) for n in sizes})

    def seconds(layout: tuple[int, bool]) -> float:
        run = _step(job._replace(batch=layout[0]), "eager", *layout, autocast=False)
        run()
        return seconds_per_call(run) / layout[0]

    size, _ = min(((size, False) for size in sizes), key=seconds)
    return min([(size, False), (size, True)], key=seconds) if job.probes > 1 else (size, False)


def _step(job: Job, form: str, size: int, stack: bool, autocast: bool) -> Run:
    prober, images = _prober(job, form), job.images()

    def step(pixels: Tensor) -> Tensor:
        with (
            torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False),
            torch.autocast(DEVICE, torch.bfloat16, enabled=autocast, cache_enabled=False),
        ):
            parts = pixels.split(size)
            return torch.cat(
                [prober.shared(x, job.epsilons, job.probes, stack=stack) for x in parts]
            )

    run = _as_graph(step, to_pixels(images, DEVICE)) if DEVICE == "cuda" else step
    return lambda: run(to_pixels(images, DEVICE)).detach().cpu().numpy()


def _as_graph(step: Callable[[Tensor], Tensor], held: Tensor) -> Callable[[Tensor], Tensor]:
    """Record the whole step as one CUDA graph, after warming it up on a side stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(held)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        result = step(held)

    def replay(pixels: Tensor) -> Tensor:
        held.copy_(pixels)
        graph.replay()
        return result

    return replay
