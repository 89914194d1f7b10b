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

from advprob_jax.classifiers.forms import Direct, Form, Problem, candidates, native
from advprob_jax.classifiers.layers import Maps
from advprob_jax.runtime.hardware import Hardware


class FrozenConvolution:
    """PyTorch's `Conv2d(stride=stride, padding=size // 2)`, and its input gradient.

    On a CPU both are recast as forward convolutions of stride 1, in the cheapest form. A stride
    becomes extra channels, one set per parity, and a gradient takes the flipped kernel.
    XLA's own backward convolution is several times slower there.
    """

    def __init__(self, kernel: np.ndarray, stride: int, hardware: Hardware) -> None:
        self.kernel, self.stride, self.hardware = kernel, stride, hardware
        self.padding = len(kernel) // 2
        self._prepared: dict[Any, Array] = {}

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
        if self.stride == 1:
            return self._convolve(x, sides, is_flipped=False)
        if len(self.kernel) == 1:
            return self._convolve(x[:, ::2, ::2], sides, is_flipped=False)
        problem = self._problem(len(x), sides, is_flipped=False)
        strided = problem._replace(taps=len(self.kernel), inputs=self.kernel.shape[2])
        cheapest = min(form.cost(problem, self.hardware) for form in candidates(problem.taps))
        if Direct().cost(strided, self.hardware) <= cheapest:
            return self._native(x, jnp.float32)
        return self._convolve(_space_to_depth(x), sides, is_flipped=False)

    def _gradient(self, cotangent: Maps, sides: tuple[int, ...], dtype: DTypeLike) -> Maps:
        if not self.hardware.is_cpu:
            x = jax.ShapeDtypeStruct((len(cotangent), *sides, self.kernel.shape[2]), jnp.float32)
            return jax.linear_transpose(lambda x: self._native(x, dtype), x)(cotangent)[0]

        @fold_batches
        def convolve(cotangent: Maps) -> Maps:
            return self._convolve(cotangent, cotangent.shape[1:3], is_flipped=True)

        gradient = convolve(cotangent)
        if self.stride == 1:
            return gradient
        if len(self.kernel) == 1:
            gradient = jnp.pad(gradient, [(0, 0)] * 3 + [(0, 3 * gradient.shape[-1])])
        return _depth_to_space(gradient)[:, : sides[0], : sides[1]]

    def _native(self, x: Maps, dtype: DTypeLike) -> Maps:
        kernel = self.constant("native", dtype, lambda: self.kernel)
        return native(x.astype(dtype), kernel, self.stride, self.padding).astype(x.dtype)

    @functools.cached_property
    def _unstrided(self) -> tuple[np.ndarray, int]:
        """The kernel and leading padding that do the same at stride 1 after `_space_to_depth`."""
        if self.stride == 1 or len(self.kernel) == 1:
            return self.kernel, self.padding
        # A padding of 1 or 3 is made even by one more row and column, of zeros.
        kernel = np.pad(self.kernel, [(1, 0), (1, 0), (0, 0), (0, 0)])
        taps, outputs = len(kernel) // 2, kernel.shape[-1]
        kernel = kernel.reshape(taps, 2, taps, 2, -1, outputs).swapaxes(1, 2)
        return kernel.reshape(taps, taps, -1, outputs), (self.padding + 1) // 2

    def _problem(self, batch: int, sides: tuple[int, ...], *, is_flipped: bool) -> Problem:
        (height, width), (taps, _, *channels) = sides, self._unstrided[0].shape
        return Problem(batch, height, width, taps, *(channels[::-1] if is_flipped else channels))

    def _convolve(self, x: Maps, sides: tuple[int, ...], *, is_flipped: bool) -> Maps:
        problem = self._problem(len(x), sides, is_flipped=is_flipped)
        form = min(candidates(problem.taps), key=lambda form: form.cost(problem, self.hardware))
        kernel, padding = self._unstrided
        if is_flipped:
            kernel, padding = kernel[::-1, ::-1].swapaxes(2, 3), problem.taps - 1 - padding
        prepared = self.constant((form, is_flipped), jnp.float32, lambda: form.prepare(kernel))
        return apply_form(x, prepared, form, problem.taps, padding)

    def constant(self, key: Any, dtype: DTypeLike, make: Callable[[], np.ndarray]) -> Array:
        if (key, dtype) not in self._prepared:
            with jax.ensure_compile_time_eval():
                self._prepared[key, dtype] = jax.device_put(make().astype(dtype, order="C"))
        return self._prepared[key, dtype]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))  # layers of one shape are traced once
def apply_form(x: Maps, kernel: Array, form: Form, taps: int, padding: int) -> Maps:
    """Convolve with a prepared kernel, keeping the size, with `padding` zeros in front."""
    _, height, width, _ = x.shape
    after = [form.extent(x.shape[i], i) - x.shape[i] + taps - 1 - padding for i in (1, 2)]
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *((padding, end, 0) for end in after), (0, 0, 0)])
    return form(x, kernel, taps)[:, :height, :width]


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


def _space_to_depth(x: Maps) -> Maps:
    x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)])
    n, h, w, c = x.shape
    return x.reshape(n, h // 2, 2, w // 2, 2 * c).swapaxes(2, 3).reshape(n, h // 2, w // 2, 4 * c)


def _depth_to_space(x: Maps) -> Maps:
    n, h, w, c = x.shape
    return x.reshape(n, h, w, 2, c // 2).swapaxes(2, 3).reshape(n, 2 * h, 2 * w, c // 4)
