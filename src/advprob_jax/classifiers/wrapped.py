"""Any JAX classifier: an NNX module, a Linen module or a plain function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from advprob_jax.classifiers.classifier import Classifier, digest
from advprob_jax.classifiers.frozen import Convolve
from advprob_jax.classifiers.layers import Maps
from advprob_jax.classifiers.preprocessing import Preprocessing, choose_preprocessing
from advprob_jax.data.framing import Framing
from advprob_jax.errors import InputError


def wrap_classifier(
    model: Any,
    image_shape: tuple[int, int, int],
    *,
    variables: Any = None,
    class_names: Sequence[str] | None = None,
    **preprocessing: Any,
) -> Classifier:
    """Make a classifier of your own network.

    Args:
        model: An NNX module, a Linen module or a function. It takes N×H×W×C floats and returns
            `(logits, embedding)`, or `(logits, taps)` with a dict of activations whose last is
            the embedding, or logits alone, which then stand in for the embedding.
        image_shape: The height, width and channels that it takes.
        variables: A Linen module's variables.
        class_names: The name of each output.
        **preprocessing: As for `load_classifier`. By default the model gets pixels in [0, 1].
    """
    if len(image_shape) != 3:
        raise InputError(f"image_shape is (height, width, channels), not {image_shape}.")
    name = getattr(model, "__name__", type(model).__name__)
    if isinstance(model, nnx.Module):
        model = nnx.clone(model)
        model.eval()
    elif hasattr(model, "apply"):
        if variables is None:
            raise InputError("A Linen module needs its variables: pass variables=.")
        model = functools.partial(model.apply, variables)
    height, width, channels = image_shape
    framing = Framing(height if height == width else (height, width), channels=channels)
    chosen = choose_preprocessing(framing, ([0], [1]), **preprocessing)
    return WrappedClassifier(model, name, chosen, tuple(class_names) if class_names else None)


class WrappedClassifier(Classifier):
    """It cannot be saved, so a detector keeps its name and its logits on a few fixed images."""

    def __init__(
        self,
        function: Callable[[Maps], Any],
        name: str,
        preprocessing: Preprocessing,
        class_names: tuple[str, ...] | None,
    ) -> None:
        self.function, self.name = function, name
        pixels = trial_images(preprocessing.framing)
        x = preprocessing.normalise(jnp.asarray(pixels))
        logits, taps = self._network(x)
        self.classes, self.tap_names = logits.shape[1], tuple(taps)
        self.embedding_width = taps[self.tap_names[-1]].shape[-1]
        super().__init__(preprocessing, class_names)
        if (logits >= 0).all() and np.allclose(logits.sum(axis=1), 1, atol=1e-3):
            raise InputError(f"{name} returns probabilities. Remove its softmax and return logits.")
        if not agree(self._network(x[:1])[0], logits[:1]):
            raise InputError(
                f"{name} gives an image other logits alone than in a batch. Put its batch norm "
                "and dropout in evaluation mode."
            )

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the arrays that the network closes over, and of how it is fed."""
        x = jax.ShapeDtypeStruct((1, *self.framing.shape), jnp.float32)
        traced = jax.make_jaxpr(self._network)(x)
        return digest([self.name, self.preprocessing.to_json()], traced.consts)

    def _network(self, x: Maps, convolve: Convolve | None = None) -> tuple[Any, dict[str, Maps]]:
        outputs = self.function(x)
        logits, taps = outputs if isinstance(outputs, tuple | list) else (outputs, outputs)
        if logits.ndim > 2 or len(logits) != len(x):
            raise InputError(
                f"{self.name} returns logits of shape {logits.shape} for {len(x)} images."
            )
        logits = logits.astype(jnp.float32).reshape(len(x), -1)
        if logits.shape[1] == 1:  # sigmoid(z) is softmax(0, z)
            logits = jnp.pad(logits, [(0, 0), (1, 0)])
        named = taps if isinstance(taps, Mapping) else {"embedding": taps}
        return logits, {name: _as_maps(tap) for name, tap in named.items()}


def _as_maps(tap: jax.Array) -> Maps:
    tap = tap.astype(jnp.float32)
    return tap if tap.ndim == 4 else tap.reshape(len(tap), -1, 1, tap.shape[-1])


def trial_images(framing: Framing) -> np.ndarray:
    """Return four striped images, which are the same on every machine and in every release."""
    ramp = np.arange(np.prod(framing.shape)).reshape(framing.shape)
    stripes = [
        (ramp * step % 251) / 250 * top for step, top in [(1, 1), (7, 0.3), (53, 0.6), (2, 0.9)]
    ]
    return np.stack(stripes).astype(np.float32)


def agree(values: Any, expected: Any, tolerance: float = 0.01) -> bool:
    """Whether two arrays are equal but for the rounding of different devices."""
    if np.shape(values) != np.shape(expected):
        return False
    return bool(np.abs(np.subtract(values, expected)).max() <= tolerance * np.abs(expected).max())
