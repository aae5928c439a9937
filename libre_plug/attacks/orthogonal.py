"""Orthogonal PGD (Bryniarski et al. 2021): an adaptive attack with no loss weight to tune."""

import torch
from torch import Generator, Tensor

from libre_plug.attacks.gradients import Loss, backpropagate, evaluate_loss
from libre_plug.attacks.norms import compute_image_mean, normalize_mean_magnitude


class OrthogonalGradient:
    """A gradient estimator that raises the loss until it exceeds 0, and then lowers the score.

    Each gradient is made orthogonal to the other, so that a step does not undo the previous one.
    The iterates cross the decision boundary repeatedly, so the best one is recorded.
    """

    def __init__(self, detector: Loss) -> None:
        self.detector = detector
        self._best: tuple[Tensor, Tensor] | None = None  # The iterates and their scores.

    def __call__(self, loss: Loss, images: Tensor, generator: Generator) -> Tensor:
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            losses, scores = self._record_iterate(loss, images)
            loss_ascent = normalize_mean_magnitude(backpropagate(losses, images, retain_graph=True))
            score_descent = normalize_mean_magnitude(-backpropagate(scores, images))
        succeeded = _broadcast_mask(losses > 0, images)
        primary = torch.where(succeeded, score_descent, loss_ascent)
        secondary = torch.where(succeeded, loss_ascent, score_descent)
        squared_norm = compute_image_mean(secondary.square()).clamp_min(1e-12)
        return primary - compute_image_mean(primary * secondary) / squared_norm * secondary

    def select_best_iterate(self, loss: Loss, last: Tensor) -> Tensor:
        """Return for each image the successful iterate with the lowest score, or else `last`."""
        with torch.no_grad():
            self._record_iterate(loss, last)
        return self._best[0] if self._best else last

    def _record_iterate(self, loss: Loss, images: Tensor) -> tuple[Tensor, Tensor]:
        losses, scores = evaluate_loss(loss, images), evaluate_loss(self.detector, images)
        costs = torch.where(losses > 0, scores.detach(), torch.inf)
        best_images, best_costs = self._best or (images.detach(), costs)
        improved = _broadcast_mask(costs <= best_costs, images)
        self._best = torch.where(improved, images.detach(), best_images), costs.minimum(best_costs)
        return losses, scores


def _broadcast_mask(mask: Tensor, images: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (images.ndim - 1))
