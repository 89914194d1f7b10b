"""`advprob refit`."""

from typing import Annotated

import advprob_jax as ap
from advprob_jax.cli import fit, options
from advprob_jax.cli.options import option


def command(
    detector: options.Detector,
    val: Annotated[str, option("An extraction of unseen in-distribution images.", "DIR")],
    out: fit.Out,
    outliers: Annotated[list[str] | None, option("An extraction. May be repeated.", "DIR")] = None,
    seed: options.Seed = 0,
) -> None:
    """Fit a new head and threshold on extracted signatures, without running the classifier."""
    old = ap.load_detector(detector)
    signatures = [ap.load_extraction(path).signatures(old) for path in (val, *(outliers or []))]
    fit.save(old.refit(*signatures, seed=seed), out)
