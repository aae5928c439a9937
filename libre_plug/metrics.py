"""Metrics for attack detection, face verification and confidence calibration."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from libre_plug.data.batches import check_labels
from libre_plug.data.pixels import to_cpu_float64
from libre_plug.errors import InputError

type Scores = Tensor | ArrayLike


def auroc(clean: Scores, attacked: Scores) -> float:
    """Return the probability that an attacked image outscores a clean one, ties counting half.

    A non-finite score ranks highest, since the detector flags it.
    """
    from sklearn.metrics import roc_auc_score

    negatives, positives = to_score_array(clean), to_score_array(attacked)
    is_attacked = np.r_[np.zeros(len(negatives)), np.ones(len(positives))]
    return float(roc_auc_score(is_attacked, np.r_[negatives, positives]))


def auroc_interval(value: float, clean: int, attacked: int) -> tuple[float, float]:
    """Return a 95% interval for an AUROC measured on `clean` and `attacked` images.

    It inverts a test on the Hanley-McNeil variance, with the two counts pooled. Unlike a
    bootstrap interval, it has a nonzero width when `value` is 1.
    """
    from scipy.optimize import brentq

    def compute_excess(a: float) -> float:
        inflation = 1 + ((clean + attacked) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))
        return abs(a - value) - 1.96 * math.sqrt(a * (1 - a) * inflation / (clean * attacked))

    low = brentq(compute_excess, 0, value - 1e-12) if value > 1e-9 else 0.0
    return low, brentq(compute_excess, value + 1e-12, 1) if value < 1 - 1e-9 else 1.0


def detection_rate(clean: Scores, attacked: Scores, false_alarm_rate: float = 0.05) -> float:
    """Return the true-positive rate at the lowest threshold that meets `false_alarm_rate`."""
    return float(np.mean(to_score_array(attacked) > compute_threshold(clean, false_alarm_rate)))


def compute_threshold(clean: Scores, false_alarm_rate: float) -> float:
    """Return the lowest value that at most a fraction `false_alarm_rate` of `clean` exceeds."""
    if not 0 <= false_alarm_rate < 1:
        raise InputError(f"false_alarm_rate must be in [0, 1), got {false_alarm_rate}.")
    descending = np.sort(to_score_array(clean))[::-1]
    return float(descending[math.floor(false_alarm_rate * len(descending) + 1e-9)])


def best_threshold(scores: Scores, same: Scores) -> float:
    """Return the threshold of highest verification accuracy, midway between adjacent scores."""
    values, matched = to_score_array(scores), to_score_array(same) > 0
    levels = np.unique(values)
    thresholds = np.r_[levels[0] - 1, (levels[1:] + levels[:-1]) / 2, levels[-1] + 1]
    true_rejects = np.searchsorted(np.sort(values[~matched]), thresholds)
    false_rejects = np.searchsorted(np.sort(values[matched]), thresholds)
    return float(thresholds[(true_rejects - false_rejects).argmax()])


def verification_accuracy(scores: Scores, same: Scores, folds: Scores) -> float:
    """Return the accuracy by LFW's protocol: each fold uses the best threshold of the others."""
    values, matched, fold = to_score_array(scores), to_score_array(same) > 0, to_score_array(folds)
    is_correct = [
        (values[test] > best_threshold(values[~test], matched[~test])) == matched[test]
        for test in (fold == index for index in np.unique(fold))
    ]
    return float(np.concatenate(is_correct).mean())


def reliability(
    probabilities: Scores, labels: Scores, bins: int = 10
) -> list[tuple[float, float, int]]:
    """Return the mean confidence, accuracy and count of each non-empty bin (Guo et al. 2017).

    `probabilities` is `[n, classes]`. Bin m holds the confidences in `((m - 1) / bins, m / bins]`.
    """
    values = probabilities if isinstance(probabilities, Tensor) else np.asarray(probabilities)
    original = torch.as_tensor(values, device="cpu").detach()
    p, targets = original.double(), torch.as_tensor(labels, device="cpu")
    if p.ndim != 2 or not len(p):
        raise InputError(f"probabilities must be [n >= 1, classes], got shape {tuple(p.shape)}.")
    if not ((p >= 0).all() and (p.sum(1) - 1).abs().max() < 2e-2):
        raise InputError("probabilities must be >= 0 and sum to 1 in each row, not logits.")
    if targets.shape != p.shape[:1]:
        raise InputError(f"labels must have shape ({len(p)},), got {tuple(targets.shape)}.")
    if bins < 1:
        raise InputError(f"bins must be >= 1, got {bins}.")
    targets = check_labels(targets, p.shape[1])
    confidence, predicted = p.max(1)
    # Edges in the precision of `probabilities`, so that 0.3 lies on its edge and not above it.
    edges = (torch.arange(1, bins, dtype=torch.float64) / bins).to((original * 1.0).dtype)
    bin_index, correct = torch.bucketize(confidence, edges.double()), predicted == targets
    return [
        (confidence[mask].mean().item(), correct[mask].double().mean().item(), int(mask.sum()))
        for mask in (bin_index == index for index in bin_index.unique())
    ]


def ece(probabilities: Scores, labels: Scores, bins: int = 10) -> float:
    """Return the expected calibration error: |confidence - accuracy| per bin, weighted by count."""
    confidence, accuracy, counts = np.array(reliability(probabilities, labels, bins)).T
    return float(np.average(abs(confidence - accuracy), weights=counts))


def mce(probabilities: Scores, labels: Scores, bins: int = 10) -> float:
    """Return the maximum calibration error: the largest |confidence - accuracy| of any bin."""
    return max(abs(a - b) for a, b, _ in reliability(probabilities, labels, bins))


def to_score_array(scores: Scores) -> NDArray[np.float64]:
    """Convert to a float64 vector in which non-finite scores rank highest."""
    values = to_cpu_float64(scores).numpy()
    if values.ndim != 1 or not len(values):
        raise InputError(f"scores must be one per image, at least one, got shape {values.shape}.")
    return np.where(np.isfinite(values), values, 1e300)
