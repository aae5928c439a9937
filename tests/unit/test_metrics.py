import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

import libre_plug as libre
from libre_plug import metrics

score_lists = st.lists(st.integers(-5, 5).map(lambda n: n * 1e3), min_size=1, max_size=30)


@given(score_lists, score_lists)
def test_auroc_equals_pairwise_comparison(clean, attacked):
    comparisons = [(a > c) + (a == c) / 2 for a in attacked for c in clean]
    assert metrics.auroc(clean, attacked) == pytest.approx(np.mean(comparisons))


@given(score_lists, score_lists, st.sampled_from([0, 0.05, 0.1, 0.5]))
def test_detection_rate_is_a_point_on_the_roc_curve(clean, attacked, rate):
    is_attacked = [0] * len(clean) + [1] * len(attacked)
    fpr, tpr, _ = roc_curve(is_attacked, clean + attacked, drop_intermediate=False)
    assert metrics.detection_rate(clean, attacked, rate) == tpr[fpr <= rate].max()


def test_auroc_accepts_tiny_and_non_finite_scores():
    clean = torch.tensor([1e-9, 2e-9], requires_grad=True)
    assert metrics.auroc(clean, torch.tensor([3e-9, torch.nan]).bfloat16()) == 1
    with pytest.raises(libre.InputError, match="at least one"):
        metrics.auroc([], [1])


@pytest.mark.parametrize("true_auroc", [0.2, 0.7, 0.99])
def test_interval_covers_true_auroc(true_auroc):
    rng, shift = np.random.default_rng(0), norm.ppf(true_auroc) * 2**0.5
    measured = (metrics.auroc(rng.normal(size=200), rng.normal(shift, size=50)) for _ in range(300))
    intervals = np.array([metrics.auroc_interval(value, 200, 50) for value in measured])
    assert np.mean((intervals[:, 0] <= true_auroc) & (true_auroc <= intervals[:, 1])) >= 0.92
    assert np.diff(intervals).mean() < 0.2


def test_interval_of_perfect_auroc_has_nonzero_width():
    assert 0.9 < metrics.auroc_interval(1, 100, 20)[0] < metrics.auroc_interval(1, 500, 200)[0] < 1
    assert metrics.auroc_interval(0, 100, 20)[1] > 0


def test_calibration_errors_match_worked_example():
    confidence = torch.tensor([1.0, 0.95, 0.7, 0.65, 0.55])
    probabilities = torch.stack([confidence, 1 - confidence], 1)
    labels = torch.tensor([0, 1, 0, 0, 1])
    # A confidence on a bin's upper edge, as 1 and 0.7 are, belongs to that bin.
    gaps, counts = np.array([0.975 - 0.5, 1 - 0.675, 0.55]), np.array([2, 2, 1])
    assert metrics.ece(probabilities, labels) == pytest.approx(gaps @ counts / 5)
    assert metrics.mce(probabilities.tolist(), labels.tolist()) == pytest.approx(0.55)
    with pytest.raises(libre.InputError, match="not logits"):
        metrics.ece(3 * probabilities, labels)


def test_reliability_equals_scikit_learn_curve():
    probabilities, labels = (3 * torch.randn(500, 7)).softmax(1), torch.randint(7, (500,))
    confidence, predicted = probabilities.double().max(1)
    accuracy, mean = calibration_curve(predicted == labels, confidence, n_bins=10)
    actual = np.array(metrics.reliability(probabilities, labels))
    np.testing.assert_allclose(actual[:, :2], np.stack([mean, accuracy], 1))


def test_verification_matches_exhaustive_threshold_search():
    same, folds = np.arange(60) % 2 == 0, np.arange(60) // 20
    scores = np.random.default_rng(0).normal(size=60) + 1.5 * same
    best = max(((scores > t) == same).mean() for t in scores)
    assert ((scores > metrics.best_threshold(scores, same)) == same).mean() == best
    assert 0.6 < metrics.verification_accuracy(scores, same, folds) <= best
    assert metrics.verification_accuracy(same + 5 * (folds == 0), same, folds) < 0.9
