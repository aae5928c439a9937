"""Algorithm 1: the steps of `refine` that train weights."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.conversion.convert import revert
from libre_plug.conversion.state import TrainingState
from libre_plug.data.batches import Data, check_labels, iterate_batches
from libre_plug.errors import InputError, require
from libre_plug.inference.logits import trace_activations
from libre_plug.tasks import create_task
from libre_plug.training.base import RefineOptions, TrainingStrategy
from libre_plug.training.weights.identity_head import MARGINS, IdentityHead
from libre_plug.training.weights.optimizer import compute_cosine_rate, param_groups
from libre_plug.utils.distributed import ProcessGroup
from libre_plug.utils.modules import move_to_model

_PAPER_EPOCHS = 6
_MAX_HASH_COUNT = 100_000  # Checkpoints store them. Among more images, one has little influence.
_OPTIMIZERS: dict[str, Any] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
}


class WeightTrainer:
    """Trains by gradient descent. `strategy` is None for a plain model.

    Without `trains_trunk`, only the candidates change and no labels are read.
    """

    def __init__(
        self,
        root: nn.Module,
        strategy: TrainingStrategy | None,
        options: RefineOptions,
        group: ProcessGroup,
        *,
        trains_trunk: bool = True,
    ) -> None:
        for name, choices in ("optimizer", _OPTIMIZERS), ("loss", MARGINS):
            if (value := getattr(options, name)) not in (None, *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
        self.root, self.strategy, self.options, self.group = root, strategy, options, group
        self.converted = strategy.converted if strategy else None
        self.task, self.trains_trunk = create_task(root), trains_trunk
        self.uses_identities = trains_trunk and self.task.uses_identity_labels
        if options.loss and not self.uses_identities:
            raise InputError('loss= is for a face model with recipe="paper". Omit it.')
        if options.adversary and not self.task.supports_adversarial_training:
            raise InputError("Adversarial training is for classifiers. Omit adversary=.")
        is_paper = self.converted and self.converted.config.recipe.is_paper
        self.default_epochs = _PAPER_EPOCHS if is_paper else None
        self.optimizer = _OPTIMIZERS[options.optimizer or "sgd"](self._create_groups())
        self.head: IdentityHead | None = None
        self.image_hashes = set(self.converted.state.training_hashes if self.converted else ())

    @contextmanager
    def start(self, data: Data, step_count: int | None) -> Iterator[Data]:
        """Set the modes for training, and restore them afterwards, with the weights on an error."""
        if step_count is None:
            raise InputError("The data has no length, which the schedule needs. Pass steps=.")
        if len(set(self.group.gather_results(lambda: step_count))) > 1:
            raise InputError("The ranks have different numbers of batches. Pass steps=.")
        root, self.step_count = self.root, step_count
        self.initial_state = {key: x.to("cpu", copy=True) for key, x in root.state_dict().items()}
        data = self._initialize_head(data)
        trained_ids = set(map(id, self._get_weights()))
        frozen = [p for p in root.parameters() if p.requires_grad and id(p) not in trained_ids]
        modes = {module: module.training for module in root.modules()}
        posteriors = self.converted.state.posteriors.values() if self.converted else ()
        always_training = {root, *(posterior.block for posterior in posteriors)}
        for module in modes:
            module.training = self.trains_trunk or module in always_training
        for weight in frozen:
            weight.requires_grad_(False)
        try:
            yield data
        except BaseException:
            root.load_state_dict(self.initial_state)
            raise
        finally:
            self.optimizer.zero_grad()
            if self.converted:
                self.converted.state.training = TrainingState()
            for weight in frozen:
                weight.requires_grad_()
            for module, mode in modes.items():
                module.training = mode

    def step(self, index: int, images: Tensor, labels: Any) -> None:
        root, options, adversary = self.root, self.options, self.options.adversary
        if self.converted:
            self.converted.context.start_step((options.seed << 32) + index)
            if len(self.image_hashes) < _MAX_HASH_COUNT:
                self.image_hashes.update(self.converted.hash_images(images))
        rate = compute_cosine_rate(index / self.step_count, options.lr, options.lr / 10)
        self.optimizer.param_groups[0]["lr"] = rate
        is_labeled = self.trains_trunk and labels is not None and self.task.uses_labels
        if (adversary or not self.converted) and not is_labeled:
            raise InputError("This training needs labels. Pass batches of (images, labels).")
        labels = torch.as_tensor(labels) if is_labeled else None
        if adversary and index >= adversary.warmup * self.step_count:
            images = adversary(root, images, labels)
        if self.converted:
            self.converted.state.host.prepare_for_gradients(root)
        with trace_activations() if is_labeled and self.task.has_class_logits else nullcontext():
            output = root(images)
        loss = self._compute_task_loss(output, images, labels)
        if self.strategy:
            loss_scale = self.strategy.converted.state.host.get_loss_scale(images)
            loss = loss + self.strategy.collect_penalty() / loss_scale
        if not loss.isfinite():
            raise InputError(
                f"The loss is {loss.item()} at step {index}. Lower lr, or use float32."
            )
        self.optimizer.zero_grad()
        self.group.backward(loss, self._get_weights())
        self.optimizer.step()

    def finish(self) -> None:
        if self.converted:
            self.converted.state.training_hashes = frozenset(self.image_hashes)

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._get_stateful_parts().items()}
        return state | {"image_hashes": sorted(self.image_hashes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.image_hashes = set(state["image_hashes"])
        for name, part in self._get_stateful_parts().items():
            part.load_state_dict(state[name])

    @cached_property
    def teacher(self) -> nn.Module:
        """The plain model as it was before the first step."""
        teacher = copy.deepcopy(self.root)
        teacher.load_state_dict(self.initial_state)
        return revert(teacher, keep="mean").eval()

    def _initialize_head(self, data: Data) -> Data:
        """For a face model with labels, compute the class centres. Return the unconsumed data."""
        is_labeled, is_iterator = False, isinstance(data, Iterator)
        if self.uses_identities:
            data, lookahead = itertools.tee(data) if is_iterator else (data, data)
            is_labeled = next(iterate_batches(lookahead, self.root))[1] is not None
        if not is_labeled:
            loss = self.options.loss
            require(not loss, f"loss={loss!r} needs labels. Pass (images, people).")
            return data
        if is_iterator:
            raise InputError(
                "The class centres need a pass of their own, which would exhaust a generator. "
                "Pass a DataLoader or a list."
            )
        if self.group.size > 1:
            raise InputError(
                "Class centres are not shared between ranks. Refine in one process, omit the "
                "labels, or add the two lines to the host's training script."
            )
        with torch.no_grad():
            batches = (
                (self.teacher(move_to_model(images, self.root)).float(), torch.as_tensor(labels))
                for images, labels in iterate_batches(data, self.root)
            )
            self.head = IdentityHead(self.options.loss or "arcface", batches)
        self.optimizer.add_param_group({"params": [self.head.centres], "lr": self.options.trunk_lr})
        return data

    def _create_groups(self) -> list[dict[str, Any]]:
        """The first group follows the schedule. It is the whole model if no candidates train."""
        options = self.options
        if not (self.converted and self.converted.config.posterior.trains_weights):
            weights = [parameter for parameter in self.root.parameters() if parameter.requires_grad]
            require(bool(weights), "The weights are frozen. Call requires_grad_() on the model.")
            return [{"params": weights, "weight_decay": options.weight_decay}]
        groups = param_groups(
            self.root, lr=options.lr, trunk_lr=options.trunk_lr, weight_decay=options.weight_decay
        )
        if not groups or groups[0]["name"] != "candidates":
            raise InputError("The candidates are frozen. Call requires_grad_() on their blocks.")
        return groups if self.trains_trunk else groups[:1]

    def _compute_task_loss(self, output: Any, images: Tensor, labels: Tensor | None) -> Tensor:
        actual = self.task.get_distillation_output(output)
        if labels is not None and self.head:
            return self.head(actual, labels)
        if labels is not None:
            if self.task.has_class_logits:
                actual = self.task.decode_output(self.root, output)
            labels = check_labels(labels, actual.shape[1]).to(actual.device)
            return nn.functional.cross_entropy(actual, labels)
        with torch.no_grad():
            target = self.task.get_distillation_output(self.teacher(images))
        return 4 * nn.functional.mse_loss(actual, target) / target.square().mean().clamp_min(1e-12)

    def _get_weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _get_stateful_parts(self) -> dict[str, Any]:
        parts = {"model": self.root, "optimizer": self.optimizer, "head": self.head}
        return {name: part for name, part in parts.items() if part is not None}
