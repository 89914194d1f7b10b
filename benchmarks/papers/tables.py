"""Each table, as Markdown. A cell is ours ± half its 95% interval, then the paper's in brackets."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import betabinom

from advprob_jax.detectors import heads
from advprob_jax.detectors.calibration import Calibration
from advprob_jax.evaluation.metrics import metrics
from advprob_jax.probes.attacks import ATTACKS
from benchmarks.markdown import table
from benchmarks.papers import published
from benchmarks.papers.setups import FOUR, TITLES
from benchmarks.papers.study import TIERS, Study

Studies = dict[str, Study]
Sides = Sequence[np.ndarray]

OURS = ["one-pass", "advprob-plus"]
TRIPLE = ("auroc", "fpr95_ood_positive", "detection_accuracy")  # what AdvProb reports
COLUMNS = {  # the columns behind each of Table 6's measurements
    "0": ["log_odds"],
    **{n: [f"log_odds_x{n}"] for n in "123"},
    **{n: [f"log_odds_x{n}", f"kept_x{n}"] for n in "45"},
    "6": ["cosine_x6"],
    "7": ["cosine"],
}


def mean(pairs: Sequence[Sides], metric: str = "auroc") -> float:
    return 100 * float(np.mean([getattr(metrics(*sides), metric) for sides in pairs]))


def cell(pairs: Sequence[Sides], metric: str = "auroc", paper: float | None = None) -> str:
    """Give the mean over some sets. Their in-distribution scores are resampled together."""
    random, draws = np.random.default_rng(0), []
    for _ in range(100):
        chosen = random.integers(len(pairs[0][0]), size=len(pairs[0][0]))
        draws.append(mean([(a[chosen], random.choice(b, len(b))) for a, b in pairs], metric))
    text = f"{mean(pairs, metric):.1f} ± {1.96 * np.std(draws):.1f}"
    return text if paper is None else f"{text} [{paper:.1f}]"


def _against_paper(studies: Studies, methods: list[str], *, by_set: bool, own: bool = False) -> str:
    """The papers' methods are fitted on iSUN and ours on nothing, or with `own` all on the set."""
    rows = []
    for study in (s for s in studies.values() if s.setup.domain != "svhn"):
        sets = study.setup.five
        for method in methods + OURS:
            fitted_on = [[name] if own else ["isun"] * (method not in OURS) for name in sets]
            pairs = [study.sides(method, *each) for each in zip(sets, fitted_on, strict=True)]
            key = f"{method} own" if own and method != "msp" else method
            papers = [published.advprob(study.setup.name, key, n) for n in range(5)]
            areas = [paper and paper[0] for paper in papers]
            means = np.mean(papers, axis=0) if papers[0] else [None] * 3
            row = [cell([p], "auroc", a) for p, a in zip(pairs, areas, strict=True) if by_set]
            row += [cell(pairs, metric, paper) for metric, paper in zip(TRIPLE, means, strict=True)]
            rows.append([study.setup.title, f"`{method}`", *row])
    titles = [TITLES[name] for name in next(iter(studies.values())).setup.five if by_set]
    return table(["Classifier", "Method", *titles, "Mean AUROC", "FPR@95", "Accuracy"], rows)


def table1(studies: Studies) -> str:
    return _against_paper(studies, ["msp", "advprob"], by_set=False)


def table2(studies: Studies) -> str:
    """The paper prints this twice, as Tables 2 and 4."""
    methods = ["odin", "odin-advprob", "mahalanobis", "mahalanobis-advprob"]
    return _against_paper(studies, methods, by_set=True)


def table3(studies: Studies) -> str:
    return _against_paper(studies, ["msp", "input-preprocessing", "advprob"], by_set=True)


def table5(studies: Studies) -> str:
    return _against_paper(studies, ["mahalanobis", "mahalanobis-advprob"], by_set=True, own=True)


def ablated(names: list[str], used: str, inliers: np.ndarray, outliers: np.ndarray) -> Callable:
    """Return a head on some of the measurements. One alone is its own score."""
    used = "".join(n for n in COLUMNS if n != used[1]) if used.startswith("-") else used
    columns = [names.index(name) for number in used for name in COLUMNS[number]]
    if len(used) == 1:
        return lambda rows: -rows[:, columns[0]]
    head = heads.trees(inliers[:, columns], [heads.Contrast.of(outliers[:, columns])])
    return lambda rows: head(rows[:, columns])


def table6(studies: Studies) -> str:
    titles, rows = ["Measurements"], {}
    for study in (s for s in studies.values() if s.setup.domain == "cifar10"):
        titles += [f"{study.setup.title}: AUROC", "FPR@95", "Accuracy"]
        sets = ("fitting", "fit:isun", "id", "lsun_resize")
        inliers, outliers, *tested = (study.signatures("advprob", name) for name in sets)
        for used, papers in published.ABLATION.items():
            head = ablated(study.plan("advprob").names, used, inliers, outliers)
            pairs = [list(map(head, tested))]
            label = f"all but x{used[1]}" if "-" in used else " + ".join(f"x{n}" for n in used)
            row = rows.setdefault(used, ["all" if len(used) == len(COLUMNS) else label])
            row += [cell(pairs, "auroc", papers[study.setup.family])]
            row += [f"{mean(pairs, metric):.1f}" for metric in TRIPLE[1:]]
    return table(titles, rows.values())


def adversarial_studies(studies: Studies) -> list[Study]:
    """One per in-distribution set of the second paper: a ResNet, like its own, if there is one."""
    ranked = sorted(studies.values(), key=lambda study: study.setup.family == "resnet")
    return list({s.setup.domain: s for s in ranked if s.setup.domain != "cifar100"}.values())


def adversarial(studies: Studies) -> str:
    rows = []
    for study in adversarial_studies(studies):
        domain = study.setup.domain
        sets = ["svhn" if domain == "cifar10" else "cifar10", "tinyimagenet_resize", "lsun_resize"]
        for method in ["mahalanobis", *OURS]:
            for outliers, papers in published.ADVERSARIAL[domain].items():
                figures = iter(papers if method == "mahalanobis" else [None] * 4)
                row = [study.setup.title, f"`{method}`", TITLES.get(outliers, f"`{outliers}`")]
                for names in (ATTACKS, sets):
                    pairs = [study.sides(method, name, [outliers]) for name in names]
                    row += [cell(pairs, metric, next(figures)) for metric in ("tnr90", "auroc")]
                rows.append(row)
    titles = ["Attacks: TNR@90", "AUROC", "OOD sets: TNR@90", "AUROC"]
    return table(["Classifier", "Method", "Outliers", *titles], rows)


def methods(studies: Studies) -> str:
    """Every method that is given no outliers. The probing ones run on the held-out classifiers."""
    rows = []
    for study in studies.values():
        setup = study.setup
        is_held_out = setup.family == "resnet" or setup.domain == "svhn"
        four = [name for name in FOUR if name != setup.domain]
        for method in (TIERS["probed"] if is_held_out else []) + TIERS["cheap"]:
            groups = [four, *([name] for name in setup.others), four + setup.others]
            cells = [cell([study.sides(method, name) for name in names]) for names in groups]
            rows.append([setup.title, f"`{method}`", *cells])
    others = [TITLES[name] for name in next(iter(studies.values())).setup.others[:-1]]
    return table(["Classifier", "Method", "Four", *others, "Near", "Mean"], rows)


def default(studies: Studies) -> str:
    """Our two methods on OOD sets and on attacks together."""
    rows, attacks = [], ["fgsm", "bim", "deepfool"]
    for study in studies.values():
        sets = [name for name in FOUR if name != study.setup.domain] + study.setup.others
        for method in OURS:
            groups = [sets, *([name] for name in attacks), sets + attacks]
            cells = [cell([study.sides(method, name) for name in names]) for names in groups]
            rows.append([study.setup.title, f"`{method}`", *cells])
    return table(["Classifier", "Method", "OOD sets", "FGSM", "BIM", "DeepFool", "Mean"], rows)


def false_alarms(studies: Studies) -> str:
    """The share of unseen in-distribution images that are flagged at 5%, clean and with noise."""
    rows = []
    for study in studies.values():
        for method in OURS:
            score = study.scorer(method)
            calibration = Calibration(np.sort(score("calibration")), 0.05)
            held, tested = len(calibration.scores), len(score("id"))
            rank = int(0.05 * (held + 1))
            ends = np.array(betabinom(tested, rank, held + 1 - rank).interval(0.999)) / tested
            shares = [
                (score(n) > calibration.threshold).mean() for n in ("id", "noise:2", "noise:5")
            ]
            cells = ["{:.1%} to {:.1%}".format(*ends), *(f"{share:.1%}" for share in shares)]
            rows.append([study.setup.title, f"`{method}`", *cells])
    titles = ["99.9% interval", "Clean", "Noise of 2/255", "Noise of 5/255"]
    return table(["Classifier", "Method", *titles], rows)


TABLES: dict[str, Callable[[Studies], str]] = {
    each.__name__: each
    for each in (
        methods,
        default,
        false_alarms,
        table1,
        table2,
        table3,
        table5,
        table6,
        adversarial,
    )
}
