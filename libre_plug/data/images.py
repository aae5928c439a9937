"""Finding image files, and reading them as the pixels that a model takes."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from libre_plug.data.decoding import is_image_file, open_image
from libre_plug.errors import InputError, require
from libre_plug.utils.records import normalize_fields

LETTERBOX_FILL = 114  # The 8-bit grey level of letterbox padding.
_MAX_SIDE = 16_384
_MAX_INTERMEDIATE_PIXELS = 2**24
_CROP_MODES = ("center", "squash", "border")
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


class UnknownPreprocessingError(InputError):
    """An image needs resizing, and how the model's own pipeline does that is not known."""


@dataclass(frozen=True)
class Preprocessing:
    """How an image file becomes pixels: resize it, then crop the centre to `size`.

    Attributes:
        resize: The side before the crop. If None it is unknown, and images must have `size`.
        letterbox: Resize the long side to `size` instead, and pad the other to a multiple of this.
        aligned: The images are face crops that already have `size`.
        crop_mode: Which side becomes `resize`: the short one with "center", the long one with
            "border", and both with "squash".
        width, resize_width: Of a non-square input. `size` and `resize` are then the heights.
        channels: 3 for RGB, or 1 for grey.
        fill: The 8-bit colour that pads an image which is smaller than the crop. Without it,
            `resize` is raised to `size`, and borders are black.
    """

    size: int = 224
    resize: int | None = 256
    interpolation: str = "bilinear"
    letterbox: int | None = None
    aligned: bool = False
    crop_mode: str = "center"
    width: int | None = None
    resize_width: int | None = None
    channels: int = 3
    fill: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        normalize_fields(self)
        object.__setattr__(self, "interpolation", self.interpolation.lower())
        for name in "size", "resize", "letterbox", "width", "resize_width":
            value = getattr(self, name)
            is_valid = value is None or (type(value) is int and 0 < value <= _MAX_SIDE)
            require(is_valid, f"{name} must be from 1 to {_MAX_SIDE}, got {value}.")
        choices = {"interpolation": _INTERPOLATIONS, "crop_mode": _CROP_MODES, "channels": (1, 3)}
        for name, values in choices.items():
            value = getattr(self, name)
            require(value in values, f"{name} must be one of {values}, got {value!r}.")
        if (fill := self.fill) is not None:
            is_valid = isinstance(fill, list | tuple) and len(fill) in (1, self.channels)
            is_valid = is_valid and all(type(level) is int and 0 <= level <= 255 for level in fill)
            require(is_valid, f"fill must be one level from 0 to 255 per channel, got {fill!r}.")
            object.__setattr__(self, "fill", tuple(fill))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels, height and width of the model's input."""
        return self.channels, self.size, self.width or self.size


def walk_files(path: Path) -> Iterator[Path]:
    """Yield every entry under `path` that is not a directory, sorted and following links.

    A directory that cannot be listed or closes a link cycle is yielded itself, and so is `path`
    if it is no directory or has no files. Reading them reports the cause.
    """
    stack: list[tuple[Path, tuple[str, ...]]] = [(path, ())]
    is_empty = True
    while stack:
        entry, ancestors = stack.pop()
        try:
            if os.path.isdir(entry) and (real_path := os.path.realpath(entry)) not in ancestors:
                children = sorted(entry.iterdir(), reverse=True)
                stack += [(child, (*ancestors, real_path)) for child in children]
                continue
        except OSError:
            pass
        is_empty = False
        yield entry
    if is_empty:
        yield path


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files under `paths` that are images, or that must be reported as unreadable."""
    return (file for path in paths for file in walk_files(path) if is_image_file(file))


def list_images(directory: Path) -> list[Path]:
    """Return the image files under `directory`, which must contain at least one."""
    files = list(find_images([directory]))
    if files in ([], [directory]):
        raise InputError(f"{directory} is not a directory that contains images. Check the path.")
    return files


def read_image(path: Path, preprocessing: Preprocessing) -> Tensor:
    """Return the first frame as pixels in [0, 1], `[channels, H, W]`."""
    return preprocess_image(open_image(path), preprocessing, path)


def preprocess_image(image: Image.Image, preprocessing: Preprocessing, path: Path) -> Tensor:
    """Return the pixels that the model takes for an RGB `image`. Errors name `path`."""
    check_image_size(image, preprocessing, path)
    image = image.convert("L") if preprocessing.channels == 1 else image
    if preprocessing.letterbox:
        return to_pixels(_apply_letterbox(image, preprocessing.size, preprocessing.letterbox))
    # Resampling an image that is already a model input would alter a perturbation.
    is_input = (image.height, image.width) == preprocessing.shape[1:]
    return to_pixels(image if is_input else _resize_and_crop(image, preprocessing))


def check_image_size(image: Image.Image, preprocessing: Preprocessing, path: Path) -> None:
    _, height, width = preprocessing.shape
    if image.size == (width, height) or preprocessing.letterbox:
        return
    subject = f"{path} is {image.width} x {image.height}, and the model takes"
    if preprocessing.aligned:
        raise InputError(
            f"{subject} aligned faces of {width} x {height}. "
            "Crop them as the face detector's pipeline does."
        )
    if preprocessing.resize is None:
        raise UnknownPreprocessingError(
            f"{subject} {width} x {height}. How its pipeline resizes images is not known. State "
            "that with --resize and --interpolation, or with preprocessing= in attach()."
        )


def to_pixels(image: Image.Image | np.ndarray) -> Tensor:
    """Convert an 8-bit grey or `[H, W, channels]` image to [0, 1] pixels, `[channels, H, W]`."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


def compute_letterbox_placement(size: tuple[int, int], side: int) -> tuple[int, int, int, int]:
    """Return left, top, width and height of a (width, height) `size` in a square of `side`."""
    width, height = (max(1, round(length * (side / max(size)))) for length in size)
    return (side - width) // 2, (side - height) // 2, width, height


def _apply_letterbox(image: Image.Image, side: int, multiple: int) -> np.ndarray:
    # The hosts resize with OpenCV, and scores are sensitive to how high frequencies are resampled.
    import cv2

    _, _, width, height = compute_letterbox_placement(image.size, side)
    margins = [(gap // 2, gap - gap // 2) for gap in (-height % multiple, -width % multiple)]
    resized = cv2.resize(np.asarray(image), (width, height), interpolation=cv2.INTER_LINEAR)
    return np.pad(np.atleast_3d(resized), [*margins, (0, 0)], constant_values=LETTERBOX_FILL)


def _compute_resized_size(image: Image.Image, preprocessing: Preprocessing) -> tuple[int, int]:
    """Return the width and height before the crop, rounded as the training libraries round."""
    _, crop_height, crop_width = preprocessing.shape
    height = preprocessing.resize or crop_height
    width = preprocessing.resize_width or height * crop_width // crop_height
    if preprocessing.fill is None:
        width, height = max(width, crop_width), max(height, crop_height)
    if preprocessing.crop_mode == "squash":
        return width, height
    if preprocessing.crop_mode == "center" and width == height:
        short_side = min(image.size)
        return int(width * image.width / short_side), int(width * image.height / short_side)
    select = max if preprocessing.crop_mode == "border" else min
    ratio = select(image.width / width, image.height / height)
    return max(1, round(image.width / ratio)), max(1, round(image.height / ratio))


def _resize_and_crop(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    channels, height, width = preprocessing.shape
    size = _compute_resized_size(image, preprocessing)
    kept_size = min(size[0], width), min(size[1], height)
    left, top = (round((side - kept) / 2) for side, kept in zip(size, kept_size, strict=True))
    right, bottom = left + kept_size[0], top + kept_size[1]
    method = Image.Resampling[preprocessing.interpolation.upper()]
    if math.prod(size) <= _MAX_INTERMEDIATE_PIXELS:
        crop = image.resize(size, method).crop((left, top, right, bottom))
    else:  # An extreme aspect ratio. Resampling only the crop differs by at most one grey level.
        x0, x1 = (x * image.width / size[0] for x in (left, right))
        y0, y1 = (y * image.height / size[1] for y in (top, bottom))
        crop = image.resize(kept_size, method, (x0, y0, x1, y1))
    fill = ((preprocessing.fill or (0,)) * channels)[:channels]
    padded = Image.new(image.mode, (width, height), fill)
    padded.paste(crop, ((width - crop.width) // 2, (height - crop.height) // 2))
    return padded
