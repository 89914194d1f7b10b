"""The papers' figures. AdvProb's are drawn for the first classifier, as the paper draws for one."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from advprob_jax.detectors.fitting import prepare
from advprob_jax.evaluation.plots import BLUE, GREY, ORANGE, PROBE_TITLES, panels, plot_sweep
from advprob_jax.evaluation.sets import IN_DISTRIBUTION
from advprob_jax.evaluation.sweeps import Sweep
from advprob_jax.probes.attacks import ATTACKS
from advprob_jax.probes.step import Step
from advprob_jax.runtime.locations import Location
from benchmarks.papers.setups import TITLES
from benchmarks.papers.study import Study, first
from benchmarks.papers.tables import Studies, ablated, adversarial_studies, mean

EPSILONS = [0.0, 0.0005, 0.001, 0.0015, 0.0025, 0.005, 0.01, 0.02]
_POINTS = 150


@functools.cache
def _sweep(study: Study) -> Sweep:
    count, plan = study.sizes.probed, study.plan("advprob")
    val, outliers = (
        first(study.source("fitting"), 2 * count),
        first(study.source("fit:isun"), count),
    )
    arguments = study.setup.train(), val, outliers, "advprob", plan, 0.05, "float32", 0
    sets = {IN_DISTRIBUTION: first(study.source("id"), count)}
    sets |= {TITLES[name]: first(study.source(name), count // 2) for name in study.setup.five}
    folder = Location.of(study.folder / "sweep")
    return Sweep(prepare(study.classifier, *arguments), sets, EPSILONS, folder)


def _first(studies: Studies) -> Study:
    return next(iter(studies.values()))


def _against_epsilon(kind: str, studies: Studies) -> Figure:
    study = _first(studies)
    return plot_sweep(study.cached("sweep", lambda: _sweep(study).table()), kind)


def _subsets(subsets: dict[str, str], studies: Studies) -> Figure:
    """AUROC and FPR@95 against epsilon on each set, with a head on each subset of measurements."""
    study = _first(studies)
    by_epsilon = study.cached(
        "sweep-parts", lambda: list(map(_sweep(study).parts, range(len(EPSILONS))))
    )
    names = study.plan("advprob").names
    with panels(2, 5, sharex=True, sharey="row") as (figure, every):
        for label, used in subsets.items():
            found = []
            for inliers, _, outliers, _, clean, *sets in by_epsilon:
                head = ablated(names, used, inliers, outliers)
                pairs = [(head(clean), head(rows)) for rows in sets]
                found.append([mean([p], m) for m in ("auroc", "fpr95_ood_positive") for p in pairs])
            for axes, curve in zip(every, np.transpose(found), strict=True):
                axes.plot(EPSILONS, curve, marker=".", lw=1.2, label=label)
        for top, bottom, name in zip(every[:5], every[5:], study.setup.five, strict=True):
            top.set_title(TITLES[name])
            bottom.set_xlabel("Epsilon")
        every[0].set_ylabel("AUROC")
        every[5].set_ylabel("FPR@95 (OOD positive)")
    return figure


def _embeddings(study: Study, name: str, *, is_probed: bool) -> np.ndarray:
    """Return images × passes × values: the clean pass, then each probe's if asked."""
    classifier, plan = study.classifier, study.plan("advprob" if is_probed else "msp")

    def embed(pixels: jnp.ndarray, epsilon: jnp.ndarray) -> jnp.ndarray:
        step = Step(classifier, plan, study.statistics)
        start = step.linearise(pixels)
        moved = [classifier(step.perturb(start, p, epsilon)).embedding for p in plan.probes]
        return jnp.stack([start.context.clean.embedding, *moved], axis=1)

    def compute() -> np.ndarray:
        program = classifier.program(embed, 1 + len(plan.probes), key=("embeddings", is_probed))
        images, epsilon = first(study.source(name), _POINTS), np.float32(study.epsilon("advprob"))
        return np.concatenate([done.results for done in classifier.run(program, images, epsilon)])

    return study.cached(f"embeddings-{name}{'-probed' * is_probed}", compute)


def shifts(studies: Studies) -> Figure:
    """Where each probe moves the embeddings, in a UMAP of the clean ones, and how far."""
    import umap
    from sklearn.linear_model import Ridge

    both = [_embeddings(_first(studies), name, is_probed=True) for name in ("id", "lsun_resize")]
    rows = np.concatenate(both)
    projection = umap.UMAP(random_state=0, n_jobs=1, n_neighbors=60, min_dist=0.5)
    # UMAP would put each probed image on top of its clean one. So a shift is drawn by the linear
    # map that best matches UMAP's places for the clean ones.
    clean = projection.fit_transform(rows[:, 0])
    linear = Ridge(alpha=len(rows) * rows[:, 0].var(axis=0).mean()).fit(rows[:, 0], clean).coef_
    points = (clean[:, None] + (rows - rows[:, :1]) @ linear.T).reshape(2, -1, 7, 2)
    sides = list(zip(both, points, (BLUE, ORANGE), ("in-distribution", "LSUN (r)"), strict=True))
    with panels(2, 4) as (figure, every):
        for side, (embeddings, places, colour, label) in enumerate(sides):
            for probe, title in enumerate(PROBE_TITLES.values(), 1):
                axes, moves = every[probe - 1], places[:, probe] - places[:, 0]
                axes.scatter(*places[:, 0].T, s=5, color=colour, label=label)
                arrows = {"angles": "xy", "scale_units": "xy", "scale": 1, "alpha": 0.4}
                axes.quiver(*places[:, 0].T, *moves.T, color=colour, width=0.003, **arrows)
                axes.set(title=title, xticks=[], yticks=[])
            distances = np.linalg.norm(embeddings[:, 1:] - embeddings[:, :1], axis=2).mean(axis=0)
            every[6].bar(np.arange(6) + 0.4 * side - 0.2, distances, 0.4, color=colour)
        every[6].set(title="Mean displacement", xticks=range(6), xticklabels=list(PROBE_TITLES))
        every[7].set_axis_off()
    return figure


def tsne(studies: Studies) -> Figure:
    """The second paper's Figure 2: embeddings of clean, attacked and OOD images."""
    from sklearn.manifold import TSNE

    chosen, names = adversarial_studies(studies), ["id", "tinyimagenet_resize", *ATTACKS]
    with panels(1, len(chosen)) as (figure, every):
        for axes, study in zip(every, chosen, strict=True):
            parts = [_embeddings(study, name, is_probed=False)[:, 0] for name in names]
            points = TSNE(random_state=0).fit_transform(np.concatenate(parts))
            groups = np.split(points, np.cumsum([len(part) for part in parts[:-1]]))
            for name, group in zip(names, groups, strict=True):
                colour = {"id": BLUE, "tinyimagenet_resize": GREY}.get(name)
                label = IN_DISTRIBUTION if name == "id" else TITLES.get(name, name)
                axes.scatter(*group.T, s=5, color=colour, label=label)
            axes.set(title=study.setup.title, xticks=[], yticks=[])
    return figure


_ADDED = {"clean only": "07"} | {f"+ x{n}": "07" + "123456"[:n] for n in range(1, 7)}
_DROPPED = {"all": "01234567"} | {f"without x{n}": f"-{n}" for n in range(1, 7)}
FIGURES: dict[str, Callable[[Studies], Figure]] = {
    "shifts": shifts,
    "confidence": functools.partial(_against_epsilon, "confidence"),
    "flip_rate": functools.partial(_against_epsilon, "flip_rate"),
    "robustness": functools.partial(_against_epsilon, "detection"),
    "added_probes": functools.partial(_subsets, _ADDED),
    "dropped_probes": functools.partial(_subsets, _DROPPED),
    "tsne": tsne,
}
