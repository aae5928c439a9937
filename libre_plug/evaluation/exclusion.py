"""Leaving out of an evaluation the images that refinement or calibration has used."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from libre_plug.conversion.state import ConvertedModel
from libre_plug.data.batches import Data, iterate_batches
from libre_plug.data.pairs import Pairs
from libre_plug.data.pixels import PixelScale, from_uint8
from libre_plug.errors import InputError, require

_REMEDY = "Pass other images, such as a test split."


class UsedImageFilter:
    """Recognizes images by their stored hashes. `excluded_count` counts those it has dropped."""

    def __init__(self, converted: ConvertedModel, scale: PixelScale) -> None:
        self.converted, self.scale, self.excluded_count = converted, scale, 0
        by_calibration = (x.image_hashes for x in converted.state.get_calibrations())
        self.hashes = converted.get_refinement_hashes().union(*by_calibration)

    def filter_batches(self, data: Data) -> Iterator[tuple[Tensor, Any]]:
        """Yield each batch's unused images, with their labels."""
        is_empty = True
        for images, labels in iterate_batches(data, self.converted.root, self.scale):
            if any(is_unused := self._find_unused(images)):
                is_empty = False
                yield _select_rows(images, is_unused), _select_rows(labels, is_unused)
        require(
            not is_empty,
            f"Refinement or calibration used all {self.excluded_count} images of data. {_REMEDY}",
        )

    def filter_pairs(self, pairs: Pairs) -> Pairs:
        """Return the unused faces and the pairs among them. Folds that lose pairs are redrawn."""
        batches = (self.scale.to_input(from_uint8(x)) for x in pairs.faces.split(64))
        is_unused = torch.tensor([x for batch in batches for x in self._find_unused(batch)])
        index = (is_unused.cumsum(0) - 1)[pairs.index[is_unused[pairs.index].all(1)]]
        folds = pairs.folds if len(index) == len(pairs.index) else 1
        if is_unused.all():
            return pairs
        try:
            return Pairs(pairs.faces[is_unused], pairs.people[is_unused], index, folds)
        except InputError as error:
            raise InputError(
                f"Refinement or calibration used {self.excluded_count} of the {len(is_unused)} "
                f"faces, which leaves no matched or no mismatched pair. {_REMEDY}"
            ) from error

    def _find_unused(self, inputs: Tensor) -> list[bool]:
        is_unused = [key not in self.hashes for key in self.converted.hash_images(inputs)]
        self.excluded_count += is_unused.count(False)
        return is_unused


def _select_rows(rows: Any, mask: list[bool]) -> Any:
    if rows is None:
        return None
    require(len(rows) == len(mask), f"A batch has {len(rows)} labels for {len(mask)} images.")
    return list(compress(rows, mask)) if isinstance(rows, list | tuple) else rows[mask]
