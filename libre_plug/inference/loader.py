"""Image files as batches for a converted model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.conversion.state import get_converted_model, require_pixel_scale
from libre_plug.data.images import Preprocessing, UnknownPreprocessingError, read_image
from libre_plug.errors import InputError, require
from libre_plug.utils.console import print_error


def get_preprocessing(model: nn.Module) -> Preprocessing:
    """Return the recorded preprocessing, or else one that accepts only the calibrated size."""
    converted = get_converted_model(model)
    if converted.config.preprocessing:
        return converted.config.preprocessing
    calibration = converted.state.calibration
    return create_unknown_preprocessing(calibration.shapes[1] if calibration else (3, 224, 224))


def create_unknown_preprocessing(shape: Sequence[int]) -> Preprocessing:
    require(len(shape) == 3, f"The model takes inputs of shape {tuple(shape)}, not images.")
    channels, height, width = shape
    return Preprocessing(height, None, width=None if width == height else width, channels=channels)


def get_batch_size(preprocessing: Preprocessing) -> int:
    return 4 if preprocessing.letterbox else 16


@contextmanager
def skip_unreadable_file() -> Iterator[None]:
    """Report a file that the body cannot read. Unknown preprocessing is no fault of the file."""
    try:
        yield
    except UnknownPreprocessingError:
        raise
    except InputError as error:
        print_error(f"Skipped: {error}")


def to_model_input(model: nn.Module, images: list[Tensor]) -> Tensor:
    return require_pixel_scale(model).to_input(torch.stack(images))


@dataclass
class FileLoader:
    """Yields (inputs of one shape, labels or None). It reports and skips unreadable files.

    Attributes:
        loaded_files: The files of the images that the current pass has yielded.
    """

    model: nn.Module
    files: Sequence[Path]
    read_label: Callable[[Path], Any] | None = None
    loaded_files: list[Path] = field(default_factory=list, init=False)

    def __len__(self) -> int:
        return -(-len(self.files) // get_batch_size(get_preprocessing(self.model)))

    def __iter__(self) -> Iterator[tuple[Tensor, list[Any] | None]]:
        preprocessing, self.loaded_files = get_preprocessing(self.model), []
        square = replace(preprocessing, letterbox=preprocessing.letterbox and preprocessing.size)
        for paths in itertools.batched(self.files, get_batch_size(preprocessing), strict=False):
            images = {}
            for path in paths:
                with skip_unreadable_file():
                    images[path] = read_image(path, square)
            if images:
                labels = list(map(self.read_label, images)) if self.read_label else None
                self.loaded_files += images
                yield to_model_input(self.model, list(images.values())), labels
