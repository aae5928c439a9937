"""The buffers that hold a fit of shared candidates, and the link that keeps a fit intact.

Hosts average the buffers of a model's copies, and an average of two fits is not a fit. Each fit
therefore includes a vector of signs that is derived from its values. Averaging different fits
moves the signs away from ±1, and the buffers are then restored from an intact fit.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from libre_plug.utils.hashing import compute_digest
from libre_plug.utils.torch_internals import add_persistent_hook, pin_buffer_dtypes

# For each block, its float32 tensors by name. The first block's include the scorer's network.
type Fit = list[dict[str, Tensor]]

BUFFER_PREFIX, SIGNS = "libre_", "fit_signs"


def compute_signs(tensors: dict[str, Tensor]) -> Tensor:
    digits = compute_digest(sorted(tensors.items()))
    return torch.tensor([(-1.0) ** int(x, 16) for x in digits], dtype=torch.float32, device="cpu")


@dataclass(eq=False)
class EmaLink:
    """Links a deep copy to its source, so that a host's EMA copy can take the source's fit.

    Attributes:
        snapshot: The latest intact fit. It stays on the CPU, like the calibration.
        source: The link of the model that this one was copied from. Pickles drop it.
        is_fitting: The model is being fitted, or has been fitted, in this process.
        is_verified: The buffers have been checked since they were last loaded or copied.
    """

    snapshot: Fit
    source: EmaLink | None = None
    is_fitting: bool = False
    is_verified: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self.snapshot, source=self)

    def __reduce__(self) -> tuple[type, tuple[Fit]]:
        return type(self), (self.snapshot,)

    def get_fitting_source(self) -> EmaLink | None:
        return self.source if self.source and self.source.is_fitting else None


class FitStorage:
    """Keeps a fit in buffers of the converted blocks, where no optimizer and no `half()` reach it.

    A buffer, unlike a child module, is invisible to `nn.Sequential` and to `children()`.
    """

    def __init__(self, blocks: Sequence[nn.Module], initial_fit: Fit, device: torch.device) -> None:
        self.blocks, self.initial_fit = list(blocks), _add_signs(initial_fit)
        self.link = EmaLink(self.initial_fit)
        for index, (block, tensors) in enumerate(zip(blocks, self.initial_fit, strict=True)):
            block_device = next(block.parameters(), torch.empty(0, device=device)).device
            for name, tensor in tensors.items():
                block.register_buffer(BUFFER_PREFIX + name, tensor.to(block_device, copy=True))
            # Whitened directions cancel large terms, which half precision would destroy.
            pin_buffer_dtypes(block, [BUFFER_PREFIX + name for name in tensors])
            add_persistent_hook(block, "load_state_dict_pre", partial(self._prepare_load, index))
        add_persistent_hook(blocks[0], "state_dict_pre", self._prepare_save)

    def get_tensor(self, name: str, block_index: int = 0) -> Tensor:
        return getattr(self.blocks[block_index], BUFFER_PREFIX + name)

    def get_fit(self) -> Fit:
        """Return the buffers themselves."""
        return [
            {name: self.get_tensor(name, index) for name in tensors}
            for index, tensors in enumerate(self.initial_fit)
        ]

    def set_fit(self, fit: Fit) -> None:
        """Store a new fit, and offer it to the copies that a host averages."""
        self._write_fit(_add_signs(fit))
        self.mark_as_fitting()

    def mark_as_fitting(self) -> None:
        self.link.source, self.link.is_fitting = None, True

    def synchronize(self, *, only_if_at_risk: bool = False) -> bool:
        """Replace an average of fits with an intact fit, and return whether that was necessary.

        The check waits for an accelerator, so `only_if_at_risk` skips it there in a deployed model.
        """
        if torch.compiler.is_compiling():
            return False
        link, source, signs = self.link, self.link.get_fitting_source(), self.get_tensor(SIGNS)
        is_at_risk = source or link.is_fitting or not link.is_verified
        if signs.is_meta or (only_if_at_risk and not (is_at_risk or signs.is_cpu)):
            return False
        signs, link.is_verified = signs.cpu(), True
        if signs.equal(link.snapshot[0][SIGNS]):
            return False
        if signs.abs().eq(1).all():  # The host has copied another fit exactly.
            link.snapshot = _copy_to_cpu(self.get_fit())
            return False
        self._write_fit((source or link).snapshot)
        return True

    def remove(self) -> None:
        for block, tensors in zip(self.blocks, self.initial_fit, strict=True):
            for name in tensors:
                delattr(block, BUFFER_PREFIX + name)

    def __getstate__(self) -> dict[str, Any]:
        self.synchronize()
        return vars(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if self.synchronize():  # A block's buffers are copied before its hooks lead here.
            with torch.inference_mode():
                for tensor in (x for tensors in self.get_fit() for x in tensors.values()):
                    memo.get(id(tensor), tensor).copy_(tensor)
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def _write_fit(self, fit: Fit) -> None:
        # In place, since EMAs keep references to the buffers.
        with torch.inference_mode():
            for index, tensors in enumerate(fit):
                for name, tensor in tensors.items():
                    self.get_tensor(name, index).copy_(tensor)
        self.link.snapshot = fit

    def _prepare_save(self, *_: Any) -> None:
        self.synchronize()

    def _prepare_load(self, index: int, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Let the `state_dict` of the plain architecture load. It resets the fit."""
        self.link.is_verified = False
        keys = {name: prefix + BUFFER_PREFIX + name for name in self.initial_fit[index]}
        if not any(key in state for key in keys.values()):
            if any(key.startswith(prefix) for key in state):
                self._write_fit(self.initial_fit)
            state.update({key: self.get_tensor(name, index) for name, key in keys.items()})


def _copy_to_cpu(fit: Fit) -> Fit:
    return [{k: x.detach().to("cpu", torch.float32, copy=True) for k, x in t.items()} for t in fit]


def _add_signs(fit: Fit) -> Fit:
    first, *others = _copy_to_cpu(fit)
    return [first | {SIGNS: compute_signs(first)}, *others]
