"""The l-infinity and l2 threat models: the step, the projection and the random start."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from libre_plug.utils.random import draw_normal, draw_uniform


@dataclass(frozen=True)
class Norm:
    """The operations that depend on the norm of the budget.

    Attributes:
        steepest: The steepest-ascent step of length 1 for a gradient. Zero for a zero gradient.
        project: The nearest perturbation within a budget.
        sample: A uniform draw from the unit ball, on the CPU.
    """

    steepest: Callable[[Tensor], Tensor]
    project: Callable[[Tensor, float], Tensor]
    sample: Callable[[torch.Size, torch.Generator], Tensor]


def compute_image_mean(x: Tensor) -> Tensor:
    """Return the mean over each image, shaped to broadcast against the batch."""
    return x.mean(tuple(range(1, x.ndim)), keepdim=True)


def normalize_mean_magnitude(x: Tensor) -> Tensor:
    """Divide each image by its mean absolute value, as in Eq. 14. Zero stays zero."""
    return x / compute_image_mean(x.abs()).clamp_min(torch.finfo(x.dtype).tiny)


def _compute_rms(x: Tensor) -> Tensor:
    """Return the normalised l2 norm of Appendix B, `|x| / sqrt(d)`."""
    return compute_image_mean(x.square()).sqrt().clamp_min(torch.finfo(x.dtype).tiny)


def _normalize_rms(x: Tensor) -> Tensor:
    x = normalize_mean_magnitude(x)  # The square of a tiny gradient would underflow.
    return x / _compute_rms(x)


def _sample_l2_ball(shape: torch.Size, generator: torch.Generator) -> Tensor:
    radius = draw_uniform((shape[0], *[1] * len(shape[1:])), generator)
    direction = _normalize_rms(draw_normal(shape, generator))
    return direction * radius ** (1 / shape[1:].numel())


NORMS = {
    "linf": Norm(
        steepest=torch.sign,
        project=lambda delta, eps: delta.clamp(-eps, eps),
        sample=lambda shape, generator: draw_uniform(shape, generator) * 2 - 1,
    ),
    "l2": Norm(
        steepest=_normalize_rms,
        project=lambda delta, eps: delta * (eps / _compute_rms(delta)).clamp_max(1),
        sample=_sample_l2_ball,
    ),
}
