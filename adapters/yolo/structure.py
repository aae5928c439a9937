"""Recognising a YOLO model by its structure, and finding its blocks."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from libre_plug.errors import InputError
from libre_plug.utils.modules import set_channels_last
from libre_plug.utils.torch_internals import list_modules


def get_layers(model: nn.Module) -> list[Any]:
    """Return the numbered layers of a YOLO model of any task, or [] for another model."""
    layers = isinstance(vars(model).get("yaml"), dict) and getattr(model, "model", None)
    is_yolo = isinstance(layers, nn.Sequential) and all(hasattr(layer, "f") for layer in layers)
    return list(layers) if is_yolo else []  # type: ignore[arg-type]


def find_networks(model: nn.Module) -> list[nn.Module]:
    """Return `model` if it is a YOLO model, or else the YOLO models that it wraps."""
    return [model] if get_layers(model) else list(filter(get_layers, list_modules(model)))


def is_ultralytics_instance(model: object, package: str = "ultralytics") -> bool:
    """Return whether a class of `model` is from `package`, without importing it."""
    return any(f"{cls.__module__}.".startswith(f"{package}.") for cls in type(model).__mro__)


def get_head(model: nn.Module) -> Any:
    """Return the Detect layer of a model or of a wrapper around one."""
    heads = [get_layers(network)[-1] for network in find_networks(model)]
    if [type(head).__name__ for head in heads] != ["Detect"]:
        raise InputError(f"model must be one YOLO object detector, got {type(model).__name__}.")
    return heads[0]


def get_channel_count(model: nn.Module) -> int:
    """Return the number of input channels, as the hosts record it."""
    config = vars(model)["yaml"]
    return config.get("channels", config.get("ch", 3))


def select_memory_format[Model: nn.Module](model: Model) -> Model:
    """Use channels-last, except where the model may run on MPS, which computes it wrongly."""
    device_type = next(model.parameters()).device.type
    is_supported = device_type in ("cpu", "cuda") and not torch.backends.mps.is_available()
    return set_channels_last(model) if is_supported else model


def get_stride(model: nn.Module) -> int:
    return max(32, int(get_head(model).stride.max()))


def find_head_inputs(model: nn.Module) -> list[str]:
    """Return the paths of the blocks that feed the Detect layer, one for each scale."""
    *body, head = get_layers(model)
    return [f"model.{i % len(body)}" for i in head.f]


def find_early_blocks(model: nn.Module) -> list[str]:
    """Return the backbone's last two layers at stride 4, and its last at stride 8."""
    stride, paths_by_stride = 1, defaultdict(list)
    for i, layer in enumerate(get_layers(model)):
        strides = (m.stride[0] for m in layer.modules() if isinstance(m, nn.Conv2d))
        # Focus, the first layer of early YOLOv5 releases, halves the size by slicing.
        stride *= 2 if type(layer).__name__ == "Focus" else max(strides, default=1)
        if stride > 8:
            break
        paths_by_stride[stride].append(f"model.{i}")
    return [*paths_by_stride[4][-2:], *paths_by_stride[8][-1:]]
