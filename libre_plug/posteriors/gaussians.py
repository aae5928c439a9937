"""Sampling a Gaussian for each weight, and their KL term, in few passes over memory.

The gradients are written out. With autograd's intermediates, each as large as the model, the two
operations cost more than half of a plain training step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from libre_plug.errors import ConversionError, require
from libre_plug.utils import torch_internals
from libre_plug.utils.modules import Transient
from libre_plug.utils.random import RandomPurpose, create_generator, draw_normal
from libre_plug.utils.records import normalize_fields

_PURPOSE_COUNT, _WINDOW_COUNT = 3, 2**20


@dataclass(frozen=True)
class Prior:
    """The Gaussian towards which the KL term of a mean-field posterior pulls every weight."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        normalize_fields(self, ConversionError)
        require(math.isfinite(self.mean), f"mean must be finite, got {self.mean}.", ConversionError)
        require(0 < self.std < math.inf, f"std must be > 0, got {self.std}.", ConversionError)


@dataclass(frozen=True)
class Gaussians:
    """A weight in `means[i]` has the std `exp(initial_log_stds[i] + its log_std_offsets entry)`.

    `log_std_offsets` is one vector over all the tensors, each in its logical order.
    """

    means: Sequence[Tensor]
    initial_log_stds: Sequence[float]
    log_std_offsets: Tensor

    def split_vector(self, vector: Tensor) -> list[Tensor]:
        """Return views of a vector like `log_std_offsets`, with the shapes of the means."""
        parts = vector.split([mean.numel() for mean in self.means])
        return [part.view(mean.shape) for part, mean in zip(parts, self.means, strict=True)]

    @cached_property
    @torch.no_grad()
    def std(self) -> Tensor:
        """A vector like `log_std_offsets`, in at least float32."""
        dtype = torch.promote_types(self.log_std_offsets.dtype, torch.float32)
        log_std = self.log_std_offsets.to(dtype, copy=True)
        torch_internals.foreach_add_(self.split_vector(log_std), self.initial_log_stds)
        return log_std.exp_()

    def draw_weights(self, noise: Tensor) -> Sequence[Tensor]:
        """Return the reparameterized weights `mean + std * noise`."""
        return _Sample.apply(self, noise, self.log_std_offsets, *self.means)

    def compute_kl(self, prior: Prior) -> Tensor:
        """Return KL(posterior ‖ prior), summed over the weights."""
        return _Divergence.apply(self, prior, self.log_std_offsets, *self.means)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gaussians: Gaussians, noise: Tensor, *leaves: Tensor) -> Any:
        ctx.gaussians = gaussians
        ctx.save_for_backward(gaussians.std, noise)
        stds, noises = map(gaussians.split_vector, (gaussians.std, noise))
        return tuple(
            torch.addcmul(mean, *factors, out=torch.empty_like(mean))
            for mean, *factors in zip(gaussians.means, stds, noises, strict=True)
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        offset_gradient = torch.mul(*ctx.saved_tensors)
        torch_internals.foreach_multiply_(ctx.gaussians.split_vector(offset_gradient), gradients)
        return None, None, offset_gradient, *gradients


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gaussians: Gaussians, prior: Prior, *leaves: Tensor) -> Tensor:
        std = gaussians.std
        centered = [mean.to(std.dtype) for mean in gaussians.means]
        if prior.mean:
            centered = list(torch_internals.foreach_subtract(centered, prior.mean))
        ctx.precision = prior.std**-2
        ctx.save_for_backward(std, *centered)
        vectors = map(torch.flatten, [*gaussians.split_vector(std), *centered])
        squares = torch.stack([vector @ vector for vector in vectors]).sum()
        constant = sum(
            mean.numel() * (math.log(prior.std) - log_std - 0.5)
            for mean, log_std in zip(centered, gaussians.initial_log_stds, strict=True)
        )
        offsets = gaussians.log_std_offsets.sum(dtype=std.dtype)
        return squares * ctx.precision / 2 - offsets + constant

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> Any:
        std, *centered = ctx.saved_tensors
        factor = scale.item() * ctx.precision
        offset_gradient = torch.addcmul(-scale, std, std, value=factor)
        return None, None, offset_gradient, *torch_internals.foreach_multiply(centered, factor)


class NormalTable(Transient):
    """Standard normal numbers, of which each draw reads one window.

    Generating them for each draw would cost more than the forward pass of a small batch. A draw
    is still an exact sample, and gives each weight a different number than other windows do.
    """

    def __init__(self) -> None:
        self._numbers: Tensor | None = None

    def get_window(self, like: Tensor, seed: int, key: tuple[int, ...]) -> Tensor:
        """`key[0]` is the purpose, from 0 to 2. Two purposes never get the same window."""
        numbers = self._numbers
        if numbers is None or numbers.device != like.device:
            with torch.inference_mode(False):
                size = len(like) + _PURPOSE_COUNT * _WINDOW_COUNT
                numbers = draw_normal((size,), create_generator(seed)).to(like.device)
            self._numbers = numbers
        offset = create_generator(seed, *key, RandomPurpose.POSTERIOR).initial_seed()
        start = key[0] * _WINDOW_COUNT + offset % _WINDOW_COUNT
        return numbers[start : start + len(like)]
