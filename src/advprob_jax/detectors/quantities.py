"""Quantities that say how far an image lies from the training images."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from advprob_jax.classifiers.classifier import Outputs
from advprob_jax.detectors.views import VIEWS
from advprob_jax.probes.plan import Context, Quantity, Statistic, Values

_TINY = 1e-20


@dataclass(frozen=True)
class Energy(Quantity):
    """Minus the log of the sum of the exponentiated logits."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return -jax.nn.logsumexp(outputs.logits, axis=1)

    @property
    def name(self) -> str:
        return "energy"


@dataclass(frozen=True)
class Minus(Quantity):
    """The negative of a quantity of the logits."""

    quantity: Quantity

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return -self.quantity(outputs, context)

    @property
    def name(self) -> str:
        return f"minus_{self.quantity.name}"


@dataclass(frozen=True)
class _OfKnownClasses(Quantity):
    """A quantity of the logits that discounts classes which the training images rule out."""

    tap: str

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return (Statistic("class_priors", "mean", self.tap),)

    def _logits(self, outputs: Outputs, context: Context) -> Array:
        return outputs.logits + context.statistics[self.statistics[0].key]["offsets"][None]


@dataclass(frozen=True)
class KnownEnergy(_OfKnownClasses):
    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return -jax.nn.logsumexp(self._logits(outputs, context), axis=1)

    @property
    def name(self) -> str:
        return "known_energy"


@dataclass(frozen=True)
class Indecision(_OfKnownClasses):
    """Minus the top logit's lead over the mean logit, per unit of the embedding's radius.

    After Liu and Qin: at the same distance from the centre of the training embeddings, an
    unfamiliar image lies nearer the decision boundaries.
    """

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        means = jnp.asarray(context.statistics[self.statistics[1].key]["means"])
        centre = means.sum(axis=0, keepdims=True) / jnp.maximum(means.any(axis=1).sum(), 1)
        radius = jnp.linalg.norm(outputs.embedding - centre, axis=1)
        lead = self._logits(outputs, context).max(axis=1) - outputs.logits.mean(axis=1)
        return -lead / (radius + _TINY)

    @property
    def name(self) -> str:
        return "indecision"

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return *super().statistics, Statistic("class_means", "mean", self.tap)


@dataclass(frozen=True)
class _AtTap(Quantity):
    """A comparison of one tap with the training images' statistics for it."""

    tap: str

    @property
    def depth(self) -> str:
        return self.tap

    def _read(self, outputs: Outputs, context: Context, index: int = 0) -> tuple[Array, dict]:
        statistic = self.statistics[index]
        arrays = jax.tree.map(jnp.asarray, context.statistics[statistic.key])
        return VIEWS[statistic.view](outputs.taps[self.tap]), arrays


@dataclass(frozen=True)
class Distance(_AtTap):
    """The squared Mahalanobis distance to the nearest class, in one view of the tap."""

    view: str = "mean"

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return _mahalanobis(*self._read(outputs, context))

    @property
    def name(self) -> str:
        return f"distance_{self.tap}" if self.view == "mean" else f"{self.view}_distance_{self.tap}"

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return (Statistic("gaussians", self.view, self.tap),)


@dataclass(frozen=True)
class LogDistance(Distance):
    """The logarithm of that distance, whose tail suits a linear head."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return jnp.log(super().__call__(outputs, context) + _TINY)

    @property
    def name(self) -> str:
        return f"log_{super().name}"


@dataclass(frozen=True)
class Flatness(LogDistance):
    """That logarithm, less the one of the maps' spatial variance: unusual, yet featureless."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        variance = outputs.taps[self.tap].var(axis=(1, 2)).mean(axis=1)
        return super().__call__(outputs, context) - jnp.log(variance + _TINY)

    @property
    def name(self) -> str:
        return f"flatness_{self.tap}"


@dataclass(frozen=True)
class RelativeDistance(_AtTap):
    """Ren et al.'s distance to the nearest class, less the distance to all classes together."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return jnp.subtract(*self._distances(outputs, context))

    def _distances(self, outputs: Outputs, context: Context) -> list[Values]:
        return [_mahalanobis(*self._read(outputs, context, index)) for index in (0, 1)]

    @property
    def name(self) -> str:
        return "relative_distance"

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return Statistic("gaussians", "mean", self.tap), Statistic("background", "mean", self.tap)


@dataclass(frozen=True)
class DistanceRatio(RelativeDistance):
    """The logarithm of the ratio of those two distances."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        return jnp.subtract(*(jnp.log(each + _TINY) for each in self._distances(outputs, context)))

    @property
    def name(self) -> str:
        return "log_distance_ratio"


@dataclass(frozen=True)
class NeighbourDistance(_AtTap):
    """Sun et al.'s distance to the k-th nearest training embedding, all scaled to length one."""

    k: int = 10

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        vectors, bank = self._read(outputs, context)
        # A small bank holds few images of each class, so fewer neighbours are counted.
        k = min(self.k, 1 + len(bank["vectors"]) // 100)
        _, nearest = jax.lax.top_k(jnp.inner(vectors, bank["vectors"]), k)
        return jnp.linalg.norm(vectors - bank["vectors"][nearest[:, -1]], axis=1)

    @property
    def name(self) -> str:
        return "neighbour_distance"

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return (Statistic("bank", "direction", self.tap),)


@dataclass(frozen=True)
class GramDeviation(_AtTap):
    """Sastry and Oore's summed relative excess over the range seen for the predicted class."""

    def __call__(self, outputs: Outputs, context: Context) -> Values:
        vectors, bounds = self._read(outputs, context)
        lows, highs = (bounds[end][context.ranked("top")] for end in ("lows", "highs"))
        below = jax.nn.relu(lows - vectors) / (jnp.abs(lows) + 1e-6)
        above = jax.nn.relu(vectors - highs) / (jnp.abs(highs) + 1e-6)
        return (below + above).sum(axis=1)

    @property
    def name(self) -> str:
        return f"gram_{self.tap}"

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return (Statistic("bounds", "gram", self.tap),)


def _mahalanobis(vectors: Array, gaussians: dict[str, Array]) -> Values:
    whitened = (vectors - gaussians["centre"][None]) @ gaussians["whitening"]
    means = gaussians["means"]
    # Expanding the square finds the nearest class cheaply, but cancels too much to be its distance.
    nearest = (jnp.square(means).sum(axis=1)[None] - 2 * jnp.inner(whitened, means)).argmin(axis=1)
    return jnp.square(whitened - means[nearest]).sum(axis=1)
