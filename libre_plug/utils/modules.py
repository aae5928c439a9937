"""Running a host's model without side effects on it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from libre_plug.utils.torch_internals import list_modules, tree_leaves, tree_map_only

_lock = threading.Lock()
# By model id: how many callers are in `eval_mode`, and the modules that the first one switched.
_eval_mode_users: dict[int, tuple[int, list[nn.Module]]] = {}


class Transient:
    """Base class of working state, which deep copies and pickles start without."""

    __slots__ = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


@dataclass(frozen=True)
class ForwardArguments:
    """The arguments of one forward pass. The batch is their first floating-point tensor."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def pass_to(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]

    @property
    def batch(self) -> Tensor:
        # Most calls pass one tensor, for which traversing nested arguments is needlessly slow.
        is_single = len(self.args) == 1 and not self.kwargs and isinstance(self.args[0], Tensor)
        tensors = self.args if is_single else self.tensors
        return next((x for x in tensors if x.is_floating_point() and x.ndim), tensors[0])

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def select_rows(self, index: Tensor | slice, new_batch: Tensor | None = None) -> Self:
        """Index every per-image argument, and optionally replace the batch with `new_batch`."""
        batch = self.batch

        def select(tensor: Tensor) -> Tensor:
            if tensor is batch and new_batch is not None:
                return new_batch
            return tensor[index] if tensor.shape[:1] == batch.shape[:1] else tensor

        return self.map_tensors(select)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Hold every module in eval mode. The last thread to exit restores each module's mode."""
    with _lock:
        user_count, switched = _eval_mode_users.get(id(model), (0, []))
        if not user_count:
            switched = [module for module in list_modules(model) if module.training]
            for module in switched:
                module.training = False
        _eval_mode_users[id(model)] = user_count + 1, switched
    try:
        yield
    finally:
        with _lock:
            user_count, switched = _eval_mode_users.pop(id(model))
            if user_count > 1:
                _eval_mode_users[id(model)] = user_count - 1, switched
            else:
                for module in switched:
                    module.training = True


def set_channels_last[Model: nn.Module](model: Model) -> Model:
    """Give the convolutions the faster memory format, in place.

    `model.to(memory_format=...)` fails on models that cache tensors of another rank.
    """
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    return model


def move_to_model(images: Tensor, model: nn.Module) -> Tensor:
    """Return `images` on the device and in the dtype of the model's first weight."""
    weight = next((p for p in model.parameters() if p.is_floating_point()), images)
    return images.to(weight.device, weight.dtype)


def no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Disable autocast on the tensor's device."""
    device_type = "cpu" if tensor.is_meta else tensor.device.type
    is_enabled = torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_enabled else nullcontext()
