"""Start-up, input rates, memory and several processes, through the command. It needs Linux."""

import argparse
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import advprob_jax as ap
from advprob_jax.data.framing import Framing
from advprob_jax.data.opening import open_images
from benchmarks import samples
from benchmarks.markdown import table
from benchmarks.race import photographs, processor, seconds_per_call

Rows = Iterator[tuple[str, str]]
# A child starts with its parent's peak memory, so each reports its own.
_MEASURED = """import atexit, sys
from advprob_jax.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
main(sys.argv[1:])"""


def launch(*arguments: object, core: int | None = None) -> subprocess.Popen[bytes]:
    pinned = [] if core is None else ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[core])]
    command = [*pinned, sys.executable, "-c", _MEASURED, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def finish(*processes: subprocess.Popen[bytes]) -> tuple[float, float]:
    """Return the seconds until all have ended, and the first one's peak memory in GB."""
    start, outputs = time.perf_counter(), [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit(f"Failed: advprob {' '.join(processes[0].args[-6:])}")
    return time.perf_counter() - start, int(outputs[0].split()[-1]) / 1e6


def array_file(folder: Path, count: int, side: int = 32) -> Path:
    np.save(
        path := folder / f"{count}-{side}.npy",
        np.resize(photographs(500, side), (count, side, side, 3)),
    )
    return path


def png_folder(folder: Path) -> Path:
    (folder := folder / "png").mkdir(exist_ok=True)
    for number, image in enumerate(photographs(2000, 32)):
        Image.fromarray(image).save(folder / f"{number:04d}.png")
    return folder


def detector_folder(folder: Path, method: str, network: str = "resnet20") -> Path:
    if not (path := folder / f"{network}-{method}").exists():
        train, val = samples.images("cifar10_train", 300)[0], samples.images("cifar10_test", 100)[0]
        settings = {"method": method, "epsilon": 0.00125, "outliers": "synthetic:blur"}
        ap.fit(samples.classifier(network), train, val, **settings).save(path)
    return path


def startup(folder: Path) -> Rows:
    yield "`advprob --help`", f"{min(finish(launch('--help'))[0] for _ in range(3)):.2f} s"
    for network, method in itertools.product(samples.CHECKPOINTS, ("one-pass", "advprob")):
        command = "score", detector_folder(folder, method, network), array_file(folder, 1)
        seconds = [finish(launch(*command))[0] for _ in range(3)]
        yield f"First score, `{method}`, {network}, warm cache", f"{min(seconds[1:]):.1f} s"


def inputs(folder: Path) -> Rows:
    framing, pictures = Framing(32), png_folder(folder)

    def rate(images: object) -> float:
        source = open_images(images)
        return len(source) / seconds_per_call(
            lambda: [source.read(s, framing) for s in source.spans(64)], 2
        )

    paths = sorted(pictures.iterdir())
    bare = len(paths) / seconds_per_call(lambda: [np.asarray(Image.open(p)) for p in paths], 2)
    yield "Reading an `.npy`, one core", f"{rate(array_file(folder, 5000)):,.0f} images/s"
    files = rate(pictures)
    yield (
        "Reading 32×32 PNG files, one core",
        f"{files:,.0f} images/s, {files / bare:.0%} of bare Pillow",
    )
    detector, images = ap.load_detector(detector_folder(folder, "advprob")), photographs(2000, 32)
    detector.score(images[:200])
    step, whole = (
        seconds_per_call(lambda x=x: list(detector.stream(x))) for x in (images, pictures)
    )
    yield "Scoring 2,000 PNG files, `advprob`", f"{step / whole:.0%} of the rate from an array"


def memory(folder: Path) -> Rows:
    detector = detector_folder(folder, "one-pass")
    for count in (500, 5_000, 50_000):  # the first fills the compilation cache
        seconds, peak = finish(
            launch("score", detector, array_file(folder, count), "--out", folder / "s.csv")
        )
        if count > 500:
            yield f"`score`, `one-pass`, {count:,} images", f"{seconds:.0f} s, {peak:.2f} GB"


def million(folder: Path) -> Rows:
    images = photographs(200, 8)
    classifier = ap.train("resnet8", *[(images, np.arange(200) % 2)] * 2, epochs=1, resize=8)
    ap.fit(classifier, None, images, method="msp").save(folder / "tiny")
    for count in (1_000, 100_000, 1_000_000):
        source = array_file(folder, count, 8)
        seconds, peak = finish(
            launch("extract", folder / "tiny", source, "--out", folder / f"out{count}")
        )
        if count > 1_000:
            yield f"`extract`, tiny classifier, {count:,} images", f"{seconds:.0f} s, {peak:.2f} GB"


def hosts(folder: Path) -> Rows:
    job = "extract", detector_folder(folder, "advprob"), array_file(folder, 4096), "--out"
    finish(launch(*job[:2], array_file(folder, 256), "--out", folder / "warm", core=0))
    alone, _ = finish(launch(*job, folder / "one", core=0))
    with socket.create_server(("127.0.0.1", 0)) as free:
        team = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--hosts", 2
    together, _ = finish(
        *(launch(*job, folder / "two", *team, "--host", n, core=n) for n in (0, 1))
    )
    yield "Two hosts against one, a core each, start-up included", f"{alone / together:.2f}×"


def main() -> None:
    parts = {part.__name__: part for part in (startup, inputs, memory, million, hosts)}
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    names = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in names for row in parts[name](Path(folder))]
    print(
        f"{processor()}. ResNet-20 unless it says otherwise.\n\n{table(['What', 'Measured'], rows)}"
    )


if __name__ == "__main__":
    main()
