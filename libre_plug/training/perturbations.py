"""The random perturbations that training uses, in [0, 1] pixel units."""

import math

import torch
from torch import Generator, Tensor

from libre_plug.conversion.config import Recipe
from libre_plug.data.pixels import gaussian_blur
from libre_plug.utils.random import draw_integers, draw_uniform


def sample_recipe_noise(like: Tensor, recipe: Recipe, generator: Generator) -> Tensor:
    """Eq. 9, with one budget for the batch and the occasional blur of Appendix B."""
    fraction, blur_draw, sigma = draw_uniform((3,), generator).tolist()
    assert recipe.noise is not None  # A conversion fills it in.
    low, high = recipe.noise
    noise = (low + fraction * (high - low)) * sample_signed_uniform(like, generator)
    if blur_draw < (recipe.blur or 0) and like.ndim == 4:
        size = 2 * int(draw_integers(5, (), generator)) + 3
        return gaussian_blur(noise, size, 5 * sigma)
    return noise


def sample_signed_uniform(like: Tensor, generator: Generator) -> Tensor:
    return (draw_uniform(like.shape, generator) * 2 - 1).to(like)


def sample_log_uniform(like: Tensor, low: float, high: float, generator: Generator) -> Tensor:
    """Return one value per image, shaped to broadcast against `like`."""
    fractions = draw_uniform((len(like), *[1] * (like.ndim - 1)), generator)
    return (low * torch.exp(fractions * math.log(high / low))).to(like)
