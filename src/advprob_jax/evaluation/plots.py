"""Plots of evaluations and sweeps. Each function returns a Matplotlib figure."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advprob_jax.errors import InputError
from advprob_jax.evaluation.comparison import Evaluation
from advprob_jax.evaluation.metrics import flagged_counts
from advprob_jax.evaluation.sets import IN_DISTRIBUTION
from advprob_jax.runtime.tables import Columns, printable

BLUE, ORANGE, GREY = "#2563eb", "#ea580c", "#64748b"
_OTHERS = [ORANGE, "#0d9488", "#9333ea", "#ca8a04", "#db2777", "#65a30d", "#78350f", "#0f172a"]
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=_OTHERS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e8edf3",
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # a set's name may hold dollar signs
}

PROBE_TITLES = {
    "x1": "x1: top class up",
    "x2": "x2: second class down",
    "x3": "x3: last class down",
    "x4": "x4: second class up",
    "x5": "x5: last class up",
    "x6": "x6: towards the class mean",
}
SWEEP_PLOTS = ("detection", "confidence", "flip_rate", "displacement")


@contextmanager
def panels(rows: int = 1, columns: int = 1, **sharing: Any) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a figure and its axes in the house style, then give it one legend for them all."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((1.6 + 2.9 * columns, 1.2 + 2.5 * rows), layout="constrained")
        axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
        yield figure, axes
        lines, labels = axes[0].get_legend_handles_labels()
        if lines:
            figure.legend(lines, labels, loc="outside lower center", ncols=columns + 1)


def _label(name: str) -> str:
    # The space keeps a name that starts with an underscore in the legend.
    return " " + textwrap.fill(printable(name) or "", 28)


def _chosen(evaluation: Evaluation, detector: str | None) -> str:
    if detector is not None and detector not in evaluation.detectors:
        raise InputError(f"No detector is called {detector!r}: {', '.join(evaluation.detectors)}.")
    return detector or next(iter(evaluation.detectors))


def plot_roc(evaluation: Evaluation, detector: str | None = None) -> Figure:
    """Plot one detector's ROC curve for each OOD set. By default it is the first detector."""
    detector = _chosen(evaluation, detector)
    with panels() as (figure, [axes]):
        for name in evaluation.ood_names:
            false, true = flagged_counts(*evaluation.sides(detector, name))
            axes.plot(false / false[-1], true / true[-1], label=_label(name))
        axes.axvline(evaluation.detectors[detector].false_alarm, color=GREY, ls=":", lw=1)
        axes.set(xlabel="In-distribution images flagged", ylabel="OOD images flagged")
    return figure


def plot_scores(evaluation: Evaluation, detector: str | None = None) -> Figure:
    """Plot a histogram of each set's scores, with the threshold. The outermost 1% are piled up."""
    detector = _chosen(evaluation, detector)
    scored, threshold = evaluation.scored[detector], evaluation.detectors[detector].threshold
    ends = np.quantile(np.concatenate([each.scores for each in scored.values()]), [0.005, 0.995])
    edges = np.histogram_bin_edges([*ends, threshold], 50)
    with panels() as (figure, [axes]):
        for name, each in scored.items():
            counts, _ = np.histogram(each.scores.clip(edges[0], edges[-1]), edges)
            filled = {"fill": True, "color": BLUE, "alpha": 0.35} if name == IN_DISTRIBUTION else {}
            axes.stairs(counts / counts.sum(), edges, label=_label(name), lw=1.3, **filled)
        axes.axvline(threshold, color=GREY, ls="--", lw=1.2, label=" threshold")
        axes.set(xlabel="Score", ylabel="Share of the set")
    return figure


def plot_drivers(evaluation: Evaluation, detector: str | None = None) -> Figure:
    """Plot by how much each measurement raises OOD scores above in-distribution ones."""
    detector = _chosen(evaluation, detector)
    fitted = evaluation.detectors[detector]
    inliers, *outliers = (
        fitted.head.contributions(each.signatures[:: 1 + len(each.scores) // 2000]).mean(axis=0)
        for each in evaluation.scored[detector].values()
    )
    gains = np.mean(outliers, axis=0) - inliers
    shown = np.argsort(np.abs(gains))[-12:]
    with panels() as (figure, [axes]):
        axes.barh([fitted.signature_names[i] for i in shown], gains[shown], 0.6, color=BLUE)
        axes.set(xlabel="Mean rise in score")
        axes.grid(False, axis="y")
    return figure


def plot_sweep(table: Columns, kind: str = "detection") -> Figure:
    """Plot `detection`, `confidence`, `flip_rate` or `displacement` against epsilon."""
    if kind not in SWEEP_PLOTS:
        raise InputError(f"Unknown plot {kind!r}. Choose from {', '.join(SWEEP_PLOTS)}.")
    titles = {f"{kind}_{probe}": title for probe, title in PROBE_TITLES.items()}
    if kind == "detection":
        measures = {"auroc": "AUROC", "fpr95_ood_positive": "FPR@95 (OOD positive)"}
        methods = {"advprob": "AdvProb", "preprocessing": "Input preprocessing"}
        titles = {f"{a}_{b}": f"{methods[b]}: {measures[a]}" for a in measures for b in methods}
    with panels(2, len(titles) // 2, sharex=True, sharey="row") as (figure, every):
        for axes, (column, title) in zip(every, titles.items(), strict=True):
            _plot_sets(axes, table, column)
            axes.set_title(title)
        for axes in every[len(titles) // 2 :]:
            axes.set_xlabel("Epsilon")
            axes.locator_params(axis="x", nbins=5)
        figure.supylabel("" if kind == "detection" else f"Mean {kind.replace('_', ' ')}", size=9)
    return figure


def _plot_sets(axes: Axes, table: Columns, column: str) -> None:
    """Draw each OOD set thinly, their mean and spread boldly, and in-distribution in blue."""
    names: Sequence[str] = list(dict.fromkeys(table["set"]))
    epsilons = np.asarray(table["epsilon"])[:: len(names)]
    inliers, *curves = np.asarray(table[column], float).reshape(-1, len(names)).T
    for name, curve in zip(names[1:], curves, strict=True):
        axes.plot(epsilons, curve, lw=0.9, marker=".", ms=3, label=_label(name))
    if len(curves) > 1:
        mean, spread = np.mean(curves, axis=0), np.std(curves, axis=0)
        axes.fill_between(epsilons, mean - spread, mean + spread, color=GREY, alpha=0.15, lw=0)
        axes.plot(epsilons, mean, "-", color=GREY, lw=2.2, label=" OOD mean ± 1 sd")
    if np.isfinite(inliers).any():
        axes.plot(epsilons, inliers, ".-", color=BLUE, lw=2.2, label=_label(IN_DISTRIBUTION))
