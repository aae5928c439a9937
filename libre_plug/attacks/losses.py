"""The losses that attacks on a classifier or an embedding model maximise."""

import torch
from torch import Tensor, nn

from libre_plug.attacks.gradients import ModelLoss
from libre_plug.conversion.state import require_pixel_scale
from libre_plug.data.batches import check_labels
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import InputError
from libre_plug.inference.ensemble import compute_decision_logits, get_main_tensor, use_fresh_draws
from libre_plug.utils.modules import move_to_model


def compute_log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """Return `log((1 - p) / p)` of the label, `[B]`.

    Its gradient has the direction of cross-entropy's, but does not vanish when p rounds to 1.
    """
    label_logits, other_logits = _split_logits(logits, labels)
    return other_logits.logsumexp(1) - label_logits


def compute_logit_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the highest other logit minus the label's, `[B]`. Capped at 0 it is minus Eq. 18."""
    label_logits, other_logits = _split_logits(logits, labels)
    return other_logits.amax(1) - label_logits


def classifier_loss(
    model: nn.Module,
    labels: Tensor,
    *,
    targeted: bool = False,
    margin: float | None = None,
    draws: int | None = None,
    pixel_scale: PixelScale | None = None,
) -> ModelLoss:
    """Return the loss to pass to `attack` for a classifier, converted or not.

    It normalises the pixels and targets the logits that decide: Eq. 4 for full candidates and for
    fresh draws of stochastic ones, otherwise `model(x)`. The model may have a single logit, and
    may end in a softmax or a sigmoid.

    Args:
        labels: `[B]`, the true classes or, if `targeted`, the target classes.
        margin: None follows cross-entropy. A number gives the C&W loss, which is > 0 on success
            and is capped at that logit margin.
        draws: The number of fresh mean-field or dropout draws per call. By default C.
    """
    scale, sign = require_pixel_scale(model, pixel_scale), -1 if targeted else 1

    def compute_loss(pixels: Tensor) -> Tensor:
        with use_fresh_draws(model, draws):
            logits = compute_decision_logits(model, move_to_model(scale.to_input(pixels), model))
        tiled_labels = _tile_labels(check_labels(labels, logits.shape[1]), len(logits))
        if margin is None:
            return sign * compute_log_odds_against(logits, tiled_labels)
        return (sign * compute_logit_margin(logits, tiled_labels)).clamp_max(margin)

    return ModelLoss(compute_loss, model, is_stackable=True)


def embedding_loss(
    model: nn.Module,
    references: Tensor,
    *,
    targeted: bool = False,
    threshold: float = 0.0,
    margin: float | None = None,
    draws: int | None = None,
    pixel_scale: PixelScale | None = None,
) -> ModelLoss:
    """Return the loss to pass to `attack` for a face model: `±100 * (threshold - cosine)`.

    Between unit vectors this is the ℓ2 distance of the paper's Appendix B, up to a monotone map.

    Args:
        references: `[B, d]`, the embeddings to move away from (dodging) or, if `targeted`, towards
            (impersonation). Take them from other images: at its own embedding the gradient is 0.
        threshold: The cosine above which two faces match. The loss is > 0 on success.
        margin: The cap on the loss, in hundredths of a cosine.
    """
    scale, sign = require_pixel_scale(model, pixel_scale), -1 if targeted else 1

    def compute_loss(pixels: Tensor) -> Tensor:
        with use_fresh_draws(model, draws):
            output = model(move_to_model(scale.to_input(pixels), model))
        embeddings = get_main_tensor(output).float()
        tiled_references = _tile_labels(references.detach(), len(embeddings)).to(embeddings)
        losses = 100 * sign * (threshold - torch.cosine_similarity(embeddings, tiled_references))
        return losses if margin is None else losses.clamp_max(margin)

    return ModelLoss(compute_loss, model, is_stackable=True)


def _tile_labels(labels: Tensor, image_count: int) -> Tensor:
    """Repeat `labels` for each stacked copy of their batch."""
    if image_count % len(labels):
        raise InputError(f"Got {len(labels)} labels for {image_count} images. Pass one per image.")
    return torch.cat([labels] * (image_count // len(labels)))


def _split_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the label's logit `[B]`, and all logits with the label's masked, `[B, K]`."""
    logits, index = logits.float(), labels.to(logits.device)[:, None]
    return logits.gather(1, index)[:, 0], logits.scatter(1, index, -torch.inf)
