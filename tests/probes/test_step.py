import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import torch

import advprob_jax as ap
from advprob_jax.data.opening import open_images
from advprob_jax.detectors.methods import make_plan
from advprob_jax.detectors.signer import Signer
from advprob_jax.detectors.statistics import learn_statistics
from advprob_jax.probes.objectives import log_odds
from benchmarks.reference import probing
from benchmarks.reference.networks import DenseNet, ResNet, randomised
from benchmarks.reference.probing import to_pixels
from tests import toy

EPSILON, IMAGES = 0.00125, toy.pictures(16, seed=5)[0]
FAMILIES = {
    "resnet": lambda: ResNet([1, 1], 32, 4),
    "narrow": lambda: ResNet([1, 2], 8, 4),
    "densenet": lambda: DenseNet(2, 4, 4),
    "bottleneck": lambda: ResNet([1, 1], 4, 4, shortcut="downsample", expand=4, imagenet=True),
}


def signer_for(classifier, train, method="advprob", precision="float32", machine=None, **choices):
    plan = make_plan(method, classifier.tap_names, **choices)
    source = open_images(train)
    statistics = learn_statistics(classifier, plan, source, source.labels)
    if machine:
        classifier = classifier.with_hardware(**machine)
    return Signer(classifier, plan, statistics, precision)


def sign(signer, images=IMAGES, epsilon=EPSILON):
    return signer.sign(open_images(images), [epsilon]).signatures[:, 0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "machine", [{"cache_bytes": 2**16}, {"is_cpu": False}], ids=["cpu", "accelerator"]
)
def test_signatures_are_those_of_the_papers_loop(family, machine, tmp_path):
    network, train = randomised(FAMILIES[family]), (toy.static(16), np.arange(16) % 4)
    torch.save(network.state_dict(), tmp_path / "model.pth")
    classifier = ap.load_classifier(tmp_path / "model.pth", preprocess="imagenet", resize=32)
    expected = toy.prober(network, *train).paper_loop(to_pixels(IMAGES), EPSILON).numpy()

    errors = np.abs(sign(signer_for(classifier, train, machine=machine)) - expected)

    assert np.abs(expected[:, 2] - expected[:, 0]).min() > 5e-3  # the probes do move it
    assert np.median(errors) < 1e-5
    assert errors.max() < 1e-3


def test_the_columns_are_named_in_order(fitted):
    probed = [f"log_odds_x{n}" for n in range(1, 6)]
    expected = ["log_odds", "cosine", *probed, "cosine_x6", "kept_x4", "kept_x5"]
    assert fitted("advprob").signature_names == expected
    assert fitted("advprob").plan.passes == 11


def test_mixed_precision_errs_by_a_small_part_of_the_probes_effect(classifier, train):
    exact = sign(signer_for(classifier, train))
    mixed = sign(signer_for(classifier, train, precision="mixed", machine={"is_cpu": False}))
    np.testing.assert_array_equal(sign(signer_for(classifier, train, precision="mixed")), exact)

    errors, effects = np.abs(mixed - exact)[:, 2:7], np.abs(exact[:, 2:7] - exact[:, :1])
    np.testing.assert_allclose(mixed[:, :2], exact[:, :2], atol=1e-4)
    assert errors.max() > 1e-5
    assert np.median(errors) < 0.01 * np.median(effects)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("precision", "rounded_passes"), [("float32", 0), ("mixed", 2)])
def test_the_step_lowers_for_accelerators(platform, precision, rounded_passes, classifier, train):
    signer = signer_for(classifier, train, precision=precision, machine={"is_cpu": False})
    arguments = np.zeros((8, 32, 32, 3), np.float32), np.zeros(1, np.float32)
    step, constants = signer.program.trace(*arguments)

    text = jax.export.export(jax.jit(step), platforms=[platform])(
        constants, *arguments
    ).mlir_module()

    # Six layers in three batched passes: clean, the four pullbacks, and the six probes.
    convolutions = re.findall(r"stablehlo.convolution.*", text)
    assert len(convolutions) == 6 * 3
    assert sum("bf16" in line for line in convolutions) == 6 * rounded_passes
    assert all("HIGHEST" in line for line in convolutions if "bf16" not in line)
    assert "callback" not in text


def test_epsilons_and_odd_batches_share_one_trace():
    traces = []

    def counting(x):
        traces.append(x.shape)
        return x.mean(axis=(1, 2))

    signer = signer_for(ap.wrap_classifier(counting, (32, 32, 3)), IMAGES)
    sign(signer, toy.static(250))
    before = len(traces)
    sign(signer, toy.static(243), epsilon=0.01)
    assert len(traces) == before


def test_log_odds_and_their_gradient_match_float64_softmax():
    logits, target = np.array([2.0, -1.0, 0.5, 3.0]), jnp.array([2])

    def oracle(logits):
        return scipy.special.logit(scipy.special.softmax(logits, axis=-1)[..., 2])

    value, gradient = jax.value_and_grad(lambda z: log_odds(z[None], target)[0])(logits)

    steps = 1e-5 * np.eye(4)
    np.testing.assert_allclose(value, oracle(logits), rtol=1e-6)
    np.testing.assert_allclose(
        gradient, (oracle(logits + steps) - oracle(logits - steps)) / 2e-5, 1e-5
    )


def test_enormous_logits_stay_finite_and_probes_and_attacks_still_move():
    classifier = ap.wrap_classifier(
        lambda x: x.mean(axis=(1, 2)) + np.array([1e3, 0, -1e3]), (32, 32, 3)
    )
    signatures = sign(signer_for(classifier, IMAGES), epsilon=0.01)
    np.testing.assert_allclose(signatures[:, 2] - signatures[:, 0], 0.02, atol=1e-3)
    moved = np.abs(ap.attack(classifier, IMAGES, "fgsm").images - IMAGES / 255)
    np.testing.assert_allclose(moved[..., :2], 0.05, atol=1e-6)


def test_a_subset_of_probes_costs_less_and_measures_the_same(classifier, train):
    whole, part = signer_for(classifier, train), signer_for(classifier, train, probes=["x2", "x4"])
    columns = [whole.plan.names.index(name) for name in part.plan.names]
    assert part.plan.passes == 4
    np.testing.assert_allclose(sign(part), sign(whole)[:, columns], atol=1e-3)


def test_a_multi_step_probe_follows_an_objective_of_ones_own(classifier, network, train):
    def length(logits, embedding, prediction):
        return (embedding**2).sum(1)

    signer = signer_for(classifier, train, probes=[length], steps=3)
    oracle, x = toy.prober(network, *train), to_pixels(IMAGES)
    top = oracle.forward(x)[0].argmax(1)
    for _ in range(3):
        x = x.detach().requires_grad_()
        x = x + 0.002 * torch.autograd.grad(length(*oracle.forward(x), top).sum(), x)[0].sign()
    logits, embedding = oracle.forward(x.detach())

    expected = torch.stack([length(logits, embedding, top), probing.log_odds(logits, top)], 1)
    assert signer.plan.names[-2:] == ["length_up_length", "log_odds_up_length"]
    toy.assert_probed_alike(
        sign(signer, epsilon=0.006)[:, -2:], expected.numpy(), rtol=2e-3, atol=2e-3
    )
