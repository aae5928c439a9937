"""Eval-mode forward passes beside the host's own, on perturbed copies of a few of its images.

Separate passes keep perturbed images out of the running statistics and out of the host's loss,
whatever lies between the converted blocks and the output.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Generator, Tensor

from libre_plug.attacks.gradients import compute_gradient
from libre_plug.conversion.state import ConvertedModel
from libre_plug.data.pixels import PixelScale, check_batch, round_to_8_bits, to_augmented_pixels
from libre_plug.inference.logits import trace_activations
from libre_plug.tasks import create_task
from libre_plug.utils.modules import ForwardArguments, eval_mode, move_to_model, no_autocast


class AuxiliaryForward:
    """Runs the model on versions of the images in `arguments`.

    Attributes:
        pixels: Those images as float32 pixels. Augmentation may have left [0, 1].
        scale: The model's pixel scale, or else the one that these images span.
        memory_format: That of the input, which convolutions pass on to their outputs.
    """

    def __init__(self, converted: ConvertedModel, arguments: ForwardArguments, rng: Generator):
        self.converted, self.generator, self.arguments = converted, rng, arguments
        self.task, self.memory_format = create_task(converted.root), torch.preserve_format
        inputs = check_batch(arguments.batch).float()
        if not converted.config.recipe.is_paper:
            inputs = self.task.crop_for_training(inputs, rng)
        self.scale = converted.config.pixel_scale or PixelScale.from_value_range(inputs)
        self.pixels = to_augmented_pixels(inputs, self.scale)

    def perturb_pixels(self, delta: Tensor) -> Tensor:
        """Add `delta` in whole grey levels, moving no pixel further outside [0, 1] than it was."""
        perturbed = self.pixels + round_to_8_bits(delta)
        return perturbed.clamp(self.pixels.clamp_max(0), self.pixels.clamp_min(1))

    def run_model(self, *versions: Tensor) -> Any:
        """Return the model's output for these versions of the pixels, as one batch."""
        inputs = move_to_model(self.scale.to_input(torch.cat(versions)), self.converted.root)
        inputs = inputs.to(memory_format=self.memory_format)
        rows = torch.arange(len(self.pixels)).repeat(len(versions))
        return self.arguments.select_rows(rows, inputs).pass_to(self.converted.root)

    def compute_attack_gradient(self) -> Tensor:
        """Return the direction in pixel space that changes the model's output fastest."""

        def compute_loss(pixels: Tensor) -> Tensor:
            with trace_activations() if self.task.has_class_logits else nullcontext():
                output = self.run_model(pixels)
            return self.task.compute_unlabeled_attack_loss(output, self.generator)

        self.converted.state.host.prepare_for_gradients(self.converted.root)
        return compute_gradient(compute_loss, self.pixels)


@contextmanager
def open_auxiliary_forward(
    converted: ConvertedModel, arguments: ForwardArguments, generator: Generator
) -> Iterator[AuxiliaryForward]:
    # Autocast is off because input gradients underflow in float16 without the host's loss scale.
    context, root = converted.context, converted.root
    with context.preserve_record(), eval_mode(root), no_autocast(arguments.batch):
        yield AuxiliaryForward(converted, arguments, generator)
