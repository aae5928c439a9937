"""Synthetic inputs whose results identify how a model behaves. They are part of the format."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from libre_plug.conversion.state import ConvertedModel
from libre_plug.conversion.validation import generate_trial_inputs
from libre_plug.data.pixels import PixelScale
from libre_plug.inference.ensemble import get_main_tensor
from libre_plug.utils.modules import eval_mode, move_to_model, no_autocast

_RATES = (0.002, 0.01, 0.05, 0.25)
# The mean change in a log-variance that rounding can explain.
_TOLERANCE, _BFLOAT16_TOLERANCE = 0.02, 0.06
_OUTPUT_VALUE_COUNT, _OUTPUT_TOLERANCE = 64, 0.1


def run_probe(converted: ConvertedModel, shape: Sequence[int]) -> tuple[Tensor, Any]:
    """Return the log-variances `[4, parts]` and the output for four chirps of rising frequency."""
    index = torch.arange(4 * math.prod(shape), dtype=torch.float64, device="cpu").view(4, *shape)
    rates = index.new_tensor(_RATES).float().view(4, *[1] * len(shape))
    rows, columns = (index // shape[-1]) % 509, index % shape[-1]
    pixels = 0.5 + 0.3 * (rates * (rows + 1) * (columns + 3)).sin() + 0.1 * (index**2 % 257).sin()
    root, scale = converted.root, converted.config.pixel_scale or PixelScale()
    inputs = move_to_model(scale.to_input(pixels.float()), root)
    with converted.context.preserve_record(), eval_mode(root), torch.no_grad(), no_autocast(inputs):
        output = root(inputs)
        parts = torch.cat(list(converted.get_variance_parts().values()), 1)
    return parts.clamp_min(1e-30).log().cpu(), output


def matches_probe(converted: ConvertedModel, shape: Sequence[int], expected: Any) -> bool:
    """Return whether the probe's log-variances are the `expected` ones, up to rounding."""
    actual = run_probe(converted, shape)[0]
    is_bfloat16 = move_to_model(actual, converted.root).dtype == torch.bfloat16
    return _is_close(actual, expected, _BFLOAT16_TOLERANCE if is_bfloat16 else _TOLERANCE)


def create_fingerprint(converted: ConvertedModel) -> dict[str, Any] | None:
    """Return the probe's results as plain data, or None if the model takes no known shape."""
    calibration = converted.state.calibration
    trial_shapes = (x.shape[1:] for x in generate_trial_inputs(converted.root, None))
    for shape in calibration.shapes[1:] if calibration else trial_shapes:
        try:
            log_variances, outputs = _measure_fingerprint(converted, shape)
        except Exception:  # An input of the wrong size can fail in any way.
            continue
        if log_variances.isfinite().all() and outputs.isfinite().all():
            values = {"log_variances": log_variances.tolist(), "outputs": outputs.tolist()}
            return {"shape": list(shape), **values}
    return None


def matches_fingerprint(converted: ConvertedModel, fingerprint: dict[str, Any]) -> bool:
    log_variances, outputs = _measure_fingerprint(converted, fingerprint["shape"])
    tolerance = _OUTPUT_TOLERANCE * outputs.square().mean().sqrt().item()
    has_same_variances = _is_close(log_variances, fingerprint["log_variances"], _BFLOAT16_TOLERANCE)
    return has_same_variances and _is_close(outputs, fingerprint["outputs"], tolerance)


def _measure_fingerprint(converted: ConvertedModel, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    log_variances, output = run_probe(converted, shape)
    values = get_main_tensor(output).reshape(len(_RATES), -1)[:, :_OUTPUT_VALUE_COUNT]
    return log_variances, values.to("cpu", torch.float32)


def _is_close(actual: Tensor, expected_values: Any, tolerance: float) -> bool:
    expected = actual.new_tensor(expected_values)
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().mean(0).max() <= tolerance)
