"""Detecting data that is evidently not normalized as the model's pixel scale states."""

from torch import Tensor

from libre_plug.data.pixels import PixelScale, is_image_batch
from libre_plug.errors import InputError

# What inputs span if a normalization step is missing or belongs to another model.
_COMMON_RANGES = ((0.0, 1.0), (-1.0, 1.0))
_MAX_OUTSIDE_FRACTION = 0.25  # Augmentation such as random erasing moves fewer out of range.


def check_normalization(inputs: Tensor, scale: PixelScale | None) -> None:
    """Raise if `inputs` fit another common scale, or if many are no pixels under `scale`."""
    if scale is None or not is_image_batch(inputs):
        return
    inputs = inputs.detach().float()
    pixels = scale.to_pixels(inputs)
    outside = ((pixels - 0.5).abs() > 0.6).float().mean().item()
    if outside > _MAX_OUTSIDE_FRACTION:
        raise _create_error(scale, f"{outside:.0%} of their values are far outside [0, 1] under it")
    # Data that fills [0, 1], or has only the 256 levels of an image file, fits the stated scale.
    if pixels.max() - pixels.min() > 0.8 or _is_8_bit(pixels):
        return
    for low, high in _COMMON_RANGES:
        other = (inputs - low) / (high - low)
        minimum, maximum = other.min().item(), other.max().item()
        if (
            minimum > -1e-3
            and maximum < 1 + 1e-3
            and (maximum - minimum > 0.96 or (maximum - minimum > 0.25 and _is_8_bit(other)))
        ):
            raise _create_error(scale, f"they are pixels in [{low:g}, {high:g}]")


def _is_8_bit(pixels: Tensor) -> bool:
    levels = pixels * 255
    return bool((levels - levels.round()).abs().mean() < 0.05)


def _create_error(scale: PixelScale, evidence: str) -> InputError:
    return InputError(
        f"The images are not normalized with the model's {scale}: {evidence}. Normalize them "
        "once, or convert with the pixel_scale= that you use."
    )
