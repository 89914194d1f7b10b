"""The passes of a probing step, in float32 or in mixed precision.

A probe moves a pixel by about as much as bfloat16 rounds it, so the probed passes cannot simply
be rounded. In the *difference form* the clean pass stays in float32, and each convolution of a
probed pass is `clean_output + convolve(input - clean_input)` in bfloat16. The rounding error then
scales with the probe and not with the image. Pullbacks are rounded too: only their signs are used.

A CPU always uses float32. Winograd's transforms magnify rounding, and the clean pass is gone from
its cache by the time that the probed ones run.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from advprob_jax.classifiers.classifier import Classifier, Outputs
from advprob_jax.classifiers.convolution import FrozenConvolution
from advprob_jax.classifiers.layers import Maps
from advprob_jax.errors import InputError

PRECISIONS = ("float32", "mixed")

Tape = list[tuple[Maps, Maps]]
"""The input and output of each convolution in a clean pass. It is empty in float32 or on a CPU."""


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. Choose float32 or mixed.")


def clean_pass(classifier: Classifier, pixels: Maps, precision: str) -> tuple[Outputs, Tape]:
    tape: Tape = []

    def record(convolution: FrozenConvolution, x: Maps) -> Maps:
        output = convolution(x, jnp.float32, jnp.bfloat16)
        tape.append((x, output))
        return output

    is_mixed = precision == "mixed" and not classifier.hardware.is_cpu
    return (classifier(pixels, record) if is_mixed else classifier(pixels)), tape


def probed_passes(
    classifier: Classifier, pixels: Float[Array, "probes batch height width channels"], tape: Tape
) -> Outputs:
    """Run on several images near each clean one. The outputs have a leading axis of probes."""

    def replay(pixels: Maps) -> Outputs:
        steps = iter(tape)

        def convolve(convolution: FrozenConvolution, x: Maps) -> Maps:
            clean_input, clean_output = next(steps)
            return clean_output + convolution(x - clean_input, jnp.bfloat16, jnp.bfloat16)

        return classifier(pixels, convolve) if tape else classifier(pixels)

    if not classifier.hardware.is_cpu:
        return jax.vmap(replay)(pixels)

    def unfold(y: Any) -> Any:
        return y.reshape(*pixels.shape[:2], *y.shape[1:])

    return jax.tree.map(unfold, replay(pixels.reshape(-1, *pixels.shape[2:])))
