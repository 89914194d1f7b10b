import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from advprob_jax.classifiers.convolution import FrozenConvolution, apply_form, flip
from advprob_jax.classifiers.forms import candidates
from advprob_jax.classifiers.frozen import fold
from advprob_jax.classifiers.layers import Unit, max_pool
from advprob_jax.classifiers.tiled import Tiled
from advprob_jax.runtime.hardware import Hardware


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_like_pytorch(ours, theirs, x):
    """Compare the values, and the gradients for one cotangent."""
    pixels = torch.tensor(x, requires_grad=True)
    expected = theirs(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    expected.backward(torch.tensor(cotangent := normal(*expected.shape)))
    value, gradient = jax.jit(lambda x: (ours(x), *jax.vjp(ours, x)[1](cotangent)))(x)
    for found, wanted in [(value, expected.detach()), (gradient, pixels.grad)]:
        np.testing.assert_allclose(found, wanted, atol=2e-5 * wanted.abs().max().item())


def conv2d(kernel, stride):
    weight = torch.tensor(kernel).permute(3, 2, 0, 1)
    return lambda x: functional.conv2d(x, weight, stride=stride, padding=len(kernel) // 2)


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (3, 1), (3, 2), (7, 2)])
@pytest.mark.parametrize("is_pullback", [False, True])
def test_every_form_is_a_convolution(size, stride, is_pullback):
    x, kernel, padding = normal(2, 7, 10, 5), normal(size, size, 5, 6), size // 2
    pixels = torch.tensor(x, requires_grad=True)
    expected = conv2d(kernel, stride)(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    if is_pullback:
        expected.backward(torch.tensor(x := normal(*expected.shape)))
        expected, kernel, padding = pixels.grad, flip(kernel), padding // stride

    for form in candidates(size, stride, is_pullback=is_pullback):
        found = apply_form(x, form.prepare(kernel), form, padding, tuple(expected.shape[1:3]))
        np.testing.assert_allclose(found, expected.detach(), atol=1e-4, err_msg=str(form))


@pytest.mark.parametrize(
    "machine", [{"lanes": 8, "cache_bytes": 2**19}, {"lanes": 16}, {"is_cpu": False}]
)
@pytest.mark.parametrize(
    ("size", "stride", "inputs", "outputs"),
    [(1, 1, 8, 4), (1, 2, 8, 4), (3, 1, 48, 12), (3, 1, 64, 64), (3, 2, 64, 128), (7, 2, 3, 64)],
)
def test_values_and_gradients_are_pytorchs(size, stride, inputs, outputs, machine):
    kernel = normal(size, size, inputs, outputs)
    frozen = FrozenConvolution(kernel, stride, replace(Hardware.detect(), **machine))
    ours = lambda x: frozen(x, jnp.float32, jnp.float32)  # noqa: E731
    assert_like_pytorch(ours, conv2d(kernel, stride), normal(4, 16, 17, inputs))


@pytest.mark.parametrize(
    ("shape", "outputs"), [((3, 8, 12, 48), 12), ((1, 12, 4, 5), 3), ((2, 4, 8, 96), 24)]
)
def test_the_tiled_layout_keeps_images_and_edges_apart(shape, outputs):
    n, height, width, inputs = shape
    kernel, pool = normal(3, 3, inputs, outputs), torch.nn.AvgPool2d(2)
    unit = Unit({"conv": {"kernel": kernel}}, "conv")
    tiled = Tiled({"conv": fold(unit, Hardware.detect())}, (n, height // 4, width // 4))
    ours = lambda x, **how: tiled.leave(tiled(unit, tiled.enter(x)), **how)  # noqa: E731
    assert_like_pytorch(ours, conv2d(kernel, 1), x := normal(*shape))
    assert_like_pytorch(partial(ours, pool=True), lambda x: pool(conv2d(kernel, 1)(x)), x)


def test_threads_that_prepare_a_kernel_together_get_the_same_array():
    frozen, both = FrozenConvolution(normal(3, 3, 2, 2), 1, Hardware.detect()), threading.Barrier(2)

    def prepare():
        both.wait(timeout=60)
        return frozen.kernel

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: frozen.constant("key", jnp.float32, prepare), range(2))
    assert first is second


def test_max_pooling_breaks_ties_as_pytorch_does():
    assert_like_pytorch(max_pool, torch.nn.MaxPool2d(3, 2, 1), normal(2, 8, 9, 3).round())
