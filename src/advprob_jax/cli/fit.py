"""`advprob fit`."""

import logging
from pathlib import Path
from typing import Annotated

import advprob_jax as ap
from advprob_jax.cli import options
from advprob_jax.cli.options import option

Out = Annotated[Path, option("The folder to save.", "DETECTOR")]


@options.including(options.classifier, "load")
def command(
    load: options.Load,
    val: options.Val,
    out: Out,
    train: options.Train = None,
    method: Annotated[str, option("Such as advprob-plus, advprob or msp.", "NAME")] = "one-pass",
    outliers: options.Outliers = None,
    epsilon: Annotated[
        float | None, option("The probes' step. Default: chosen on --val.", "E")
    ] = None,
    false_alarm: Annotated[float, option("The share of normal images to flag.", "RATE")] = 0.05,
    precision: options.Precision = "float32",
    probes: Annotated[str | None, option("Keep only these, such as x1,x4.", "LIST")] = None,
    steps: Annotated[int, option("Steps that each probe divides epsilon into.", "N")] = 1,
    seed: options.Seed = 0,
) -> None:
    """Fit and calibrate a detector for a classifier."""
    from advprob_jax.runtime.storage import check_replaceable

    check_replaceable(out, "detector")
    detector = ap.fit(
        load(),
        train,
        val,
        outliers=outliers,
        method=method,
        epsilon=epsilon,
        false_alarm=false_alarm,
        precision=precision,
        probes=None if probes is None else probes.replace(",", " ").split(),
        steps=steps,
        seed=seed,
    )
    save(detector, out)


def save(detector: "ap.Detector", out: Path) -> None:
    detector.save(out)
    message = "Saved %s to %s. It flags scores above %.4g, for %.3g%% false alarms."
    arguments = detector.method, out, detector.threshold, 100 * detector.false_alarm
    logging.getLogger(__name__).info(message, *arguments)
