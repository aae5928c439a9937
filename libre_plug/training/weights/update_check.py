"""Detecting candidates that no optimizer updates."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from libre_plug.conversion.state import ConvertedModel
from libre_plug.errors import StateError

# Optimizer steps that may leave the candidates unchanged, as a warm-up or a met margin can.
_MAX_MISSED_STEPS = 4
# Calls without any optimizer step, as in gradient accumulation.
_MAX_IDLE_CALLS = 256


class ParameterUpdateCheck:
    """Compares a sample of the weights between calls, until every block's added ones have changed.

    Candidate 0 is the selected module itself, which an optimizer built too early also holds, so
    it counts as part of the trunk.
    """

    def __init__(self) -> None:
        self._unchanged: dict[str, Tensor] | None = None
        self._trunk_values = torch.empty(0)
        self._call_count = self._missed_count = 0

    def check_updates(self, converted: ConvertedModel) -> None:
        if self._unchanged == {}:
            return
        added = {
            name: [p for p in posterior.get_added_parameters() if p.requires_grad]
            for name, posterior in converted.state.posteriors.items()
        }
        if frozen := [name for name, weights in added.items() if not weights]:
            raise StateError(
                f"The candidates of {frozen} are frozen, so nothing can train them. "
                "Call requires_grad_() on those blocks, or convert with rank=."
            )
        added_ids = {id(p) for weights in added.values() for p in weights}
        trunk = _sample_values(p for p in converted.root.parameters() if id(p) not in added_ids)
        values = {name: _sample_values(weights) for name, weights in added.items()}
        if self._unchanged is None:
            self._unchanged, self._trunk_values = values, trunk
        self._unchanged = {k: x for k, x in self._unchanged.items() if x.equal(values[k])}
        self._call_count += 1
        self._missed_count += not trunk.equal(self._trunk_values)
        self._trunk_values = trunk
        is_overdue = self._missed_count >= _MAX_MISSED_STEPS or self._call_count > _MAX_IDLE_CALLS
        if self._unchanged and is_overdue:
            raise StateError(
                f"Nothing updates the candidates of {list(self._unchanged)}. Rebuild the optimizer "
                "after convert(), with their parameters in it, and check that it steps."
            )


def _sample_values(weights: Iterable[nn.Parameter]) -> Tensor:
    """Return values from all over each weight, since those of an inactive unit may never change."""
    vectors = (weight.detach().flatten() for weight in weights)
    return torch.cat([x[:: len(x) // 251 + 1].float().cpu() for x in vectors])
