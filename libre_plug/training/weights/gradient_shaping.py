"""Computing a regularizer's gradient in advance, and shaping it to suit any optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Large, because each candidate gets only a fraction of the gradient.
_GRADIENT_GAIN = 40.0
# Relative to the norm of its weight. Without clipping, SGD diverges on small blocks.
_MAX_RELATIVE_GRADIENT_NORM = 0.5


def precompute_gradients(loss: Tensor, model: nn.Module) -> Tensor:
    """Return `loss`, with its gradient computed now.

    By the time of the host's backward pass, activation checkpointing would recompute the
    auxiliary pass in other modes and with other candidates.
    """
    if not loss.requires_grad:
        return loss
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients, one = torch.autograd.grad(loss, weights, allow_unused=True), loss.new_ones(())
    used = {weight: x for weight, x in zip(weights, gradients, strict=True) if x is not None}
    return _FixedGradients.apply(loss.detach(), [(x, one) for x in used.values()], *used)


def shape_gradients(loss: Tensor, groups: Sequence[Sequence[Tensor]]) -> Tensor:
    """Return `loss`, with its gradient centred over each group of C weights, scaled and clipped.

    A centred gradient separates the candidates and leaves their mean to the task loss. Otherwise
    it shrinks the mean feature and costs accuracy. It is shaped here and not in the backward
    pass, where an unknown loss scale has already multiplied it.
    """
    if not loss.requires_grad:
        return loss
    groups = [group for group in groups if all(weight.requires_grad for weight in group)]
    weights = [weight for group in groups for weight in group]
    gradients = iter(torch.autograd.grad(loss, weights, materialize_grads=True))
    shaped = [
        x for group in groups for x in _shape_group(group[0], [next(gradients) for _ in group])
    ]
    return _FixedGradients.apply(loss.detach(), shaped, *weights)


@torch.no_grad()
def _shape_group(weight: Tensor, gradients: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Return the C gradients of one weight, each as a direction and a factor."""
    mean = torch.zeros_like(weight)
    for gradient in gradients:
        mean.add_(gradient, alpha=1 / len(gradients))
    centred = [gradient - mean for gradient in gradients]
    norm = torch.stack([gradient.norm() for gradient in centred]).float().square().mean().sqrt()
    # The floor lets a bias that starts at zero change.
    weight_norm = weight.norm().float().clamp_min(1e-2 * weight.numel() ** 0.5)
    factor = (_MAX_RELATIVE_GRADIENT_NORM * weight_norm / norm).clamp_max(_GRADIENT_GAIN)
    return [(gradient, factor) for gradient in centred]


class _FixedGradients(torch.autograd.Function):
    """A value whose gradient to each weight is given, as a direction and a factor."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, pairs: list[tuple[Tensor, Tensor]], *_: Tensor) -> Tensor:
        ctx.save_for_backward(*(tensor for pair in pairs for tensor in pair))
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        pairs = zip(saved[::2], saved[1::2], strict=True)
        return None, None, *(direction * (factor * scale) for direction, factor in pairs)
