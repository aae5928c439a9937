"""Benign image corruptions, such as recompression, which a detector should not flag."""

import io
import math
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor

from libre_plug.utils.random import create_generator, draw_normal

# Maps uint8 `[B, 1 or 3, H, W]` and an amount to images of the same shape and dtype.
type Corruption = Callable[[Tensor, float], Tensor]

_NOISE_SEED = 5


def _apply_per_image(transform: Callable[[Image.Image, float], Image.Image]) -> Corruption:
    def corrupt_images(images: Tensor, amount: float) -> Tensor:
        arrays = images.permute(0, 2, 3, 1).squeeze(3).numpy()
        result = np.stack([np.asarray(transform(Image.fromarray(x), amount)) for x in arrays])
        return torch.from_numpy(result).view(*arrays.shape[:3], -1).permute(0, 3, 1, 2).contiguous()

    return corrupt_images


@_apply_per_image
def compress_jpeg(image: Image.Image, quality: float) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=round(quality))
    return Image.open(file)


@_apply_per_image
def resize(image: Image.Image, factor: float) -> Image.Image:
    smaller = image.resize((math.ceil(image.width * factor), math.ceil(image.height * factor)))
    return smaller.resize(image.size)


@_apply_per_image
def blur(image: Image.Image, radius: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


@_apply_per_image
def sharpen(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Sharpness(image).enhance(factor)


@_apply_per_image
def brighten(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


def add_noise(images: Tensor, std: float) -> Tensor:
    """Add Gaussian noise with a fixed seed. `std` is in 8-bit levels."""
    noise = draw_normal(images.shape, create_generator(_NOISE_SEED)).mul_(std)
    return noise.add_(images).round_().clamp_(0, 255).byte()


# `evaluate` reports a false-alarm rate under each of these names.
BENIGN_CORRUPTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "JPEG 60": lambda images: compress_jpeg(images, 60),
    "resize to 75%": lambda images: resize(images, 0.75),
    "blur, 1 px": lambda images: blur(images, 1),
    "sharpen 2x": lambda images: sharpen(images, 2),
    "brighten 1.2x": lambda images: brighten(images, 1.2),
    "noise, sigma 2": lambda images: add_noise(images, 2),
    "noise, sigma 8": lambda images: add_noise(images, 8),
}
