"""A hash that shows whether a model has been trained since its conversion."""

from itertools import chain

import torch
from torch import nn

from libre_plug.scoring.fit_storage import BUFFER_PREFIX
from libre_plug.utils.hashing import compute_digest

_SAMPLED_VALUE_COUNT = 1021  # Of each tensor.


def compute_weight_digest(model: nn.Module) -> str:
    """Hash a sample of the plain model's tensors, in float16 so that it survives `half()`."""
    vectors = (
        x.detach().flatten()
        for key, x in sorted(chain(model.named_parameters(), model.named_buffers()))
        if f".{BUFFER_PREFIX}" not in f".{key}"
        and x.is_floating_point()
        and x.layout == torch.strided
        and not x.is_meta
    )
    return compute_digest([x[:: len(x) // _SAMPLED_VALUE_COUNT + 1].cpu().half() for x in vectors])
