"""Iteration over the user's data in validated batches."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from libre_plug.data.pixels import PixelScale, check_batch
from libre_plug.errors import InputError

type Data = Iterable[Any]

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "imgs", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


def as_loader(data: Data) -> Data:
    """Split a tensor of images into batches. A mapping is one batch. Other iterables yield them."""
    if isinstance(data, Mapping):
        return [data]
    return data.split(16) if isinstance(data, Tensor) else data


def count_batches(data: Data) -> int | None:
    """Return the number of batches, or None if `data` has no length."""
    source = data.dataset if isinstance(data, DataLoader) else data
    return len(data) if isinstance(source, Sized) and isinstance(data, Sized) else None


def iterate_batches(
    data: Data, model: nn.Module, scale: PixelScale | None = None
) -> Iterator[tuple[Tensor, Any]]:
    """Yield `(images, labels or None)` for one epoch. With `scale`, check the value range too."""
    is_empty = True
    for item in as_loader(data):
        images, labels = _split_batch(item)
        yield check_input(images, model, scale), labels
        is_empty = False
    if is_empty:
        raise InputError(
            "The data is empty. Check the loader's directory and drop_last; "
            "a generator is also empty once it is exhausted."
        )


def check_input(images: object, model: nn.Module, scale: PixelScale | None = None) -> Tensor:
    """Run `check_batch`, and reject an unbatched image for a convolutional `model`."""
    has_three_axes = isinstance(images, Tensor) and images.ndim == 3
    if has_three_axes and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        raise InputError(
            "Got one image, not a batch [B, channels, H, W]. "
            "Pass image[None], or wrap the dataset in a DataLoader."
        )
    return check_batch(images, scale)


def check_labels(labels: Any, class_count: int) -> Tensor:
    """Return int64 class indices `[B]`. Binary labels may be floats or `[B, 1]`, as for BCE."""
    labels = torch.as_tensor(labels)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if not labels.is_floating_point() or (class_count == 2 and labels.equal(labels.round())):
        labels = labels.long()
    if labels.ndim != 1 or labels.is_floating_point():
        raise InputError(
            f"labels must be one class index per image, got {labels.dtype} of shape "
            f"{tuple(labels.shape)}. Fix them, or pass images alone."
        )
    if not 0 <= labels.min() <= labels.max() < class_count:
        raise InputError(
            f"labels range from {labels.min()} to {labels.max()}, but the model has "
            f"{class_count} classes. Fix them, or pass images alone."
        )
    return labels


def _split_batch(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple):
        return batch[0], batch[1] if len(batch) > 1 else None
    if not isinstance(batch, Mapping):
        return batch, None
    tensors = {key: x for key, x in batch.items() if isinstance(x, Tensor)}
    image_keys = [key for key in tensors if key in _IMAGE_KEYS]
    image_keys = image_keys or [key for key, x in tensors.items() if x.ndim == 4]
    label_keys = [key for key in batch if key in _LABEL_KEYS]
    if len(image_keys) != 1 or len(label_keys) > 1:
        raise InputError(
            f"A batch with the keys {list(batch)} must have one tensor of images and at most one "
            f"entry of labels, got {image_keys} and {label_keys}. Yield (images, labels) instead."
        )
    return batch[image_keys[0]], batch[label_keys[0]] if label_keys else None
