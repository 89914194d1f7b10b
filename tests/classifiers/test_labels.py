import numpy as np
import pytest

import advprob_jax as ap
from advprob_jax.classifiers.labels import class_indices
from advprob_jax.data.opening import open_images
from tests import toy


@pytest.mark.parametrize(
    ("names", "how"),
    [
        (toy.NAMES, "name"),
        (("0", "1", "2"), "number"),
        (("a", "b", "c"), "sorted order"),
        (("z", "x", "y"), "the classifier's own predictions"),
    ],
)
def test_class_folders_line_up_with_the_outputs(names, how, classifier, tmp_path, caplog):
    images, labels = toy.pictures(30)
    source = open_images(toy.write_folder(tmp_path, images, labels, names))
    numbers = [int(source.image_name(index)[-7:-4]) for index in range(30)]

    np.testing.assert_array_equal(class_indices(classifier, source), labels[numbers])
    assert f"matched by {how}: " in caplog.text
    assert f"{names[2]} → 2 (disc)" in caplog.text


def test_an_accuracy_near_chance_is_refused(classifier, val):
    shuffled = np.random.default_rng(0).permutation(val[1])
    with pytest.raises(ap.InputError, match=r"near chance.*preprocessing"):
        ap.fit(classifier, val=(val[0], shuffled), method="msp")
