"""Metrics from the measurements of clean and attacked images."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from libre_plug import metrics
from libre_plug.evaluation import baselines
from libre_plug.evaluation.measurements import Measurements
from libre_plug.evaluation.results import (
    AttackAccuracy,
    AttackResult,
    ClassifierMetrics,
    DetectorMetrics,
)
from libre_plug.evaluation.threats import Threat
from libre_plug.tasks import Task

# A true-positive rate is reported only if this many clean images exceed its threshold.
_MIN_FALSE_ALARM_COUNT = 5


@dataclass(frozen=True)
class AttackRun:
    """The measurements of one threat's attacked images, and its targets if it has any."""

    threat: Threat
    measurements: Measurements
    targets: Tensor | None


@dataclass(frozen=True)
class DetectionScorer:
    """Compares sets of measurements with those of the clean images.

    Attributes:
        labels: The true labels, or those derived from the clean predictions.
        false_alarm_rate: The model's, which also sets the baselines' thresholds.
        reference: The measurements that KD and LID compare with, or None to omit both.
        baseline_names: The selected baselines.
    """

    task: Task
    clean: Measurements
    labels: Tensor
    false_alarm_rate: float
    reference: Measurements | None
    baseline_names: tuple[str, ...]

    def compute_false_alarm_rates(self, measurements: Measurements) -> dict[str, float]:
        return {
            name: _compute_rate(self._get_flags(name, measurements, self.clean.scores[name], x))
            for name, x in measurements.scores.items()
        }

    def compute_false_alarm_interval(self) -> tuple[float, float]:
        """Return the 95% Clopper-Pearson interval of the score's rate on clean images."""
        from scipy.stats import binomtest

        interval = binomtest(int(self.clean.flagged.sum()), len(self.clean.flagged)).proportion_ci()
        return float(interval.low), float(interval.high)

    def score_attack(self, run: AttackRun) -> AttackResult:
        threat, measurements = run.threat, run.measurements
        was_correct, succeeded = self._compute_outcome(run)
        scores = {name: (self.clean.scores[name], x) for name, x in measurements.scores.items()}
        for name in self.baseline_names:
            if name in baselines.TRAINED_BASELINES and self.reference:
                pair = self.clean, measurements
                features = (_compute_features(name, x, self.reference) for x in pair)
                scores[name] = baselines.cross_validate_scores(*features)
        detectors = {}
        for name, (clean, attacked) in scores.items():
            auroc = metrics.auroc(clean, attacked)
            evaded = succeeded & ~self._get_flags(name, measurements, clean, attacked)
            detectors[name] = DetectorMetrics(
                auroc,
                metrics.auroc_interval(auroc, len(clean), len(attacked)),
                metrics.auroc(clean, attacked[succeeded]) if succeeded.any() else None,
                _compute_true_positive_rate(clean, attacked, 0.01),
                _compute_true_positive_rate(clean, attacked, 0.05),
                _compute_rate(evaded[was_correct]) if was_correct.any() else None,
            )
        return AttackResult(
            name=threat.format_name(self.task.attack_prefixes),
            eps=threat.eps,
            images=len(succeeded),
            adaptive=threat.adaptive,
            success=_compute_rate(succeeded[was_correct]) if was_correct.any() else None,
            detectors=detectors,
            scores=measurements.scores["score"].tolist(),
        )

    def compute_worst_adaptive(self, runs: list[AttackRun]) -> list[tuple[float, float, int]]:
        """Return `DetectionResults.worst_adaptive`, over the images common to a budget's runs."""
        rows, runs = [], [run for run in runs if run.threat.adaptive]
        for eps in sorted({run.threat.eps for run in runs}):
            same_budget = (run for run in runs if run.threat.eps == eps)
            evaded = [self._compute_outcome(x)[1] & ~x.measurements.flagged for x in same_budget]
            n = min(map(len, evaded))
            was_correct = self.task.compute_quality(self.clean.predictions[:n], self.labels[:n]) > 0
            if was_correct.any():
                any_evaded = torch.stack([x[:n] for x in evaded]).any(0)
                rows.append((eps, _compute_rate(any_evaded[was_correct]), int(was_correct.sum())))
        return rows

    def _compute_outcome(self, run: AttackRun) -> tuple[Tensor, Tensor]:
        """Return which images were predicted correctly before, and on which the attack succeeds."""
        predictions, compute_quality = run.measurements.predictions, self.task.compute_quality
        labels = self.labels[: len(predictions)]
        clean_quality = compute_quality(self.clean.predictions[: len(predictions)], labels)
        if run.targets is None:
            succeeded = compute_quality(predictions, labels) <= clean_quality / 2
        else:
            succeeded = compute_quality(predictions, run.targets) == 1
        return clean_quality > 0, (clean_quality > 0) & succeeded

    def _get_flags(self, name: str, source: Measurements, clean: Tensor, scores: Tensor) -> Tensor:
        if name == "score":
            return source.flagged
        return ~(scores <= metrics.compute_threshold(clean, self.false_alarm_rate))


def compute_classifier_metrics(
    logits: Tensor, labels: Tensor, attacked_logits: dict[Threat, Tensor]
) -> ClassifierMetrics:
    """Return the accuracy on clean and attacked images, and the calibration on clean ones."""

    def compute_top1(logits: Tensor) -> float:
        return _compute_rate(logits.argmax(1) == labels[: len(logits)])

    attacked = [
        AttackAccuracy(x.name, replace(x, steps=None).name, x.eps, x.steps, len(z), compute_top1(z))
        for x, z in attacked_logits.items()
    ]
    p = logits.double().softmax(1)
    calibration = metrics.ece(p, labels), metrics.mce(p, labels), metrics.reliability(p, labels)
    return ClassifierMetrics(len(labels), compute_top1(logits), *calibration, attacked)


def _compute_features(name: str, measurements: Measurements, reference: Measurements) -> Tensor:
    """Return the inputs of the logistic regression of "kd" or "lid", `[n, features]`."""
    if name == "lid":
        layers = zip(measurements.features, reference.features, strict=True)
        return torch.stack([baselines.estimate_intrinsic_dimension(*pair) for pair in layers], 1)
    return baselines.compute_kernel_density(
        measurements.features[-1],
        measurements.predictions.argmax(1),
        reference.features[-1],
        reference.predictions.argmax(1),
        class_count=reference.predictions.shape[1],
    )[:, None]


def _compute_rate(mask: Tensor) -> float:
    return mask.double().mean().item()


def _compute_true_positive_rate(clean: Tensor, attacked: Tensor, rate: float) -> float | None:
    has_enough_images = len(clean) * rate >= _MIN_FALSE_ALARM_COUNT
    return metrics.detection_rate(clean, attacked, rate) if has_enough_images else None
