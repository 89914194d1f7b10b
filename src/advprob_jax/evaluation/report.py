"""An evaluation as one HTML page that needs nothing else."""

import base64
import io
import os
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from advprob_jax.data.framing import Framing
from advprob_jax.evaluation.comparison import Evaluation, Scored
from advprob_jax.evaluation.metrics import TITLES, intervals
from advprob_jax.evaluation.plots import plot_drivers, plot_roc, plot_scores
from advprob_jax.runtime.tables import check_output, printable, whole_file

_EXTREMES, _THUMBNAIL = 6, 96


def write_report(evaluation: Evaluation, path: str | os.PathLike[str]) -> None:
    """Write the metrics, plots and most telling images. The page holds small copies of those."""
    place = check_output(path, ".html", ".htm")
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__ or "", ""), autoescape=True)
    pages.filters["percent"] = lambda share: f"{100 * share:.1f}"
    summaries = evaluation.to_json()
    sections = {name: summary | _details(evaluation, name) for name, summary in summaries.items()}
    page = pages.get_template("report.html").render(detectors=sections, titles=TITLES)
    with whole_file(place) as file:
        file.write((printable(page) or "").encode())


def _details(evaluation: Evaluation, name: str) -> dict[str, Any]:
    classifier = evaluation.detectors[name].classifier
    plots = {
        "ROC curves, with the false-alarm rate asked for": plot_roc,
        "Scores, with the threshold": plot_scores,
        "The measurements that drove the head": plot_drivers,
    }
    return {
        "preprocessing": str(classifier.preprocessing),
        "intervals": {n: intervals(*evaluation.sides(name, n)) for n in evaluation.ood_names},
        "plots": {title: _svg(plot(evaluation, name)) for title, plot in plots.items()},
        "extremes": {
            n: _extremes(s, classifier.framing) for n, s in evaluation.scored[name].items()
        },
    }


def _extremes(scored: Scored, framing: Framing) -> dict[str, list[dict[str, Any]]]:
    def describe(row: int) -> dict[str, Any]:
        image = scored.source.read(scored.indices[[row]], framing).images[0]
        return {
            "name": scored.source.image_name(int(scored.indices[row])),
            "address": _thumbnail(image),
            "score": scored.scores[row],
            "is_ood": scored.is_ood[row],
        }

    order = np.argsort(scored.scores).tolist()
    ends = {"Most suspicious": order[::-1], "Least suspicious": order}
    return {title: list(map(describe, rows[:_EXTREMES])) for title, rows in ends.items()}


def _thumbnail(image: np.ndarray) -> str:
    levels = image if image.dtype == np.uint8 else (255 * image).round().astype(np.uint8)
    picture = Image.fromarray(np.broadcast_to(levels, (*levels.shape[:2], 3)))
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(file := io.BytesIO(), "png")
    return _address("image/png", file)


def _svg(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return _address("image/svg+xml", file)


def _address(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
