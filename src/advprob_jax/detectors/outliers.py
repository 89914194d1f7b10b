"""The outliers that a head is fitted on: the user's own, synthetic ones and attacked images."""

import logging
from typing import NamedTuple

import numpy as np

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.data.arrays import ArraySource
from advprob_jax.data.opening import Images, is_collection, open_images
from advprob_jax.data.source import Source, as_floats
from advprob_jax.data.synthetic import KINDS, Synthetic
from advprob_jax.detectors.heads import Contrast, logistic
from advprob_jax.detectors.methods import find_method
from advprob_jax.errors import InputError
from advprob_jax.probes.attacks import ATTACKS, Attacked, attack_batches

logger = logging.getLogger(__name__)

_FEWEST_SYNTHETIC, _MOST_SYNTHETIC = 100, 500  # of each kind
_MOST_ATTACKED, _MOST_ATTACKED_BYTES = 1000, 2**28
_LEAST_SEPARATION = 0.6
# BIM's images look more normal than normal ones to a head that has seen none. A few, counted as
# rare, close that gap and take little of the false-alarm rate from real OOD images.
_GUARD_IMAGES, _GUARD_RARITY = 200, 2.5


class Request(NamedTuple):
    real: list[Source]
    kinds: list[str]
    attacks: list[str]
    has_guard: bool = False


class Outliers(NamedTuple):
    """One kind of outlier, and any images that look like them but are in-distribution."""

    images: Source
    lookalikes: Source
    rarity: float = 0


def parse_outliers(outliers: Images | None, method: str) -> Request:
    """Sort out what `outliers=` names, and add synthetic ones where the method calls for them."""
    recipe = find_method(method)
    items = [] if outliers is None else [outliers]
    if isinstance(outliers, list) and all(_is_made(o) or is_collection(o) for o in outliers):
        items = outliers
    elif isinstance(outliers, list):  # single pictures make one set together
        items = [*filter(_is_made, outliers), [o for o in outliers if not _is_made(o)]]
    if items and not recipe.uses_outliers:
        logger.warning("%s uses no outliers, so those given are ignored.", method)
    if not recipe.uses_outliers:
        return Request([], [], [])
    made = list(dict.fromkeys(filter(_is_made, items)))
    kinds = [kind for name in made if name not in ATTACKS for kind in _kinds(name)]
    if not items:
        logger.info("No outliers were given, so %s is fitted on synthetic ones.", method)
    is_adding = recipe.adds_outliers and not kinds
    kinds = list(KINDS) if is_adding or not items else list(dict.fromkeys(kinds))
    real = [open_images(item).successful() for item in items if not _is_made(item)]
    attacks = [name for name in made if name in ATTACKS]
    return Request(real, kinds, attacks, has_guard=is_adding and "bim" not in attacks)


def _is_made(item: object) -> bool:
    return isinstance(item, str) and (item in ATTACKS or item.partition(":")[0] == "synthetic")


def _kinds(name: str) -> list[str]:
    kinds = name.replace(" ", "").partition(":")[2].split(",") if ":" in name else list(KINDS)
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise InputError(f"Unknown kind of outlier {unknown[0]!r}. Choose from {', '.join(KINDS)}.")
    return kinds


def make_outliers(
    request: Request, classifier: Classifier, fitting: Source, labels: np.ndarray | None, seed: int
) -> list[Outliers]:
    count = min(max(len(fitting), _FEWEST_SYNTHETIC), _MOST_SYNTHETIC)
    plain = [*request.real, *(Synthetic(fitting, kind, count, seed) for kind in request.kinds)]
    made = [Outliers(source, fitting.select(range(0))) for source in plain]
    for name in request.attacks:
        made.append(attack_outliers(classifier, fitting, labels, name, seed))
        if not len(made[-1].images):
            raise InputError(
                f"{name} fooled the classifier on none of the validation images that it gets "
                "right. Use another attack, or synthetic outliers."
            )
    if request.has_guard:
        few = fitting.select(range(len(fitting))[:_GUARD_IMAGES])
        guard = attack_outliers(classifier, few, labels, "bim", seed)
        made += [guard._replace(rarity=_GUARD_RARITY)] if len(guard.images) else []
    return made


def attack_outliers(
    classifier: Classifier, source: Source, labels: np.ndarray | None, name: str, seed: int
) -> Outliers:
    """Keep the images that an attack fools, but that are right clean and under like noise."""
    fitting_in_memory = _MOST_ATTACKED_BYTES // (4 * int(np.prod(classifier.framing.shape)))
    source = source.select(range(len(source))[: min(_MOST_ATTACKED, fitting_in_memory)])
    clean = np.concatenate([as_floats(b.images) for b in source.batches(classifier.framing)])
    known = None if labels is None else labels[: len(source)]
    attacked = Attacked.join(attack_batches(classifier, ArraySource(clean), known, name))
    sizes = np.sqrt(np.square(attacked.images - clean).mean(axis=(1, 2, 3), keepdims=True))
    noise = np.random.default_rng(seed).standard_normal(clean.shape, np.float32)
    noisy = (clean + sizes * noise).clip(0, 1)
    is_kept = attacked.success.copy()
    for images in (clean, noisy):
        is_kept &= classifier.predict(images) == attacked.labels
    logger.info("%s gave %d outliers from %d images.", name, is_kept.sum(), len(source))
    return Outliers(
        ArraySource(attacked.images[is_kept], name),
        ArraySource(noisy[is_kept], f"noise like {name}"),
    )


def worth_fitting(inliers: np.ndarray, contrasts: list[Contrast]) -> list[int]:
    """Return which outliers to keep: not those made by a change that is normal for these images."""
    separations = [
        _separation(inliers, each.outliers) if each.name.startswith("synthetic:") else 1.0
        for each in contrasts
    ]
    least = min(_LEAST_SEPARATION, max(separations, default=0))
    pairs = zip(contrasts, separations, strict=True)
    if dropped := [each.name for each, separation in pairs if separation < least]:
        logger.info("Left out %s: too like the validation images.", ", ".join(dropped))
    return [index for index, separation in enumerate(separations) if separation >= least]


def _separation(inliers: np.ndarray, outliers: np.ndarray) -> float:
    """Return the AUROC of a linear head, over two folds."""
    from sklearn.metrics import roc_auc_score

    areas = []
    for seen, unseen in ((0, 1), (1, 0)):
        head = logistic(inliers[seen::2], [Contrast.of(outliers[seen::2])])
        sides = head(inliers[unseen::2]), head(outliers[unseen::2])
        areas.append(roc_auc_score(np.repeat([0, 1], list(map(len, sides))), np.concatenate(sides)))
    return float(np.mean(areas))
