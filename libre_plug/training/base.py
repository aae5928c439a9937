"""The interfaces that each posterior's training implements."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Generator, Tensor

from libre_plug.conversion.state import ConvertedModel
from libre_plug.data.batches import Data
from libre_plug.errors import InputError, StateError
from libre_plug.training.adversarial import Adversary
from libre_plug.utils.distributed import ProcessGroup
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.random import RandomPurpose, create_generator
from libre_plug.utils.records import normalize_fields


@dataclass(frozen=True)
class RefineOptions:
    """The options of `refine` that determine its result."""

    epochs: int | None
    steps: int | None
    lr: float
    trunk_lr: float
    weight_decay: float
    optimizer: str | None
    loss: str | None
    adversary: Adversary | None
    seed: int

    def __post_init__(self) -> None:
        normalize_fields(self)


class Trainer(Protocol):
    """Runs the steps of one `refine` call.

    Attributes:
        default_epochs: The length if none is given. None means a default number of steps.
    """

    default_epochs: int | None

    def start(self, data: Data, step_count: int | None) -> AbstractContextManager[Data]:
        """Enter training and yield the data to iterate. On an error, restore the model."""

    def step(self, index: int, images: Tensor, labels: Any) -> None: ...

    def finish(self) -> None:
        """Called after the last step, before the context of `start` exits."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class TrainingStrategy:
    """How one posterior is trained. The defaults suit one that has nothing to train."""

    def __init__(self, converted: ConvertedModel) -> None:
        self.converted = converted

    def compute_penalty(self, arguments: ForwardArguments, generator: Generator) -> Tensor:
        """Return the weighted regularizer for the training pass that had these arguments."""
        return arguments.batch.new_zeros(())

    def create_trainer(self, options: RefineOptions, group: ProcessGroup) -> Trainer:
        kind = self.converted.config.posterior.kind
        raise InputError(f"{kind.title()} candidates have nothing to refine. Call calibrate().")

    def get_weight(self, batch: Tensor) -> float:
        """Return the factor on the recipe's regularizer."""
        alpha = self.converted.config.recipe.alpha
        assert alpha is not None  # A conversion fills it in.
        return alpha * self.converted.state.host.get_loss_scale(batch)

    def collect_penalty(self) -> Tensor:
        """Return the regularizer of the pending training pass, or zero outside training."""
        root, context = self.converted.root, self.converted.context
        training, record = self.converted.state.training, context.record
        arguments = training.pending_arguments
        is_validation = arguments is None and record.input_shape and not record.needs_penalty
        if is_validation or not torch.is_grad_enabled():
            return torch.zeros((), device=next(root.parameters(), torch.empty(0)).device)
        if arguments is None:
            raise StateError(
                "There is no training forward pass for penalty() to process. "
                "Call it once after each model(x), on the model that ran."
            )
        training.pending_arguments, training.uncollected_count = None, 0
        if training.attacked_batch:
            arguments = training.attacked_batch.restore_clean_batch(arguments)
        key = self.converted.config.seed, context.step, RandomPurpose.PENALTY
        return self.compute_penalty(arguments, create_generator(*key))
