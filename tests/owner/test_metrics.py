import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from veilvit_owner.workflow.metrics import figures
from veilvit_shared.intervals import Measured


def answers(random, count, classes=3):
    """Labels, and confidences that are calibrated."""
    confidences = random.dirichlet([0.5] * classes, count).astype(np.float32)
    return (random.random((count, 1)) > confidences.cumsum(axis=1)[:, :-1]).sum(axis=1), confidences


@given(st.integers(0, 50), st.integers(1, 50))
def test_a_shares_interval_is_wilsons(right, wrong):
    found, wanted = Measured.of(right, right + wrong), binomtest(right, right + wrong)
    assert (found.low, found.high) == pytest.approx(wanted.proportion_ci(method="wilson"), abs=1e-6)


def test_the_figures_are_scikit_learns_and_their_intervals_hold_the_truth():
    random = np.random.default_rng(0)
    labels, confidences = answers(random, 20_000)
    true, given = figures(labels, confidences, list("abc")), confidences.argmax(axis=1)
    assert true.balanced_accuracy.value == pytest.approx(
        metrics.balanced_accuracy_score(labels, given)
    )
    assert true.auc.value == pytest.approx(
        metrics.roc_auc_score(labels, confidences, multi_class="ovr")
    )
    assert true.by_class["a"].precision.value == metrics.precision_score(labels == 0, given == 0)
    assert true.by_class["a"].specificity.value == metrics.recall_score(labels != 0, given != 0)
    assert (
        true.calibration_error.high
        < 0.02
        < figures(labels, confidences**0.3, list("abc")).calibration_error.low
    )
    samples = [figures(*answers(random, 60), list("abc")) for _ in range(200)]
    for name in ("accuracy", "balanced_accuracy", "auc"):
        held = [
            getattr(s, name).low <= getattr(true, name).value <= getattr(s, name).high
            for s in samples
        ]
        assert np.mean(held) > 0.88, name


def test_one_photo_gives_wide_intervals_and_no_figure_that_it_can_not_show():
    found = figures(np.array([0]), np.float32([[0.9, 0.1]]), ["a", "b"])
    assert (found.auc, found.by_class["b"].recall, found.by_class["a"].specificity) == (None,) * 3
    assert found.balanced_accuracy.low < 0.3
