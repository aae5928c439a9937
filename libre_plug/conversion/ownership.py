"""Deciding whether a recorded forward pass is the one that the caller of `verdict` refers to.

`verdict(model)` is not given the images, so it refuses whenever another pass could be the intended
one. Compiled code can only store attributes, so its passes carry less information.
"""

import asyncio
import math
import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from libre_plug.errors import StateError
from libre_plug.utils.torch_internals import get_outermost_call_token

# How long `verdict` waits for another thread to read the result of its own, later pass.
_CLAIM_TIMEOUT_SECONDS = 2.0


@dataclass(eq=False)
class _ThreadHistory:
    """What one thread has done with a model and its deep copies."""

    latest: ForwardOrigin | None = None
    reads_verdicts: bool = False


@dataclass(eq=False)
class ForwardOrigin:
    """Where one forward pass came from.

    Attributes:
        start_time: Infinite in compiled code.
        call_token: Identifies the outermost module call around the pass.
        input_end: The input's storage address, and the offset at which the input ends in it.
        is_chunk: The pass continues the previous one's batch, whose verdict was not read.
    """

    thread: _ThreadHistory
    start_time: float = math.inf
    call_token: object = None
    input_end: tuple[int, int] | None = None
    is_chunk: bool = False
    is_read: bool = False


class _FamilyThread(threading.local):
    __slots__ = ()

    def __init__(self) -> None:
        self.history = _ThreadHistory()


class _ModelThread(threading.local):
    __slots__ = ()

    def __init__(self) -> None:
        self.latest = self.previous = ForwardOrigin(_ThreadHistory(), 0, is_read=True)


@dataclass(eq=False)
class _Family:
    """Shared by a model and its deep copies, since hosts run copies."""

    latest: ForwardOrigin | None = None
    local: _FamilyThread = field(default_factory=_FamilyThread)


class ForwardTracker:
    """Tracks the passes that callers make on one converted model."""

    def __init__(self, family: _Family | None = None) -> None:
        self.family, self.local = family or _Family(), _ModelThread()
        self.task_origin = ContextVar[ForwardOrigin | None]("libre_plug", default=None)
        self.has_interleaved_tasks = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self.family)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def register_forward(self, batch: Tensor) -> None:
        history, previous = self.family.local.history, self.local.latest
        origin = ForwardOrigin(history)
        if not torch.compiler.is_compiling():
            origin.start_time, origin.call_token = time.perf_counter(), get_outermost_call_token()
            is_chunk = origin.call_token is previous.call_token
            with suppress(RuntimeError):  # Tensors under `vmap` have no storage.
                address, offset = batch.untyped_storage().data_ptr(), int(batch.storage_offset())
                origin.input_end = address, offset + batch.shape[0] * batch.stride(0)
                is_chunk = is_chunk or previous.input_end == (address, offset)
            origin.is_chunk = is_chunk and not previous.is_read
            self.task_origin.set(origin)
            self._check_superseded(previous)
        self.local.previous, self.local.latest = previous, origin
        self.family.latest = history.latest = origin

    def mark_as_read(self) -> None:
        self.local.latest.is_read = self.family.local.history.reads_verdicts = True

    def discard_latest(self) -> None:
        """Call this before a pass that is known not to continue the latest one's batch."""
        self._check_superseded(self.local.latest)
        self.local.latest.is_read = True

    def is_latest_chunk(self) -> bool:
        return self.local.latest.is_chunk

    def check_task(self) -> None:
        """Raise unless the thread's latest pass was made by the calling asyncio task."""
        origin = self.local.latest
        if origin.start_time < math.inf:
            is_foreign = origin.start_time > 0 and self.task_origin.get() is not origin
        elif is_foreign := _is_in_event_loop():
            self.has_interleaved_tasks |= not self.local.previous.is_read
            is_foreign = self.has_interleaved_tasks
        if is_foreign:
            raise _create_error("Another asyncio task may have run the model since this one did")

    def claim_forward(self, end_time: float) -> None:
        """Raise if the thread's latest pass, ended at `end_time`, may not be the one meant."""
        origin, history = self.local.latest, self.family.local.history
        self.check_task()
        if origin.is_chunk:
            raise _create_error("The batch ran in several forward passes, and only one is recorded")
        if history.latest and history.latest is not origin and not history.latest.is_read:
            raise _create_error("A copy of this model ran after it did, as a host's copy does")
        other = self.family.latest
        if other and other.thread is not history and other.start_time > end_time:
            # The other thread either reads its own result, or ran the pass for this thread.
            is_routine = history.reads_verdicts and other.thread.reads_verdicts
            was_read, origin.is_read = origin.is_read, True  # Other threads may be waiting for it.
            if (was_read or not is_routine) and not _wait_until_read(other):
                raise _create_error("Another thread has run the model since this thread did")
        self.mark_as_read()

    def _check_superseded(self, origin: ForwardOrigin) -> None:
        """A compiled pass records no task, so an unread one may be that of a suspended task."""
        if origin.start_time == math.inf and not origin.is_read and _is_in_event_loop():
            self.has_interleaved_tasks = True


def _wait_until_read(origin: ForwardOrigin) -> bool:
    deadline = time.monotonic() + _CLAIM_TIMEOUT_SECONDS
    while not origin.is_read and time.monotonic() < deadline:
        time.sleep(0.001)
    return origin.is_read


def _is_in_event_loop() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def _create_error(cause: str) -> StateError:
    return StateError(
        f"{cause}, so the recorded result may be that of other images. Use predict(model, x), or "
        "read the result directly after each model(x), from the copy that ran."
    )
