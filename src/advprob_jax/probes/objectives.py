"""The quantities that AdvProb follows and measures, and its six probes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from advprob_jax.classifiers.classifier import Outputs
from advprob_jax.errors import InputError
from advprob_jax.probes.plan import Context, Probe, Quantity, Statistic, Values


def log_odds(logits: Float[Array, "batch classes"], targets: Int[Array, " batch"]) -> Values:
    """Return `log(p / (1 - p))` for the softmax probability `p` of each target class.

    It rises with `p`, so it ranks images alike and its gradient has the same sign. But where a
    confident network's `p` is exactly 1 in float32, and the gradient of `p` is rounding noise,
    the log-odds still differ and their gradient is still of order one.

    Examples:
        >>> log_odds(jnp.array([[1000.0, 0.0, -1000.0]]), jnp.array([0])).tolist()
        [1000.0]
    """
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=bool)
    rivals = jax.nn.logsumexp(jnp.where(is_target, -jnp.inf, logits), axis=-1)
    return jnp.where(is_target, logits, 0).sum(axis=-1) - rivals


def unit(vectors: Array) -> Array:
    """Scale to length one. A zero vector stays zero, with a finite gradient."""
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + 1e-20)


@dataclass(frozen=True)
class LogOdds(Quantity):
    """The confidence in the clean image's `top`, `second` or `least` class."""

    rank: str = "top"
    temperature: float = 1.0

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        targets = context.ranked(self.rank)
        if self.temperature == 1:
            return log_odds(outputs.logits, targets)
        # At a high temperature all log-odds lie near -log(classes - 1), where float32 would tie
        # them. So they are measured from that value, and in the units of the logits.
        is_target = jax.nn.one_hot(targets, outputs.logits.shape[1], dtype=bool)
        rivals = jnp.where(is_target, -jnp.inf, outputs.logits)
        best = jax.lax.stop_gradient(rivals.max(axis=1, keepdims=True))
        gaps = jnp.where(is_target, 0, jnp.expm1((rivals - best) / self.temperature))
        spread = self.temperature * jnp.log1p(gaps.sum(axis=1) / (gaps.shape[1] - 1))
        return jnp.where(is_target, outputs.logits - best, 0).sum(axis=1) - spread

    @property
    def name(self) -> str:
        return "log_odds" if self.rank == "top" else f"log_odds_{self.rank}"


@dataclass(frozen=True)
class Cosine(Quantity):
    """The cosine between the embedding, which is the mean of `tap`, and the top class's mean."""

    tap: str

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        means = unit(jnp.asarray(context.statistics[self.statistics[0].key]["means"]))
        is_fitted = means.any(axis=1)
        similarity = jnp.where(is_fitted[None], context.clean.embedding @ means.T, -jnp.inf)
        top = context.ranked("top")
        targets = jnp.where(is_fitted[top], top, similarity.argmax(axis=1))
        return (unit(outputs.embedding) * means[targets]).sum(axis=1)

    @property
    def name(self) -> str:
        return "cosine"

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return (Statistic("class_means", "mean", self.tap),)


@dataclass(frozen=True)
class Kept(Quantity):
    """1 if the clean image's top class is still on top, and otherwise 0."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return (outputs.logits.argmax(axis=1) == context.ranked("top")).astype(jnp.float32)

    @property
    def name(self) -> str:
        return "kept"


@dataclass(frozen=True)
class Displacement(Quantity):
    """How far the embedding lies from the clean image's."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return jnp.linalg.norm(outputs.embedding - context.clean.embedding, axis=1)

    @property
    def name(self) -> str:
        return "displacement"


@dataclass(frozen=True)
class Custom(Quantity):
    """A user's own `function(logits, embedding, prediction)`, with one value per image."""

    label: str
    function: Callable[[Array, Array, Array], Array]

    @classmethod
    def of(cls, function: Callable[[Array, Array, Array], Array]) -> Self:
        return cls(getattr(function, "__name__", type(function).__name__), function)

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        values = self.function(outputs.logits, outputs.embedding, context.ranked("top"))
        if jnp.shape(values) != outputs.logits.shape[:1]:
            raise InputError(
                f"The objective {self.label} returned shape {jnp.shape(values)} for "
                f"{len(outputs.logits)} images. Return one value per image."
            )
        return values

    @property
    def name(self) -> str:
        return self.label


def six_probes(last_tap: str, temperature: float = 1.0) -> dict[str, Probe]:
    top, second, least = (LogOdds(rank, temperature) for rank in ("top", "second", "least"))
    steps = [(top, 1), (second, -1), (least, -1), (second, 1), (least, 1), (Cosine(last_tap), 1)]
    return {f"x{n}": Probe(f"x{n}", *step) for n, step in enumerate(steps, 1)}
