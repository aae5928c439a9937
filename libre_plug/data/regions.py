"""The unpadded region of each image, and pooling weights that exclude the padding.

The amount of padding depends on an image's shape and on its batch, so it must not affect a score.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

_MIN_SUBSAMPLED_SIDE = 100  # Cells along the long side, which padding does not change.


class Region(NamedTuple):
    """Boolean masks of the rows `[B, H]` and columns `[B, W]` that are not padding."""

    rows: Tensor
    columns: Tensor

    @classmethod
    def from_border_value(cls, pixels: Tensor, value: float) -> Region:
        """Exclude the borders that equal `value` in 8 bits, so that none hides a perturbation.

        `pixels` and `value` are in [0, 1]. An image that equals `value` everywhere is kept whole.
        """
        distance = (pixels.detach() - value).abs_()
        masks = []
        for axis in 3, 2:
            has_content = distance.amax(axis).amax(1) > 0.5 / 255
            cumulative = has_content.cumsum(1)
            total = cumulative[:, -1:]
            masks.append(has_content | (cumulative > 0) & (cumulative < total) | (total == 0))
        return cls(*masks)

    def get_long_sides(self) -> list[int]:
        """Return each image's larger extent in pixels."""
        return self.rows.sum(1).maximum(self.columns.sum(1)).tolist()

    def restore_outside(self, changed: Tensor, original: Tensor) -> Tensor:
        """Return `changed` inside the region and `original` outside it, `[B, channels, H, W]`."""
        is_inside = self.rows[:, None, :, None] & self.columns[:, None, None]
        return torch.where(is_inside, changed, original)


class PositionWeights:
    """For each feature map size, uniform weights on the cells inside a region."""

    def __init__(self, region: Region) -> None:
        # Never exactly zero: a thin region may contain the centre of no cell.
        self._rows, self._columns = (torch.where(mask, 1.0, 1e-9)[:, None] for mask in region)
        self._cache: dict[tuple[int, int], Tensor] = {}

    @staticmethod
    def subsample(feature: Tensor) -> Tensor:
        """Keep every third row and column of a large map, which suffices for its mean.

        The stride is odd so that it does not align with JPEG's 8 x 8 blocks.
        """
        is_large = feature.ndim == 4 and max(feature.shape[2:]) >= _MIN_SUBSAMPLED_SIDE
        return feature[:, :, 1::3, 1::3] if is_large else feature

    def get_weights(self, shape: torch.Size) -> Tensor | None:
        """Return `[B, 1, H * W]`, summing to 1 per image, or None unless `shape` has four axes."""
        if len(shape) != 4:
            return None
        H, W = size = int(shape[2]), int(shape[3])
        if size not in self._cache:
            rows = interpolate(self._rows, H, mode="nearest-exact")
            cells = (rows.mT * interpolate(self._columns, W, mode="nearest-exact")).flatten(1)
            self._cache[size] = (cells / cells.sum(1, keepdim=True))[:, None]
        return self._cache[size][: shape[0]]
