"""Check that we agree with PyTorch, then time both on the same device. It needs no data."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.markdown import table
from benchmarks.race import Arena, Entry, Timing, processor
from benchmarks.reference.networks import NETWORKS
from benchmarks.timing import ours, pytorch
from benchmarks.timing.job import Job, errors

TASKS = {
    "forward": {"probes": 0},
    "one-probe": {"probes": 1},
    "six-probes": {},
    "one-image": {"batch": 1},
    "sweep": {"epsilons": tuple(0.00025 * n for n in range(1, 17))},
}
EXTRAS = ["one-pass", "latency", "mixed"]
LOOP = "paper's loop"


def check(results: dict[str, np.ndarray]) -> None:
    for name, result in results.items():
        median, share = errors(result, results["eager"])
        is_rounded = name == LOOP and pytorch.DEVICE == "cuda"  # to TF32, by PyTorch's default
        if not (is_rounded or (median < 1e-3 and share >= 0.95)):
            raise SystemExit(
                f"{name} disagrees: median error {median:.2g}, {share:.0%} within 0.1."
            )


def compare(arena: Arena, job: Job, rounds: int, forms: list[str]) -> list[str]:
    # In a sweep the loop runs once per value, so one value is timed.
    once = job._replace(epsilons=job.epsilons[:1])
    entries = {LOOP: Entry("torch", partial(pytorch.paper_loop, once))}
    entries |= {form: Entry("torch", partial(pytorch.tuned_step, job, form)) for form in forms}
    timings = arena.race(
        entries | {"ours": Entry("jax", partial(ours.scoring, job))}, rounds, check
    )
    loop = timings[LOOP]
    loop.seconds = [seconds * len(job.epsilons) for seconds in loop.seconds]
    best, step = min(forms, key=lambda form: timings[form].mean), timings["ours"]
    return [
        *(duration(timing, job.batch) for timing in (loop, timings[best], step)),
        f"**{loop.mean / step.mean:.1f}×**",
        f"**{timings[best].mean / step.mean:.1f}×** ({best})",
        f"{errors(step.result, timings['eager'].result)[0]:.0e}",
        f"{timings[forms[-1]].first:.0f} / {step.first:.0f}",
    ]


def duration(timing: Timing, batch: int) -> str:
    mean, spread = 1e3 * timing.mean, 1e3 * np.std(timing.seconds)
    digits = 0 if mean > 99 else 1
    return f"{mean:,.{digits}f} ± {spread:.{digits}f} ({float(f'{mean / batch:.3g}'):,g})"


def extra(arena: Arena, job: Job, task: str, rounds: int, forms: list[str]) -> str:
    if task == "latency":
        rows = []
        for batch in (1, 8, 64, 256):
            times = arena.call("jax", ours.latencies, job._replace(batch=batch), 2.0 * rounds)
            percentiles = 1e3 * np.percentile(times, [50, 90, 99])
            rows.append([job.network, batch, *(f"{ms:,.1f}" for ms in percentiles), len(times)])
        return table(["Network", "Batch", "Median, ms", "90%", "99%", "Calls"], rows)
    if task == "one-pass":
        methods = ("msp", "one-pass")
        timings = arena.race(
            {m: Entry("jax", partial(ours.scoring, job, method=m)) for m in methods}, 3 * rounds
        )
        ratio = timings["one-pass"].mean / timings["msp"].mean
        return f"{job.network}: `one-pass` costs {ratio:.2f} forward passes.\n"
    exact = Entry("torch", partial(pytorch.paper_loop, job, is_exact=True))
    expected = arena.race({LOOP: exact}, 0)[LOOP].result
    entries = {
        f"ours, {p}": Entry("jax", partial(ours.scoring, job, p)) for p in ("float32", "mixed")
    }
    for form in forms:
        entries[f"autocast, {form}"] = Entry(
            "torch", partial(pytorch.tuned_step, job, form, autocast=True)
        )
    rows = []
    for name, timing in arena.race(entries, rounds).items():
        median, share = errors(timing.result, expected)
        rows.append(
            [job.network, name, duration(timing, job.batch), f"{median:.0e}", f"{share:.0%}"]
        )
    return table(["Network", "Precision", "ms", "Median log-odds error", "Within 0.1"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.timing", description=__doc__)
    add, usual = parser.add_argument, [*list(TASKS)[:-1], *EXTRAS]
    add("--networks", nargs="+", choices=NETWORKS, default=["resnet18", "densenet100"])
    add("--tasks", nargs="+", choices=[*TASKS, *EXTRAS], default=usual)
    add("--batch", type=int, default=64)
    add("--rounds", type=int, default=5)
    add("--eager-only", action="store_true", help="skip torch.compile, which takes minutes")
    add("--out", type=Path, default=Path("results/timing.md"))
    arguments = parser.parse_args()
    forms = ["eager"] if arguments.eager_only else ["eager", "compiled"]
    titles = ["Network", "Task", "Paper's loop", "Tuned PyTorch", "Ours", "Against the loop"]
    titles += ["Against tuned", "Median error", "First call, s: PyTorch / ours"]

    with Arena() as arena, tempfile.TemporaryDirectory() as folder:
        device, jax_version = arena.call("jax", ours.start, Path(folder))
        theirs, torch_version = arena.call("torch", pytorch.start)
        if device != theirs:
            raise SystemExit(f"JAX runs on {device} but PyTorch on {theirs}. Install both for one.")
        machine = f"{processor() if device == 'cpu' else device}; {jax_version}; {torch_version}"
        tasks = [task for task in arguments.tasks if task != "mixed" or device != "cpu"]
        if not tasks:
            raise SystemExit("Mixed precision is timed only on a GPU.")
        rows, extras = [], []
        for network in arguments.networks:
            arena.call(
                "torch",
                pytorch.save_checkpoint,
                job := Job(network, Path(folder), arguments.batch, 6),
            )
            for task in tasks:
                if task in TASKS:
                    cells = compare(arena, job._replace(**TASKS[task]), arguments.rounds, forms)
                    rows.append([network, task, *cells])
                else:
                    extras.append(extra(arena, job, task, arguments.rounds, forms))
                heading = f"{machine}. Batch {job.batch}: ms per batch ± sd (ms per image).\n"
                peak = f"Our peak host memory: {arena.call('jax', ours.peak_gigabytes):.1f} GB.\n"
                arguments.out.parent.mkdir(parents=True, exist_ok=True)
                arguments.out.write_text(
                    "\n".join([heading, table(titles, rows), *extras, peak]), "utf-8"
                )
    print(arguments.out.read_text("utf-8"))


if __name__ == "__main__":
    main()
