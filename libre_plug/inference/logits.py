"""Class logits from any classifier's output: one logit or several, normalized or not.

Values cannot tell probabilities from logits that happen to lie in [0, 1]. So the forward pass is
traced, and an output counts as probabilities only if a softmax or a sigmoid produced it.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from libre_plug.errors import InputError
from libre_plug.utils.torch_internals import tree_map_only

# Each activation's value at a probability of 0 and of 1.
_ACTIVATION_BOUNDS = {
    **dict.fromkeys(["softmax", "sigmoid", "expit"], (0.0, 1.0)),
    **dict.fromkeys(["log_softmax", "log_sigmoid"], (-math.inf, 0.0)),
}
_TEMPLATE_OPERATIONS = {"to", "type_as", "view_as", "reshape_as"}
_LAYOUT_OPERATIONS = _TEMPLATE_OPERATIONS | {
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem", "select",
    "permute", "transpose", "cat", "concat", "stack", "clone", "contiguous", "detach", "cpu",
    "float", "double", "half", "bfloat16", "type",
}  # fmt: skip
_SCALE_OPERATIONS = {"log", "exp"}
_FOLLOWED_OPERATIONS = _LAYOUT_OPERATIONS | _SCALE_OPERATIONS | {
    "add", "radd", "iadd", "sub", "rsub", "mul", "rmul", "imul", "div", "truediv", "itruediv",
    "mean", "sum", "zeros_like", "clamp", "clamp_min", "clamp_max", "clip", "adaptive_avg_pool2d",
}  # fmt: skip


@dataclass(frozen=True)
class _Origin:
    """How a tensor derives from the results of activations.

    Attributes:
        bounds: Its values if all those probabilities were 0, and if they were 1.
        compute_log_odds: Return each element's `log(p / (1 - p))` from the activation's input,
            which stays exact where p saturates. None after arithmetic.
    """

    bounds: tuple[Tensor, ...]
    is_softmax: bool
    compute_log_odds: Callable[[], Tensor | None] | None

    @property
    def is_probability(self) -> bool:
        low, high = torch.stack(self.bounds).aminmax(dim=0)
        return bool(((low.abs() < 0.02) & ((high - 1).abs() < 0.02)).all())


_origins = WeakIdKeyDictionary()
_lock, _eager_stance = threading.Lock(), ExitStack()
_tracing_threads: set[int] = set()


def is_class_output(values: Tensor, batch_ndim: int = 1) -> bool:
    """Return whether `values` has at most one axis of class scores after its batch axes."""
    return math.prod(values.shape[batch_ndim + 1 :]) == 1


def to_logits(values: Tensor, batch_ndim: int = 1) -> Tensor:
    """Return float32 logits `[..., K >= 2]` for an output computed under `trace_activations`.

    A single score z for class 1 becomes `[0, z]`, whose softmax is its sigmoid.
    """
    if not is_class_output(values, batch_ndim):
        raise InputError(
            f"This needs class scores [B, classes] or one logit [B], and the model returns "
            f"{tuple(values.shape[batch_ndim:])} per image. Use attack() with a custom loss."
        )
    log_odds = _compute_log_odds(values)
    logits = (values if log_odds is None else log_odds).float()
    logits = logits.reshape(*values.shape[:batch_ndim] or (1,), values.shape[batch_ndim:].numel())
    if logits.shape[-1] == 1:
        return torch.cat([torch.zeros_like(logits), logits], -1)
    if log_odds is None:
        return logits
    # Columns such as `[1 - p, p]` are one distribution. Independent sigmoids keep their inputs.
    is_distribution = _origins[values].is_softmax or (_origins[values].bounds[0] > 0.5).any()
    return logsigmoid(logits) if is_distribution else logits


def get_decision_boundary(values: Tensor) -> float:
    """Return the output above which a traced classifier with a single score predicts class 1."""
    if _compute_log_odds(values) is None:
        return 0.0
    return 0.5 if _origins[values].is_probability else math.log(0.5)


@contextmanager
def trace_activations() -> Iterator[None]:
    """Record which tensors of this thread derive from a softmax or a sigmoid."""
    if (thread_id := threading.get_ident()) in _tracing_threads:
        yield
        return
    with _lock:
        if not _tracing_threads and "torch._dynamo" in sys.modules:
            # Compiled code would hide its operations. The stance is shared by all threads.
            _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _tracing_threads.add(thread_id)
    try:
        with _ActivationTracer():
            yield
    finally:
        with _lock:
            _tracing_threads.remove(thread_id)
            if not _tracing_threads:
                _eager_stance.close()


class _ActivationTracer(TorchFunctionMode):
    """Log-odds are deferred, since activation checkpointing must save the same tensors twice."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        name = full_name.strip("_").removeprefix("special_")
        if name in _ACTIVATION_BOUNDS:
            inputs = args[0] if args else kwargs["input"]
            inputs = inputs.clone() if full_name.endswith("_") else inputs
            result = func(*args, **kwargs)
            axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            _origins[result] = _create_origin(name, inputs, -1 if axis is None else axis)
            return result
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point():
            is_first = bool(args) and result is args[0]
            if is_first and name in _LAYOUT_OPERATIONS and not full_name.endswith("_"):
                return result
            if name in _FOLLOWED_OPERATIONS and (
                origin := _follow_operation(name, func, args, kwargs, is_in_place=is_first)
            ):
                _origins[result] = origin
            elif is_first and name not in ("dropout", "requires_grad"):
                _origins.pop(result, None)
        return result


def _create_origin(activation: str, inputs: Tensor, axis: int) -> _Origin:
    bounds = tuple(inputs.new_full((), x).expand_as(inputs) for x in _ACTIVATION_BOUNDS[activation])
    if "softmax" in activation:
        return _Origin(bounds, True, partial(_compute_softmax_log_odds, inputs, axis))
    return _Origin(bounds, False, inputs.float)


def _follow_operation(
    name: str, func: Any, args: Any, kwargs: Any, *, is_in_place: bool
) -> _Origin | None:
    """Return the result's origin, if every operand but scalars and indices has one."""
    values = args[:1] if name in _TEMPLATE_OPERATIONS else (*args, *kwargs.values())
    leaves = [x for value in values for x in (value if type(value) in (list, tuple) else [value])]
    operands = [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point() and x.ndim]
    if not operands or not all(x in _origins for x in operands):
        return None

    def replay(replacements: list[Tensor], function: Any = func) -> Tensor:
        by_id = dict(zip(map(id, operands), replacements, strict=True))
        new_args, new_kwargs = tree_map_only(Tensor, lambda x: by_id.get(id(x), x), (args, kwargs))
        return function(*new_args, **new_kwargs)

    def compute_log_odds() -> Tensor | None:
        parts = [part for x in operands if (part := _compute_log_odds(x)) is not None]
        if len(parts) < len(operands):
            return None
        return parts[0] if name in _SCALE_OPERATIONS else replay(parts)

    origins = [_origins[x] for x in operands]
    with torch.no_grad():
        bounds = tuple(
            replay([x.bounds[i].clone() if is_in_place else x.bounds[i] for x in origins])
            for i in range(2)
        )
    keeps_odds = not is_in_place and (name in _LAYOUT_OPERATIONS or name in _SCALE_OPERATIONS)
    is_softmax = any(origin.is_softmax for origin in origins)
    return _Origin(bounds, is_softmax, compute_log_odds if keeps_odds else None)


def _compute_log_odds(values: Tensor) -> Tensor | None:
    """Return `log(p / (1 - p))` of each element, or None if `values` holds no probabilities."""
    if (origin := _origins.get(values)) is None:
        return None
    if origin.compute_log_odds and (log_odds := origin.compute_log_odds()) is not None:
        return log_odds
    if not origin.is_probability:
        return None
    p, limits = values.float(), torch.finfo(torch.float32)
    return p.clamp_min(limits.tiny).log() - (1 - p).clamp_min(limits.eps / 4).log()


def _compute_softmax_log_odds(logits: Tensor, axis: int) -> Tensor:
    """Only the largest probability can round to 1, so it is computed from the others' logits."""
    logits = logits.float()
    top_logit, top_index = logits.max(axis, keepdim=True)
    others = logits.scatter(axis, top_index, -math.inf)
    log_p = others - logits.logsumexp(axis, keepdim=True)
    top_log_odds = top_logit - others.logsumexp(axis, keepdim=True)
    return (log_p - (-log_p.exp()).log1p()).scatter(axis, top_index, top_log_odds)
