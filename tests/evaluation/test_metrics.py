import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

import advprob_jax as ap
from advprob_jax.evaluation.metrics import intervals

TIED_SCORES = st.lists(st.integers(0, 12), min_size=1, max_size=50)


def test_the_two_false_positive_rates_differ():
    found = ap.metrics(np.arange(1, 101), [50.5] * 10 + [200] * 90)
    assert found[:4] == pytest.approx((0.95, 0.10, 0.50, 0.90))


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e4, 1), (0, 1e-20), (-1e3, 1e20)])
def test_scores_are_never_squashed_into_ties(shift, scale):
    sides = (np.linspace(start, start + 10, 50, dtype=np.float32) for start in (20, 40))
    assert ap.metrics(*((side + shift) * scale for side in sides)).auroc == pytest.approx(1)


@given(TIED_SCORES, TIED_SCORES)
def test_metrics_are_scikit_learns(inliers, outliers):
    scores = np.array(inliers + outliers)
    is_ood = np.arange(len(scores)) >= len(inliers)
    false, true, _ = oracle.roc_curve(is_ood, scores, drop_intermediate=False)
    missed, accepted, _ = oracle.roc_curve(~is_ood, -scores, drop_intermediate=False)
    expected = [
        oracle.roc_auc_score(is_ood, scores),
        missed[np.argmax(accepted >= 0.95)],
        false[np.argmax(true >= 0.95)],
        1 - missed[np.argmax(accepted >= 0.9)],
        max(true + 1 - false) / 2,
        oracle.auc(*oracle.precision_recall_curve(~is_ood, -scores)[1::-1]),
        oracle.auc(*oracle.precision_recall_curve(is_ood, scores)[1::-1]),
    ]
    assert list(ap.metrics(inliers, outliers)) == pytest.approx(expected)


def test_the_interval_of_two_equal_sets_is_that_of_the_mann_whitney_test():
    scores = np.arange(400)
    low, high = intervals(scores, scores)["auroc"]
    assert (high - low) / 2 == pytest.approx(1.96 * np.sqrt(801 / 12 / 400**2), rel=0.2)
    assert low < 0.5 < high
