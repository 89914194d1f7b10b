"""A convolution whose kernel never changes, so that it can be transformed ahead of time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from advprob_jax.classifiers.forms import Form, Problem, candidates, native
from advprob_jax.classifiers.layers import Maps
from advprob_jax.runtime.hardware import Hardware


class FrozenConvolution:
    """PyTorch's `Conv2d(stride=stride, padding=size // 2)`, and its input gradient.

    On a CPU each takes the cheapest of several forms. The gradient is a forward convolution with
    the flipped kernel, since XLA's own backward convolution is several times slower there.
    """

    def __init__(self, kernel: np.ndarray, stride: int, hardware: Hardware) -> None:
        self.kernel, self.stride, self.hardware = kernel, stride, hardware
        self.padding = len(kernel) // 2
        self._prepared: dict[Any, Any] = {}

    def __call__(self, x: Maps, dtype: DTypeLike, gradient_dtype: DTypeLike) -> Maps:
        """Convolve in `dtype` and pull back in `gradient_dtype`, or on a CPU in float32."""
        sides = x.shape[1:3]
        return linear(
            lambda x: self._forward(x, dtype), lambda y: self._gradient(y, sides, gradient_dtype)
        )(x)

    def _forward(self, x: Maps, dtype: DTypeLike) -> Maps:
        if not self.hardware.is_cpu:
            return self._native(x, dtype)
        sides = tuple(-(-side // self.stride) for side in x.shape[1:3])
        return self._convolve(x, sides, is_pullback=False)

    def _gradient(self, cotangent: Maps, sides: tuple[int, ...], dtype: DTypeLike) -> Maps:
        if not self.hardware.is_cpu:
            x = jax.ShapeDtypeStruct((len(cotangent), *sides, self.kernel.shape[2]), jnp.float32)
            return jax.linear_transpose(lambda x: self._native(x, dtype), x)(cotangent)[0]
        return fold_batches(lambda y: self._convolve(y, sides, is_pullback=True))(cotangent)

    def _native(self, x: Maps, dtype: DTypeLike) -> Maps:
        kernel = self.constant("native", dtype, lambda: self.kernel)
        return native(x.astype(dtype), kernel, self.stride, self.padding).astype(x.dtype)

    def _convolve(self, x: Maps, sides: tuple[int, ...], *, is_pullback: bool) -> Maps:
        kernel = flip(self.kernel) if is_pullback else self.kernel
        problem = Problem(len(x), *sides, *kernel.shape[2:])
        forms = candidates(len(kernel), self.stride, is_pullback=is_pullback)
        form = min(forms, key=lambda form: form.cost(problem, self.hardware))
        prepared = self.constant((form, is_pullback), jnp.float32, lambda: form.prepare(kernel))
        padding = self.padding // self.stride if is_pullback else self.padding
        return apply_form(x, prepared, form, padding, sides)

    def constant(self, key: Any, dtype: DTypeLike, make: Callable[[], Any]) -> Any:
        """Return the arrays that `make` gives, which are computed and sent to the device once."""
        if (key, dtype) not in self._prepared:
            arrays = jax.tree.map(lambda array: array.astype(dtype, order="C"), make())
            with jax.ensure_compile_time_eval():
                # Threads that race must get the same arrays, or their traces miss the disk cache.
                self._prepared.setdefault((key, dtype), jax.device_put(arrays))
        return self._prepared[key, dtype]


def flip(kernel: np.ndarray) -> np.ndarray:
    """Return the kernel that carries a cotangent back."""
    return kernel[::-1, ::-1].swapaxes(2, 3)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))  # layers of one shape are traced once
def apply_form(x: Maps, kernel: Any, form: Form, padding: int, sides: tuple[int, ...]) -> Maps:
    """Convolve with a prepared kernel and `padding` zeros in front, to a height and width."""
    after = [form.span(sides[i - 1], i) - x.shape[i] - padding for i in (1, 2)]
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *((padding, end, 0) for end in after), (0, 0, 0)])
    return form(x, kernel)[:, : sides[0], : sides[1]]


def linear(
    forward: Callable[[Array], Array], backward: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """Pair a linear function with its transpose, which then serves as its pullback."""
    function = jax.custom_vjp(forward)
    function.defvjp(lambda x: (forward(x), None), lambda _, cotangent: (backward(cotangent),))
    return function


def fold_batches(function: Callable[[Maps], Any]) -> Callable[[Maps], Any]:
    """Make `vmap` of a function of a batch call it once, on a larger batch."""
    folding = jax.custom_batching.custom_vmap(function)

    @folding.def_vmap
    def _(size: int, _is_mapped: Any, x: Array) -> tuple[Any, Any]:
        results = function(x.reshape(-1, *x.shape[2:]))
        results = jax.tree.map(lambda y: y.reshape(size, -1, *y.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return folding
