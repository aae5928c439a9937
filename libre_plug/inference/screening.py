"""Rejecting calibration images that would make the threshold useless."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from libre_plug.errors import InputError

_MAX_CONSTANT_FRACTION = 0.1
# In interquartile ranges: how far outliers lie above the median, and above the next lower score.
_MIN_DISTANCE, _MIN_GAP = 4.0, 1.0
# One or two high scores are often just the tail of the clean distribution.
_FACTORS_BY_OUTLIER_COUNT = {1: 2.5, 2: 1.75}
# A smaller range, as a learned score or a log-variance, means only that the images are alike.
_MIN_RANGE, _MIN_LOG_RANGE = 0.5, 0.1
_MAX_NAMED_IMAGES = 20


@dataclass(frozen=True)
class ScoredImage:
    """One calibration image. `name` is its file, or its index in the data."""

    name: str
    score: float
    is_constant: bool
    shape: tuple[int, ...]
    content_side: int | None


def check_clean_images(images: Sequence[ScoredImage], alarm_count: int, *, use_log: bool) -> None:
    """Raise if many images are constant, or if the threshold would be an outlier's score.

    Args:
        alarm_count: The threshold is the score of this rank from the top.
        use_log: The scores are variances, which are compared on a logarithmic scale.
    """
    constant = [image for image in images if image.is_constant]
    if len(constant) > _MAX_CONSTANT_FRACTION * len(images):
        raise _create_error(constant, "have a single colour, so real images would be flagged")
    if len(images) < 8:  # Quartiles of fewer mean nothing.
        return
    ranked = sorted(images, key=lambda image: image.score)
    scores = np.array([image.score for image in ranked])
    scores = np.log(scores.clip(1e-30)) if use_log else scores
    lower, median, upper = np.quantile(scores, [0.25, 0.5, 0.75])
    spread = max(upper - lower, _MIN_LOG_RANGE if use_log else _MIN_RANGE)
    for count in range(len(scores) // 4, alarm_count - 1, -1):
        unit = spread * _FACTORS_BY_OUTLIER_COUNT.get(count, 1)
        distance, gap = scores[-count] - median, scores[-count] - scores[-count - 1]
        if distance > _MIN_DISTANCE * unit and gap > _MIN_GAP * unit:
            cause = "score far above the others, as attacked images do, so attacks would pass"
            raise _create_error(ranked[-count:], cause)


def _create_error(images: Sequence[ScoredImage], cause: str) -> InputError:
    names = [image.name for image in images]
    listed = ", ".join(names[:_MAX_NAMED_IMAGES]) + ", ..." * (len(names) > _MAX_NAMED_IMAGES)
    return InputError(
        f"{len(names)} calibration images {cause}: {listed}. Remove them, or accept them with "
        "allow_outliers=True (--allow-outliers)."
    )
