import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import advprob_jax as ap
from advprob_jax.data.opening import open_images
from advprob_jax.detectors.calibration import Calibration
from advprob_jax.detectors.experts import experts
from advprob_jax.detectors.heads import Contrast
from advprob_jax.detectors.methods import make_plan
from advprob_jax.detectors.outliers import attack_outliers
from advprob_jax.detectors.statistics import learn_statistics
from advprob_jax.detectors.summaries import ClassPriors, Gaussians
from benchmarks.reference.probing import to_pixels
from tests import toy


def test_a_folder_alone_gives_a_detector(classifier, val, tmp_path, caplog):
    detector = ap.fit(classifier, val=toy.write_folder(tmp_path, val[0]))
    counts = {role: sum(sources.values()) for role, sources in detector.fitted_on.items()}
    assert counts["train"] + counts["fitting"] + counts["calibration"] == 200
    assert detector.score(toy.static(20)).is_ood.all()
    assert "fitted on synthetic ones" in caplog.text


def test_turns_are_no_outliers_where_nothing_is_upright(classifier, caplog):
    images = np.stack([np.rot90(image, n) for n, image in enumerate(toy.pictures(900)[0])])
    detector = ap.fit(classifier, images[:300], images[300:], outliers="synthetic:turn,noise")
    assert list(detector.fitted_on["outliers"]) == ["synthetic:noise"]
    assert "Left out synthetic:turn" in caplog.text


def test_real_synthetic_and_attacked_outliers_combine(classifier, train, val, files):
    outliers = [files / "static.npz", "synthetic:blur", "bim"]
    detector = ap.fit(
        classifier, train, val, method="mahalanobis", outliers=outliers, epsilon=0.002
    )
    assert list(detector.fitted_on["outliers"]) == list(map(str, outliers))


def test_attacked_outliers_are_wrong_where_their_noisy_copies_are_right(classifier, val):
    made = attack_outliers(classifier, open_images(val[0][:60]), val[1][:60], "bim", seed=0)
    assert len(made.images) == len(made.lookalikes) > 5
    assert (classifier.predict(made.images) != classifier.predict(made.lookalikes)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": toy.static(5)}, "needs at least 38 validation images"),
        ({"val": None}, "never trained on"),
        ({"false_alarm": 5}, "between 0 and 1"),
        ({"method": "magic"}, "Choose from one-pass"),
        ({"outliers": "synthetic:fog"}, "Choose from shuffle"),
        ({"epsilon": 8}, r"pixels of \[0, 1\]"),
        ({"precision": "half"}, "float32 or mixed"),
        ({"method": "advprob", "probes": ["x9"]}, "Choose from x1"),
    ],
)
def test_mistakes_are_named(options, message, classifier, train, val):
    with pytest.raises(ap.InputError, match=message):
        ap.fit(classifier, train, **{"val": val} | options)


def test_training_images_never_calibrate(classifier, train, val, caplog):
    detector = ap.fit(classifier, train, np.r_[train[0][:60], val[0][:80]], method="msp")
    assert len(detector.calibration.scores) == 40
    assert "Left out 60 validation images that are also in train" in caplog.text


def test_a_class_without_training_images_is_reported_and_gives_no_nan(
    classifier, train, val, caplog
):
    two = tuple(part[train[1] < 2] for part in train)
    detector = ap.fit(classifier, two, val, method="mahalanobis-advprob", epsilon=0.002)
    assert "No training image is of class 2" in caplog.text
    assert np.isfinite(detector.score(val[0]).score).all()


def test_epsilon_is_half_of_the_step_that_gives_most_confidence(classifier, network, train, caplog):
    images, grid = (
        np.repeat(toy.pictures(1)[0], 40, axis=0),
        [0.0025, 0.005, 0.01, 0.02, 0.04, 0.08],
    )
    curve = toy.prober(network, *train).shared(to_pixels(images[:1]), grid, probes=1)
    detector = ap.fit(classifier, val=images, method="input-preprocessing")
    assert detector.epsilon == grid[curve.argmax()] / 2
    assert all(f"{step}: " in caplog.text for step in grid)


def test_an_epsilon_at_the_grids_edge_is_pointed_out(val, caplog):
    linear = ap.wrap_classifier(lambda x: x.mean(axis=(1, 2)), (32, 32, 3))
    assert ap.fit(linear, val=val[0], method="odin").epsilon == 0.04
    assert "edge of the grid" in caplog.text


def test_memory_does_not_follow_the_number_of_training_images(tmp_path):
    classifier = ap.wrap_classifier(lambda x: (x[:, 0, 0], x.reshape(len(x), -1)), (8, 8, 3))
    plan, peaks = make_plan("rmds", classifier.tap_names), []
    for count in (2_000, 2_000, 20_000):
        np.save(tmp_path / "train.npy", toy.static(count, side=8))
        tracemalloc.start()
        learn_statistics(classifier, plan, open_images(tmp_path / "train.npy"), None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def distances_from(training, tested, cuts=()):
    summary = Gaussians(2, training.shape[1])
    for rows in np.split(np.arange(len(training)), cuts):
        summary.add(training[rows], rows % 2, rows % 2)
    arrays = summary.finish()
    gaps = ((tested - arrays["centre"]) @ arrays["whitening"])[:, None] - arrays["means"]
    return np.square(gaps).sum(axis=2).min(axis=1)


@given(st.sampled_from([1e-3, 1, 1e3]), st.integers(1, 19))
def test_singular_statistics_are_sound_at_any_scale_and_in_any_chunks(scale, cut):
    vectors = np.random.default_rng(0).normal(5, 1, (40, 64)) * (np.arange(64) % 4 > 0)
    tested = np.r_[vectors[20:], vectors[20:] + 3]
    found = distances_from(scale * vectors[:20], scale * tested, [cut])
    np.testing.assert_allclose(found, distances_from(vectors[:20], tested), rtol=1e-6)
    assert found[:20].max() < found[20:].min()


@given(
    st.lists(st.integers(0, 30), min_size=19, max_size=60),
    st.integers(-2, 62),
    st.floats(0.05, 0.9),
)
def test_p_values_count_ties_and_agree_with_the_threshold(scores, doubled, rate):
    calibration, score = Calibration(np.sort(scores).astype(float), rate), doubled / 2
    expected = (1 + sum(each >= score for each in scores)) / (len(scores) + 1)
    assert calibration.p_values(np.array([score])) == expected
    assert (score > calibration.threshold) == (expected <= rate)


@given(st.integers(0, 100))
def test_experts_catch_each_kind_and_never_fall_as_a_measurement_rises(seed):
    inliers, first, second, rows = np.random.default_rng(seed).normal(size=(4, 200, 3))
    first, second = first + np.array([4, -2, 0]), second + np.array([0, 4, -2])
    plan = make_plan("gram", ["a", "b", "c"])
    head = experts(inliers, [Contrast.of(first), Contrast.of(second)], plan, {})
    assert all(ap.metrics(head(rows), head(kind)).auroc > 0.95 for kind in (first, second))
    assert all((head(rows + step) >= head(rows)).all() for step in np.eye(3))


def test_near_and_far_experts_ignore_each_others_distances(fitted):
    plan, statistics = fitted("one-pass").plan, fitted("one-pass").statistics
    inliers, outliers = np.random.default_rng(0).normal(size=(2, 2000, len(plan.names)))
    names = "synthetic:mix", "synthetic:blur", "mine.npz"
    head = experts(
        inliers, [Contrast(outliers + 1, inliers[:0], name=n) for n in names], plan, statistics
    )
    near, far, own = ({*np.compress(weights > 0, plan.names)} for weights in head.weights.T)
    assert own == {*plan.names}
    assert own - far == {"relative_distance", "log_distance_ratio"}
    assert near & far == {"known_energy", "minus_energy", "indecision"}


def test_a_class_that_the_training_images_rule_out_is_flagged(classifier, val):
    (images, labels), (unseen, kinds) = val, toy.pictures(300, seed=5)
    detector = ap.fit(classifier, val=(images[labels < 2], labels[labels < 2]))
    is_ood = detector.score(unseen).is_ood
    assert is_ood[kinds == 2].mean() > 0.8
    assert is_ood[kinds < 2].mean() < 0.2


@pytest.mark.parametrize(("known", "count", "offset"), [(5, 100, -10.6), (1000, 500, 0)])
def test_only_a_thorough_sample_rules_classes_out(known, count, offset):
    priors, labels = ClassPriors(1000, 1), np.random.default_rng(0).integers(known, size=count)
    priors.add(np.zeros((count, 1)), labels, labels)
    expected = np.where(np.isin(range(1000), labels), 0, offset)
    np.testing.assert_allclose(priors.finish()["offsets"], expected, atol=0.2)


def test_an_explanation_names_the_measurement_that_is_out_of_line(fitted, val):
    detector = fitted("one-pass")
    row = np.median(detector.signatures(val[0]), axis=0, keepdims=True)
    row[0, -1] += 50
    assert detector.explain(row)[0][0] == detector.signature_names[-1]
