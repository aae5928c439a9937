"""What all posteriors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from libre_plug.data.regions import PositionWeights
from libre_plug.errors import ConversionError, require
from libre_plug.posteriors.context import ForwardContext
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.records import normalize_fields
from libre_plug.utils.torch_internals import add_persistent_hook

MAX_CANDIDATE_COUNT = 10_000
# Each rewrites a block's entries of an earlier format in a `state_dict` that is being loaded.
STATE_UPGRADES: list[Callable[[Any, dict[str, Tensor], str], None]] = []


@dataclass(frozen=True)
class BlockSpec:
    """One converted block: its module path, and its output's channel axis and channel count."""

    name: str
    axis: int = 1
    channels: int = 0

    def __post_init__(self) -> None:
        normalize_fields(self, ConversionError)
        require(self.axis in (1, -1), f"axis must be 1 or -1, got {self.axis}.", ConversionError)


@dataclass(frozen=True)
class PosteriorConfig(ABC):
    """The settings of a posterior with C candidates.

    Attributes:
        kind: Its name in checkpoints and summaries.
        is_stochastic: The candidates are draws from a distribution, so more can be drawn.
        preserves_output: `model(x)` is the plain model's output, and decides in place of Eq. 4.
        trains_weights: Refinement changes weights, so the plain model cannot be recovered.
        needs_feature_shape: A block can be converted only if a trial input reaches it.
    """

    C: int
    kind: ClassVar[str]
    is_stochastic: ClassVar[bool] = False
    preserves_output: ClassVar[bool] = False
    trains_weights: ClassVar[bool] = False
    needs_feature_shape: ClassVar[bool] = True

    def __post_init__(self) -> None:
        normalize_fields(self, ConversionError)
        require(
            2 <= self.C <= MAX_CANDIDATE_COUNT,
            f"C must be an integer from 2 to {MAX_CANDIDATE_COUNT:,}, got {self.C!r}. "
            "A variance needs at least 2 candidates.",
            ConversionError,
        )

    @abstractmethod
    def create_posterior(
        self, block: nn.Module, spec: BlockSpec, context: ForwardContext, seed: int
    ) -> Posterior: ...

    def find_faults(self, model: nn.Module, name: str) -> Iterator[str]:
        """Yield each reason why this posterior cannot convert the block at the path `name`."""
        yield from ()

    def check_blocks(self, blocks: dict[str, nn.Module]) -> None:  # noqa: B027
        """Raise or warn about the selection as a whole."""

    def find_mismatches(self, block: nn.Module, tensor_count: int) -> list[str]:
        """Return why a checkpoint with this config and `tensor_count` cannot be installed."""
        return []

    def get_weight_decay(self, trunk_weight_decay: float) -> float:
        """Return the candidates' weight decay, λ/C in Algorithm 1."""
        return trunk_weight_decay / self.C


def check_jitter(jitter: float) -> None:
    require(0 <= jitter <= 1, f"jitter must be in [0, 1], got {jitter!r}.", ConversionError)


def feature_variance(
    samples: Iterable[Tensor], position_weights: PositionWeights | None = None
) -> tuple[Tensor, Tensor]:
    """Eq. 5, averaged over elements: return the mean `[B, ...]` and variance `[B]` of T features.

    The sums are taken about the first sample, in at least float32, so that a small variance
    survives rounding and only one other sample is in memory at a time.
    """
    remaining = iter(samples)
    first = next(remaining)
    origin = first.to(torch.promote_types(first.dtype, torch.float32))
    weights = position_weights.get_weights(first.shape) if position_weights else None
    total, squares, count = torch.zeros_like(origin), origin.new_zeros(len(origin)), 1
    for sample in remaining:
        offset, count = sample - origin, count + 1
        total, squares = total + offset, squares + _compute_mean_square(offset, weights)
    variance = (squares - _compute_mean_square(total, weights) / count) / max(count - 1, 1)
    return (origin + total / count).to(first.dtype), variance.float()


def _compute_mean_square(x: Tensor, weights: Tensor | None) -> Tensor:
    if weights is not None:
        return (x.square().mean(1).flatten(1) * weights[:, 0]).sum(1)
    return x.square().mean(tuple(range(1, x.ndim))) if x.ndim > 1 else x.square()


@dataclass(eq=False)
class Posterior[Config: PosteriorConfig](ABC):
    """Runs the candidates of one block, which keeps its identity, its class and its keys.

    By default the posterior overrides the block's `forward` on the instance, so the block's hooks
    fire once around all candidates. In eval mode it returns the candidates' mean feature and
    records their variance `[B, 1]`.

    Attributes:
        block_forward: The instance-level `forward` that a host gave the block, if any.
    """

    config: Config
    block: nn.Module
    spec: BlockSpec
    context: ForwardContext
    seed: int
    block_forward: Callable[..., Tensor] | None = None

    @property
    @abstractmethod
    def is_refined(self) -> bool: ...

    @abstractmethod
    def run_candidate(self, index: int, arguments: ForwardArguments) -> Tensor:
        """Return the feature under one candidate."""

    @abstractmethod
    def run_training(self, arguments: ForwardArguments) -> Tensor:
        """Return the feature that the host receives in train mode."""

    def describe(self) -> str:
        return f"{self.config.C} {self.config.kind} candidates"

    def get_added_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that the plain block lacks, which an optimizer must update."""
        return []

    def get_candidate_parameters(self) -> list[Tensor]:
        """Return the parameters that `param_groups` assigns to the candidates."""
        return []

    def get_frozen_modules(self) -> list[nn.Module]:
        """Return the modules that run in eval mode even in a training pass."""
        return []

    def install(self) -> None:
        self.block_forward = vars(self.block).get("forward")
        vars(self.block)["forward"] = self
        add_persistent_hook(self.block, "load_state_dict_pre", self.prepare_load)

    def reinstall_forward(self) -> None:
        """Override `forward` again if a host has rebound it, as fusing BatchNorm does."""
        forward = vars(self.block).get("forward")
        # A method that is still named `forward` is a wrapper, which calls this posterior.
        if isinstance(forward, MethodType) and forward.__name__ != "forward":
            self.block_forward, vars(self.block)["forward"] = forward, self

    def check_removable(self, keep: int | str | None) -> None:  # noqa: B027
        """Raise if `remove` would discard trained weights."""

    def remove(self, keep: int | str | None) -> None:
        """Remove the tensors that `install` added, and restore the block's `forward`."""
        vars(self.block).pop("forward", None)
        if self.block_forward:
            vars(self.block)["forward"] = self.block_forward

    def prepare_load(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """The block's `load_state_dict` pre-hook."""
        self.upgrade_state(state, prefix)
        self.complete_plain_state(state, prefix)

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        for upgrade in STATE_UPGRADES:
            upgrade(self, state, prefix)

    def complete_plain_state(self, state: dict[str, Tensor], prefix: str) -> None:  # noqa: B027
        """If `state` is that of the plain block, add the entries of unrefined candidates."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.run(ForwardArguments(args, kwargs))

    def run(self, arguments: ForwardArguments) -> Tensor:
        if self.context.options.plain_blocks:
            return self.run_plain_block(arguments)
        if self.block.training:
            return self.run_training(arguments)
        batch_size = self.context.options.fan_out_batch_size
        if not batch_size:
            return self.run_inference(arguments)
        if len(arguments.batch) == batch_size:
            features = list(self.iterate_candidates(arguments))
            return torch.cat([self.reduce_candidates(arguments, features), *features])
        # An earlier block has fanned out, so each candidate has its own rows.
        starts = range(0, len(arguments.batch), batch_size)
        common, *groups = (arguments.select_rows(slice(i, i + batch_size)) for i in starts)
        features = [self.run_candidate(index, group) for index, group in enumerate(groups)]
        return torch.cat([self.run_inference(common), *features])

    def run_inference(self, arguments: ForwardArguments) -> Tensor:
        return self.reduce_candidates(arguments, self.iterate_candidates(arguments))

    def run_plain_block(self, arguments: ForwardArguments) -> Tensor:
        """Run the block's own `forward`, without its hooks."""
        if self.block_forward:
            return arguments.pass_to(self.block_forward)
        return type(self.block).forward(self.block, *arguments.args, **arguments.kwargs)

    def compute_candidate_features(self, block_arguments: ForwardArguments) -> list[Tensor]:
        """Return every candidate's feature, given the arguments of the block."""
        return list(self.iterate_candidates(block_arguments))

    def iterate_candidates(self, arguments: ForwardArguments) -> Iterator[Tensor]:
        count = self.context.options.draw_count or self.config.C
        return (self.run_candidate(index, arguments) for index in range(count))

    def reduce_candidates(self, arguments: ForwardArguments, features: Iterable[Tensor]) -> Tensor:
        """Record the measurement, and return the feature that the host receives."""
        mean, variance = feature_variance(features, self.context.record.position_weights)
        self.context.record_block(self.spec.name, mean, variance[:, None])
        return mean

    def create_fresh_key(self) -> tuple[int, int]:
        """Return a key for a random stream that no earlier draw of this block has used."""
        counts, name = self.context.fresh_draw_counts, self.spec.name
        counts[name] = counts.get(name, 0) + 1
        return self.context.step, counts[name]
