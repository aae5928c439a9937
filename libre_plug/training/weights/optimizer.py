"""The paper's optimizer settings."""

import math
from typing import Any

from torch import nn

from libre_plug.conversion.state import get_converted_model


def param_groups(
    model: nn.Module, *, lr: float = 1e-3, trunk_lr: float = 1e-4, weight_decay: float = 1e-4
) -> list[dict[str, Any]]:
    """Line 2 of Algorithm 1: a "candidates" group with decay λ/C, and a "trunk" group with λ.

    Frozen weights are omitted. Shared candidates have no parameters, so only the trunk remains.
    A mean field's Gaussians count as candidates, and get no decay besides their KL term.
    """
    state = get_converted_model(model).state
    candidates = {id(p) for x in state.posteriors.values() for p in x.get_candidate_parameters()}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"name": name, "params": parameters, "lr": rate, "weight_decay": decay}
        for name, is_candidate, rate, decay in (
            ("candidates", True, lr, state.config.posterior.get_weight_decay(weight_decay)),
            ("trunk", False, trunk_lr, weight_decay),
        )
        if (parameters := [p for p in trainable if (id(p) in candidates) == is_candidate])
    ]


def compute_cosine_rate(progress: float, start: float, end: float) -> float:
    """Return the candidates' learning rate of section 5.1, for `progress` from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
