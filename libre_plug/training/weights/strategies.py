"""The training strategies of full candidates and of a mean field."""

from typing import Any

from torch import Generator, Tensor

from libre_plug.conversion.state import ConvertedModel
from libre_plug.errors import StateError
from libre_plug.training.base import RefineOptions, TrainingStrategy
from libre_plug.training.weights.gradient_shaping import shape_gradients
from libre_plug.training.weights.regularizers import compute_contrast_penalty, compute_paper_penalty
from libre_plug.training.weights.trainer import WeightTrainer
from libre_plug.training.weights.update_check import ParameterUpdateCheck
from libre_plug.utils.distributed import ProcessGroup
from libre_plug.utils.modules import ForwardArguments, no_autocast


class _WeightStrategy(TrainingStrategy):
    def __init__(self, converted: ConvertedModel) -> None:
        super().__init__(converted)
        self.posteriors: list[Any] = list(converted.state.posteriors.values())
        self.is_paper, self.update_check = converted.config.recipe.is_paper, ParameterUpdateCheck()


class FullStrategy(_WeightStrategy):
    def compute_penalty(self, arguments: ForwardArguments, generator: Generator) -> Tensor:
        self.update_check.check_updates(self.converted)
        if self.is_paper:
            loss = compute_paper_penalty(self.converted, arguments, generator)
        else:
            groups = [group for x in self.posteriors for group in x.group_parameters().values()]
            contrast = compute_contrast_penalty(self.converted, arguments, generator)
            loss = shape_gradients(contrast, groups)
        if not loss.requires_grad:
            raise StateError(
                "The penalty has no gradient. If re-entrant activation checkpointing wraps a "
                "converted block, pass use_reentrant=False to it."
            )
        return self.get_weight(arguments.batch) * loss

    def create_trainer(self, options: RefineOptions, group: ProcessGroup) -> WeightTrainer:
        return WeightTrainer(self.converted.root, self, options, group, trains_trunk=self.is_paper)


class MeanFieldStrategy(_WeightStrategy):
    def compute_penalty(self, arguments: ForwardArguments, generator: Generator) -> Tensor:
        """Return the KL term of the evidence lower bound, plus the paper's margin if selected."""
        self.update_check.check_updates(self.converted)
        with no_autocast(arguments.batch):
            kl = self.posteriors[0].compute_kl()
        if not self.is_paper:
            return kl
        with self.converted.context.use_options(fresh_draws=True, draw_count=2):
            margin_loss = compute_paper_penalty(self.converted, arguments, generator)
        return kl + self.get_weight(arguments.batch) * margin_loss

    def create_trainer(self, options: RefineOptions, group: ProcessGroup) -> WeightTrainer:
        return WeightTrainer(self.converted.root, self, options, group)
