"""The four attacks of the second paper, batched and compiled. Sizes are in [0, 1] pixel units."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from advprob_jax.classifiers.classifier import Classifier
from advprob_jax.classifiers.labels import class_indices
from advprob_jax.classifiers.layers import Maps
from advprob_jax.data.opening import Images, open_images
from advprob_jax.data.source import Source
from advprob_jax.errors import InputError
from advprob_jax.probes.objectives import log_odds
from advprob_jax.probes.step import pull_back_each

Labels = Int[Array, " batch"]

# An image counts as misclassified only by this much, so that no rounding can undo a success.
_MARGIN = 1e-3


def lead(logits: Array, labels: Labels) -> Array:
    """Return by how much the true class's logit leads the best other."""
    is_true = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
    return jnp.where(is_true, logits, 0).sum(axis=1) - jnp.where(is_true, -jnp.inf, logits).max(
        axis=1
    )


def is_fooled(logits: Array, labels: Labels) -> Bool[Array, " batch"]:
    return lead(logits, labels) < -_MARGIN


def signed_steps(
    classifier: Classifier, pixels: Maps, labels: Labels, steps: int, size: float
) -> Maps:
    """Step up the cross-entropy, whose gradient has the sign of that of minus the log-odds."""
    gradient = jax.grad(lambda x: log_odds(classifier(x).logits, labels).sum())
    return lax.fori_loop(
        0, steps, lambda _, x: (x - size * jnp.sign(gradient(x))).clip(0, 1), pixels
    )


def fgsm(classifier: Classifier, pixels: Maps, labels: Labels) -> Maps:
    return signed_steps(classifier, pixels, labels, steps=1, size=0.05)


def bim(classifier: Classifier, pixels: Maps, labels: Labels) -> Maps:
    return signed_steps(classifier, pixels, labels, steps=5, size=0.01)


def deepfool(classifier: Classifier, pixels: Maps, labels: Labels) -> Maps:
    """Step to the nearest linearised boundary among the ten top classes, up to 50 times."""
    overshoot, clean = 0.02, classifier(pixels).logits
    is_true = jax.nn.one_hot(labels, classifier.classes)
    _, rivals = lax.top_k(jnp.where(is_true, -jnp.inf, clean), min(10, classifier.classes) - 1)
    directions = [jax.nn.one_hot(rival, classifier.classes) - is_true for rival in rivals.T]

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, x, total, _ = state
        logits, pullback = jax.vjp(lambda x: classifier(x).logits, x)
        is_done = is_fooled(logits, labels)

        def advance() -> Maps:
            gradients = pull_back_each(classifier, pullback, directions)
            norms = jnp.sqrt(jnp.square(gradients).sum(axis=(2, 3, 4))) + 1e-8
            distances = jnp.abs((jnp.stack(directions) * logits[None]).sum(axis=2)) / norms
            nearest = (distances.argmin(axis=0), jnp.arange(len(x)))
            length = (distances[nearest] + 1e-4 + _MARGIN / norms[nearest]) / norms[nearest]
            return total + _each(jnp.where(is_done, 0, length)) * gradients[nearest]

        total = lax.cond(is_done.all(), lambda: total, advance)
        return count + 1, (pixels + (1 + overshoot) * total).clip(0, 1), total, is_done.all()

    start = (0, pixels, jnp.zeros_like(pixels), False)
    return lax.while_loop(lambda state: (state[0] < 50) & ~state[3], step, start)[1]


def carlini_wagner(classifier: Classifier, pixels: Maps, labels: Labels) -> Maps:
    """Minimise the squared distance plus the true class's lead, by 100 Adam steps in tanh space."""
    import optax

    adam, origin = optax.adam(0.01), jnp.arctanh((2 * pixels - 1) * 0.999999)

    def loss(change: Any) -> tuple[Array, tuple[Maps, Array]]:
        x = (jnp.tanh(origin + change) + 1) / 2
        logits, distances = classifier(x).logits, jnp.square(x - pixels).sum(axis=(1, 2, 3))
        total = (distances + jax.nn.relu(lead(logits, labels) + _MARGIN)).sum()
        return total, (x, jnp.where(is_fooled(logits, labels), distances, jnp.inf))

    def step(_: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        change, moments, best, least = state
        gradient, (x, distances) = jax.grad(loss, has_aux=True)(change)
        update, moments = adam.update(gradient, moments)
        best = jnp.where(_each(distances < least), x, best)
        return change + update, moments, best, jnp.minimum(least, distances)

    zeros = jnp.zeros_like(pixels)
    return lax.fori_loop(
        0, 100, step, (zeros, adam.init(zeros), pixels, jnp.full(len(pixels), jnp.inf))
    )[2]


def _each(values: Array) -> Array:
    return values[:, None, None, None]


class Attack(NamedTuple):
    run: Callable[[Classifier, Maps, Labels], Maps]
    passes: int  # held in memory at once


ATTACKS = {
    "fgsm": Attack(fgsm, 2),
    "bim": Attack(bim, 2),
    "deepfool": Attack(deepfool, 9),
    "cw": Attack(carlini_wagner, 2),
}


def check_attack(name: str) -> None:
    if name not in ATTACKS:
        raise InputError(f"Unknown attack {name!r}. Choose from {', '.join(ATTACKS)}.")


@dataclass(frozen=True)
class Attacked:
    """Attacked images. They stay float32, because rounding to 8 bits undoes the smaller attacks.

    Attributes:
        images: N×H×W×C floats in [0, 1], at the classifier's size.
        labels: The class that each image was driven away from.
        success: Whether the classifier now gets it wrong.
    """

    images: np.ndarray
    labels: np.ndarray
    success: np.ndarray

    @classmethod
    def join(cls, parts: Iterable["Attacked"]) -> "Attacked":
        if not (fields := [(part.images, part.labels, part.success) for part in parts]):
            raise InputError("There are no images to attack.")
        return cls(*map(np.concatenate, zip(*fields, strict=True)))


def attack_batches(
    classifier: Classifier, source: Source, labels: np.ndarray | None, name: str
) -> Iterator[Attacked]:
    """Attack a source in order. Where a label is unknown, the prediction serves."""
    check_attack(name)

    def run(pixels: Maps, labels: Labels) -> tuple[Array, ...]:
        def predict() -> Labels:
            return jnp.where(labels < 0, classifier(pixels).logits.argmax(axis=1), labels)

        labels = lax.cond((labels < 0).any(), predict, lambda: labels)
        attacked = ATTACKS[name].run(classifier, pixels, labels)
        return attacked, labels, is_fooled(classifier(attacked).logits, labels)

    program = classifier.program(run, ATTACKS[name].passes, key=name)
    known = np.full(len(source), -1, np.int32) if labels is None else labels.astype(np.int32)
    for done in classifier.run(program, source, rows=known, title=f"Attacking with {name}"):
        done.check(source)
        yield Attacked(*done.results)


def attack(classifier: Classifier, images: Images, name: str) -> Attacked:
    """Attack images with `fgsm`, `bim`, `deepfool` or `cw`, away from their labels if they have any."""
    check_attack(name)
    source = open_images(images)
    return Attacked.join(
        attack_batches(classifier, source, class_indices(classifier, source), name)
    )
