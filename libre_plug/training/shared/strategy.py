"""The training strategy of shared candidates, within a host's loop and in `refine`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Generator, Tensor

from libre_plug.conversion.state import ConvertedModel
from libre_plug.data.batches import Data
from libre_plug.data.pixels import is_image_batch
from libre_plug.errors import InputError
from libre_plug.scoring.scorers import MAX_SAMPLE_COUNT, LearnedScorer
from libre_plug.tasks import create_task
from libre_plug.training.base import RefineOptions, TrainingStrategy
from libre_plug.training.shared.extraction import SampleExtractor
from libre_plug.training.shared.feature_buffer import (
    IMAGES_PER_PASS,
    MIN_IMAGE_COUNT,
    FeatureBuffer,
)
from libre_plug.training.shared.solver import fit_scorer
from libre_plug.utils.distributed import ProcessGroup
from libre_plug.utils.modules import ForwardArguments, move_to_model
from libre_plug.utils.random import RandomPurpose, create_generator, draw_permutation

_UPDATE_INTERVAL_STEPS = 4  # A full buffer takes new images only at this interval.
_MIN_SAMPLE_COUNT = 128  # `refine` pads a smaller buffer to this size with mirror images.


class SharedStrategy(TrainingStrategy):
    """Tracks a trunk in training: it buffers the newest images and refits periodically."""

    def __init__(self, converted: ConvertedModel) -> None:
        super().__init__(converted)
        self.scorer = cast(LearnedScorer, converted.state.scorer)
        self.buffer = FeatureBuffer(SampleExtractor(converted), MAX_SAMPLE_COUNT)
        self.step_count = self.offered_count_at_fit = 0
        self.solver_loss = 0.0

    def compute_penalty(self, arguments: ForwardArguments, generator: Generator) -> Tensor:
        batch, buffer = arguments.batch, self.buffer
        self.scorer.storage.mark_as_fitting()
        self.step_count += 1
        if len(buffer.samples) < buffer.capacity or self.step_count % _UPDATE_INTERVAL_STEPS == 0:
            # The first steps take more images, so that even a short run is refined.
            count = max(IMAGES_PER_PASS, MIN_IMAGE_COUNT - len(buffer.samples))
            selected = draw_permutation(len(batch), generator)[:count]
            for rows in selected.split(IMAGES_PER_PASS):
                buffer.append_images(arguments.select_rows(rows), generator)
            interval = min(self.offered_count_at_fit, buffer.capacity // 4)
            is_due = buffer.offered_count - self.offered_count_at_fit >= interval
            is_due = is_due and len(buffer.get_image_hashes()) >= MIN_IMAGE_COUNT
            # A resumed run starts with an empty buffer, which must not replace the restored fit.
            if is_due and len(buffer.samples) >= self.scorer.sample_count:
                self.solver_loss = fit_scorer(self.scorer, buffer, generator)
                self.offered_count_at_fit = buffer.offered_count
        value = batch.new_tensor(self.solver_loss, dtype=torch.float32, requires_grad=True)
        return self.get_weight(batch) * value

    def create_trainer(self, options: RefineOptions, group: ProcessGroup) -> SharedTrainer:
        if options.optimizer or options.loss:
            raise InputError("Shared candidates have their own solver. Omit optimizer= and loss=.")
        return SharedTrainer(self, options.seed, group)


class SharedTrainer:
    """Collects samples, then fits once. The model does not change until then."""

    default_epochs: int | None = 1

    def __init__(self, strategy: SharedStrategy, seed: int, group: ProcessGroup) -> None:
        self.root, self.scorer = strategy.converted.root, strategy.scorer
        self.seed, self.group = seed, group
        capacity = -(-MAX_SAMPLE_COUNT // group.size)
        self.buffer = FeatureBuffer(SampleExtractor(strategy.converted), capacity)
        self.min_sample_count = _MIN_SAMPLE_COUNT // group.size
        self.samples_per_image = create_task(self.root).samples_per_image
        self.mirror_images: list[Tensor] = []

    def start(self, data: Data, step_count: int | None) -> AbstractContextManager[Data]:
        return nullcontext(data)

    def finish(self) -> None:
        buffer = replace(self.buffer)  # An interrupted fit must leave the saved progress as it is.
        image_count = len(set().union(*self.group.gather_results(buffer.get_image_hashes)))
        if image_count < MIN_IMAGE_COUNT:
            raise InputError(
                f"refine() needs at least {MIN_IMAGE_COUNT} different images, got {image_count}. "
                "Pass more images, at best about 1,000."
            )
        generator = create_generator(self.seed, self.group.rank, RandomPurpose.AUGMENTATION)
        for images in self.mirror_images:
            for _ in range(self.samples_per_image):
                if count := min(len(images), self.min_sample_count - len(buffer.samples)):
                    arguments = ForwardArguments((move_to_model(images[:count], self.root),), {})
                    buffer.append_images(arguments, generator, are_mirrored=True)
        by_rank = self.group.gather_results(lambda: (buffer.samples, buffer.hashes))
        buffer.samples = [sample for samples, _ in by_rank for sample in samples]
        buffer.hashes = [key for _, hashes in by_rank for key in hashes]
        fit_scorer(self.scorer, buffer, create_generator(self.seed))

    def step(self, index: int, images: Tensor, labels: Any) -> None:
        global_index = index * self.group.size + self.group.rank
        generator = create_generator(self.seed, global_index, RandomPurpose.REFINEMENT_BATCH)
        for _ in range(self.samples_per_image):
            self.buffer.add_to_reservoir(ForwardArguments((images,), {}), generator)
        if self.buffer.offered_count >= self.min_sample_count:
            self.mirror_images = []
        elif is_image_batch(images):
            self.mirror_images += images.flip(3).cpu().split(IMAGES_PER_PASS)

    def state_dict(self) -> dict[str, Any]:
        return {
            "buffer": {k: x for k, x in vars(self.buffer).items() if k != "extractor"},
            "mirror_images": self.mirror_images,
            "grey_levels_per_unit": self.buffer.extractor.grey_levels_per_unit,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer = replace(self.buffer, **state["buffer"])
        self.mirror_images = state["mirror_images"]
        self.buffer.extractor.grey_levels_per_unit = state["grey_levels_per_unit"]
