"""The benign and attacked versions of an image that the learned score is trained to separate."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from libre_plug.attacks.gradients import smooth_gradient
from libre_plug.attacks.norms import NORMS
from libre_plug.data import corruptions
from libre_plug.data.pixels import is_image_batch, to_uint8
from libre_plug.training.auxiliary_forward import AuxiliaryForward
from libre_plug.training.perturbations import sample_log_uniform, sample_signed_uniform
from libre_plug.utils.random import draw_uniform, sample_gaussian

# The first versions are benign, beginning with the image itself. The others are attacks.
BENIGN_VERSION_COUNT = 4

# Each corruption with the range of its amount.
type CorruptionChoices = Sequence[tuple[corruptions.Corruption, float, float]]
_BENIGN_CORRUPTIONS: CorruptionChoices = (
    (corruptions.compress_jpeg, 40, 95),
    (corruptions.resize, 0.5, 1),
    (corruptions.blur, 0.3, 1.5),
    (corruptions.sharpen, 1.2, 2),
    (corruptions.sharpen, 2, 3),
    (corruptions.brighten, 0.7, 1.4),
)
_POST_ATTACK_CORRUPTIONS: CorruptionChoices = (
    (corruptions.compress_jpeg, 60, 80),
    (corruptions.compress_jpeg, 80, 95),
    (corruptions.resize, 0.5, 1),
)


def create_versions(auxiliary: AuxiliaryForward, gradient: Tensor) -> list[Tensor]:
    """Return the pixels of each version. All attacks derive from one gradient."""
    pixels, generator, sign = auxiliary.pixels, auxiliary.generator, gradient.sign()
    smooth_sign = smooth_gradient(gradient).sign() if pixels.ndim == 4 else sign

    def sample_budget(low: float, high: float) -> Tensor:
        return sample_log_uniform(pixels, low / 255, high / 255, generator)

    def compute_delta(source: Tensor, choices: CorruptionChoices) -> Tensor:
        return _corrupt_images(source, choices, generator) - pixels

    fraction = sample_log_uniform(pixels, 0.25, 0.75, generator)
    benign = [
        sample_gaussian(pixels, generator) * sample_budget(1, 4),
        sample_gaussian(pixels, generator) * sample_budget(4, 10),
        compute_delta(pixels, _BENIGN_CORRUPTIONS),
    ]
    attacks = [
        sign * sample_budget(1, 20),
        # Iterative attacks with small budgets leave some pixels unchanged.
        (sign + sample_signed_uniform(pixels, generator)) * sample_budget(0.7, 2.5),
        # An unsigned step concentrates in a few positions and leaves the rest of the image clean.
        NORMS["l2"].steepest(gradient) * sample_budget(2, 24),
        smooth_sign * sample_budget(2, 20),
        compute_delta(
            auxiliary.perturb_pixels(sign * sample_budget(4, 20)), _POST_ATTACK_CORRUPTIONS
        ),
        # An attack with added noise is still an attack.
        (sample_signed_uniform(pixels, generator) + fraction * sign).clamp(-1, 1)
        * sample_budget(4, 20),
    ]
    return [pixels, *map(auxiliary.perturb_pixels, benign + attacks)]


def _corrupt_images(pixels: Tensor, choices: CorruptionChoices, generator: Generator) -> Tensor:
    """Apply a random corruption to each image. Inputs that are not images stay unchanged."""
    if not is_image_batch(pixels):
        return pixels
    deltas = []
    for image in to_uint8(pixels).split(1):
        choice, fraction = draw_uniform((2,), generator).tolist()
        corrupt, low, high = choices[int(choice * len(choices))]
        deltas.append(corrupt(image, low + fraction * (high - low)).float() - image)
    return pixels + torch.cat(deltas).to(pixels) / 255
