"""The `Task` base class and its registry."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Generator, Tensor, nn

from libre_plug.attacks.gradients import Loss
from libre_plug.conversion.host import find_host
from libre_plug.conversion.state import get_converted_model, is_converted
from libre_plug.data.batches import iterate_batches
from libre_plug.data.pixels import PixelScale, from_uint8, to_uint8
from libre_plug.errors import InputError, StateError
from libre_plug.inference.ensemble import get_main_tensor
from libre_plug.utils.modules import move_to_model
from libre_plug.utils.random import sample_gaussian

# The prediction and label columns of `scan` for one image.
type OutputDescription = tuple[int | None, str | None]


@dataclass(frozen=True)
class AttackObjective:
    """The arguments of an attack loss, as `classifier_loss` defines them."""

    labels: Tensor
    targeted: bool
    margin: float | None
    draws: int | None


class Task(ABC):
    """How a model's output is decoded, attacked and judged.

    A subclass with a `name` and `compute_unlabeled_attack_loss`, passed to `register_task`, can be
    refined, calibrated and scanned. `evaluate` also needs `compute_quality` and
    `create_attack_loss`. Methods that take a `model` also serve the surrogate and the original.

    Attributes:
        name: The `task` of `convert`, which checkpoints store.
        samples_per_image: How many calls of `crop_for_training` `refine` makes per image.
        uses_labels: Whether `refine` trains on the data's labels where it has some.
        uses_identity_labels: Whether those labels are identities, which need a separate head.
        has_class_logits: Whether predictions are `[n, K]` logits, as some baselines need.
        attack_prefixes: The report's prefix for untargeted attacks, then one for targeted attacks
            if `sample_targets` is implemented.
        runs_targeted_by_default: Whether each default attack also runs in its targeted form.
        attackable_count: How many of the first collected images can be attacked.
        unlabeled_note: What the report says about success on data without labels.
    """

    name: ClassVar[str]
    samples_per_image = 1
    uses_labels = False
    uses_identity_labels = False
    supports_adversarial_training = False
    has_class_logits = False
    attack_prefixes: tuple[str, ...] = ("",)
    runs_targeted_by_default = False
    attackable_count = math.inf
    unlabeled_note = "an attack succeeds if it changes the prediction"

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    # Training

    @abstractmethod
    def compute_unlabeled_attack_loss(self, output: Any, generator: Generator) -> Tensor:
        """Return the loss `[B]` that a one-step attack raises to change `output`.

        This implementation suits any output: it projects the main tensor on a random direction.
        """
        values = get_main_tensor(output).float()
        return (values * sample_gaussian(values, generator)).reshape(len(values), -1).sum(1)

    def crop_for_training(self, inputs: Tensor, generator: Generator) -> Tensor:
        """Return the part of each image that the default recipe trains on."""
        return inputs

    def get_distillation_output(self, output: Any) -> Tensor:
        """Return what full candidates must preserve of a train-mode or eval-mode `output`."""
        return get_main_tensor(output).float()

    # Inference

    def describe_output(self, output: Any) -> list[OutputDescription]:
        """Return the prediction and label that `scan` prints for each image."""
        return [(None, None)] * len(get_main_tensor(output))

    def decode_output(self, model: nn.Module, output: Any) -> Tensor:
        """Return the predictions of one eval-mode forward, one row per image."""
        return get_main_tensor(output).float()

    def predict_batch(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Return the predictions of `model`, converted or not."""
        return self.decode_output(model, model(inputs))

    @torch.no_grad()
    def predict_images(
        self, model: nn.Module, scale: PixelScale, images: Tensor, batch_size: int
    ) -> Tensor:
        """Return the predictions for uint8 `images`, on the CPU."""
        batches = (scale.to_input(from_uint8(x)) for x in images.split(batch_size))
        return torch.cat(
            [self.predict_batch(model, move_to_model(x, model)).cpu() for x in batches]
        )

    # Evaluation

    def compute_quality(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return `[n]` in [0, 1]. An attack succeeds if it at least halves a quality above 0."""
        self._raise_not_implemented("compute_quality")

    def create_attack_loss(
        self, model: nn.Module, objective: AttackObjective, scale: PixelScale, clean: Tensor
    ) -> Loss:
        """Return the loss that attacks on the pixels `clean` maximise."""
        self._raise_not_implemented("create_attack_loss")

    def sample_targets(self, labels: Tensor, class_count: int, seed: int) -> Tensor:
        """Return a random wrong label for each image."""
        self._raise_not_implemented("sample_targets")

    def prepare_evaluation(self, data: Any, scale: PixelScale, seed: int) -> None:  # noqa: B027
        """Compute from all of `data` whatever `compute_quality` needs. It is called first."""

    def collect_images(
        self, data: Any, scale: PixelScale, limit: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the first `limit` images as uint8, like attacked ones, and their labels if any."""
        images: list[Tensor] = []
        labels, count = [], 0
        for batch, batch_labels in iterate_batches(data, self.model, scale):
            if batch.ndim != 4 or batch.shape[1:] != (images or [batch])[0].shape[1:]:
                raise InputError(
                    f"data must yield [B, channels, H, W] of one size, got {tuple(batch.shape)}."
                )
            images.append(to_uint8(scale.to_pixels(batch.float())))
            labels.append(batch_labels)
            if (count := count + len(batch)) >= limit:
                break
        if any(batch_labels is None for batch_labels in labels):
            return torch.cat(images)[:limit], None
        return torch.cat(images)[:limit], self.collate_labels(labels)[:limit]

    def collate_labels(self, batches: list[Any]) -> Tensor:
        """Concatenate the labels of several batches."""
        return torch.cat([torch.as_tensor(labels).cpu() for labels in batches])

    def resolve_labels(self, predictions: Tensor, labels: Tensor | None) -> Tensor:
        """Return the validated `labels`, or else labels derived from the clean `predictions`."""
        return predictions if labels is None else labels[: len(predictions)]

    def count_classes(self, model: nn.Module, predictions: Tensor) -> int:
        """Return the output width that the model and a surrogate must share."""
        return predictions.shape[-1]

    def compute_accuracy(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        """Return the task's accuracy metrics by their keys in the report."""
        return {"quality": self.compute_quality(predictions, labels).cpu().double().mean().item()}

    def compute_attacked_accuracy(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        """Return the metrics to add to the report's accuracy table for each attack, if any."""
        return {}

    def measure_accuracy(
        self,
        model: nn.Module,
        scale: PixelScale,
        images: Tensor,
        labels: Tensor,
        predictions: Tensor | None = None,
    ) -> dict[str, float]:
        """Return the accuracy of `model` on clean `images`, reusing its `predictions` if given."""
        if predictions is None:
            predictions = self.predict_images(model, scale, images, batch_size=8)
        return self.compute_accuracy(predictions, labels)

    def restore_padding(self, changed: Tensor, original: Tensor) -> Tensor:
        """Return `changed` with the padding of `original`, which a host adds after an attack."""
        pixels = original if original.is_floating_point() else from_uint8(original)
        region = find_host(self.model).get_valid_region(pixels)
        return changed if region is None else region.restore_outside(changed, original)

    def _raise_not_implemented(self, method: str) -> NoReturn:
        raise InputError(
            f"evaluate() does not support task {self.name!r}. "
            f"Implement {type(self).__name__}.{method}."
        )


_TASKS: dict[str, type[Task]] = {}


def register_task[T: type[Task]](cls: T) -> T:
    """Make `cls` the task of models converted with `task=cls.name`. Usable as a decorator."""
    if not isinstance(name := getattr(cls, "name", None), str):
        raise InputError(f"{cls.__name__}.name must be a string, got {name!r}.")
    _TASKS[name] = cls
    return cls


def create_task(model: nn.Module) -> Task:
    """Return the task that `model` was converted with, or classification for a plain model."""
    if not is_converted(model):
        return _TASKS["classifier"](model)
    converted = get_converted_model(model)
    if (name := converted.config.task) not in _TASKS:
        raise StateError(
            f"The model's task {name!r} is not registered. Pass its class to register_task(), "
            f"or convert with one of {', '.join(_TASKS)}."
        )
    return _TASKS[name](converted.root)
