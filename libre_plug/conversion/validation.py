"""Checking that the selected blocks can be converted, mostly by tracing one forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.conversion.channel_axis import find_channel_axis
from libre_plug.conversion.host import find_host
from libre_plug.conversion.state import is_converted
from libre_plug.errors import ConversionError
from libre_plug.posteriors import BlockSpec, PosteriorConfig
from libre_plug.utils.distributed import check_not_sharded
from libre_plug.utils.modules import eval_mode, move_to_model

_TRIAL_SIDES = (224, 32, 28, 112, 64, 16, 8, 96, 128, 256, 299, 384)
_TRIAL_BATCH_SIZE = 3


def check_plain_model(model: nn.Module) -> None:
    name = type(model).__name__
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ConversionError(f"A {name} cannot be converted. Pass an nn.Module.")
    if is_converted(model):
        raise ConversionError(
            "The model is already converted. Select all blocks in one call, or revert() it first."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ConversionError(f"Convert the model before wrapping it in {name}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConversionError("The model has lazy weights. Run one forward pass first.")
    check_not_sharded(model.modules())
    find_host(model).check_model(model)


def inspect_blocks(
    model: nn.Module, names: list[str], config: PosteriorConfig, example: Tensor | None
) -> tuple[BlockSpec, ...]:
    """Describe the blocks in execution order, or raise every fault that is found."""
    faults = [f"'{name}' {x}" for name in names for x in _find_faults(model, name, config)]
    if faults:
        raise ConversionError("\n".join(faults))
    outputs, batch, failure = _trace_outputs(model, names, example)
    specs = []
    for name in dict.fromkeys([*outputs, *names]):
        if name in outputs:
            fault = _find_output_fault(outputs[name])
        elif failure is None:
            fault = "is never called: its parent skips it or reads it directly. Select the parent."
        elif config.needs_feature_shape or example is not None:
            fault = f"was not reached by a trial input ({failure}). Pass a batch as example=."
        else:
            specs.append(BlockSpec(name))
            continue
        if fault:
            faults.append(f"'{name}' {fault}")
        else:
            shape = outputs[name][0].shape
            axis = find_channel_axis(model, model.get_submodule(name), shape, batch)
            specs.append(BlockSpec(name, axis, shape[axis]))
    if faults:
        raise ConversionError("\n".join(faults))
    return tuple(specs)


def find_enclosing_block(
    model: nn.Module, names: list[str], example: Tensor | None
) -> tuple[BlockSpec, tuple[str, ...]]:
    """Return the smallest callable block that holds these modules' weights, and their paths."""
    selected = {id(p) for name in names for p in model.get_submodule(name).parameters()}
    uses = [
        (path, parameter)
        for path, parameter in model.named_parameters(remove_duplicate=False)
        if id(parameter) in selected and parameter.is_floating_point()
    ]
    if not uses:
        raise ConversionError(f"{names} have no weights to vary. Select a block that has some.")
    # A selected block stays whole, even if all its weights lie in one of its members.
    paths = [name.split(".") if name else [] for name in names]
    levels = zip(*paths, *(path.split(".")[:-1] for path, _ in uses), strict=False)
    common = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    ancestors = [".".join(common[:length]) for length in range(len(common), -1, -1)]
    outputs, _, failure = _trace_outputs(model, ancestors, example)
    for name in ancestors:
        is_usable = name in outputs and not _find_output_fault(outputs[name], min_ndim=1)
        if is_usable and "forward" not in vars(model.get_submodule(name)):
            first_paths = {id(parameter): path for path, parameter in reversed(uses)}
            unique_paths = [path for path, p in uses if first_paths[id(p)] == path]
            return BlockSpec(name), tuple(x.removeprefix(name and name + ".") for x in unique_paths)
    raise ConversionError(
        f"The model fails on a trial input ({failure}). Pass a batch as example=."
        if failure
        else "The selected weights lie in no block that runs once and returns one float tensor. "
        "Select weights within one such block, before any library wraps its forward."
    )


def generate_trial_inputs(model: nn.Module, example: Tensor | None) -> Iterator[Tensor]:
    if example is not None:
        yield example[:1].repeat_interleave(_TRIAL_BATCH_SIZE, 0)
        return
    if shape := find_host(model).get_input_shape(model):
        yield torch.zeros(_TRIAL_BATCH_SIZE, *shape)
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    if isinstance(first, nn.Linear):
        yield torch.zeros(_TRIAL_BATCH_SIZE, first.in_features)
    channels = first.in_channels if isinstance(first, nn.Conv2d) else 3
    yield from (torch.zeros(_TRIAL_BATCH_SIZE, channels, side, side) for side in _TRIAL_SIDES)


def _find_faults(model: nn.Module, name: str, config: PosteriorConfig) -> Iterator[str]:
    block = model.get_submodule(name)
    aliases = [path for path, m in model.named_modules(remove_duplicate=False) if m is block]
    if len(aliases) > 1:
        yield f"is one module under the names {aliases}. Select one that is not shared."
    elif isinstance(block, nn.RNNBase | nn.MultiheadAttention):
        yield "returns a tuple. Select a block that returns one tensor."
    else:
        yield from config.find_faults(model, name)


def _trace_outputs(
    model: nn.Module, names: list[str], example: Tensor | None
) -> tuple[dict[str, list[Any]], Tensor, str | None]:
    """Return each block's outputs, the trial input that got furthest, and why that failed."""
    best: dict[str, list[Any]] = {}
    best_batch = torch.empty(0)
    failure = "the model has no layer that shows its input shape"
    for batch in generate_trial_inputs(model, example):
        outputs: dict[str, list[Any]] = {}
        with ExitStack() as stack, eval_mode(model), torch.no_grad():
            for name in names:
                hook = partial(_append_output, outputs, name)
                stack.enter_context(model.get_submodule(name).register_forward_hook(hook))
            try:
                model(move_to_model(batch, model))
            except Exception as error:  # An input of the wrong size can fail in any way.
                if len(outputs) >= len(best):
                    best, best_batch, failure = outputs, batch, f"{type(error).__name__}: {error}"
            else:
                return outputs, batch, None
    return best, best_batch, failure


def _append_output(outputs: dict[str, Any], name: str, _: nn.Module, __: Any, output: Any) -> None:
    outputs.setdefault(name, []).append(output)


def _find_output_fault(outputs: list[Any], min_ndim: int = 2) -> str | None:
    output = outputs[0]
    if len(outputs) > 1:
        return f"is called {len(outputs)} times in a forward pass. Select a block that runs once."
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return f"returns a {type(output).__name__}. Select a block that returns one float tensor."
    if output.ndim < min_ndim or len(output) != _TRIAL_BATCH_SIZE:
        return (
            f"gives shape {tuple(output.shape)} for {_TRIAL_BATCH_SIZE} images. "
            "Select a block whose output is [images, features, ...]."
        )
    return None
