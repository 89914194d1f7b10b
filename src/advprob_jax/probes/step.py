"""The fused step: one forward pass, a pullback per objective, and a forward pass per probe."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from advprob_jax.classifiers.classifier import Classifier, Outputs
from advprob_jax.classifiers.layers import Maps
from advprob_jax.classifiers.precision import Tape, clean_pass, probed_passes
from advprob_jax.probes.plan import Context, Plan, Probe, Quantity, Statistics


class Linearisation(NamedTuple):
    """Everything about a batch that does not depend on epsilon."""

    pixels: Maps
    context: Context
    signs: dict[Quantity, Maps]
    tape: Tape


@dataclass(frozen=True)
class Step:
    classifier: Classifier
    plan: Plan
    statistics: Statistics
    precision: str = "float32"
    keeps_embeddings: bool = False

    def __call__(
        self, pixels: Maps, epsilons: Float[Array, " epsilons"]
    ) -> tuple[Int[Array, " batch"], Float[Array, "batch epsilons columns"], Array]:
        """Return each image's class, its signature at each epsilon, and its embedding if kept."""
        start = self.linearise(pixels)
        signatures = lax.map(lambda epsilon: self.measure(start, epsilon), epsilons)
        embeddings = start.context.clean.embedding[:, : None if self.keeps_embeddings else 0]
        return start.context.ranked("top"), signatures.swapaxes(0, 1), embeddings

    def linearise(self, pixels: Maps) -> Linearisation:
        """Make the clean pass, and find the sign of each objective's gradient."""

        def forward(pixels: Maps) -> tuple[Outputs, Tape]:
            return clean_pass(self.classifier, pixels, self.precision)

        if not self.plan.objectives:
            return Linearisation(pixels, Context(self.classifier(pixels), self.statistics), {}, [])
        clean, linear, tape = jax.linearize(forward, pixels, has_aux=True)
        context = Context(clean, self.statistics)
        signs = {}
        for depth, objectives in _group(self.plan.objectives, lambda each: each.depth).items():
            # Each group is pulled back from where it is read, and so skips the later stages.
            pullback = jax.linear_transpose(lambda x, at=depth: _only(linear(x), at), pixels)
            cotangents = [_gradient(each, context)(_only(clean, depth)) for each in objectives]
            gradients = pull_back_each(self.classifier, pullback, cotangents)
            signs |= dict(zip(objectives, jnp.sign(gradients), strict=True))
        return Linearisation(pixels, context, signs, tape)

    def measure(self, start: Linearisation, epsilon: Array) -> Float[Array, "batch columns"]:
        """Probe the images, and make every measurement."""
        passes: dict[Probe | None, Outputs] = {None: start.context.clean}
        # Probes that are measured at one tap alone run apart, and so skip the later stages.
        for probes in _group(self.plan.probes, self._depth).values():
            moved = jnp.stack([self.perturb(start, probe, epsilon) for probe in probes])
            outputs = probed_passes(self.classifier, moved, start.tape)
            for index, probe in enumerate(probes):
                passes[probe] = jax.tree.map(lambda y, index=index: y[index], outputs)
        columns = [m.quantity(passes[m.probe], start.context) for m in self.plan.measurements]
        return jnp.stack(columns, axis=1)

    def perturb(self, start: Linearisation, probe: Probe, epsilon: Array) -> Maps:
        length = probe.scale * epsilon / probe.steps

        def step(_: Any, pixels: Maps) -> Maps:
            gradient = jax.grad(lambda x: probe.objective(self.classifier(x), start.context).sum())
            return pixels + length * jnp.sign(gradient(pixels))

        moved = start.pixels + length * start.signs[probe.objective]
        return moved if probe.steps == 1 else lax.fori_loop(1, probe.steps, step, moved)

    def _depth(self, probe: Probe) -> str | None:
        depths = {m.quantity.depth for m in self.plan.measurements if m.probe == probe}
        return depths.pop() if len(depths) == 1 else None


def pull_back_each(classifier: Classifier, pullback: Callable, cotangents: list[Any]) -> Array:
    """Return the input gradient for each cotangent, stacked."""
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *cotangents)
    if classifier.hardware.is_cpu and not classifier.has_heavy_kernels:
        return lax.map(pullback, stacked)[0]
    return jax.vmap(pullback)(stacked)[0]


def _gradient(objective: Quantity, context: Context) -> Callable[[Outputs], Outputs]:
    return jax.grad(lambda outputs: objective(outputs, context).sum())


def _only(outputs: Any, depth: str | None) -> Outputs:
    if depth is None:
        return outputs._replace(taps={})
    return outputs._replace(logits=None, embedding=None, taps={depth: outputs.taps[depth]})


def _group(items: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
