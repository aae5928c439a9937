"""`uncertainty`, `verdict` and `predict`."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NoReturn, overload

import torch
from torch import Tensor, nn

from libre_plug.conversion.state import ConvertedModel, get_converted_model
from libre_plug.data.batches import check_input
from libre_plug.errors import StateError
from libre_plug.inference.ensemble import log_posterior_predictive, run_candidates
from libre_plug.inference.logits import is_class_output, to_logits
from libre_plug.inference.staleness import confirm_flagged_batch, get_valid_calibration
from libre_plug.scoring.calibration import Calibration
from libre_plug.utils.modules import eval_mode, move_to_model

# Padding may shrink an image to this fraction of the smallest calibrated one.
_MIN_RELATIVE_CONTENT_SIDE = 0.8


def exceeds_threshold(score: Tensor, threshold: float) -> Tensor:
    """Return the verdict. It fails closed: a score that is not finite is flagged."""
    return score.nan_to_num(math.inf, math.inf, math.inf) > threshold


@dataclass(frozen=True)
class Verdict:
    """One value per image. `p_value` and `flagged` raise unless a calibration applies.

    Attributes:
        score: The value that is thresholded. Higher is more suspicious.
    """

    score: Tensor
    _calibration: Calibration | str = field(repr=False)  # A string says why none applies.

    @cached_property
    def p_value(self) -> Tensor:
        """The fraction of clean images, this one included, that score at least as high."""
        clean = self.score.new_tensor(self._get_calibration().scores)
        higher_count = len(clean) - torch.searchsorted(clean, self.score.detach())
        return (1 + higher_count * self.score.isfinite()) / (len(clean) + 1)

    @cached_property
    def flagged(self) -> Tensor:
        """Whether the score is above the threshold, or is not finite."""
        return exceeds_threshold(self.score, self._get_calibration().threshold)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} has no truth value. Read its .flagged tensor.")

    def _get_calibration(self) -> Calibration:
        if isinstance(self._calibration, str):
            raise StateError(self._calibration)
        return self._calibration


@dataclass(frozen=True)
class Prediction(Verdict):
    """A verdict together with the model's output.

    Attributes:
        output: What `model(x)` returns.
        uncertainty: Eq. 5, `[B]`.
        candidates: On request, the output under each candidate, `[C, B, ...]`.
    """

    output: Any
    uncertainty: Tensor
    candidates: Tensor | None = None
    _logits: Tensor | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        # A copy of `candidates` would no longer show whether the model has normalized them.
        if self.candidates is not None and is_class_output(self.candidates, batch_ndim=2):
            object.__setattr__(self, "_logits", to_logits(self.candidates, batch_ndim=2))

    @property
    def probabilities(self) -> Tensor:
        """Eq. 4, the mean of the candidates' class probabilities, `[B, classes >= 2]`."""
        if self.candidates is None:
            raise StateError("The candidates did not run. Call predict(..., candidates=True).")
        if self._logits is None:
            raise StateError("The model's output is not class scores. Read `candidates` instead.")
        return log_posterior_predictive(self._logits).exp()


@overload
def uncertainty(model: nn.Module, *, per_tap: Literal[False] = False) -> Tensor: ...
@overload
def uncertainty(model: nn.Module, *, per_tap: Literal[True]) -> dict[str, Tensor]: ...
def uncertainty(model: nn.Module, *, per_tap: bool = False) -> Tensor | dict[str, Tensor]:
    """Return the feature variance (Eq. 5) of this thread's latest pass: float32, `[B]`.

    It is a mean over each block's elements, and then over the blocks. With `per_tap`, the result
    maps each converted block's path to its own variance. It is differentiable.
    """
    converted = get_converted_model(model)
    if not (converted.context.options.is_internal or torch.compiler.is_compiling()):
        converted.state.tracker.check_task()
    if per_tap:
        return {name: parts.sum(1) for name, parts in converted.get_variance_parts().items()}
    return converted.compute_uncertainty()


def verdict(model: nn.Module) -> Verdict:
    """Return the verdict on this thread's latest pass, for code that keeps its own `model(x)`.

    It raises `StateError` if another task, thread or copy may have made the pass that is meant.
    """
    converted = get_converted_model(model)
    if converted.context.record.measurements and not converted.context.options.is_internal:
        converted.state.tracker.claim_forward(converted.context.record.end_time)
    return create_verdict(converted)


def create_verdict(converted: ConvertedModel) -> Verdict:
    """Return the verdict on the latest pass, for a caller that has just made that pass itself."""
    score, record = converted.compute_score(), converted.context.record
    calibration = _find_calibration(converted, record.input_shape)
    return Verdict(score, _confirm_calibration(converted, calibration, score))


def predict(model: nn.Module, x: Tensor, *, candidates: bool = False) -> Prediction:
    """Run one eval-mode pass without gradients. Threads and tasks may share the model.

    Args:
        x: A batch as the model takes it. It is moved to the model's device and dtype.
        candidates: Also run the layers after the converted blocks once for each candidate.
    """
    converted = get_converted_model(model)
    root, context, tracker = converted.root, converted.context, converted.state.tracker
    model = converted.state.host.unwrap_pipeline(model)
    is_empty = isinstance(x, Tensor) and x.ndim > 1 and not len(x)
    x = move_to_model(x if is_empty else check_input(x, root, converted.config.pixel_scale), root)
    # Before the pass, so that the caller's own hooks see `x` last if the probe has to run.
    calibration = _find_calibration(converted, tuple(x.shape))
    previous_record = context.record
    tracker.discard_latest()
    with eval_mode(root), torch.no_grad():
        output, outputs = run_candidates(converted, x) if candidates else (model(x), None)
        if context.record is previous_record:
            raise StateError(
                f"This {type(model).__name__} did not run its converted model in this thread. "
                "Pass the converted model itself."
            )
        score = converted.compute_score()
        if len(score) != len(x) or (tracker.is_latest_chunk() and not context.options.is_internal):
            raise StateError(
                f"This {type(model).__name__} does not run its {len(x)} images in one forward "
                "pass. Pass the converted model itself, with one chunk at a time."
            )
        tracker.mark_as_read()
        if context.record.input_shape != x.shape and not candidates:  # A wrapper has resized it.
            calibration = _find_calibration(converted, context.record.input_shape)
        calibration = _confirm_calibration(converted, calibration, score)
        return Prediction(score, calibration, output, converted.compute_uncertainty(), outputs)


def require_calibration(converted: ConvertedModel, input_shape: tuple[int, ...]) -> Calibration:
    """Return the valid calibration for a batch of this shape, or raise `StateError`."""
    if isinstance(calibration := _find_calibration(converted, input_shape), str):
        raise StateError(calibration)
    return calibration


def _find_calibration(
    converted: ConvertedModel, input_shape: tuple[int, ...] | None
) -> Calibration | str:
    """Return the valid calibration for a batch of this shape, or the reason why there is none."""
    calibrations, image_count = converted.state.get_calibrations(), 1
    if calibrations and input_shape:
        image_count, shape = (
            input_shape[0],
            converted.state.host.get_calibration_shape(input_shape[1:]),
        )
        if not (matching := [x for x in calibrations if x.covers_shape(shape)]):
            return (
                "The calibration is for inputs of shape "
                f"{' or '.join(x.describe_shapes() for x in calibrations)}, and these are {shape}. "
                "Resize them alike, or calibrate() with images of this size."
            )
        calibrations = matching
    try:
        return get_valid_calibration(converted, next(iter(calibrations), None), image_count)
    except StateError as error:
        return str(error)


def _confirm_calibration(
    converted: ConvertedModel, calibration: Calibration | str, score: Tensor
) -> Calibration | str:
    """Return `calibration`, or the reason why the results of the latest pass rule it out."""
    if isinstance(calibration, str):
        return calibration
    try:
        confirm_flagged_batch(converted, calibration, score)
    except StateError as error:
        return str(error)
    if (region := converted.context.record.region) is None:
        return calibration
    expected = calibration.min_content_side or max(calibration.shapes[0][1:])
    actual = min(region.get_long_sides(), default=expected)
    if actual >= _MIN_RELATIVE_CONTENT_SIDE * expected:
        return calibration
    return (
        f"The calibration is for images whose long side is at least {expected} px, and within its "
        f"padding one of these has {actual} px. Resize them alike, or calibrate() with such images."
    )
