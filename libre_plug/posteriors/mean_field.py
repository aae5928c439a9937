"""Mean field: a Gaussian for each weight, trained by Bayes by Backprop (Blundell et al. 2015)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.posteriors.base import Posterior, PosteriorConfig, check_jitter
from libre_plug.posteriors.gaussians import Gaussians, NormalTable, Prior
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.torch_internals import (
    disable_compilation,
    get_parameter,
    substitute_parameters,
)

_LOG_STD_OFFSETS, _INITIAL_LOG_STDS = "libre_spread", "libre_start"
_SCORING, _TRAINING, _FRESH = range(3)


@dataclass(frozen=True)
class MeanFieldConfig(PosteriorConfig):
    """The settings of a mean field.

    Attributes:
        jitter: Each initial std, as a fraction of its tensor's root mean square.
        weights: The paths of the Gaussian parameters within the converted block.
        kl_scale: The factor on the summed KL term.
    """

    jitter: float
    weights: Sequence[str] = field(repr=False)
    prior: Prior
    kl_scale: float
    kind = "mean_field"
    is_stochastic = trains_weights = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_jitter(self.jitter)
        object.__setattr__(self, "weights", tuple(self.weights))
        if isinstance(self.prior, dict):  # From JSON.
            object.__setattr__(self, "prior", Prior(**self.prior))

    def create_posterior(self, *args: Any) -> MeanFieldPosterior:
        return MeanFieldPosterior(self, *args)

    def find_mismatches(self, block: nn.Module, tensor_count: int) -> list[str]:
        parameters = dict(block.named_parameters())
        return [f"it has no '{path}'" for path in self.weights if path not in parameters]

    def get_weight_decay(self, trunk_weight_decay: float) -> float:
        return 0.0  # The KL term already decays the means.


@dataclass(eq=False)
class MeanFieldPosterior(Posterior[MeanFieldConfig]):
    """Runs the block under one draw of its weights in training, and C fixed draws at inference.

    The block may be the whole model. Its weights serve as the means, and it gains two tensors:

    - `libre_start`, a buffer with the log of each tensor's initial std;
    - `libre_spread`, one parameter with each weight's offset from that log. It starts at zero, so
      small updates are not rounded away and weight decay adds no noise.
    """

    normal_table: NormalTable = field(default_factory=NormalTable)

    @property
    def is_refined(self) -> bool:
        return bool(self.block.get_parameter(_LOG_STD_OFFSETS).any())

    def get_means(self) -> list[Tensor]:
        return [get_parameter(self.block, path) for path in self.config.weights]

    def get_added_parameters(self) -> list[nn.Parameter]:
        return [self.block.get_parameter(_LOG_STD_OFFSETS)]

    def get_candidate_parameters(self) -> list[Tensor]:
        return [*self.get_means(), *self.get_added_parameters()]

    def create_gaussians(self) -> Gaussians:
        initial_log_stds = self.block.get_buffer(_INITIAL_LOG_STDS).tolist()
        return Gaussians(self.get_means(), initial_log_stds, *self.get_added_parameters())

    def compute_kl(self) -> Tensor:
        """Return the scaled KL term. It reuses the stds of the latest training pass."""
        gaussians = self.context.record.statistics.pop(Gaussians, None) or self.create_gaussians()
        return self.config.kl_scale * gaussians.compute_kl(self.config.prior)

    def install(self) -> None:
        means = self.get_means()
        initial_log_stds, offsets = self._create_initial_state(means)
        is_trainable = any(mean.requires_grad for mean in means)
        self.block.register_buffer(_INITIAL_LOG_STDS, initial_log_stds)
        self.block.register_parameter(_LOG_STD_OFFSETS, nn.Parameter(offsets, is_trainable))
        super().install()

    def remove(self, keep: int | str | None) -> None:
        delattr(self.block, _LOG_STD_OFFSETS)
        delattr(self.block, _INITIAL_LOG_STDS)
        super().remove(keep)

    def complete_plain_state(self, state: dict[str, Tensor], prefix: str) -> None:
        keys = [prefix + path for path in self.config.weights]
        if prefix + _LOG_STD_OFFSETS not in state and all(key in state for key in keys):
            initial_state = self._create_initial_state([state[key] for key in keys])
            state[prefix + _INITIAL_LOG_STDS], state[prefix + _LOG_STD_OFFSETS] = initial_state

    @disable_compilation  # Each draw runs a new shallow copy of the block.
    def run(self, arguments: ForwardArguments) -> Tensor:
        return super().run(arguments)

    def run_training(self, arguments: ForwardArguments) -> Tensor:
        gaussians = self.context.record.statistics[Gaussians] = self.create_gaussians()
        return self._run_draw(gaussians, arguments, (_TRAINING, self.context.step))

    def run_candidate(self, index: int, arguments: ForwardArguments) -> Tensor:
        return self._run_draw(self.create_gaussians(), arguments, self._create_key(index))

    def iterate_candidates(self, arguments: ForwardArguments) -> Iterator[Tensor]:
        gaussians, count = self.create_gaussians(), self.context.options.draw_count or self.config.C
        for index in range(count):
            # A block may write to its input, which the other draws still need.
            inputs = arguments if index == count - 1 else arguments.map_tensors(Tensor.clone)
            yield self._run_draw(gaussians, inputs, self._create_key(index))

    def _create_key(self, index: int) -> tuple[int, ...]:
        is_fresh = self.context.options.fresh_draws
        return (_FRESH, *self.create_fresh_key()) if is_fresh else (_SCORING, index)

    def _run_draw(
        self, gaussians: Gaussians, arguments: ForwardArguments, key: tuple[int, ...]
    ) -> Tensor:
        noise = self.normal_table.get_window(gaussians.log_std_offsets, self.seed, key)
        weights = dict(zip(map(id, gaussians.means), gaussians.draw_weights(noise), strict=True))
        block = substitute_parameters(self.block, weights)
        return type(block).forward(block, *arguments.args, **arguments.kwargs)

    def _create_initial_state(self, means: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        # The floors keep the KL term finite for a zero bias and for `jitter=0`.
        sizes = torch.stack([mean.detach().float().square().mean().sqrt() for mean in means])
        log_stds = (self.config.jitter * sizes.clamp_min(1e-2)).clamp_min(1e-18).log()
        offsets = means[0].new_zeros(sum(mean.numel() for mean in means))
        return log_stds.to(offsets.dtype), offsets
