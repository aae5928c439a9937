"""Finding the channel axis of a block's output."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from libre_plug.utils.modules import eval_mode, move_to_model
from libre_plug.utils.random import create_generator, draw_uniform


def find_channel_axis(model: nn.Module, block: nn.Module, shape: torch.Size, batch: Tensor) -> int:
    """Return 1 or -1 for a block whose output for the model's input `batch` has this `shape`."""
    widths = {len(parameter) for parameter in block.parameters() if parameter.ndim}
    if len(shape) == 2:
        return 1
    if (shape[1] in widths) != (shape[-1] in widths):
        return 1 if shape[1] in widths else -1
    if axis := _measure_channel_axis(model, block, shape, batch):
        return axis
    is_sequence = len(shape) == 3 and not any(isinstance(m, nn.Conv1d) for m in block.modules())
    return -1 if is_sequence and (not widths or shape[-1] in widths) else 1


def _measure_channel_axis(
    model: nn.Module, block: nn.Module, shape: torch.Size, batch: Tensor
) -> int | None:
    """Shift the even rows of the last layer's weights, and return the axis that alternates."""
    inputs = move_to_model(draw_uniform((1, *batch.shape[1:]), create_generator(0)), model)
    outputs: list[Tensor] = []
    last_weights: dict[int, Tensor] = {}

    def record_layer(module: nn.Module, args: Any, output: Any) -> None:
        weights = [p for p in module.parameters(False) if p.ndim and p.is_floating_point()]
        if not outputs and (weights := [p for p in weights if len(p) in (shape[1], shape[-1])]):
            last_weights.clear()
            last_weights.update({id(weight): weight for weight in weights})
        if module is block:
            outputs.append(output.to("cpu", copy=True).float())

    # The layers after the block may reject a trial input.
    with ExitStack() as stack, eval_mode(model), torch.no_grad():
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(record_layer))
        with suppress(Exception):
            model(inputs.clone())
        shifted = {k: p.clone() for k, p in model.named_parameters() if id(p) in last_weights}
        for weight in shifted.values():
            weight[::2] += 1
        with suppress(Exception):
            functional_call(model, shifted, (inputs,))
    if len(outputs) != 2 or outputs[0].shape != outputs[1].shape:
        return None
    change = (outputs[1] - outputs[0]).square()
    first, last = (
        (x[::2].mean() - x[1::2].mean()).nan_to_num() for x in (change[0], change.movedim(-1, 0))
    )
    if max(first, last) <= change.mean():
        return None
    return -1 if last > first else 1
