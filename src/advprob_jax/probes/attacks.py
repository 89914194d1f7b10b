"""The four attacks of the second paper, batched and compiled. Sizes are in [0, 1] pixel units."""

import functools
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
from advprob_jax.runtime.threads import gather

Labels = Int[Array, " batch"]

# An image counts as misclassified only by this much, so that no rounding can undo a success.
_MARGIN = 1e-3
_CHUNK = 256  # attacked images that are classified together


def lead(logits: Array, labels: Labels) -> Array:
    """Return by how much the true class's logit leads the best other."""
    is_true = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
    return jnp.where(is_true, logits, 0).sum(axis=1) - jnp.where(is_true, -jnp.inf, logits).max(
        axis=1
    )


def is_fooled(logits: Any, labels: Any) -> Bool[Array, " batch"]:
    return lead(logits, labels) < -_MARGIN


def signed_steps(
    classifier: Classifier, pixels: Maps, labels: Labels, steps: Array, size: Array
) -> Maps:
    """Step up the cross-entropy, whose gradient has the sign of that of minus the log-odds."""
    gradient = jax.grad(lambda x: log_odds(classifier(x).logits, labels).sum())

    def step(_: Any, x: Maps) -> Maps:
        return (x - size * jnp.sign(gradient(x))).clip(0, 1)

    return lax.fori_loop(0, steps, step, pixels)


def deepfool(classifier: Classifier, pixels: Maps, labels: Labels) -> Maps:
    """Step to the nearest linearised boundary among the ten top classes, up to 50 times."""
    overshoot, rivals = 0.02, min(10, classifier.classes) - 1
    is_true = jax.nn.one_hot(labels, classifier.classes)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, x, total, clean, _ = state
        logits, pullback = jax.vjp(lambda x: classifier(x).logits, x)
        clean, is_done = jnp.where(count == 0, logits, clean), is_fooled(logits, labels)

        def advance() -> Maps:
            _, top = lax.top_k(jnp.where(is_true, -jnp.inf, clean), rivals)
            directions = jax.nn.one_hot(top.T, classifier.classes) - is_true[None]
            gradients = pull_back_each(classifier, pullback, list(directions))
            norms = jnp.sqrt(jnp.square(gradients).sum(axis=(2, 3, 4))) + 1e-8
            distances = jnp.abs((directions * logits[None]).sum(axis=2)) / norms
            nearest = (distances.argmin(axis=0), jnp.arange(len(x)))
            length = (distances[nearest] + 1e-4 + _MARGIN / norms[nearest]) / norms[nearest]
            return total + _each(jnp.where(is_done, 0, length)) * gradients[nearest]

        total = lax.cond(is_done.all(), lambda: total, advance)
        return count + 1, (pixels + (1 + overshoot) * total).clip(0, 1), total, clean, is_done.all()

    start = (0, pixels, jnp.zeros_like(pixels), jnp.zeros_like(is_true), False)
    return lax.while_loop(lambda state: (state[0] < 50) & ~state[-1], step, start)[1]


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
    run: Callable[..., Maps]
    passes: int  # held in memory at once
    settings: tuple[Any, ...] = ()  # traced, so that FGSM and BIM share a compilation


ATTACKS = {
    "fgsm": Attack(signed_steps, 2, (np.int32(1), np.float32(0.05))),
    "bim": Attack(signed_steps, 2, (np.int32(5), np.float32(0.01))),
    "deepfool": Attack(deepfool, 16),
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
    def join(cls, parts: Iterable[Attacked]) -> Attacked:
        if not (fields := [(part.images, part.labels, part.success) for part in parts]):
            raise InputError("There are no images to attack.")
        return cls(*map(np.concatenate, zip(*fields, strict=True)))


def attack_batches(
    classifier: Classifier, source: Source, labels: np.ndarray | None, name: str
) -> Iterator[Attacked]:
    """Attack a source in order. Where a label is unknown, the prediction serves."""
    check_attack(name)

    run, passes, settings = ATTACKS[name]
    known = np.full(len(source), -1, np.int32) if labels is None else labels.astype(np.int32)
    known[known < 0] = classifier.predict(source.select(np.flatnonzero(known < 0)))
    program = classifier.program(functools.partial(run, classifier), passes, key=run)
    runs = classifier.run(program, source, *settings, rows=known, title=f"Attacking with {name}")
    for group in gather(runs, _CHUNK, lambda done: len(done.indices)):
        for done in group:
            done.check(source)
        images = np.concatenate([done.results for done in group])
        targets = known[np.concatenate([done.indices for done in group])]
        yield Attacked(images, targets, np.asarray(is_fooled(classifier.logits(images), targets)))


def attack(classifier: Classifier, images: Images, name: str) -> Attacked:
    """Attack images with `fgsm`, `bim`, `deepfool` or `cw`, away from any labels they have."""
    check_attack(name)
    source = open_images(images)
    return Attacked.join(
        attack_batches(classifier, source, class_indices(classifier, source), name)
    )
