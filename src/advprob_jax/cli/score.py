"""`advprob score`."""

import itertools
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

import advprob_jax as ap
from advprob_jax.cli import options
from advprob_jax.cli.options import option


def command(
    detector: options.Detector,
    images: Annotated[
        list[str], Argument(metavar="IMAGES...", help="Files, folders, data sets or extractions.")
    ],
    out: Annotated[
        str | None, option("A .csv, .jsonl or .parquet. Default: print CSV.", "FILE")
    ] = None,
    false_alarm: Annotated[float | None, option("Another rate than the fitted.", "RATE")] = None,
    explain: Annotated[
        bool, option("Name the measurements behind each flag.", None, "--explain")
    ] = False,
) -> None:
    """Give each image a prediction, a score, a p-value and a verdict."""
    from advprob_jax.runtime import tables

    place = out and tables.check_output(out, *tables.SUFFIXES)
    fitted = ap.load_detector(detector)
    fitted = fitted if false_alarm is None else fitted.with_false_alarm(false_alarm)
    counts: Counter[str] = Counter()

    def columns(result: "ap.Result") -> tables.Columns:
        errors = sum(map(bool, result.error))
        counts.update(images=len(result), errors=errors, flagged=int(result.is_ood.sum()) - errors)
        if not explain:
            return result.columns()
        reasons = zip(fitted.explain(result.signature), result.is_ood, result.error, strict=True)
        drivers = [
            " ".join(names) if flag and not error else None for names, flag, error in reasons
        ]
        return result.columns() | {"explanation": drivers}

    parts = map(columns, _results(fitted, images))
    if place:
        tables.write_table(place, parts)
    else:
        tables.write_csv(sys.stdout.buffer, parts)
    message = "Of %(images)d images, %(flagged)d are flagged and %(errors)d could not be scored."
    logging.getLogger(__name__).info(message, counts)


def _results(detector: "ap.Detector", names: list[str]) -> Iterator["ap.Result"]:
    """Open every input before scoring any."""
    from advprob_jax.detectors.extraction import is_extraction

    streams: list[Any] = []
    for are_extractions, group in itertools.groupby(names, is_extraction):
        if are_extractions:
            streams += [ap.load_extraction(name).score(detector) for name in group]
        else:
            streams.append(detector.stream(names[0] if len(names) == 1 else list(group)))
    return itertools.chain(*streams)
