"""The whole model's output under each candidate, and the posterior predictive."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.conversion.state import ConvertedModel, get_converted_model, is_converted
from libre_plug.errors import InputError
from libre_plug.inference.logits import to_logits, trace_activations
from libre_plug.utils.torch_internals import tree_leaves, tree_map_only


def get_main_tensor(output: Any) -> Tensor:
    """Return the output's `logits` if it has that attribute, or else its first tensor."""
    leaves = tree_leaves(getattr(output, "logits", output))
    tensor = next((x for x in leaves if isinstance(x, Tensor)), None)
    if tensor is None:
        raise InputError(f"The model's {type(output).__name__} holds no tensor. Return one.")
    return tensor


@trace_activations()
def run_candidates(converted: ConvertedModel, inputs: Tensor) -> tuple[Any, Tensor]:
    """Return `model(inputs)` and each candidate's main tensor `[C, B, ...]`, in eval mode.

    `to_logits` accepts both.
    """
    context, B = converted.context, len(inputs)
    group_count = (context.options.draw_count or converted.config.posterior.C) + 1
    with context.use_options(fan_out_batch_size=B):
        try:
            output = converted.root(inputs)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            # A skip connection bypasses the block, so the trunk must supply every row.
            converted.state.tracker.mark_as_read()
            output = converted.root(torch.cat([inputs] * group_count))

    def select_first_group(x: Tensor) -> Tensor:
        return x[:B] if x.shape[:1] == (group_count * B,) else x

    candidates = get_main_tensor(output).unflatten(0, (group_count, B))[1:]
    return tree_map_only(Tensor, select_first_group, output), candidates


def log_posterior_predictive(logits: Tensor) -> Tensor:
    """Return the log of Eq. 4, the candidates' mean probabilities: `[C, B, K]` to `[B, K]`."""
    return logits.float().log_softmax(2).logsumexp(0) - math.log(len(logits))


def is_stochastic(model: nn.Module) -> bool:
    """Return whether the model has candidates that are draws from a distribution."""
    return is_converted(model) and get_converted_model(model).config.posterior.is_stochastic


def use_fresh_draws(model: nn.Module, count: int | None = None) -> AbstractContextManager[None]:
    """Resample stochastic candidates in each pass, as an attacker must: `count` of them, or C."""
    if not is_stochastic(model):
        return nullcontext()
    return get_converted_model(model).context.use_options(fresh_draws=True, draw_count=count)


def seed_fresh_draws(model: nn.Module, seed: int) -> None:
    """Make the following fresh draws depend on `seed` alone."""
    if is_stochastic(model):
        state = get_converted_model(model).state
        state.context.fresh_draw_counts = dict.fromkeys(state.posteriors, seed << 32)


def compute_decision_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    """Return the logits that decide: `model(inputs)`, or Eq. 4 if candidates change the output."""
    converted = get_converted_model(model) if is_converted(model) else None
    if converted is None or converted.config.posterior.preserves_output:
        with trace_activations():
            values = get_main_tensor(model(inputs))
        return to_logits(values)
    return log_posterior_predictive(to_logits(run_candidates(converted, inputs)[1], batch_ndim=2))
