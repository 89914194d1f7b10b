from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from advprob_jax.classifiers.convolution import FrozenConvolution, apply_form
from advprob_jax.classifiers.forms import candidates
from advprob_jax.classifiers.layers import max_pool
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


@pytest.mark.parametrize("form", candidates(3), ids=str)
def test_every_form_is_a_convolution(form):
    x, kernel = normal(2, 7, 10, 5), normal(3, 3, 5, 6)
    found = apply_form(x, jnp.asarray(form.prepare(kernel)), form, 3, 1)
    expected = conv2d(kernel, 1)(torch.tensor(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    np.testing.assert_allclose(found, expected, atol=1e-4)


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


def test_max_pooling_breaks_ties_as_pytorch_does():
    assert_like_pytorch(max_pool, torch.nn.MaxPool2d(3, 2, 1), normal(2, 8, 9, 3).round())
