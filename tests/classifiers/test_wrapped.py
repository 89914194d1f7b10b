import jax
import numpy as np
import pytest
from flax import linen, nnx

import advprob_jax as ap
from tests import toy

SHAPE, KERNEL = (32, 32, 3), np.random.default_rng(0).normal(size=(96, 3)).astype(np.float32)


def rows(x):
    embedding = x.mean(axis=2).reshape(len(x), -1)
    return embedding @ KERNEL, embedding


class Normed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return rows(self.norm(x))


class Dense(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(3, use_bias=False)(rows(x)[1]), {"pixels": x, "rows": rows(x)[1]}


@pytest.mark.parametrize(
    ("model", "variables"),
    [(rows, None), (Normed(), None), (Dense(), {"params": {"Dense_0": {"kernel": KERNEL}}})],
)
def test_each_kind_of_model_gives_its_logits_and_a_detector(model, variables, val):
    classifier = ap.wrap_classifier(model, SHAPE, variables=variables)
    np.testing.assert_allclose(classifier.logits(val[0]), rows(val[0] / 255)[0], atol=1e-3)
    assert ap.fit(classifier, val=val[0]).score(toy.static(20)).is_ood.all()


def test_its_detector_opens_only_with_the_same_classifier(val, tmp_path):
    classifier = ap.wrap_classifier(rows, SHAPE)
    detector = ap.fit(classifier, val=val[0], method="energy")
    detector.save(path := tmp_path / "detector")

    reopened = ap.load_detector(path, ap.wrap_classifier(rows, SHAPE))

    np.testing.assert_array_equal(reopened.score(val[0]).score, detector.score(val[0]).score)
    with pytest.raises(ap.InputError, match="not stored"):
        ap.load_detector(path)
    with pytest.raises(ap.InputError, match="weights or its preprocessing differ"):
        ap.load_detector(path, ap.wrap_classifier(lambda x: rows(1 - x), SHAPE))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: jax.nn.softmax(rows(x)[0]), "return logits"),
        (lambda x: rows(x - x.mean(axis=0)), "evaluation mode"),
        (Dense(), "variables="),
    ],
)
def test_a_model_that_would_give_wrong_scores_is_refused(model, message):
    with pytest.raises(ap.InputError, match=message):
        ap.wrap_classifier(model, SHAPE)


def test_a_thousand_classes_with_few_images_each_stay_sound():
    random = np.random.default_rng(0)
    centres = random.random((1000, 2048), np.float32) * 0.8
    kernel = (centres - 0.4).T / 10

    def nearest(x):
        return (x.reshape(len(x), -1) - 0.4) @ kernel, x.reshape(len(x), -1)

    def draw(middles):
        return (middles + 0.2 * random.random(middles.shape, np.float32)).reshape(-1, 32, 64, 1)

    train = draw(np.r_[centres, centres[:500]])
    detector = ap.fit(ap.wrap_classifier(nearest, (32, 64, 1)), train, draw(centres[::10]))

    assert detector.score(draw(centres[1::5])).is_ood.mean() < 0.2
    assert detector.score(draw(random.random((50, 2048), np.float32) * 0.8)).is_ood.all()
