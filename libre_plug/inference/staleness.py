"""Checking that a calibration is still valid for the model, at a bounded cost per prediction."""

from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from libre_plug.conversion.state import ConvertedModel
from libre_plug.errors import StateError
from libre_plug.inference.probe import matches_probe
from libre_plug.scoring.calibration import Calibration
from libre_plug.utils.distributed import check_not_sharded
from libre_plug.utils.snapshot import ValueSnapshot, view_values
from libre_plug.utils.torch_internals import (
    get_forward_hook_tables,
    get_member_views,
    get_versions,
    list_modules,
)

# The probe of 4 images also runs at this interval, for changes that the signature cannot see.
PROBE_INTERVAL_IMAGES = 1000
# Most new hooks only observe, and would observe the probe too. So it waits for this many images,
# or for a batch in which every image is flagged.
NEW_HOOK_GRACE_IMAGES = 16
FLAG_RUN_LENGTH = 4
_SAMPLED_VALUE_COUNT = 16


class WeightSignature:
    """Notices replaced modules and tensors, new hooks, and writes to tensors.

    It holds references to the model's members, so that a check does not traverse its modules.

    Attributes:
        verified: The calibrations that the probe has confirmed for this state of the model.
        remaining_image_count: How many more images may be scored before the next probe.
    """

    def __init__(self, converted: ConvertedModel) -> None:
        modules = list_modules(converted.root)
        check_not_sharded(modules)
        self.verified: list[Calibration] = []
        self.remaining_image_count, self.has_new_hooks = PROBE_INTERVAL_IMAGES, False
        self.flag_run_length, self.follows_flag_run = 0, False
        self._views, self._hook_tables = get_member_views(modules), get_forward_hook_tables(modules)
        self._hook_ids = list(chain.from_iterable(self._hook_tables))
        self._members = list(chain.from_iterable(self._views))
        self._tensors = [x for x in self._members if isinstance(x, Tensor)]
        self._versioned = [x for x in self._tensors if not x.is_inference()]
        # Writes through `.data` do not increment the version, so values are compared as well:
        # all of the scorer's, and a few of each weight's.
        views = [view_values(x, x.numel()) for x in converted.state.scorer.get_tensors()]
        views += [view_values(x, _SAMPLED_VALUE_COUNT) for x in self._tensors]
        self._snapshot = ValueSnapshot(views)
        self._state = self._read_state(converted)

    def matches(self, converted: ConvertedModel, image_count: int) -> bool:
        """Return whether `image_count` more images may be scored without a probe."""
        if (
            not self.has_new_hooks
            and list(chain.from_iterable(self._hook_tables)) != self._hook_ids
        ):
            self.remaining_image_count = min(self.remaining_image_count, NEW_HOOK_GRACE_IMAGES)
            self.has_new_hooks = True
        self.remaining_image_count -= image_count
        members = list(chain.from_iterable(self._views))
        return (
            self.remaining_image_count >= 0
            and len(members) == len(self._members)
            and all(map(is_, members, self._members, strict=True))
            and self._read_state(converted) == self._state
            and self._snapshot.is_unchanged()  # Last: it reads memory at the addresses above.
        )

    def _read_state(self, converted: ConvertedModel) -> Any:
        addresses = list(map(Tensor.data_ptr, self._tensors))
        return converted.context.step, addresses, get_versions(self._versioned)


def get_valid_calibration(
    converted: ConvertedModel, calibration: Calibration | None = None, image_count: int = 0
) -> Calibration:
    """Return `calibration`, by default the latest, or raise if the model has changed since."""
    state = converted.state
    calibration, signature = calibration or state.calibration, state.verification.signature
    if calibration is None:
        raise StateError("The model is not calibrated. Call calibrate() with clean images.")
    # The library's own passes follow a check, and may have temporary hooks.
    is_internal = converted.context.options.is_internal
    if not (signature and (is_internal or signature.matches(converted, image_count))):
        state.scorer.synchronize()
        signature = state.verification.signature = WeightSignature(converted)
    if not any(calibration is x for x in signature.verified):
        digest = state.scorer.compute_digest()
        # A calibration that stores no digest is held to the one at its first use.
        state.verification.first_digest = state.verification.first_digest or digest
        has_same_scorer = digest == (calibration.scorer_digest or state.verification.first_digest)
        shape = calibration.shapes[1]
        if not (has_same_scorer and matches_probe(converted, shape, calibration.probe)):
            raise StateError(
                "The calibration is stale: the model has changed since. Call calibrate() again."
            )
        signature.verified.append(calibration)
    return calibration


def confirm_flagged_batch(
    converted: ConvertedModel, calibration: Calibration, score: Tensor
) -> None:
    """Run the probe early after a run of flags, which a changed model causes as an attack does."""
    verification = converted.state.verification
    if (signature := verification.signature) is None or converted.context.options.is_internal:
        return
    is_all_flagged = len(score) and score.min().item() > calibration.threshold
    signature.flag_run_length = signature.flag_run_length + len(score) if is_all_flagged else 0
    is_long_run = signature.flag_run_length >= FLAG_RUN_LENGTH and not signature.follows_flag_run
    if is_long_run or (is_all_flagged and signature.has_new_hooks):
        verification.signature = None
        get_valid_calibration(converted, calibration)
        verification.signature.follows_flag_run = True  # That limits the cost under attack.
