"""`advprob evaluate`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import advprob_jax as ap
from advprob_jax.cli import options
from advprob_jax.cli.options import option
from advprob_jax.cli.terminal import show, show_table


def command(
    detectors: Annotated[
        list[str], Argument(metavar="DETECTOR...", help="Folders that `fit` saved.")
    ],
    id: options.Id,
    ood: Annotated[
        list[str],
        option("An OOD set, or an attack's name. May be repeated.", "[GROUP=]IMAGES"),
    ],
    json_file: Annotated[
        str | None, option("Also write the figures here.", "FILE", "--json")
    ] = None,
    report: Annotated[str | None, option("Also write a page to look at.", "FILE.html")] = None,
) -> None:
    """Measure how well detectors tell OOD sets from in-distribution images."""
    from advprob_jax.evaluation.sets import short_names
    from advprob_jax.runtime.tables import check_output, whole_file

    place = json_file and check_output(json_file, ".json")
    if report:
        check_output(report, ".html", ".htm")
    grouped = [_split_group(text) for text in ood]
    paths = list(dict.fromkeys(path for _, path in grouped))
    names = dict(zip(paths, short_names(paths, "set"), strict=True))
    groups = {g: [names[path] for each, path in grouped if each == g] for g, _ in grouped if g}
    loaded = zip(short_names(detectors, "detector"), map(ap.load_detector, detectors), strict=True)
    evaluation = ap.evaluate(
        dict(loaded), id, {n: path for path, n in names.items()}, groups=groups
    )

    summaries = evaluation.to_json()
    for name, summary in summaries.items():
        _show(name, summary)
    if place:
        with whole_file(place) as file:
            file.write(json.dumps(summaries, indent=1).encode() + b"\n")
    if report:
        ap.write_report(evaluation, report)


def _split_group(text: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([\w-]+)=(.+)", text)
    is_path = Path(re.split(r"[/\[]", text)[0]).exists()  # such as the folder day=1
    return (match[1], match[2]) if match and not is_path else (None, text)


def _show(name: str, summary: dict[str, Any]) -> None:
    from advprob_jax.evaluation.metrics import TITLES

    passes = summary["passes_per_image"]
    cost = (
        f"{passes} passes per image, epsilon {summary['epsilon']:g}"
        if passes > 1
        else "1 pass per image"
    )
    show(f"{name}: {summary['method']} on {summary['classifier']}, {cost}", bold=True)
    for role, sources in summary["fitted_on"].items():
        show(
            f"  {role}: " + ", ".join(f"{source} ({count:,})" for source, count in sources.items())
        )
    seen, asked = summary["id"], summary["false_alarm"]
    show(
        f"  false alarms: {seen['flagged']:.1%} of {seen['images']:,} images, {asked:.1%} asked for"
    )
    titles = {"flagged": "Flagged", **TITLES}
    rows = [
        [name, *(f"{100 * row[key]:.1f}" if key in row else "" for key in titles)]
        for name, row in (summary["ood"] | summary["groups"]).items()
    ]
    show_table(["OOD set", *(title.replace(" ", "\n", 1) for title in titles.values())], rows)
