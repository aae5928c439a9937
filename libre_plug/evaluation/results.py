"""The results of an evaluation, as plain data. The field names are the keys of a JSON report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class AttackAccuracy:
    """The top-1 accuracy under one attack. `family` is the attack's name without its steps."""

    name: str
    family: str
    eps: float
    steps: int | None
    images: int
    accuracy: float


@dataclass(frozen=True)
class ClassifierMetrics:
    """One classifier's accuracy and calibration. `bins` is the output of `metrics.reliability`."""

    images: int
    accuracy: float
    ece: float
    mce: float
    bins: list[tuple[float, float, int]]
    attacked: list[AttackAccuracy]


@dataclass(frozen=True)
class RobustnessResults:
    """`standings` maps each model's name to its metrics, and `model` lists the names."""

    model: str
    notes: list[str]
    standings: dict[str, ClassifierMetrics]


@dataclass(frozen=True)
class DetectorMetrics:
    """One detector against one attack. A metric with too few images behind it is None.

    Attributes:
        auroc: All clean images against all attacked ones, as in the paper.
        interval: Its 95% confidence interval.
        auroc_successful: The AUROC on successful attacks.
        detected_at_1, detected_at_5: The true-positive rate at 1% and 5% false alarms.
        evaded: The fraction of attacks that succeed and are not flagged.
    """

    auroc: float
    interval: tuple[float, float]
    auroc_successful: float | None
    detected_at_1: float | None
    detected_at_5: float | None
    evaded: float | None


@dataclass(frozen=True)
class AttackResult:
    """`success` and `evaded` are fractions of the images that were predicted correctly before."""

    name: str
    eps: float
    images: int
    adaptive: bool
    success: float | None
    detectors: dict[str, DetectorMetrics]
    scores: list[float] = field(repr=False)


@dataclass(frozen=True)
class DetectionResults:
    """A detector's metrics. `docs/evaluation.md` defines each.

    Attributes:
        accuracy: Top-1 and top-5, mAP, or verification metrics, "before" and "after" conversion
            where they are known. For an object detector also under each attack.
        false_alarms: The fraction flagged, by benign corruption (or "clean") and by detector.
        false_alarm_interval: The 95% interval of the score's false-alarm rate on clean images.
        worst_adaptive: `(eps, fraction, image count)` per budget: the fraction of images on which
            any of the adaptive attacks succeeds and is not flagged.
        robustness: For a classifier with labels, its accuracy under attack and its calibration.
    """

    model: str
    notes: list[str]
    images: int
    harmless_images: int
    false_alarm_rate: float
    threshold: float
    accuracy: dict[str, dict[str, float]]
    false_alarms: dict[str, dict[str, float]]
    false_alarm_interval: tuple[float, float]
    attacks: list[AttackResult]
    worst_adaptive: list[tuple[float, float, int]]
    clean_scores: list[float] = field(repr=False)
    similarity: list[list[float]] = field(repr=False)
    robustness: RobustnessResults | None = field(repr=False)
