"""The methods. Each is data: its measurements, and how its head is fitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from advprob_jax.detectors import heads
from advprob_jax.detectors.experts import experts
from advprob_jax.detectors.quantities import (
    Distance,
    DistanceRatio,
    Energy,
    Flatness,
    GramDeviation,
    Indecision,
    KnownEnergy,
    LogDistance,
    Minus,
    NeighbourDistance,
    RelativeDistance,
)
from advprob_jax.errors import InputError
from advprob_jax.probes.objectives import Cosine, Custom, Kept, LogOdds, six_probes
from advprob_jax.probes.plan import Measurement, Plan, Probe, Quantity, Statistics

Taps = Sequence[str]
ODIN_TEMPERATURE = 1000.0


@dataclass(frozen=True)
class Method:
    """A recipe for a detector.

    Attributes:
        measurements: The signature's columns, given the classifier's taps.
        fit_head: Makes a head from the signatures of in-distribution images and of outliers.
        uses_outliers: Whether the head needs outliers. Synthetic ones serve if none are given.
        adds_outliers: Whether synthetic outliers and a few BIM images join those that are given.
    """

    measurements: Callable[[Taps], list[Measurement]]
    fit_head: Callable[[np.ndarray, Sequence[heads.Contrast], Plan, Statistics], heads.Head]
    uses_outliers: bool = False
    adds_outliers: bool = False


def clean(*quantities: Quantity) -> list[Measurement]:
    return [Measurement(quantity) for quantity in quantities]


def after_x1(taps: Taps, temperature: float = 1.0) -> list[Measurement]:
    return [Measurement(LogOdds("top", temperature), six_probes(taps[-1], temperature)["x1"])]


def advprob(taps: Taps, temperature: float = 1.0) -> list[Measurement]:
    confidence, cosine = LogOdds("top", temperature), Cosine(taps[-1])
    *first_five, x6 = six_probes(taps[-1], temperature).values()
    return [
        *clean(confidence, cosine),
        *(Measurement(confidence, probe) for probe in first_five),
        Measurement(cosine, x6),
        *(Measurement(Kept(), probe) for probe in first_five[3:]),
    ]


def mahalanobis(taps: Taps) -> list[Measurement]:
    return [Measurement(Distance(tap), Probe("closer", Distance(tap), -1)) for tap in taps]


def mahalanobis_advprob(taps: Taps) -> list[Measurement]:
    passes = [None, *six_probes(taps[-1]).values()]
    distances = [Measurement(Distance(tap), probe) for probe in passes for tap in taps]
    return distances + [m for m in advprob(taps) if not isinstance(m.quantity, LogOdds)]


def one_pass(taps: Taps) -> list[Measurement]:
    """Every column rises as an image gets less familiar, as the `experts` head requires.

    Energy appears with both signs: unfamiliar images have small logits, and attacks huge ones.
    """
    last = taps[-1]
    logits = KnownEnergy(last), Minus(Energy()), Indecision(last)
    embedding = RelativeDistance(last), DistanceRatio(last), LogDistance(last, "direction")
    if len(taps) == 1:
        return clean(*logits, *embedding, LogDistance(last))
    early, late = taps[min(1, len(taps) - 2)], taps[-2]
    textures = LogDistance(early), LogDistance(early, "peaks"), LogDistance(taps[0], "roughness")
    return clean(*logits, *embedding, Flatness(last), Flatness(late), *textures)


def advprob_plus(taps: Taps) -> list[Measurement]:
    """Add the one probe that earns its cost: x4 shows how near the decision boundary lies."""
    x4 = six_probes(taps[-1])["x4"]
    return [*one_pass(taps), *(Measurement(Minus(q), x4) for q in (LogOdds(), Energy()))]


METHODS = {
    "one-pass": Method(one_pass, experts, uses_outliers=True, adds_outliers=True),
    "advprob-plus": Method(advprob_plus, experts, uses_outliers=True, adds_outliers=True),
    "advprob": Method(advprob, heads.trees, uses_outliers=True),
    "odin-advprob": Method(lambda taps: advprob(taps, ODIN_TEMPERATURE), heads.trees, True),
    "mahalanobis-advprob": Method(mahalanobis_advprob, heads.trees, uses_outliers=True),
    "mahalanobis": Method(mahalanobis, heads.logistic, uses_outliers=True),
    "input-preprocessing": Method(after_x1, heads.negated),
    "odin": Method(lambda taps: after_x1(taps, ODIN_TEMPERATURE), heads.negated),
    "msp": Method(lambda _: clean(LogOdds()), heads.negated),
    "energy": Method(lambda _: clean(Energy()), heads.as_it_is),
    "knn": Method(lambda taps: clean(NeighbourDistance(taps[-1])), heads.as_it_is),
    "rmds": Method(lambda taps: clean(RelativeDistance(taps[-1])), heads.as_it_is),
    "gram": Method(lambda taps: clean(*map(GramDeviation, taps)), heads.relative_sum),
}
DEFAULT_METHOD = "one-pass"

ProbeChoice = str | Callable[..., Any]


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    return METHODS[name]


def make_plan(
    method: str, taps: Taps, probes: Sequence[ProbeChoice] | None = None, steps: int = 1
) -> Plan:
    """Resolve a method's recipe, keeping only the chosen `probes` and giving each `steps` steps."""
    measurements = find_method(method).measurements(taps)
    if probes is not None:
        measurements = _with_probes(method, measurements, probes)
    if steps != 1 and not Plan(tuple(measurements)).probes:
        raise InputError(f"{method} has no probes, so it takes no steps.")
    return Plan(
        tuple(replace(m, probe=m.probe and replace(m.probe, steps=steps)) for m in measurements)
    )


def _with_probes(
    method: str, measurements: list[Measurement], probes: Sequence[ProbeChoice]
) -> list[Measurement]:
    offered = sorted({m.probe.name for m in measurements if m.probe})
    if len(offered) < 2:
        raise InputError(f"{method} has no choice of probes. Use a method such as advprob.")
    if unknown := [probe for probe in probes if not callable(probe) and probe not in offered]:
        raise InputError(f"Unknown probe {unknown[0]!r}. Choose from {', '.join(offered)}.")
    kept = [m for m in measurements if not m.probe or m.probe.name in probes]
    for function in (probe for probe in probes if not isinstance(probe, str)):
        objective = Custom.of(function)
        probe = Probe(f"up_{objective.label}", objective)
        kept += [
            Measurement(objective),
            Measurement(objective, probe),
            Measurement(LogOdds(), probe),
        ]
    if len({m.name for m in kept}) < len(kept):
        raise InputError("Two columns would share a name. Give each objective a name of its own.")
    return kept
