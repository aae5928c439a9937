"""Losses, and the ways in which an attack computes or estimates their gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, interpolate, pad

from libre_plug.data.pixels import gaussian_blur
from libre_plug.errors import InputError
from libre_plug.utils.modules import eval_mode
from libre_plug.utils.random import draw_uniform

type Loss = Callable[[Tensor], Tensor]
type GradientEstimator = Callable[[Loss, Tensor, Generator], Tensor]

# About the batch size at which a small network saturates the processor: 16 images of 224 px.
_QUERY_ELEMENT_COUNT = 2_500_000


@dataclass(frozen=True)
class ModelLoss:
    """A loss that calls no module outside `model`, and runs `model` in eval mode.

    Attributes:
        is_stackable: Whether `function` also takes several perturbed copies of its batch,
            concatenated along axis 0.
    """

    function: Loss
    model: nn.Module
    is_stackable: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        with eval_mode(self.model):
            return self.function(images)


def compute_gradient(loss: Loss, images: Tensor, generator: Generator | None = None) -> Tensor:
    """Return the gradient of each image's loss. No parameter's `.grad` is modified."""
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        return backpropagate(evaluate_loss(loss, images), images)


def compute_diverse_input_gradient(loss: Loss, images: Tensor, generator: Generator) -> Tensor:
    """Eq. 16: with probability 0.5, differentiate through a downscaling (to >= 90%) and padding."""
    coin, size_draw, top_draw, left_draw = draw_uniform((4,), generator).tolist()
    if coin >= 0.5:
        return compute_gradient(loss, images)
    H, W = _get_spatial_size(images)
    h, w = (max(1, int(side * (0.9 + 0.1 * size_draw))) for side in (H, W))
    top, left = int(top_draw * (H - h + 1)), int(left_draw * (W - w + 1))
    margins = left, W - w - left, top, H - h - top
    return compute_gradient(
        lambda x: loss(pad(interpolate(x, (h, w), mode="bilinear"), margins)), images
    )


def compute_affine_gradient(loss: Loss, images: Tensor, generator: Generator) -> Tensor:
    """Differentiate through a random rotation (<= 10 degrees), zoom and shift (<= 10% each)."""
    H, W = _get_spatial_size(images)
    rotation, zoom, shift_x, shift_y = draw_uniform((4, len(images)), generator) * 2 - 1
    angle, zoom = rotation * torch.pi / 18, 1 + zoom / 10
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    matrices = torch.stack([cos, -sin * H / W, shift_x / 5, sin * W / H, cos, shift_y / 5], 1)
    grid = affine_grid(matrices.view(-1, 2, 3).to(images), list(images.shape), align_corners=False)
    return compute_gradient(
        lambda x: loss(grid_sample(x, grid, "bilinear", "border", False)), images
    )


def smooth_gradient(gradient: Tensor) -> Tensor:
    """Eq. 17, with a 7x7 Gaussian kernel that spans three standard deviations each way."""
    return gaussian_blur(gradient, 7, 1.0)


def compute_smoothed_gradient(loss: Loss, images: Tensor, generator: Generator) -> Tensor:
    _get_spatial_size(images)
    return smooth_gradient(compute_gradient(loss, images))


def estimate_spsa_gradient(
    loss: Loss, images: Tensor, generator: Generator, *, q: int = 64, sigma: float = 1e-3
) -> Tensor:
    """Eq. 19: estimate the gradient from 2q evaluations of the loss, with no backward pass."""
    total = torch.zeros_like(images)
    is_stackable = isinstance(loss, ModelLoss) and loss.is_stackable
    chunk_size = max(1, _QUERY_ELEMENT_COUNT // images.numel()) if is_stackable else 1
    with torch.no_grad():
        for start in range(0, q, chunk_size):
            shape = min(chunk_size, q - start), *images.shape
            u = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
            u = u.mul_(2).sub_(1).to(images)
            above, below = (
                evaluate_loss(loss, images.add(u, alpha=step).flatten(0, 1))
                for step in (sigma, -sigma)
            )
            total += u.mul_((above - below).view(*shape[:2], *[1] * (images.ndim - 1))).sum(0)
    return _check_finite(total / (2 * sigma * q))


def evaluate_loss(loss: Loss, images: Tensor) -> Tensor:
    """Return `loss(images)`, which must have shape `[B]`."""
    values = loss(images)
    if values.shape != images.shape[:1]:
        raise InputError(
            f"loss must return one value per image, got shape {tuple(values.shape)} for "
            f'{len(images)} images. Use reduction="none".'
        )
    return values


def backpropagate(values: Tensor, images: Tensor, *, retain_graph: bool = False) -> Tensor:
    """Return the gradient of `values.sum()` with respect to `images`."""
    if values.requires_grad:
        gradient = torch.autograd.grad(values.sum(), images, None, retain_graph, allow_unused=True)
        if gradient[0] is not None:
            return _check_finite(gradient[0])
    raise InputError("loss has no gradient with respect to images. Remove no_grad or detach.")


def _check_finite(gradient: Tensor) -> Tensor:
    if not gradient.sum().isfinite():
        raise InputError(
            "loss has a NaN or infinite gradient. Check the weights, use float32, "
            "and avoid a square root at zero."
        )
    return gradient


def _get_spatial_size(images: Tensor) -> tuple[int, int]:
    if images.ndim != 4:
        raise InputError(f"This attack needs [B, channels, H, W], got {tuple(images.shape)}.")
    return images.shape[2], images.shape[3]
