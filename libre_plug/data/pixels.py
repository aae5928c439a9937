"""The map between [0, 1] pixels and model inputs, and validation of image batches."""

import math
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Self

import torch
from torch import Tensor

from libre_plug.errors import InputError


@dataclass(frozen=True)
class PixelScale:
    """`input = (pixels - mean) / std`, with one value per channel or one for all channels."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            values = to_cpu_float64(getattr(self, name))
            object.__setattr__(self, name, tuple(values.flatten().tolist()))
        if not all(map(math.isfinite, self.mean)):
            raise InputError(f"mean must be finite, got {self.mean}.")
        if not all(0 < std < math.inf for std in self.std):
            raise InputError(f"std must be finite and > 0, got {self.std}.")

    @classmethod
    def from_value_range(cls, inputs: Tensor) -> Self:
        """Return the scale that maps the minimum and maximum of `inputs` to 0 and 1."""
        low, high = inputs.min().item(), inputs.max().item()
        span = high - low or 1.0
        return cls((-low / span,), (1 / span,))

    def to_input(self, pixels: Tensor) -> Tensor:
        mean, std = self._broadcast_to(pixels)
        return (pixels - mean) / std

    def to_pixels(self, inputs: Tensor) -> Tensor:
        mean, std = self._broadcast_to(inputs)
        return inputs * std + mean

    def check_channels(self, images: Tensor) -> None:
        if not {len(self.mean), len(self.std)} <= {1, images.shape[1]}:
            raise InputError(
                f"Images of shape {tuple(images.shape)} do not have the channels of {self}. "
                "Pass [B, channels, H, W], or state the model's mean and std."
            )

    def _broadcast_to(self, images: Tensor) -> tuple[Tensor, Tensor]:
        self.check_channels(images)
        shape = (-1,) + (1,) * (images.ndim - 2)
        return images.new_tensor(self.mean).view(shape), images.new_tensor(self.std).view(shape)


def check_batch(images: object, scale: PixelScale | None = None) -> Tensor:
    """Return `images` if it is a batch of finite values that `scale` maps into [0, 1]."""
    if not isinstance(images, Tensor) or not images.is_floating_point():
        actual = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"images must be a floating-point tensor, got {actual}.")
    if images.ndim < 2 or images.numel() == 0:
        raise InputError(
            f"images must be a batch of at least one image, got {tuple(images.shape)}."
        )
    values, axes = images.detach(), (0, *range(2, images.ndim))
    minima, maxima = values.amin(axes).tolist(), values.amax(axes).tolist()
    if not all(map(math.isfinite, minima + maxima)):
        raise InputError("images contains NaN or infinite values. Fix the preprocessing.")
    if scale:
        scale.check_channels(images)
        low, high = (
            reduce(x * std + mean for x, std, mean in zip(xs, cycle(scale.std), cycle(scale.mean)))
            for reduce, xs in ((min, minima), (max, maxima))
        )
        tolerance = max(1e-3, 2 * torch.finfo(images.dtype).eps)
        if low < -tolerance or high > 1 + tolerance:
            raise InputError(
                f"Under {scale} the images span [{low:.3g}, {high:.3g}] in pixel units, not "
                "[0, 1]. Attacks take plain pixels; predict and calibrate take them normalised "
                "once, with the mean and std that the model was converted with."
            )
    return images


def is_image_batch(images: Tensor) -> bool:
    """Return whether `images` is greyscale or colour `[B, channels, H, W]`."""
    return images.ndim == 4 and images.shape[1] in (1, 3)


def to_augmented_pixels(inputs: Tensor, scale: PixelScale) -> Tensor:
    """Convert training inputs to pixels. Augmentation may move a minority outside [0, 1]."""
    pixels = scale.to_pixels(inputs)
    if (pixels - 0.5).abs().median() > 0.6:
        raise InputError(
            f"Most image values are far outside [0, 1] under {scale}. "
            "Normalise the images once, or state the mean and std that you use."
        )
    return pixels


def round_to_8_bits(pixels: Tensor) -> Tensor:
    """Quantise [0, 1] pixels to the 256 levels of an image file."""
    return (pixels * 255).round() / 255


def to_cpu_float64(values: Any) -> Tensor:
    """Move a tensor before converting it, since some devices have no float64."""
    values = values.detach().cpu() if isinstance(values, Tensor) else values
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


def from_uint8(images: Tensor) -> Tensor:
    """Convert uint8 images to float32 pixels in [0, 1], whatever torch's default dtype."""
    return images.float() / 255


def to_uint8(pixels: Tensor) -> Tensor:
    """Convert [0, 1] pixels to uint8 on the CPU."""
    return (pixels.detach() * 255).round().clamp(0, 255).to("cpu", torch.uint8)


def gaussian_blur(images: Tensor, size: int, sigma: float) -> Tensor:
    """Blur `[B, channels, H, W]` with a square kernel of odd `size` and zero padding."""
    offsets = torch.arange(size, dtype=torch.float32, device=images.device) - size // 2
    kernel_1d = (-((offsets / max(sigma, 1e-3)) ** 2) / 2).softmax(0).to(images.dtype)
    kernel = torch.outer(kernel_1d, kernel_1d).expand(images.shape[1], 1, size, size)
    return torch.conv2d(images, kernel, padding=size // 2, groups=images.shape[1])
