"""An object detector's decoded output."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

CONFIDENCE_THRESHOLD = 0.25  # The hosts' default for prediction.
LABEL_COLUMNS = [0, 1, 2, 3, 5]  # The columns of a detection without its confidence.


@dataclass(frozen=True)
class AnchorPredictions:
    """A detector's predictions at each of its N anchors, before non-maximum suppression.

    Attributes:
        boxes: `[B, N, 4]`, as left, top, right and bottom in input pixels.
        class_logits: `[B, N, K]`.
        objectness_logits: `[B, N]`, or None for a head without objectness.
        nms_iou_threshold: The IoU above which the less confident of two boxes is suppressed.
    """

    boxes: Tensor
    class_logits: Tensor
    objectness_logits: Tensor | None
    nms_iou_threshold: float

    def get_presence_logits(self) -> Tensor:
        """Return the logit that an anchor has any object, `[B, N]`."""
        objectness = self.objectness_logits
        return self.class_logits.amax(2) if objectness is None else objectness

    def compute_log_confidence(self, image_index: int, classes: Tensor) -> Tensor:
        """Return the log of the thresholded confidence for one image, `[len(classes), N]`."""
        log_confidence = logsigmoid(self.class_logits[image_index][:, classes]).T
        if self.objectness_logits is None:
            return log_confidence
        return log_confidence + logsigmoid(self.objectness_logits[image_index])

    @torch.no_grad()
    def get_detections(
        self, confidence: float = CONFIDENCE_THRESHOLD, limit: int = 1000
    ) -> list[Tensor]:
        """Return `[n, 6]` per image: box, confidence and class, by descending confidence."""
        from torchvision.ops import batched_nms

        logits, classes = self.class_logits.max(2)
        objectness = 1 if self.objectness_logits is None else self.objectness_logits.sigmoid()
        scores, detections = logits.sigmoid() * objectness, []
        for rows in torch.cat([self.boxes, scores[..., None], classes[..., None]], 2):
            rows = rows[rows[:, 4] > confidence]
            kept = batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], self.nms_iou_threshold)
            detections.append(rows[kept[:limit]])
        return detections

    def get_objects(self) -> list[Tensor]:
        """Return the detections as labels, `[n, 5]` per image: box and class."""
        return [rows[:, LABEL_COLUMNS] for rows in self.get_detections()]
