"""AdvProb at many epsilons, from gradients that are computed once."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.data.opening import Images, open_images
from advprob_jax.data.source import Concatenation, Source
from advprob_jax.detectors.epsilon import parse_epsilons
from advprob_jax.detectors.extraction import fill
from advprob_jax.detectors.fitting import Groundwork, prepare
from advprob_jax.detectors.methods import make_plan
from advprob_jax.detectors.signer import Signed, Signer
from advprob_jax.errors import InputError
from advprob_jax.evaluation.comparison import scorable
from advprob_jax.evaluation.metrics import metrics
from advprob_jax.evaluation.plots import SWEEP_PLOTS, plot_sweep
from advprob_jax.evaluation.sets import IN_DISTRIBUTION, OodSets, open_ood
from advprob_jax.probes.objectives import Displacement, Kept, LogOdds
from advprob_jax.probes.plan import Measurement, Plan
from advprob_jax.runtime.hosts import is_first_host
from advprob_jax.runtime.locations import Location
from advprob_jax.runtime.shards import Shards
from advprob_jax.runtime.tables import Columns, whole_file, write_table

_METRICS = ("auroc", "fpr95_id_positive", "fpr95_ood_positive")


def sweep(
    classifier: Classifier,
    train: Images | None,
    val: Images,
    *,
    id: Images,
    ood: OodSets,
    epsilons: Sequence[float] | str,
    out: str | os.PathLike[str],
    outliers: Images | None = None,
    signatures: bool = False,
    precision: str = "float32",
    seed: int = 0,
) -> Columns:
    """Fit and evaluate `advprob` at each epsilon. The same call again resumes.

    Args:
        classifier: As for `fit`, like `train`, `val`, `outliers`, `precision` and `seed`.
        id: As for `evaluate`, like `ood`.
        epsilons: A list, or text such as `"0.0005,0.001:0.01:0.001"`. Ranges include both ends.
        out: A folder or URL for `sweep.csv`, the plots and the finished shards.
        signatures: Whether to write `signatures.parquet`, with a row per image and epsilon.

    Returns:
        The columns of `sweep.csv`, which has a row per epsilon and set.
    """
    steps, folder = parse_epsilons(epsilons), Location.of(out)
    _check_folder(folder)
    sets = {IN_DISTRIBUTION: open_images(id)}
    for name, source in open_ood(ood).items():
        if isinstance(source, str):
            raise InputError(f"Make the {source} images with `advprob attack`, and give that file.")
        sets[name] = source
    plan = make_plan("advprob", classifier.tap_names)
    groundwork = prepare(classifier, train, val, outliers, "advprob", plan, 0.05, precision, seed)
    job = Sweep(groundwork, sets, steps, folder)
    table = job.table()
    if is_first_host():
        write_table(folder / "sweep.csv", [table])
        for kind in SWEEP_PLOTS:
            with whole_file(folder / f"{kind}.png") as file:
                plot_sweep(table, kind).savefig(file, format="png", dpi=130)
        if signatures:
            write_table(folder / "signatures.parquet", job.rows())
    return table


def _check_folder(folder: Location) -> None:
    names = ["sweep.csv", "signatures.parquet", *(f"{kind}.png" for kind in SWEEP_PLOTS)]
    held = [name for name in names if (folder / name).exists()]
    if held and not (folder / "shards").exists():
        raise InputError(f"{folder.name} already holds {held[0]}. Use another folder.")


def with_diagnostics(plan: Plan) -> Plan:
    """Append each probe's confidence, kept class and displacement, which cost no further pass."""
    extra = [Measurement(q, p) for p in plan.probes for q in (LogOdds(), Kept(), Displacement())]
    return replace(plan, measurements=tuple(dict.fromkeys([*plan.measurements, *extra])))


class Sweep:
    """Making one measures every image that is not in a shard yet."""

    def __init__(
        self, groundwork: Groundwork, sets: dict[str, Source], steps: list[float], folder: Location
    ) -> None:
        self.groundwork, self.sets, self.steps = groundwork, sets, steps
        self.plan, classifier = with_diagnostics(groundwork.plan), groundwork.classifier
        self.source = Concatenation([*groundwork.all_sources, *sets.values()])
        job = {
            "classifier": classifier.fingerprint,
            "training set": groundwork.train and groundwork.train.identity(classifier.framing),
            "choice of images": self.source.identity(classifier.framing),
            "list of epsilons": steps,
            "precision": groundwork.precision,
            "columns": self.plan.names,
        }
        self.shards = Shards.begin(folder / "shards", job, len(self.source), None)
        signer = Signer(classifier, self.plan, groundwork.statistics, groundwork.precision)
        fill(self.shards, signer, self.source, steps, self._columns)

    def _columns(self, signed: Signed) -> Columns:
        wide = {f"epsilon_{n}": signed.signatures[:, n] for n in range(len(self.steps))}
        return {"index": signed.indices, "prediction": signed.predictions, **wide}

    def _signatures(self, table: Any, number: int) -> np.ndarray:
        values = table[f"epsilon_{number}"].combine_chunks().flatten()
        return values.to_numpy(zero_copy_only=False).reshape(len(table), -1)

    def table(self) -> Columns:
        rows = [row for number in range(len(self.steps)) for row in self._summarise(number)]
        columns = {name: [row.get(name, np.nan) for row in rows] for name in rows[-1]}
        return {name: v if name == "set" else np.array(v) for name, v in columns.items()}

    def parts(self, number: int) -> list[np.ndarray]:
        """Return the signatures at one epsilon: of the groundwork's sources, then of each set."""
        tables = self.shards.tables([f"epsilon_{number}"])
        measured = np.concatenate([self._signatures(table, number) for table in tables])
        return np.split(measured, self.source.starts[1:-1])

    def _summarise(self, number: int) -> Iterator[dict[str, Any]]:
        parts, width = self.parts(number), len(self.groundwork.plan.names)
        fitting = [part[:, :width] for part in parts[: -len(self.sets)]]
        head = self.groundwork.finish(self.steps[number], fitting).head
        inliers = {}
        for name, part in zip(self.sets, parts[-len(self.sets) :], strict=True):
            part = part[scorable(name, part)]
            column = dict(zip(self.plan.names, part.T.astype(np.float64), strict=True))
            scores = {"advprob": head(part[:, :width]), "preprocessing": -column["log_odds_x1"]}
            row = {"epsilon": self.steps[number], "set": name, "images": len(part)}
            for method in inliers:
                found = metrics(inliers[method], scores[method])._asdict()
                row |= {f"{metric}_{method}": found[metric] for metric in _METRICS}
            row["confidence"] = expit(column["log_odds"]).mean()
            for probe in (probe.name for probe in self.plan.probes):
                row[f"confidence_{probe}"] = expit(column[f"log_odds_{probe}"]).mean()
                row[f"flip_rate_{probe}"] = 1 - column[f"kept_{probe}"].mean()
                row[f"displacement_{probe}"] = column[f"displacement_{probe}"].mean()
            inliers = inliers or scores
            yield row

    def rows(self) -> Iterator[Columns]:
        """Yield the evaluated images' signatures, a shard and an epsilon at a time."""
        starts, names = self.source.starts[-len(self.sets) - 1 : -1], list(self.sets)
        for table in self.shards.tables():
            if not len(table := table.filter(table["index"].to_numpy() >= starts[0])):
                continue
            indices = table["index"].to_numpy()
            common = {
                "set": [names[n - 1] for n in np.searchsorted(starts, indices, side="right")],
                "image": [self.source.image_name(index) for index in indices.tolist()],
                "prediction": np.ma.masked_less(table["prediction"].to_numpy(), 0),
            }
            for number, epsilon in enumerate(self.steps):
                columns = zip(self.plan.names, self._signatures(table, number).T, strict=True)
                yield {"epsilon": np.full(len(table), epsilon), **common, **dict(columns)}
