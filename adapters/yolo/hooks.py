"""The hooks of a converted YOLO model. Pickles name `create_empty_hooks` and the methods."""

import importlib
import sys
import threading
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.adapters.yolo.structure import is_ultralytics_instance
from libre_plug.conversion.hooks import begin_forward, check_not_replica
from libre_plug.conversion.state import get_converted_model

# A top-level module of this distribution. Its docstring explains the name.
PICKLE_MODULE = "+install_libre_plug_from_source"


class _CallState(threading.local):
    """`pass_count` counts passes through the layers in this call. It is None outside a call."""

    __slots__ = ()  # With an ordinary `__dict__`, compiled code would not write to the thread's.

    def __init__(self) -> None:
        self.pass_count: int | None = None


class YoloHooks:
    """Begins each forward pass at the first layer, not at the model.

    ultralytics passes the model a dict in training, and can run the layers without calling it.
    Test-time augmentation makes several passes, of which the first is on the unmodified image.
    """

    def __init__(self, root: nn.Module) -> None:
        self.root, self.call = root, _CallState()
        # A script that imports only ultralytics must still get the predictor that adds verdicts.
        if is_ultralytics_instance(root):
            importlib.import_module("libre_plug.adapters.ultralytics")

    def __reduce__(self) -> tuple[Any, ...]:
        # A module's hook tables precede its children, so a pickle names this before our other code.
        return create_empty_hooks, (), {"root": self.root}

    def __setstate__(self, state: dict[str, nn.Module]) -> None:
        YoloHooks.__init__(self, state["root"])

    def open_call(self, root: nn.Module, args: Any) -> None:
        check_not_replica(root)
        self.call.pass_count = 0
        if not torch.compiler.is_compiling():  # torch reads a layer's `forward` before its hooks.
            next(iter(get_converted_model(root).state.posteriors.values())).reinstall_forward()

    def enter_first_layer(self, layer: nn.Module, args: tuple[Tensor]) -> None:
        if self.call.pass_count:
            get_converted_model(self.root).context.record.is_closed = True
        else:
            begin_forward(self.root, args, {})
        if self.call.pass_count is not None:
            self.call.pass_count += 1

    def close_call(self, root: nn.Module, args: Any, output: Any) -> None:
        self.call.pass_count = None


def create_empty_hooks() -> YoloHooks:
    return object.__new__(YoloHooks)


create_empty_hooks.__module__ = PICKLE_MODULE
sys.modules.setdefault(PICKLE_MODULE, sys.modules[__name__])
