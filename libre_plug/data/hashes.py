"""Hashes that recognize an image which refinement or calibration has already used."""

import torch
from torch import Tensor

from libre_plug.data.pixels import PixelScale, is_image_batch, to_uint8
from libre_plug.data.regions import Region
from libre_plug.utils.hashing import compute_digest

_HALF_BITS = 24  # float32 holds an integer of this size exactly.


def hash_images(inputs: Tensor, scale: PixelScale | None, region: Region | None) -> list[int]:
    """Return 48 bits of the SHA-256 of each image's 8-bit pixels, without its padding.

    A hash can confirm a guess of the exact pixels, and reveals nothing else about them.
    """
    if scale and is_image_batch(inputs):
        images = list(to_uint8(scale.to_pixels(inputs.float())))
    else:
        images = list(inputs.detach().to("cpu", torch.float32))
    if region is not None:
        masks = zip(images, region.rows.cpu(), region.columns.cpu(), strict=True)
        images = [image[:, rows][:, :, columns] for image, rows, columns in masks]
    return [int(compute_digest(image)[: 2 * _HALF_BITS // 4], 16) for image in images]


def pack_hashes(hashes: set[int], row_count: int) -> Tensor:
    """Return `[row_count, 2]` float32, padded with zeros, so that a buffer can hold the hashes."""
    rows = [divmod(value, 2**_HALF_BITS) for value in sorted(hashes)[:row_count]]
    padding = [(0, 0)] * (row_count - len(rows))
    return torch.tensor(rows + padding, dtype=torch.float32, device="cpu")


def unpack_hashes(packed: Tensor) -> set[int]:
    return {high << _HALF_BITS | low for high, low in packed.long().tolist()} - {0}
