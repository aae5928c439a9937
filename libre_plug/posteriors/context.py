"""The forward context of a converted model: options going in, and a record coming out."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from libre_plug.data.regions import PositionWeights, Region
from libre_plug.utils.modules import Transient
from libre_plug.utils.torch_internals import is_in_backward_pass


@dataclass(frozen=True)
class ForwardOptions:
    """How the calling thread's forward passes run the converted blocks.

    Attributes:
        fan_out_batch_size: If not 0, the batch size B. Each block then returns B rows for its
            usual output, followed by B rows for each candidate.
        candidate_indices: `[T, B]`, the full candidates to run for each row in place of all C.
        candidate_gradients: Give the full candidates gradients although the trunk runs without.
        fresh_draws: Resample stochastic candidates, as an attacker must. Scoring does not.
        draw_count: How many stochastic candidates to draw in place of C.
        plain_blocks: Run the model as it was before conversion, and measure nothing.
        keep_features: Store a copy of each block's output in the record.
        last_block: End the forward pass after the block with this path.
        is_internal: The library runs the pass for its own use, so no verdict refers to it.
    """

    fan_out_batch_size: int = 0
    candidate_indices: Tensor | None = None
    candidate_gradients: bool = False
    fresh_draws: bool = False
    draw_count: int | None = None
    plain_blocks: bool = False
    keep_features: bool = False
    last_block: str | None = None
    is_internal: bool = False


@dataclass(eq=False)
class ForwardRecord:
    """What one forward pass measured.

    Attributes:
        input_shape: With the batch axis. None if the pass skipped the model's pre-hook.
        region, position_weights: The input without its padding, and weights that average over it.
        input_measurement, measurements: What the scorer needs of the input and of each block.
        statistics: The scorer's cache.
        is_closed: Further passes through the blocks belong to the same call and are ignored.
        end_time: When the latest block was recorded. 0 in compiled code.
    """

    input_shape: tuple[int, ...] | None = None
    is_training: bool = False
    needs_penalty: bool = False
    region: Region | None = None
    position_weights: PositionWeights | None = None
    input_measurement: Tensor | None = None
    measurements: dict[str, Tensor] = field(default_factory=dict)
    features: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[Any, Any] = field(default_factory=dict)
    is_closed: bool = False
    end_time: float = 0.0


class ThreadState(Transient, threading.local):
    # With an ordinary `__dict__`, compiled code would write there and not to the thread's.
    __slots__ = ()

    def __init__(self) -> None:
        self.options, self.record = ForwardOptions(), ForwardRecord()


class _EarlyExit(Exception):
    """Raised after `ForwardOptions.last_block`."""


@dataclass(eq=False)
class ForwardContext:
    """One for each converted model, shared by its hooks.

    Attributes:
        step: The number of training passes so far. It keys the random draws, so that activation
            checkpointing recomputes a block with the same ones.
        fresh_draw_counts: By block, the number of fresh draws since the step began.
        trunk_uses_batch_statistics: Whether any BatchNorm is training in this step.
    """

    step: int = 0
    fresh_draw_counts: dict[str, int] = field(default_factory=dict)
    trunk_uses_batch_statistics: bool = False
    thread: ThreadState = field(default_factory=ThreadState)

    @property
    def options(self) -> ForwardOptions:
        return self.thread.options

    @property
    def record(self) -> ForwardRecord:
        """The record of the calling thread's latest forward pass."""
        return self.thread.record

    def start_step(self, step: int) -> None:
        self.step, self.fresh_draw_counts = step, {}

    @contextmanager
    def use_options(self, **changes: Any) -> Iterator[None]:
        """Change fields of the calling thread's `ForwardOptions`."""
        previous = self.thread.options
        self.thread.options = replace(previous, **changes)
        try:
            with suppress(_EarlyExit):
                yield
        finally:
            self.thread.options = previous

    @contextmanager
    def preserve_record(self) -> Iterator[None]:
        """Keep the forward passes in the body from counting as the caller's latest one."""
        previous, self.thread.record = self.thread.record, ForwardRecord()
        try:
            with self.use_options(is_internal=True):
                yield
        finally:
            self.thread.record = previous

    def record_block(self, name: str, feature: Tensor, measurement: Tensor) -> None:
        if self.thread.record.is_closed or is_in_backward_pass():
            return
        if name in self.thread.record.measurements:
            # The pass skipped the model's pre-hook, so the recorded input is an earlier one.
            self.thread.record = ForwardRecord()
        record, options = self.thread.record, self.thread.options
        record.measurements[name] = measurement
        if not torch.compiler.is_compiling():
            record.end_time = time.perf_counter()
        if options.keep_features:
            record.features[name] = feature.detach().clone()  # The next layer may work in place.
        if name == options.last_block:
            raise _EarlyExit
