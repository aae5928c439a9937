"""The processes of a distributed job that make one call collectively."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from libre_plug.errors import LibreError, StateError
from libre_plug.utils.torch_internals import is_sharded, list_modules


@dataclass(frozen=True)
class ProcessGroup:
    """A single process, unless the model is wrapped in DistributedDataParallel.

    Hosts evaluate an unwrapped model on one rank, where a collective would hang.
    """

    group: Any = None
    size: int = 1
    rank: int = 0

    @classmethod
    def from_model(cls, model: nn.Module) -> Self:
        modules = list_modules(model)
        check_not_sharded(modules)
        wrapper = next((m for m in modules if isinstance(m, DistributedDataParallel)), None)
        if wrapper is None:
            return cls()
        group = wrapper.process_group
        return cls(group, distributed.get_world_size(group), distributed.get_rank(group))

    def gather_results[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Return every rank's result. A `LibreError` on one rank is raised on all."""
        if self.size == 1:
            return [function()]
        results: list[Any] = [None] * self.size
        try:
            result: Result | LibreError = function()
        except LibreError as error:
            result = type(error)(f"On rank {self.rank}: {error}")
        distributed.all_gather_object(results, result, self.group)
        if first_error := next((x for x in results if isinstance(x, LibreError)), None):
            raise first_error
        return results

    def broadcast_state(self, model: nn.Module) -> None:
        """Give every rank the state of rank 0, since their statistics and shared fits differ."""
        if self.size > 1:
            state = [{key: tensor.cpu() for key, tensor in model.state_dict().items()}]
            distributed.broadcast_object_list(state, group=self.group, group_src=0)
            if self.rank:
                model.load_state_dict(state[0])

    def backward(self, loss: Tensor, weights: list[Tensor]) -> None:
        """Average the ranks' gradients without the wrapper, which expects all weights to train."""
        if self.size == 1:
            loss.backward()
            return
        gradients = torch.autograd.grad(loss / self.size, weights, materialize_grads=True)
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        distributed.all_reduce(flat, group=self.group)
        for weight, gradient in zip(weights, flat.split([x.numel() for x in weights]), strict=True):
            weight.grad = torch.empty_like(weight).copy_(gradient.view(weight.shape))


def unwrap_ddp(model: nn.Module) -> nn.Module:
    """Return the model to use for forward passes that DDP must not treat as training steps."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def check_not_sharded(modules: Iterable[nn.Module]) -> None:
    if any(map(is_sharded, modules)):
        raise StateError(
            "FSDP is not supported: the detector runs auxiliary forward passes, which the other "
            "shards would not join. Use DistributedDataParallel."
        )
