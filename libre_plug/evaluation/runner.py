"""Generating a threat's attacked images, or loading them from the cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from libre_plug.attacks import ATTACKS, attack
from libre_plug.attacks.gradients import ModelLoss, compute_gradient
from libre_plug.conversion.state import get_converted_model, get_pixel_scale, is_converted
from libre_plug.data.pixels import PixelScale, from_uint8, round_to_8_bits, to_uint8
from libre_plug.errors import InputError
from libre_plug.evaluation.cache import compute_fingerprint, load_or_generate
from libre_plug.evaluation.threats import MARGIN_ATTACKS, Threat
from libre_plug.inference.ensemble import is_stochastic, seed_fresh_draws
from libre_plug.inference.prediction import require_calibration
from libre_plug.tasks import AttackObjective, Task
from libre_plug.utils.modules import eval_mode, move_to_model


@contextmanager
def evaluation_mode(*models: nn.Module | None) -> Iterator[None]:
    """Hold `models` in eval mode, and preserve the record of each one's latest forward pass."""
    with ExitStack() as stack:
        for model in (model for model in models if model is not None):
            stack.enter_context(eval_mode(model))
            if is_converted(model):
                stack.enter_context(get_converted_model(model).context.preserve_record())
        yield


def generate_adversarial_images(
    threat: Threat,
    task: Task,
    model: nn.Module,
    scale: PixelScale,
    pixels: Tensor,
    labels: Tensor,
    seed: int,
) -> Tensor:
    """Return the attacked `pixels`. For a targeted threat, `labels` are the targets."""
    name, margin = MARGIN_ATTACKS.get(threat.attack, (threat.attack, None))
    objective = AttackObjective(labels, threat.targeted, margin, threat.draws)
    task_loss = task.create_attack_loss(model, objective, scale, pixels)
    seed_fresh_draws(model, seed)
    is_orthogonal = name == "orthogonal-pgd"
    weight = threat.weight / _compute_score_unit(model, pixels) if threat.weight else 0.0

    def compute_score(_: Tensor) -> Tensor:
        return get_converted_model(model).compute_score()

    def compute_adaptive_loss(x: Tensor) -> Tensor:
        # The detector sees the rounded image, so optimise that, with a straight-through gradient.
        loss = task_loss(x if name == "spsa" else x + (round_to_8_bits(x) - x).detach())
        return loss - weight * compute_score(x) if weight else loss

    adversarial = attack(
        name,
        ModelLoss(compute_adaptive_loss, model) if threat.adaptive else task_loss,
        pixels,
        eps=threat.eps,
        steps=threat.steps or (100 if is_orthogonal else 20),
        step_size=threat.step_size or (0.5 / 255 if is_orthogonal else None),
        eot=threat.eot,
        detector=ModelLoss(compute_score, model) if is_orthogonal else None,
        seed=seed,
    )
    return task.restore_padding(adversarial, pixels)


def _get_clean_scores(model: nn.Module, images: Tensor) -> list[float]:
    if not (converted := get_converted_model(model)).state.calibration:
        return [0.0]
    return list(require_calibration(converted, images.shape).scores)


def _compute_score_unit(model: nn.Module, images: Tensor) -> float:
    """Return the distance from the median to the 90th percentile of the clean scores."""
    median, percentile_90 = np.quantile(_get_clean_scores(model, images), [0.5, 0.9])
    return float(percentile_90 - median) or 1.0


@dataclass
class AttackRunner:
    """Attacks the uint8 `images` on `task.model` or `surrogate`, within `evaluation_mode`."""

    task: Task
    scale: PixelScale
    images: Tensor
    cache_directory: Path | None
    batch_size: int
    seed: int
    progress_bar: tqdm
    surrogate: nn.Module | None = None
    _fingerprints: dict[tuple[bool, bool], str] = field(default_factory=dict)

    def run_threat(self, threat: Threat, labels: Tensor) -> Tensor:
        """Return attacked uint8 versions of the first `len(labels)` images."""
        model, scale = self.task.model, self.scale
        if threat.transfer and self.surrogate is not None:
            model, scale = self.surrogate, get_pixel_scale(self.surrogate) or scale
            self._check_surrogate(model, scale)
        estimator = ATTACKS.get(threat.attack, ATTACKS["bim"]).gradient
        if estimator is compute_gradient and not is_stochastic(model):
            threat = replace(threat, eot=None, draws=None)  # All the gradients would be equal.
        if (variant := (threat.transfer, threat.adaptive)) not in self._fingerprints:
            self._fingerprints[variant] = compute_fingerprint(model, with_detector=threat.adaptive)
        clean_scores = _get_clean_scores(model, self.images) if threat.weight else None
        key = self._fingerprints[variant], replace(threat, images=None), scale, clean_scores
        probe_output, batches = self._run_probe(model, scale), []

        def generate_batch(images: Tensor, labels: Tensor, seed: int) -> Tensor:
            pixels = from_uint8(images.to(move_to_model(probe_output, model).device))
            arguments = threat, self.task, model, scale, pixels, labels, seed
            return to_uint8(generate_adversarial_images(*arguments))

        for i, batch_labels in enumerate(labels.split(self.batch_size)):
            images = self.images[i * self.batch_size :][: len(batch_labels)]
            job = images, batch_labels, (self.seed << 32) + i
            directory, generate = self.cache_directory, partial(generate_batch, *job)
            batches.append(load_or_generate(directory, (key, job), probe_output, generate))
            self.progress_bar.update(len(images))
        return torch.cat(batches)

    def _run_probe(self, model: nn.Module, scale: PixelScale) -> Tensor:
        return self.task.predict_images(model, scale, self.images[:1], batch_size=1)

    def _check_surrogate(self, surrogate: nn.Module, scale: PixelScale) -> None:
        expected, actual = (
            self.task.count_classes(model, self._run_probe(model, model_scale))
            for model, model_scale in ((self.task.model, self.scale), (surrogate, scale))
        )
        if actual != expected:
            raise InputError(f"surrogate must have the model's {expected} classes, got {actual}.")
