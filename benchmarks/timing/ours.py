"""Our side: from uint8 arrays to scores, through `Detector.score`."""

import functools
import resource
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import advprob_jax as ap
from advprob_jax.data.opening import open_images
from advprob_jax.detectors.calibration import Calibration
from advprob_jax.detectors.heads import Contrast
from advprob_jax.detectors.methods import METHODS, make_plan
from advprob_jax.detectors.statistics import learn_statistics
from benchmarks.timing.job import EPSILON, MEAN, STD, Job, class_means

_METHODS = {0: "msp", 1: "input-preprocessing", 6: "advprob"}


def start(folder: Path) -> tuple[str, str]:
    """Begin with an empty compilation cache. Return the kind of device, and the versions."""
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    device = jax.local_devices()[0]
    return ("cpu" if device.platform == "cpu" else device.device_kind), f"JAX {jax.__version__}"


@functools.cache
def _detector(job: Job, method: str, precision: str) -> ap.Detector:
    """A whole detector. Its head is fitted on noise, which costs as much to apply as any."""
    classifier = ap.load_classifier(job.checkpoint, mean=MEAN, std=STD, resize=job.side)
    plan = make_plan(method, classifier.tap_names)
    means = {"means": class_means(classifier.classes, classifier.embedding_width)}
    statistics = {statistic.key: means for statistic in plan.statistics}
    if method == "one-pass":
        images = open_images(job._replace(batch=64).images())
        statistics = learn_statistics(classifier, plan, images, None)
    inliers, outliers = np.random.default_rng(0).normal(size=(2, 1000, len(plan.names)))
    head = METHODS[method].fit_head(inliers, [Contrast.of(outliers + 1)], plan, statistics)
    calibration = Calibration(np.sort(head(inliers)), 0.05)
    return ap.Detector(
        classifier, method, plan, statistics, EPSILON, precision, head, calibration, {}, {}
    )


def scoring(job: Job, precision: str = "float32", method: str = "") -> Callable[[], np.ndarray]:
    same = Job(job.network, job.folder, 0, 0)
    detector, images = _detector(same, method or _METHODS[job.probes], precision), job.images()
    if len(job.epsilons) == 1:
        return lambda: detector.score(images).signature
    return lambda: detector.signer.sign(open_images(images), job.epsilons).signatures.reshape(
        len(images), -1
    )


def latencies(job: Job, seconds: float) -> list[float]:
    """Time single calls, for so long and at least three times."""
    score, times = scoring(job), []
    score()
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        score()
        times.append(time.perf_counter() - start)
    return times


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
