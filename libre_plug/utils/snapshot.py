"""Detecting writes to many small tensors, at a fraction of a microsecond for each."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


class ValueSnapshot:
    """A copy of the bytes of contiguous 1-D tensors, whose storage must not be resized."""

    def __init__(self, views: Iterable[Tensor]) -> None:
        by_device = defaultdict(list)
        for view in filter(len, views):
            by_device[view.device].append(view.view(torch.uint8))
        # Joining buffers is several times as fast as `torch.cat`. `Tensor.numpy` would make the
        # storage fixed in size.
        self._memory = [np.from_dlpack(x).data for x in by_device.pop(torch.device("cpu"), ())]
        self._bytes = b"".join(self._memory)
        self._device_values = [(group, torch.cat(group)) for group in by_device.values()]

    def is_unchanged(self) -> bool:
        return b"".join(self._memory) == self._bytes and all(
            torch.equal(torch.cat(group), values) for group, values in self._device_values
        )


def view_values(tensor: Tensor, count: int) -> Tensor:
    """Return a view of `count` values in the middle of its memory, or none for an odd layout."""
    tensor = tensor.detach()
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    formats = torch.contiguous_format, torch.channels_last
    is_dense = is_plain and any(tensor.is_contiguous(memory_format=x) for x in formats)
    if not (is_dense and tensor.is_floating_point()):
        return torch.empty(0)
    count = min(tensor.numel(), count)
    return tensor.as_strided(
        (count,), (1,), tensor.storage_offset() + (tensor.numel() - count) // 2
    )
