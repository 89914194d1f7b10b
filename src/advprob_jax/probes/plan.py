"""What a step computes, as plain values: quantities, probes and measurements."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from advprob_jax.classifiers.classifier import Outputs
from advprob_jax.errors import InputError

Values = Float[Array, " batch"]


class Statistic(NamedTuple):
    """Something learnt from training images: a `summary` of one `view` of one `tap`."""

    summary: str
    view: str
    tap: str

    @property
    def key(self) -> str:
        return "-".join(self)


Statistics = dict[str, dict[str, Any]]
"""The arrays of each statistic, under its key."""


class Context(NamedTuple):
    """What stays fixed while an image is probed: its clean pass, and the class statistics."""

    clean: Outputs
    statistics: Statistics

    def ranked(self, rank: str) -> Int[Array, " batch"]:
        """Return the clean image's `top`, `second` or `least` class."""
        logits = self.clean.logits
        if rank == "second":
            is_top = jnp.arange(logits.shape[1])[None] == logits.argmax(axis=1)[:, None]
            logits = jnp.where(is_top, -jnp.inf, logits)
        return logits.argmin(axis=1) if rank == "least" else logits.argmax(axis=1)


@dataclass(frozen=True)
class Quantity:
    """One number per image from one pass. It can be measured, and a probe can follow it."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        raise NotImplementedError

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def depth(self) -> str | None:
        """The one tap that it reads, or None if it reads the logits or the embedding."""
        return None

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return ()


@dataclass(frozen=True)
class Probe:
    """A step of `scale` × epsilon in every pixel, along the sign of an objective's gradient.

    With several `steps` the distance is divided among them, each along a fresh gradient.
    """

    name: str
    objective: Quantity
    scale: float = 1.0
    steps: int = 1

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"A probe takes at least one step, not {self.steps}.")


@dataclass(frozen=True)
class Measurement:
    """A column of the signature: a quantity on the clean image, or after a probe."""

    quantity: Quantity
    probe: Probe | None = None

    @property
    def name(self) -> str:
        return f"{self.quantity.name}_{self.probe.name}" if self.probe else self.quantity.name

    def scaled(self, factor: float) -> Self:
        """Return the same measurement with a step `factor` times as long."""
        probe = self.probe and replace(self.probe, scale=self.probe.scale * factor)
        return replace(self, probe=probe)


@dataclass(frozen=True)
class Plan:
    """The columns of a signature, from which everything that the step must do follows."""

    measurements: tuple[Measurement, ...]

    @property
    def names(self) -> list[str]:
        return [measurement.name for measurement in self.measurements]

    @property
    def probes(self) -> list[Probe]:
        return list(dict.fromkeys(m.probe for m in self.measurements if m.probe))

    @property
    def objectives(self) -> list[Quantity]:
        return list(dict.fromkeys(probe.objective for probe in self.probes))

    @property
    def quantities(self) -> list[Quantity]:
        return list(dict.fromkeys([m.quantity for m in self.measurements] + self.objectives))

    @property
    def statistics(self) -> list[Statistic]:
        return list(dict.fromkeys(s for quantity in self.quantities for s in quantity.statistics))

    @property
    def passes(self) -> int:
        """The forward and backward passes that one image costs."""
        return 1 + len(self.objectives) + sum(2 * probe.steps - 1 for probe in self.probes)
