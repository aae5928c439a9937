"""The result of `calibrate`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from libre_plug.errors import require
from libre_plug.utils.records import normalize_fields

_MAX_INPUT_ELEMENTS = 3 * 8192**2


def count_required_images(false_alarm_rate: float) -> int:
    message = f"false_alarm_rate must be in (0, 1), such as 0.05, got {false_alarm_rate}."
    require(0 < false_alarm_rate < 1, message)
    return max(1, math.ceil(1 / false_alarm_rate - 1 - 1e-9))


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` measured. It holds no tensor, so EMAs and `half()` cannot change it.

    Attributes:
        false_alarm_rate: The fraction of clean images that may be flagged.
        scores: The clean images' scores, ascending.
        shapes: The smallest and the largest input shape among them, without the batch axis.
        probe: The log-variances of synthetic inputs at calibration, to detect a changed model.
        scorer_digest: A hash of the scorer's tensors at calibration.
        image_hashes: Those of the clean images, so that `evaluate` can exclude them.
        min_content_side: The smallest long side of an image within its padding, if a host pads.
    """

    false_alarm_rate: float
    scores: Sequence[float] = field(repr=False)
    shapes: Sequence[Sequence[int]]
    probe: Sequence[Sequence[float]] = field(repr=False)
    scorer_digest: str | None = field(default=None, repr=False)
    image_hashes: Sequence[int] = field(default=(), repr=False)
    min_content_side: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        normalize_fields(self)
        scores, (low, high) = list(self.scores), self.shapes
        count = count_required_images(self.false_alarm_rate)
        require(len(scores) >= count, f"scores must have at least {count} values.")
        require(all(map(math.isfinite, scores)), "scores must be finite.")
        require(scores == sorted(scores), "scores must be in ascending order.")
        sides = list(zip(low, high, strict=True))
        is_valid = all(type(a) is type(b) is int and 0 < a <= b for a, b in sides)
        is_valid = is_valid and bool(sides) and math.prod(high) <= _MAX_INPUT_ELEMENTS
        require(is_valid, f"shapes must be the bounds of an input shape, got {self.shapes}.")
        is_matrix = len({len(row) for row in self.probe}) == 1
        is_finite = all(math.isfinite(value) for row in self.probe for value in row)
        require(is_matrix and is_finite, "probe must be a matrix of finite values.")
        require(all(type(x) is int for x in self.image_hashes), "image_hashes must be integers.")

    @property
    def allowed_alarms(self) -> int:
        """How many of the n + 1 possible ranks of a new clean score are flagged."""
        return math.floor(self.false_alarm_rate * (len(self.scores) + 1) + 1e-9)

    @property
    def threshold(self) -> float:
        """A score above this is flagged."""
        return self.scores[-self.allowed_alarms]

    def covers_shape(self, shape: Sequence[int]) -> bool:
        bounds = zip(*self.shapes, shape, strict=False)
        return all(low <= size <= high for low, high, size in bounds)

    def describe_shapes(self) -> str:
        return " to ".join(map(str, sorted(set(map(tuple, self.shapes)))))
