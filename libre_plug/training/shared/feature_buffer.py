"""A bounded set of samples to which shared candidates are fitted."""

from dataclasses import dataclass, field

import torch
from torch import Generator

from libre_plug.training.shared.extraction import Sample, SampleExtractor
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.random import draw_integers

MIN_IMAGE_COUNT = 16  # A fit to fewer different images misses even large attacks.
IMAGES_PER_PASS = 4


@dataclass
class FeatureBuffer:
    """The samples, each with the hash of its image, or 0 if it is a mirror image.

    `offered_count` includes the images that were skipped or have been evicted.
    """

    extractor: SampleExtractor
    capacity: int
    samples: list[Sample] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    offered_count: int = 0

    def get_image_hashes(self) -> set[int]:
        return set(self.hashes) - {0}

    def add_to_reservoir(self, arguments: ForwardArguments, generator: Generator) -> None:
        """Keep a uniform sample of all offered images. Skipped images need no forward pass."""
        slots = {}
        for row in range(len(arguments.batch)):
            self.offered_count += 1
            random_index = int(draw_integers(self.offered_count, (), generator))
            slot = self.offered_count - 1 if self.offered_count <= self.capacity else random_index
            if slot < self.capacity:
                slots[row] = slot
        for rows in torch.tensor(list(slots)).split(IMAGES_PER_PASS) if slots else ():
            selected = arguments.select_rows(rows)
            samples = self.extractor.extract_samples(selected, generator)
            hashes = self.extractor.converted.hash_images(selected.batch)
            for row, sample, key in zip(rows.tolist(), samples, hashes, strict=True):
                slot_range = slice(slots[row], slots[row] + 1)
                self.samples[slot_range], self.hashes[slot_range] = [sample], [key]

    def append_images(
        self, arguments: ForwardArguments, generator: Generator, *, are_mirrored: bool = False
    ) -> None:
        """Add these images, and evict the oldest ones if the buffer is full."""
        samples, converted = (
            self.extractor.extract_samples(arguments, generator),
            self.extractor.converted,
        )
        hashes = [0] * len(samples) if are_mirrored else converted.hash_images(arguments.batch)
        self.samples = [*self.samples, *samples][-self.capacity :]
        self.hashes = [*self.hashes, *hashes][-self.capacity :]
        self.offered_count += len(samples)
