"""The learned score's small network, and the pixel filters that provide part of its input.

A model's first layers attenuate the high frequencies in which a perturbation of one grey level is
visible. Filters on the input measure those, and their energies are pooled like the blocks'.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from libre_plug.data.pixels import is_image_batch

FILTER_COUNT, FILTER_SIZE, HIDDEN_WIDTH = 32, 5, 32
LAYER_NAMES = ("hidden_weight", "hidden_bias", "output_weight", "output_bias")
_PATCHES_PER_LONG_SIDE = 44
# In squared grey levels. Rounding to 8 bits gives a photograph several times this energy.
PIXEL_ENERGY_FLOOR = 0.05


def to_rgb_batch(inputs: Tensor) -> Tensor:
    """Return float32 `[B, 3, H, W]`. Inputs that are no grey or colour images become zeros."""
    if not is_image_batch(inputs) or min(inputs.shape[2:]) < FILTER_SIZE:
        return inputs.new_zeros(inputs.shape[0], 3, FILTER_SIZE, FILTER_SIZE, dtype=torch.float32)
    return inputs.float() if inputs.shape[1] == 3 else inputs.float().expand(-1, 3, -1, -1)


def get_filter_stride(images: Tensor) -> int:
    """Return an odd stride, which cannot align with JPEG's blocks."""
    return int(max(images.shape[2:])) // _PATCHES_PER_LONG_SIDE | 1


def apply_filters(filters: Tensor, inputs: Tensor) -> Tensor:
    """Return the filter responses, `[B, FILTER_COUNT, h, w]`."""
    images = to_rgb_batch(inputs)
    return torch.conv2d(images, filters, stride=get_filter_stride(images))


def multiply_exactly(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix` without the rounding of TF32, and independently of the batch size."""
    return (rows[:, :, None] * matrix).sum(1)


def compute_logit(
    layers: Mapping[str, Tensor],
    log_statistics: Tensor,
    multiply: Callable[[Tensor, Tensor], Tensor] = multiply_exactly,
) -> Tensor:
    """Return the network's output `[B]` for `[B, inputs]`, in which the filters come first."""
    hidden = multiply(log_statistics, layers["hidden_weight"]) + layers["hidden_bias"]
    output = multiply(nn.functional.silu(hidden), layers["output_weight"])
    return (output + layers["output_bias"])[:, 0]


def compute_noise_penalty(log_noise_threshold: Tensor, log_energy: Tensor) -> Tensor:
    """Return the noise penalty `[B]`: `4 * log1p(100 * relu(log_energy - threshold))`."""
    return 4 * (100 * (log_energy - log_noise_threshold).relu()).log1p()
