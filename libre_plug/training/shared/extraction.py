"""Extracting the training samples of shared candidates from images."""

from typing import Any

import torch
from torch import Generator, Tensor

from libre_plug.conversion.state import ConvertedModel
from libre_plug.data.pixels import to_uint8
from libre_plug.errors import InputError
from libre_plug.scoring import network
from libre_plug.training.auxiliary_forward import AuxiliaryForward, open_auxiliary_forward
from libre_plug.training.shared.augmentations import create_versions
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.random import draw_permutation

# One image's pixel patches and then its features at each block, all `[versions, d, positions]`.
type Sample = list[Tensor]

_MAX_POSITIONS, _MAX_VALUES = 256, 2**15  # For each feature map.
_MAX_PATCHES = 512


class SampleExtractor:
    """Runs the model on the versions of some images, and keeps part of each feature map.

    Attributes:
        early_block_count: The blocks after these need only the clean images' features.
        grey_levels_per_unit: Of the model's input, for each colour channel or for all.
    """

    def __init__(self, converted: ConvertedModel) -> None:
        self.converted, names = converted, list(converted.state.posteriors)
        self.early_block_count = converted.state.host.count_early_blocks(converted.root, names)
        self.grey_levels_per_unit = [1.0]
        self.supports_channels_last = True

    def extract_samples(self, arguments: ForwardArguments, generator: Generator) -> list[Sample]:
        with open_auxiliary_forward(self.converted, arguments, generator) as auxiliary:
            if len(auxiliary.scale.std) in (1, 3):
                self.grey_levels_per_unit = [255 * std for std in auxiliary.scale.std]
            pixels, clean, changed = self._run_in_fastest_format(auxiliary)
        tensors = [_sample_patches(pixels, generator)]
        posterior: Any
        for name, posterior in self.converted.state.posteriors.items():
            maps = [posterior.flatten_positions(x[name]) for x in (clean, changed) if name in x]
            count = min(_MAX_POSITIONS, max(16, _MAX_VALUES // posterior.spec.channels))
            positions = _sample_sorted_indices(count, maps[0].shape[2], generator)
            features = torch.cat([x.mT[:, positions] for x in maps]).mT
            if not features.isfinite().all():
                raise InputError(f"'{name}' gives NaN or infinite features. Check the weights.")
            tensors.append(features.to("cpu", torch.bfloat16))
        image_count = len(arguments.batch)
        return [[x[i::image_count].clone() for x in tensors] for i in range(image_count)]

    def _run_in_fastest_format(self, auxiliary: AuxiliaryForward) -> tuple[Tensor, Any, Any]:
        if self.supports_channels_last and auxiliary.pixels.ndim == 4 and auxiliary.pixels.is_cpu:
            auxiliary.memory_format = torch.channels_last
            try:
                return self._run_versions(auxiliary)
            except RuntimeError as error:
                # A model that calls `view` on its feature maps needs the default format.
                if "view size is not compatible" not in str(error):
                    raise
            self.supports_channels_last, auxiliary.memory_format = False, torch.contiguous_format
        return self._run_versions(auxiliary)

    def _run_versions(self, auxiliary: AuxiliaryForward) -> tuple[Tensor, Any, Any]:
        """Return all versions' pixels, and by block the clean and the other versions' features."""
        context = self.converted.context
        last_block = list(self.converted.state.posteriors)[self.early_block_count - 1]
        with context.use_options(keep_features=True):
            gradient, clean = auxiliary.compute_attack_gradient(), dict(context.record.features)
            versions = create_versions(auxiliary, gradient)
            with torch.no_grad(), context.use_options(last_block=last_block):
                auxiliary.run_model(*versions[1:])
        return torch.cat(versions), clean, context.record.features


def _sample_patches(pixels: Tensor, generator: Generator) -> Tensor:
    """Return some of the patches that the filters read, as uint8 `[B, values, positions]`."""
    images = to_uint8(network.to_rgb_batch(pixels))
    size, stride = network.FILTER_SIZE, network.get_filter_stride(images)
    grid = images.unfold(2, size, stride).unfold(3, size, stride)
    height, width = grid.shape[2:4]
    indices = _sample_sorted_indices(_MAX_PATCHES, height * width, generator)
    return grid[:, :, indices // width, indices % width].movedim(2, -1).flatten(1, 3)


def _sample_sorted_indices(count: int, total: int, generator: Generator) -> Tensor:
    return draw_permutation(total, generator)[:count].sort().values
