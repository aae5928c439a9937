"""The losses that attacks on an object detector maximise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as logistic_loss

from libre_plug.attacks.gradients import ModelLoss
from libre_plug.conversion.host import DetectorHost, find_host
from libre_plug.data.anchors import CONFIDENCE_THRESHOLD, AnchorPredictions
from libre_plug.errors import InputError
from libre_plug.inference.ensemble import use_fresh_draws
from libre_plug.utils.distributed import unwrap_ddp
from libre_plug.utils.modules import move_to_model

_ANCHORS_PER_OBJECT = 10


def detector_loss(
    model: nn.Module, objects: Sequence[Tensor], *, margin: float | None = None
) -> ModelLoss:
    """Return the loss to pass to `attack` for an object detector, converted or not.

    Args:
        objects: `[n, 5]` per image: left, top, right, bottom in input pixels, and the class.
            n may be 0. Rows with a negative class are ignored.
        margin: None gives the sum of a box, a class and an objectness loss. A number gives a C&W
            loss, which is > 0 once no object is detected, and is capped at that number.
    """
    host = require_detector_host(model)
    # DDP's forward pass would start a gradient reduction that the attack never completes.
    model = host.unwrap_pipeline(unwrap_ddp(model))
    labels = [torch.as_tensor(rows, dtype=torch.float32) for rows in objects]
    for rows in labels:
        check_objects(rows, len(host.get_class_names(model)))
    labels = [rows[rows[:, 4] >= 0] for rows in labels]

    def compute_loss(pixels: Tensor) -> Tensor:
        if len(pixels) != len(labels):
            raise InputError(f"objects has {len(labels)} entries for {len(pixels)} images.")
        host.prepare_for_gradients(model)
        with use_fresh_draws(model):
            predictions = host.decode_output(model, model(move_to_model(pixels, model)))
        if margin is None:
            return compute_detection_loss(predictions, labels)
        return compute_vanishing_margin(predictions, labels).clamp_max(margin)

    return ModelLoss(compute_loss, model)


def require_detector_host(model: nn.Module) -> DetectorHost:
    if not isinstance(host := find_host(model), DetectorHost):
        raise InputError(f"model must be a supported object detector, got {type(model).__name__}.")
    return host


def check_objects(objects: Tensor, class_count: float = math.inf) -> None:
    if objects.ndim != 2 or objects.shape[1] != 5:
        raise InputError(
            "objects must be [n, 5] per image (left, top, right, bottom in input pixels, and the "
            f"class), got shape {tuple(objects.shape)}."
        )
    if not objects.isfinite().all():
        raise InputError("objects contains NaN or infinite values. Fix the labels.")
    if (objects[:, 4] >= class_count).any():
        raise InputError(
            f"A label has class {objects[:, 4].max():g}, but the model has {class_count} classes. "
            "Use the data that it was trained on."
        )


def compute_detection_loss(predictions: AnchorPredictions, objects: Sequence[Tensor]) -> Tensor:
    """Return the sum of a box, a class and an objectness loss, `[B]`.

    Each object is assigned the anchors that currently match it best, by IoU and confidence.
    """
    from torchvision.ops import box_iou, generalized_box_iou_loss

    losses = []
    all_presence_logits = predictions.get_presence_logits()
    for i, (rows, presence_logits) in enumerate(zip(objects, all_presence_logits, strict=True)):
        rows, count = (
            rows.to(presence_logits.device),
            min(_ANCHORS_PER_OBJECT, len(presence_logits)),
        )
        boxes, classes = rows[:, :4], rows[:, 4].long()
        with torch.no_grad():
            iou = box_iou(boxes, predictions.boxes[i]).nan_to_num().clamp_min(1e-9)
            alignment = 6 * iou.log() + 0.5 * predictions.compute_log_confidence(i, classes)
            anchors = alignment.topk(count).indices.flatten()
        logits, class_index = predictions.class_logits[i, anchors], classes.repeat_interleave(count)
        class_targets = torch.zeros_like(logits).scatter(1, class_index[:, None], 1)
        presence_targets = torch.zeros_like(presence_logits).index_fill(0, anchors, 1)
        box_targets = boxes.repeat_interleave(count, 0)
        terms = (
            generalized_box_iou_loss(predictions.boxes[i, anchors], box_targets),
            logistic_loss(logits, class_targets, reduction="none"),
            logistic_loss(presence_logits, presence_targets, reduction="none"),
        )
        losses.append(torch.stack([term.sum() for term in terms]).sum() / max(1, len(anchors)))
    return torch.stack(losses)


def compute_vanishing_margin(predictions: AnchorPredictions, objects: Sequence[Tensor]) -> Tensor:
    """Return how far all log-confidences in the objects' classes are below the threshold, `[B]`.

    While some are above it, this is minus their summed excess, so that a step lowers all of them.
    For an image with no objects it is the excess of the most confident anchor.
    """
    margins, all_classes = [], torch.arange(predictions.class_logits.shape[2])
    for i, rows in enumerate(objects):
        classes = rows[:, 4].long().unique() if len(rows) else all_classes
        log_confidence = predictions.compute_log_confidence(i, classes.to(predictions.boxes.device))
        excess = log_confidence - math.log(CONFIDENCE_THRESHOLD)
        margin = -torch.where(excess.max() > 0, excess.relu().sum(), excess.max())
        margins.append(margin if len(rows) else excess.max())
    return torch.stack(margins)
