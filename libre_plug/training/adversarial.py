"""Adversarial training (Madry et al. 2018), for any classifier."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from libre_plug.attacks import Attack, attack, classifier_loss
from libre_plug.attacks.gradients import ModelLoss
from libre_plug.attacks.loop import check_budget, check_minimum, get_attack
from libre_plug.conversion.state import get_converted_model, is_converted, require_pixel_scale
from libre_plug.data.pixels import PixelScale, check_batch, to_augmented_pixels
from libre_plug.errors import require
from libre_plug.utils.distributed import unwrap_ddp
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.random import draw_integers
from libre_plug.utils.records import normalize_fields


@dataclass(frozen=True)
class Adversary:
    """Call it on a training batch, and train on what it returns. `refine` takes one too.

    The defaults are BDAV's. The attack runs in eval mode and has no side effects on the model. A
    stochastic model is attacked through one fresh draw at each step.

    Attributes:
        eps: The budget in [0, 1] pixel units.
        attack: A key of `ATTACKS`. Its steps add up to 2.5 times the budget.
        share: The fraction of each batch that is attacked, from the first image on.
        warmup: The fraction of the steps of `refine`, from the first, that stay clean.
        pixel_scale: For a model that does not state one.
    """

    eps: float = 0.03
    steps: int = 10
    attack: str | Attack = "pgd"
    share: float = 1.0
    warmup: float = 0.0
    pixel_scale: PixelScale | None = None

    def __post_init__(self) -> None:
        normalize_fields(self)
        check_budget(self.eps)
        get_attack(self.attack)
        check_minimum(1, steps=self.steps)
        require(0 < self.share <= 1, f"share must be in (0, 1], got {self.share}.")
        require(0 <= self.warmup < 1, f"warmup must be in [0, 1), got {self.warmup}.")

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return attacked `inputs`, still normalized. The random start follows torch's seed."""
        model = unwrap_ddp(model)
        scale = require_pixel_scale(model, self.pixel_scale)
        count = math.ceil(self.share * len(check_batch(inputs)))
        pixels = to_augmented_pixels(inputs[:count].detach(), scale)
        clamped = pixels.clamp(0, 1)
        excess = pixels - clamped  # Augmentation such as random erasing leaves [0, 1].
        loss = classifier_loss(model, labels[:count], draws=1, pixel_scale=scale)
        attacked = attack(
            self.attack,
            ModelLoss(lambda x: loss(x + excess), model),
            clamped,
            eps=self.eps,
            steps=self.steps,
            step_size=min(1, 2.5 / self.steps) * self.eps or None,
            seed=int(draw_integers(2**31, (), None)),
        )
        result = torch.cat([scale.to_input(attacked + excess), inputs[count:]])
        if is_converted(model):
            training = get_converted_model(model).state.training
            training.attacked_batch = AttackedBatch(inputs.detach().clone(), result[0].detach())
        return result


@dataclass
class AttackedBatch:
    """The clean inputs behind an attacked batch. `penalty` must not treat that batch as clean.

    Attributes:
        first_attacked: The first attacked image, by which later passes on the batch are known.
        is_new: No training pass has followed the attack yet. The first may have mixed the images.
    """

    clean: Tensor
    first_attacked: Tensor
    is_new: bool = True

    def restore_clean_batch(self, arguments: ForwardArguments) -> ForwardArguments:
        batch, is_new, self.is_new = arguments.batch, self.is_new, False
        if batch.shape[1:] != self.clean.shape[1:]:
            return arguments
        if not (is_new or (batch == self.first_attacked.to(batch)).flatten(1).all(1).any()):
            return arguments
        count = min(len(batch), len(self.clean))
        return arguments.select_rows(slice(count), self.clean[:count].to(batch))
