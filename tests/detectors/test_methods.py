"""Each method against a plain version in NumPy or PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from scipy.stats import betabinom, spearmanr
from sklearn.preprocessing import normalize

import advprob_jax as ap
from advprob_jax.detectors.methods import METHODS
from benchmarks.reference.probing import to_pixels
from tests import toy

IMAGES = np.concatenate([toy.pictures(32, seed=6)[0], toy.pictures(32, seed=7)[0].swapaxes(1, 2)])


@pytest.fixture(scope="module")
def look(network):
    def run(images):
        logits, taps = network(toy.normalised(images))
        return logits.double().numpy(), [tap.double().numpy() for tap in taps]

    return run


def gaussians(vectors, labels):
    """Class means and the inverse of a tied covariance, shrunk as docs/methods.md says."""
    means = np.stack([vectors[labels == each].mean(axis=0) for each in np.unique(labels)])
    residuals, count, width = vectors - means[labels], len(vectors) - len(means) + 1, len(means.T)
    covariance = (residuals.T @ residuals + np.cov(vectors.T, bias=True)) / count
    scales = np.diag(covariance) + 1e-3 * np.diag(covariance).mean()
    correlation = covariance / np.sqrt(np.outer(scales, scales))
    trace, squares = np.trace(correlation), np.trace(correlation @ correlation)
    weight = min(1, (squares + trace**2) / ((count + 1) * (squares - trace**2 / width)))
    return means, np.linalg.inv(
        (1 - weight) * covariance + weight * trace / width * np.diag(scales)
    )


def distances(vectors, training, labels):
    means, inverse = gaussians(training, labels)
    return cdist(vectors, means, "mahalanobis", VI=inverse).min(axis=1) ** 2


def test_msp_and_energy(fitted, look):
    logits, _ = look(IMAGES)
    confidence = np.exp(logits.max(axis=1) - logsumexp(logits, axis=1))
    np.testing.assert_allclose(
        1 / (1 + np.exp(fitted("msp").score(IMAGES).score)), confidence, 1e-4
    )
    np.testing.assert_allclose(
        fitted("energy").score(IMAGES).score, -logsumexp(logits, 1), atol=1e-4
    )


@pytest.mark.parametrize(("method", "temperature"), [("input-preprocessing", 1), ("odin", 1000)])
def test_confidence_after_a_step(method, temperature, fitted, network, train):
    oracle, x = toy.prober(network, *train), to_pixels(IMAGES).requires_grad_()

    def confidence(x):
        return (oracle.forward(x)[0].double() / temperature).softmax(1)

    top, classes = confidence(x).max(1)
    moved = x.detach() + 0.002 * torch.autograd.grad(top.sum(), x)[0].sign()
    expected = confidence(moved)[range(len(x)), classes]
    assert spearmanr(fitted(method).score(IMAGES).score, -expected).statistic > 0.999


def test_odin_advprob_is_the_papers_loop_at_temperature_1000(fitted, network, train):
    expected = toy.prober(network, *train, temperature=1000).paper_loop(to_pixels(IMAGES), 0.002)
    expected[:, [0, 2, 3, 4, 5, 6]] = 1000 * (expected[:, [0, 2, 3, 4, 5, 6]] + np.log(2))
    found = fitted("odin-advprob").signatures(IMAGES)
    np.testing.assert_allclose(found[:, :2], expected[:, :2], atol=5e-3)
    toy.assert_probed_alike(found, expected, atol=5e-3)


def test_mahalanobis_steps_down_each_taps_distance(fitted, look, network, train):
    oracle, expected = toy.prober(network, *train), []
    for number, tap in enumerate(look(train[0])[1]):
        means, inverse = map(torch.tensor, gaussians(tap.mean(axis=(2, 3)), train[1]))

        def distance(x, number=number, means=means, inverse=inverse):
            gaps = network(oracle.normalise(x))[1][number].mean((2, 3))[:, None] - means
            return (gaps @ inverse * gaps).sum(2).min(1).values

        x = to_pixels(IMAGES).requires_grad_()
        expected.append(
            distance(x.detach() - 0.002 * torch.autograd.grad(distance(x).sum(), x)[0].sign())
        )

    errors = np.abs(fitted("mahalanobis").signatures(IMAGES) / np.stack(expected, axis=1) - 1)
    assert np.quantile(errors, 0.95) < 0.01


def test_knn_and_rmds(fitted, look, train):
    tested, training = (look(images)[1][-1].mean(axis=(2, 3)) for images in (IMAGES, train[0]))
    third = np.sort(cdist(normalize(tested), normalize(training)))[:, 2]  # of a bank of 240
    relative = distances(tested, training, train[1]) - distances(tested, training, 0 * train[1])
    np.testing.assert_allclose(fitted("knn").score(IMAGES).score, third, atol=1e-4)
    np.testing.assert_allclose(fitted("rmds").score(IMAGES).score, relative, rtol=5e-3, atol=0.02)


def test_gram(fitted, look, train):
    def row_sums(tap):
        maps = tap.reshape(*tap.shape[:2], -1)
        return np.hstack([(maps**p @ (maps**p).mT).sum(axis=2) ** (1 / p) for p in range(1, 11)])

    (logits, taps), (seen_logits, seen_taps) = look(IMAGES), look(train[0])
    expected = np.zeros((len(IMAGES), len(taps)))
    for number, (tap, seen) in enumerate(
        zip(map(row_sums, taps), map(row_sums, seen_taps), strict=True)
    ):
        for row, top in enumerate(logits.argmax(axis=1)):
            low, high = np.quantile(seen[seen_logits.argmax(axis=1) == top], [0, 1], axis=0)
            excess = np.maximum((low - tap[row]) / (low + 1e-6), (tap[row] - high) / (high + 1e-6))
            expected[row, number] = excess.clip(0).sum()
    np.testing.assert_allclose(fitted("gram").signatures(IMAGES), expected, rtol=5e-3, atol=5e-3)


def test_the_columns_of_one_pass(fitted, look, train):
    (logits, taps), (_, seen) = look(IMAGES), look(train[0])

    def distance(view, tap, labels=train[1]):
        return distances(view(taps[tap]), view(seen[tap]), labels)

    def mean(maps):
        return maps.mean(axis=(2, 3))

    def roughness(maps):
        return sum(np.abs(np.diff(maps, axis=axis)).sum(axis=(2, 3)) for axis in (2, 3))

    radius = np.linalg.norm(mean(taps[2]) - mean(seen[2]).mean(axis=0), axis=1)
    expected = [
        -logsumexp(logits, axis=1),
        logsumexp(logits, axis=1),
        (logits.mean(axis=1) - logits.max(axis=1)) / radius,
        distance(mean, 2) - distance(mean, 2, 0 * train[1]),
        np.log(distance(mean, 2) / distance(mean, 2, 0 * train[1])),
        np.log(distance(lambda maps: normalize(mean(maps)), 2)),
        np.log(distance(mean, 2) / taps[2].var(axis=(2, 3)).mean(axis=1)),
        np.log(distance(mean, 1) / taps[1].var(axis=(2, 3)).mean(axis=1)),
        np.log(distance(mean, 1)),
        np.log(distance(lambda maps: normalize(maps.max(axis=(2, 3))), 1)),
        np.log(distance(roughness, 0)),
    ]
    np.testing.assert_allclose(
        fitted("one-pass").signatures(IMAGES).T, expected, rtol=5e-3, atol=0.02
    )


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_calibrated_and_scores_outliers_higher(method, fitted, look):
    unseen = toy.pictures(1000, seed=8)[0]
    # Sky alone, with no shape to go by.
    skies = np.linspace(0.6, 0.3, 32)[:, None, None] + np.random.default_rng(0).normal(
        0, 0.02, (100, 32, 32, 3)
    )

    result = fitted(method).score(np.concatenate([unseen / 255, skies]))

    low, high = betabinom(1000, 5, 96).interval(0.999)  # the 5th highest of 100 sets the threshold
    assert low <= result.is_ood[:1000].sum() <= high
    assert ap.metrics(result.score[:1000], result.score[1000:]).auroc > 0.6
    np.testing.assert_array_equal(result.prediction[:200], look(unseen[:200])[0].argmax(axis=1))


@pytest.mark.parametrize("method", ["one-pass", "advprob"])
def test_an_image_scores_the_same_alone_among_others_and_from_threads(method, fitted):
    detector = fitted(method)
    together = detector.signatures(IMAGES[:13])
    with ThreadPoolExecutor(4) as pool:
        alone = np.concatenate(list(pool.map(detector.signatures, IMAGES[:13, None])))
    is_clean = [measurement.probe is None for measurement in detector.plan.measurements]
    np.testing.assert_allclose(alone[:, is_clean], together[:, is_clean], rtol=1e-3, atol=1e-3)
    toy.assert_probed_alike(alone, together, rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(detector.signatures(IMAGES[:13]), together)


def test_four_devices_give_the_rows_of_one(fitted, saved, tmp_path):
    np.save(tmp_path / "images.npy", IMAGES[:13])
    code = f"""import jax, numpy, advprob_jax as ap
jax.config.update("jax_enable_x64", True)  # a host program's own settings
detector = ap.load_detector({str(saved)!r})
assert len(detector.classifier.hardware.devices) == 4
rows = [detector.signatures({str(tmp_path / "images.npy")!r} + cut) for cut in ("[:1]", "")]
numpy.save({str(tmp_path / "rows.npy")!r}, numpy.concatenate(rows))"""
    toy.succeed(toy.python("-c", code, JAX_NUM_CPU_DEVICES="4"))
    expected = fitted("advprob").signatures(IMAGES[[0, *range(13)]])
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), expected, atol=1e-3)
