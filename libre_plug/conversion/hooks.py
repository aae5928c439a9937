"""The pre-hook that starts the record of each forward pass. Pickles name it."""

from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.conversion.state import STATE_ATTRIBUTE, ConvertedModel, DetectorState
from libre_plug.data.regions import PositionWeights
from libre_plug.errors import StateError
from libre_plug.posteriors.context import ForwardRecord
from libre_plug.utils.distributed import check_not_sharded
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.torch_internals import (
    disable_compilation,
    is_data_parallel_replica,
    list_modules,
)

# Adversarial training and batch-size searches run several passes that need no penalty.
_MAX_UNCOLLECTED_PASSES = 32


def check_not_replica(root: nn.Module) -> None:
    if is_data_parallel_replica(root):
        raise StateError(
            "nn.DataParallel runs replicas whose uncertainty and penalty are lost. "
            "Use DistributedDataParallel, or one device."
        )


def begin_forward(root: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    check_not_replica(root)
    state: DetectorState = getattr(root, STATE_ATTRIBUTE)
    arguments, options = ForwardArguments(args, kwargs), state.context.options
    batch = arguments.batch
    needs_penalty = root.training and torch.is_grad_enabled() and not torch.jit.is_tracing()
    record = ForwardRecord(tuple(batch.shape), root.training, needs_penalty)
    state.context.thread.record = record
    if not options.is_internal:
        state.tracker.register_forward(batch)
    if not torch.compiler.is_compiling():
        for posterior in state.posteriors.values():
            posterior.reinstall_forward()
    if needs_penalty:
        _begin_training_step(ConvertedModel(root, state), arguments)
    elif not (root.training or options.plain_blocks):
        inputs = batch[: options.fan_out_batch_size] if options.fan_out_batch_size else batch
        if (region := state.host.get_valid_region(inputs)) is not None:
            record.region, record.position_weights = region, PositionWeights(region)
        record.input_measurement = state.scorer.measure_input(inputs)


@disable_compilation
def _begin_training_step(converted: ConvertedModel, arguments: ForwardArguments) -> None:
    check_not_sharded(list_modules(converted.root))
    training, context = converted.state.training, converted.context
    if training.uncollected_count >= _MAX_UNCOLLECTED_PASSES:
        training.uncollected_count = 0
        raise StateError(
            f"{_MAX_UNCOLLECTED_PASSES} training forward passes ran without a call of penalty(), "
            "so the detector is not learning. Add `libre.penalty(model)` to the loss, or call "
            "model.eval() if this is not training."
        )
    training.pending_arguments = arguments.map_tensors(Tensor.detach)
    training.uncollected_count += 1
    context.start_step(context.step + 1)
    context.trunk_uses_batch_statistics = bool(converted.list_training_norms())
