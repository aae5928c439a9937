"""Object detection, with mAP from pycocotools."""

import io
from collections import Counter
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from libre_plug.attacks.gradients import Loss, ModelLoss
from libre_plug.attacks.object_detection import (
    check_objects,
    compute_detection_loss,
    detector_loss,
    require_detector_host,
)
from libre_plug.conversion.host import DetectorHost
from libre_plug.data.anchors import CONFIDENCE_THRESHOLD, LABEL_COLUMNS
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import MissingExtraError
from libre_plug.tasks.base import AttackObjective, OutputDescription, Task, register_task
from libre_plug.utils.random import draw_uniform

_MAX_CROP_SIDE = 192
# COCO's protocol, at the confidence that the hosts validate with.
_MAX_DETECTIONS, _MIN_CONFIDENCE = 100, 0.001


@register_task
class ObjectDetectionTask(Task):
    """Predictions are `[n, 100, 6]` detections and labels `[n, M, 5]`, both padded with -1."""

    name = "detector"
    samples_per_image = 4
    unlabeled_note = "the clean detections serve as labels"

    @cached_property
    def host(self) -> DetectorHost:
        return require_detector_host(self.model)

    def compute_unlabeled_attack_loss(self, output: Any, generator: Generator) -> Tensor:
        predictions = self.host.decode_output(self.model, output)
        return compute_detection_loss(predictions, predictions.get_objects())

    def crop_for_training(self, inputs: Tensor, generator: Generator) -> Tensor:
        """Return a small random crop from inside the padding, since a detector takes any size."""
        stride, sides = self.host.get_stride(self.model), torch.tensor(inputs.shape[2:])
        whole_image = (torch.ones(len(inputs), side) for side in inputs.shape[2:])
        masks = [mask.cpu().byte() for mask in self.host.get_valid_region(inputs) or whole_image]
        start = torch.stack([mask.argmax(1) for mask in masks], 1)
        extent = torch.stack([mask.sum(1) for mask in masks], 1)
        size = (extent.amin(0) // stride * stride).clamp(stride, _MAX_CROP_SIDE)
        corners = start + draw_uniform(start.shape, generator) * (extent - size + 1)
        h, w = size.long().tolist()
        crops = zip(inputs, corners.clamp_min(0).minimum(sides - size).long().tolist(), strict=True)
        return torch.stack([x[:, top : top + h, left : left + w] for x, (top, left) in crops])

    def get_distillation_output(self, output: Any) -> Tensor:
        return self.host.get_raw_output(output)

    def describe_output(self, output: Any) -> list[OutputDescription]:
        """Return each image's number of objects, and their count by class name."""
        names = self.host.get_class_names(self.model)
        descriptions: list[OutputDescription] = []
        for rows in self.host.decode_output(self.model, output).get_detections():
            counts = Counter(rows[:, 5].long().tolist()).most_common()
            descriptions.append((len(rows), ", ".join(f"{names[i]} x{n}" for i, n in counts)))
        return descriptions

    def decode_output(self, model: nn.Module, output: Any) -> Tensor:
        predictions = require_detector_host(model).decode_output(model, output)
        detections = predictions.get_detections(_MIN_CONFIDENCE, _MAX_DETECTIONS)
        padded = [pad(x, (0, 0, 0, _MAX_DETECTIONS - len(x)), value=-1) for x in detections]
        return torch.stack(padded)

    def compute_quality(self, predictions: Tensor, labels: Tensor) -> Tensor:
        pairs = zip(map(_select_confident, predictions), labels, strict=True)
        scores = [_compute_f1(rows, truth[truth[:, 4] >= 0]) for rows, truth in pairs]
        return torch.tensor(scores, dtype=torch.float32)

    def create_attack_loss(
        self, model: nn.Module, objective: AttackObjective, scale: PixelScale, clean: Tensor
    ) -> Loss:
        loss = detector_loss(model, list(objective.labels), margin=objective.margin)
        return ModelLoss(lambda x: loss(scale.to_input(self.restore_padding(x, clean))), model)

    def collate_labels(self, batches: list[Any]) -> Tensor:
        objects = [
            torch.as_tensor(rows, dtype=torch.float32, device="cpu")
            for batch in batches
            for rows in batch
        ]
        for rows in objects:
            check_objects(rows)
        return pad_sequence(objects, batch_first=True, padding_value=-1)

    def resolve_labels(self, predictions: Tensor, labels: Tensor | None) -> Tensor:
        if labels is None:
            objects = [_select_confident(rows)[:, LABEL_COLUMNS] for rows in predictions]
            return self.collate_labels([objects])
        check_objects(labels.flatten(0, 1), self.count_classes(self.model, predictions))
        return labels[: len(predictions)]

    def count_classes(self, model: nn.Module, predictions: Tensor) -> int:
        return len(require_detector_host(model).get_class_names(model))

    def compute_accuracy(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        if not (labels[..., 4] >= 0).any() or not (predictions[..., 5] >= 0).any():
            return {"map50": 0.0, "map": 0.0}
        try:
            from pycocotools.cocoeval import COCOeval
        except ModuleNotFoundError as error:
            raise MissingExtraError("mAP needs pycocotools: pip install pycocotools") from error
        with redirect_stdout(io.StringIO()):
            evaluator = COCOeval(_to_coco(labels), _to_coco(predictions), "bbox")
            evaluator.params.areaRng = evaluator.params.areaRng[:1]
            evaluator.params.maxDets = [_MAX_DETECTIONS]
            evaluator.evaluate()
            evaluator.accumulate()
        precision = torch.from_numpy(evaluator.eval["precision"])  # IoU thresholds on axis 0.
        map50, map50_95 = (x[x >= 0].mean().item() for x in (precision[0], precision))
        return {"map50": map50, "map": map50_95}

    def compute_attacked_accuracy(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return self.compute_accuracy(predictions, labels)


def _select_confident(detections: Tensor) -> Tensor:
    return detections[detections[:, 4] > CONFIDENCE_THRESHOLD]


def _compute_f1(detections: Tensor, objects: Tensor) -> float:
    """Return the F1 score of one image. A match has the same class and an IoU >= 0.5."""
    from scipy.optimize import linear_sum_assignment
    from torchvision.ops import box_iou

    overlaps = box_iou(detections[:, :4], objects[:, :4]) >= 0.5
    is_match = (overlaps & (detections[:, 5:] == objects[:, 4])).numpy()
    match_count = is_match[linear_sum_assignment(is_match, maximize=True)].sum()
    return float(2 * match_count / max(1, len(detections) + len(objects)))


def _to_coco(rows: Tensor) -> Any:
    """Convert labels or detections. The class is last, after a detection's confidence."""
    from pycocotools.coco import COCO

    boxes = [
        {
            "image_id": image_id,
            "category_id": int(rest[-1]),
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "score": rest[0],
            "iscrowd": 0,
        }
        for image_id, image_rows in enumerate(rows.tolist())
        for left, top, right, bottom, *rest in image_rows
        if rest[-1] >= 0
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": i} for i in range(len(rows))],
        "categories": [{"id": i} for i in {box["category_id"] for box in boxes}],
        "annotations": [box | {"id": i} for i, box in enumerate(boxes, 1)],
    }
    coco.createIndex()
    return coco
