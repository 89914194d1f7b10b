"""One classifier's signatures and scores. Whatever takes a network to compute is cached."""

import functools
import logging
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import advprob_jax as ap
from advprob_jax.classifiers.classifier import digest
from advprob_jax.classifiers.labels import class_indices
from advprob_jax.data.arrays import ArraySource
from advprob_jax.data.source import Source
from advprob_jax.data.synthetic import KINDS
from advprob_jax.detectors import outliers
from advprob_jax.detectors.epsilon import choose_epsilon
from advprob_jax.detectors.heads import Contrast
from advprob_jax.detectors.methods import METHODS, make_plan
from advprob_jax.detectors.signer import Signer
from advprob_jax.detectors.splits import split
from advprob_jax.detectors.statistics import learn_statistics
from advprob_jax.probes.attacks import ATTACKS
from advprob_jax.probes.plan import Plan
from advprob_jax.runtime.locations import Location
from advprob_jax.runtime.tables import whole_file
from benchmarks.papers.setups import Setup

logger = logging.getLogger("advprob_jax.benchmarks")

# Methods of one tier are measured by one step. The cheap tier sees every image.
TIERS = {
    "cheap": ["msp", "energy", "knn", "rmds", "gram", "one-pass", "advprob-plus"],
    "probed": ["input-preprocessing", "odin", "advprob", "odin-advprob", "mahalanobis-advprob"],
    "mahalanobis": ["mahalanobis"],
}
SYNTHETIC = [f"synthetic:{kind}" for kind in KINDS]


class Sizes(NamedTuple):
    """How many images of an OOD set the costly tiers see, and how many are attacked."""

    probed: int
    attacked: int


class Study:
    """Sets are named `id`, `fitting`, `calibration`, `synthetic:KIND`, `guard`, `noise:LEVELS`,
    or after an OOD set or an attack. `fit:` before one of those last two names the images that
    may be fitted on, and `like:` their in-distribution lookalikes.
    """

    def __init__(self, setup: Setup, sizes: Sizes, cache: Path) -> None:
        self.setup, self.sizes = setup, sizes
        self.classifier = ap.load_classifier(setup.checkpoint, preprocess=setup.preprocess)
        extent = "samples" if setup.samples else "full"
        key = f"{setup.name}-{self.classifier.fingerprint[:8]}-{extent}"
        self.folder = cache / f"{key}-{sizes.probed}-{sizes.attacked}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self._signers: dict[str, Signer] = {}
        self._scorers: dict[Any, Callable[[str], np.ndarray]] = {}

    def cached(self, name: str, compute: Callable[[], Any]) -> Any:
        path = self.folder / f"{name.replace(':', '-')}.pickle"
        if not path.exists():
            logger.info("%s: %s", self.setup.name, name)
            value = compute()
            with whole_file(Location.of(path)) as file:
                pickle.dump(value, file)
        return pickle.loads(path.read_bytes())

    def sides(self, method: str, name: str, fitted_on: Sequence[str] = ()) -> list[np.ndarray]:
        """Return the in-distribution scores, and those of one set."""
        return [self.scorer(method, fitted_on)(each) for each in ("id", name)]

    def scorer(self, method: str, fitted_on: Sequence[str] = ()) -> Callable[[str], np.ndarray]:
        """Fit a head as `fit` does, given these outliers, and return what scores a set by it."""
        key, recipe = (method, *fitted_on), METHODS[method]
        if key not in self._scorers:
            names = [f"fit:{name}" for name in fitted_on] if recipe.uses_outliers else []
            if recipe.adds_outliers or (recipe.uses_outliers and not names):
                names += SYNTHETIC + ["guard"] * (recipe.adds_outliers and "bim" not in fitted_on)
            inliers = self.signatures(method, "fitting")
            contrasts = [self._contrast(method, name) for name in names]
            kept = [contrasts[index] for index in outliers.worth_fitting(inliers, contrasts)]
            head = recipe.fit_head(inliers, kept, self.plan(method), self.statistics)
            self._scorers[key] = lambda name: head(self.signatures(method, name))
        return self._scorers[key]

    def signatures(self, method: str, name: str) -> np.ndarray:
        tier = next(tier for tier, methods in TIERS.items() if method in methods)
        plan = self.plan(*TIERS[tier])

        def measure() -> np.ndarray:
            if tier not in self._signers:
                self._signers[tier] = Signer(self.classifier, plan, self.statistics, "float32")
            source = self.source(name)
            source = source if tier == "cheap" else first(source, self._limit(name))
            return self._signers[tier].sign(source, [self.epsilon(method)], name).signatures[:, 0]

        columns = [plan.measurements.index(each) for each in self.plan(method).measurements]
        return self.cached(f"{tier}-{digest(plan.names, ())[:8]}-{name}", measure)[:, columns]

    def plan(self, *methods: str) -> Plan:
        plans = [make_plan(method, self.classifier.tap_names) for method in methods]
        return Plan(tuple(dict.fromkeys(m for plan in plans for m in plan.measurements)))

    def epsilon(self, method: str) -> float:
        method = method if method == "mahalanobis" else "advprob"

        def choose() -> float:
            images = first(self.source("fitting"), self.sizes.probed)
            arguments = self.plan(method), self.statistics, "float32", images
            return choose_epsilon(self.classifier, *arguments)

        return self.cached(f"epsilon-{method}", choose)

    @functools.cached_property
    def statistics(self) -> Any:
        train, plan = self.setup.train(), self.plan(*METHODS)
        name = f"statistics-{digest(plan.statistics, ())[:8]}"
        return self.cached(
            name, lambda: learn_statistics(self.classifier, plan, train, train.labels)
        )

    def source(self, name: str) -> Source:
        role, _, rest = name.rpartition(":")
        if name in ("fitting", "calibration"):
            return self.setup.halves(self.setup.domain)[0].select(getattr(self._splits, name))
        if name == "id":
            return self.setup.halves(self.setup.domain)[1]
        if role == "synthetic":
            return self._made(outliers.Request([], [rest], []))[0].images
        if role == "noise":
            clean = self.source("id").read(np.arange(500), self.classifier.framing).images
            noisy = np.random.default_rng(0).normal(clean, int(rest))
            return ArraySource(noisy.clip(0, 255).round().astype(np.uint8))
        if rest == "guard" or rest in ATTACKS:
            return ArraySource(self._attacked(rest, is_reported=not role)[role == "like"])
        fitted, reported = self.setup.halves(rest)
        # Neighbouring SVHN rows show one house number, so a sample must not be a run of them.
        chosen = fitted if role == "fit" else reported
        return chosen.select(np.random.default_rng(0).permutation(len(chosen)))

    def _limit(self, name: str) -> int:
        if name in ("id", "fitting", "fit:isun"):
            return 2 * self.sizes.probed
        return self.sizes.probed // (3 if name.startswith(("fit:", "synthetic:")) else 1)

    def _contrast(self, method: str, name: str) -> Contrast:
        rows, kind = self.signatures(method, name), name.removeprefix("fit:")
        if kind != "guard" and kind not in ATTACKS:
            return Contrast(rows, rows[:0], name=kind)
        rarity = self._attacked(kind, is_reported=False)[2]
        return Contrast(rows, self.signatures(method, f"like:{kind}"), rarity)

    def _attacked(self, name: str, *, is_reported: bool) -> tuple[np.ndarray, np.ndarray, float]:
        def make() -> tuple[np.ndarray, np.ndarray, float]:
            if name == "guard":
                (made,) = self._made(outliers.Request([], [], [], has_guard=True))
            else:
                source = self.source("id" if is_reported else "fitting")
                source = source.select(range(0, len(source), 5))
                source = first(source, self.sizes.attacked)
                made = outliers.attack_outliers(self.classifier, source, source.labels, name, 0)
            return made.images.rows, made.lookalikes.rows, made.rarity

        return self.cached(f"images-{name}{'-reported' * (is_reported and name != 'guard')}", make)

    def _made(self, request: outliers.Request) -> list[outliers.Outliers]:
        fitting = self.source("fitting")
        return outliers.make_outliers(request, self.classifier, fitting, fitting.labels, seed=0)

    @functools.cached_property
    def _splits(self) -> Any:
        def check_and_split() -> Any:
            val = self.setup.halves(self.setup.domain)[0]
            class_indices(self.classifier, val)  # refuses a wrong preset
            return split(self.setup.train(), val, self.classifier.framing, 0.05, 0, borrow=False)

        return self.cached("splits", check_and_split)


def first(source: Source, count: int) -> Source:
    return source.select(range(len(source))[:count])
