"""Shared FADE: candidate c is `z + B_c A z`, a low-rank offset from the block's output z."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.errors import ConversionError, require
from libre_plug.posteriors.base import Posterior, PosteriorConfig
from libre_plug.utils.modules import ForwardArguments, no_autocast
from libre_plug.utils.random import RandomPurpose, create_generator, draw_normal
from libre_plug.utils.torch_internals import add_persistent_hook


@dataclass(frozen=True)
class SharedConfig(PosteriorConfig):
    """`rank` is the number of rows of A. Each block caps it at its channel count."""

    rank: int
    kind = "shared"
    preserves_output = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.rank >= 1,
            f"rank must be an integer >= 1, or None for full candidates, got {self.rank!r}.",
            ConversionError,
        )

    def create_posterior(self, *args: Any) -> SharedPosterior:
        return SharedPosterior(self, *args)


def project_features(directions: Tensor, features: Tensor) -> Tensor:
    """Return `A z`, `[B, r, positions]`, for A `[r, d]` and z `[B, d, positions]`."""
    return directions.expand(features.shape[0], -1, -1).bmm(features)


class SharedPosterior(Posterior[SharedConfig]):
    """A forward hook, whose `arguments` are the block's output z. It records `A z`.

    z is the candidates' mean, so the model's output never changes. A is the block's buffer
    `libre_directions`, which the scorer registers and fits together with its own tensors.
    """

    is_refined = True  # The scorer knows whether A is fitted.

    @property
    def rank(self) -> int:
        return min(self.config.rank, self.spec.channels)

    def describe(self) -> str:
        return f"{super().describe()} of rank {self.rank}"

    def create_random_directions(self) -> Tensor:
        noise = draw_normal((self.rank, self.spec.channels), create_generator(self.seed))
        return noise * 0.1 / math.sqrt(self.rank)

    def install(self) -> None:
        module = _find_output_module(self.block)
        add_persistent_hook(module, "forward", self.process_output)
        # torch.compile ignores added hooks, and would reuse a graph of the plain model. It does
        # check for an instance-level `forward`, so the module gets its own method as one.
        vars(module).setdefault("forward", module.forward)
        add_persistent_hook(self.block, "load_state_dict_pre", self.prepare_load)

    def reinstall_forward(self) -> None:
        """Do nothing: the block keeps its `forward`."""

    def remove(self, keep: int | str | None) -> None:
        module = _find_output_module(self.block)
        if getattr(module.forward, "__func__", None) is type(module).forward:
            vars(module).pop("forward", None)

    def process_output(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.run(ForwardArguments((output,), {}))

    def run_plain_block(self, arguments: ForwardArguments) -> Tensor:
        return arguments.batch

    run_training = run_plain_block

    def run_inference(self, arguments: ForwardArguments) -> Tensor:
        return self.reduce_candidates(arguments, ())

    def reduce_candidates(self, arguments: ForwardArguments, features: Iterable[Tensor]) -> Tensor:
        output, weights = arguments.batch, self.context.record.position_weights
        sampled = weights.subsample(output) if weights else output
        with no_autocast(output):
            projections = self._project(sampled)
        shape = sampled.movedim(self.spec.axis, 1).shape
        projections = projections.view(shape[0], self.rank, *shape[2:] or (1,))
        self.context.record_block(self.spec.name, output, projections)
        return output

    def run_candidate(self, index: int, arguments: ForwardArguments) -> Tensor:
        return self._add_offset(arguments.batch, self._create_mixers()[index])

    def iterate_candidates(self, arguments: ForwardArguments) -> Iterator[Tensor]:
        return (self._add_offset(arguments.batch, mixer) for mixer in self._create_mixers())

    def compute_candidate_features(self, block_arguments: ForwardArguments) -> list[Tensor]:
        with self.context.preserve_record():
            output = block_arguments.pass_to(self.block.forward)
        return super().compute_candidate_features(ForwardArguments((output,), {}))

    def flatten_positions(self, feature: Tensor) -> Tensor:
        """Return the feature as `[B, d, positions]`, in at least float32."""
        feature = feature.to(torch.promote_types(feature.dtype, torch.float32))
        return feature.movedim(self.spec.axis, 1).unsqueeze(-1).flatten(2)

    def _project(self, feature: Tensor) -> Tensor:
        columns, block = self.flatten_positions(feature), self.block
        return project_features(block.libre_directions.to(columns), columns)  # type: ignore[arg-type]

    def _create_mixers(self) -> Tensor:
        """Return every B_c, `[C, d, r]`. The seed determines them, so they are not stored."""
        generator = create_generator(self.seed, RandomPurpose.POSTERIOR)
        basis = torch.linalg.qr(draw_normal((self.spec.channels, self.rank), generator)).Q
        scales = draw_normal((self.config.C, 1, self.rank), generator)
        return basis * (scales - scales.mean(0)) / scales.std(0)

    def _add_offset(self, feature: Tensor, mixer: Tensor) -> Tensor:
        with no_autocast(feature):
            projections = self._project(feature)
            offset = mixer.to(projections) @ projections
        axis = self.spec.axis
        offset = offset.view(feature.movedim(axis, 1).shape).movedim(1, axis)
        return feature + offset.to(feature.dtype)


def _find_output_module(block: nn.Module) -> nn.Module:
    """Return the module to hook: the block, or the last member of a sequence of blocks.

    Activation checkpointing often calls a sequence's members directly, which skips its hooks. A
    leaf is never chosen, since fusing replaces leaves, nor a module with its own `__deepcopy__`,
    which can drop hooks.
    """
    if isinstance(block, nn.Sequential) and type(block).forward is nn.Sequential.forward:
        members = list(block)
        for last in members[-1:]:
            is_composite = next(last.children(), None) is not None
            if is_composite and members.count(last) == 1 and not hasattr(last, "__deepcopy__"):
                return last
    return block
