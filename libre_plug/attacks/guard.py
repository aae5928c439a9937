"""The context in which an attack runs without changing the model behind its loss."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from libre_plug.attacks.gradients import Loss, ModelLoss
from libre_plug.utils.modules import eval_mode
from libre_plug.utils.torch_internals import tree_map_only


@contextmanager
def prevent_side_effects(losses: list[Loss]) -> Iterator[None]:
    """Leave `inference_mode`, and hold the modules that `losses` call in eval mode.

    Eval mode covers backward passes too, in which activation checkpointing repeats the forward.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(_CloneInferenceTensors())
        for loss in losses:
            guard = eval_mode(loss.model) if isinstance(loss, ModelLoss) else _eval_mode_on_call()
            stack.enter_context(guard)
        yield


@contextmanager
def _eval_mode_on_call() -> Iterator[None]:
    """Switch each module that this thread calls to eval mode, and restore its mode on exit.

    An opaque loss reveals its modules only by calling them, so this needs a global pre-hook.
    """
    thread_id = threading.get_ident()
    switched: list[nn.Module] = []

    def switch_to_eval(called: nn.Module, args: Any) -> None:
        if called.training and threading.get_ident() == thread_id:
            switched.extend(module for module in called.modules() if module.training)
            for module in switched:
                module.training = False

    with nn.modules.module.register_module_forward_pre_hook(switch_to_eval):
        try:
            yield
        finally:
            for module in switched:
                module.training = True


class _CloneInferenceTensors(TorchFunctionMode):
    """Labels created under `inference_mode` cannot be saved for backward, but their clones can."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda x: x.clone() if x.is_inference() else x, (args, kwargs or {})
        )
        return func(*args, **kwargs)
