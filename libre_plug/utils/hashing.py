"""Content hashes."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from libre_plug.utils.torch_internals import tree_leaves


def compute_digest(*values: Any) -> str:
    """Return the SHA-256 of tensors' contents and other values' `repr`, in lists and dicts."""
    digest = hashlib.sha256()
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
            digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()
