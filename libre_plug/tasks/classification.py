"""Image classification."""

from functools import cached_property
from typing import Any

from torch import Generator, Tensor, nn

from libre_plug.attacks.gradients import Loss
from libre_plug.attacks.losses import classifier_loss, compute_log_odds_against
from libre_plug.conversion.state import get_converted_model
from libre_plug.data.batches import check_labels
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import StateError
from libre_plug.inference.ensemble import compute_decision_logits, get_main_tensor
from libre_plug.inference.logits import (
    get_decision_boundary,
    is_class_output,
    to_logits,
    trace_activations,
)
from libre_plug.inference.probe import run_probe
from libre_plug.tasks.base import AttackObjective, OutputDescription, Task, register_task
from libre_plug.utils.random import RandomPurpose, create_generator, draw_integers


@register_task
class ClassificationTask(Task):
    """Predictions are the decision logits `[n, K]`, and labels are class indices `[n]`.

    It is also the default task, so its training methods accept any output that holds a tensor.
    """

    name = "classifier"
    uses_labels = True
    supports_adversarial_training = True
    has_class_logits = True
    attack_prefixes = "", "targeted-"

    def compute_unlabeled_attack_loss(self, output: Any, generator: Generator) -> Tensor:
        if not is_class_output(values := get_main_tensor(output)):
            return super().compute_unlabeled_attack_loss(output, generator)
        logits = to_logits(values)
        return compute_log_odds_against(logits, logits.argmax(1))

    def describe_output(self, output: Any) -> list[OutputDescription]:
        """Return each image's class index and class name."""
        if not is_class_output(values := get_main_tensor(output)):
            return super().describe_output(output)
        names = dict(enumerate(get_converted_model(self.model).config.classes or ()))
        if values.shape[1:].numel() == 1:
            indices = (values > self._decision_boundary).long()
        else:
            indices = values.argmax(1)
        return [(i, names.get(i)) for i in indices.flatten().tolist()]

    @cached_property
    def _decision_boundary(self) -> float:
        """The caller's own pass was not traced, so this runs another of the same shape."""
        converted = get_converted_model(self.model)
        shape, calibration = converted.context.record.input_shape, converted.state.calibration
        if not (input_shape := calibration.shapes[1] if calibration else shape and shape[1:]):
            raise StateError("The model has made no forward pass in this thread. Call model(x).")
        with trace_activations():
            output = run_probe(converted, input_shape)[1]
        return get_decision_boundary(get_main_tensor(output))

    def decode_output(self, model: nn.Module, output: Any) -> Tensor:
        return to_logits(get_main_tensor(output))

    def predict_batch(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return compute_decision_logits(model, inputs)

    def compute_quality(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return (predictions.argmax(1) == labels).float()

    def create_attack_loss(
        self, model: nn.Module, objective: AttackObjective, scale: PixelScale, clean: Tensor
    ) -> Loss:
        return classifier_loss(model, **vars(objective), pixel_scale=scale)

    def sample_targets(self, labels: Tensor, class_count: int, seed: int) -> Tensor:
        generator = create_generator(seed, RandomPurpose.ATTACK_TARGET)
        offsets = 1 + draw_integers(class_count - 1, labels.shape, generator)
        return (labels + offsets) % class_count

    def resolve_labels(self, predictions: Tensor, labels: Tensor | None) -> Tensor:
        if labels is None:
            return predictions.argmax(1)
        return check_labels(labels, predictions.shape[1])[: len(predictions)]

    def compute_accuracy(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        matches = predictions.topk(min(5, predictions.shape[1])).indices == labels[:, None]
        top1, top5 = (correct.double().mean().item() for correct in (matches[:, 0], matches.any(1)))
        return {"top1": top1, "top5": top5}
