"""The scorers. A converted model has one, which turns a forward record into its score."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from libre_plug.data.hashes import pack_hashes, unpack_hashes
from libre_plug.errors import StateError
from libre_plug.posteriors import Posterior
from libre_plug.posteriors.context import ForwardRecord
from libre_plug.posteriors.shared import SharedPosterior
from libre_plug.scoring import network
from libre_plug.scoring.fit_storage import SIGNS, Fit, FitStorage
from libre_plug.scoring.pooling import count_groups, pool_energies, pool_variances
from libre_plug.utils.hashing import compute_digest
from libre_plug.utils.modules import no_autocast

MAX_SAMPLE_COUNT = 1024  # Of one fit.
_METADATA_NAMES = SIGNS, "sample_count", "image_hashes"


class Scorer:
    """Scores by the uncertainty alone. Subclasses may use more of the record."""

    is_variance = True

    def __init__(self, posteriors: Sequence[Posterior[Any]]) -> None:
        self.posteriors = list(posteriors)

    @property
    def is_fitted(self) -> bool:
        return True

    def count_parameters(self, block_index: int) -> int:
        """Return how many fitted values the scorer stores for one block."""
        return 0

    def get_tensors(self) -> list[Tensor]:
        """Return the fitted tensors that determine the score."""
        return []

    def compute_digest(self) -> str:
        return compute_digest(self.get_tensors())

    def get_image_hashes(self) -> set[int]:
        """Return the hashes of the images that the scorer was fitted to."""
        return set()

    def synchronize(self) -> None:
        """Undo a host's averaging of the scorer's tensors."""

    def remove(self) -> None:
        """Remove the scorer's tensors from the model."""

    def measure_input(self, inputs: Tensor) -> Tensor | None:
        """Return what the score needs of the input. Called before each eval-mode pass."""
        return None

    def get_variance_parts(self, record: ForwardRecord) -> dict[str, Tensor]:
        """Return, for each block, `[B, G]` values that sum to its variance (Eq. 5)."""
        if record.is_training:
            raise StateError(
                "The latest forward pass ran in train mode, which measures no uncertainty. "
                "Call model.eval() first, or use predict()."
            )
        if not record.measurements:
            raise StateError(
                "This model has made no forward pass in this thread. Call model(x) first, and "
                "pass the copy that ran: hosts often run their own."
            )
        names = [posterior.spec.name for posterior in self.posteriors]
        if missing := [name for name in names if name not in record.measurements]:
            raise StateError(
                f"The latest forward pass did not run {missing} in eval mode. Call model.eval(), "
                "and convert only blocks that every forward pass calls."
            )
        return {name: record.measurements[name] for name in names}

    def compute_uncertainty(self, record: ForwardRecord) -> Tensor:
        parts = list(self.get_variance_parts(record).values())
        return torch.cat(parts, 1).sum(1) / len(parts)

    def compute_score(self, record: ForwardRecord) -> Tensor:
        """Return `[B]`, where higher is more suspicious. It is differentiable."""
        return self.compute_uncertainty(record)


class LearnedScorer(Scorer):
    """The score of shared candidates: the larger of two heads, plus a noise penalty.

    Both heads are linear in the blocks' log-variances. The first adds a small network on the
    pooled statistics of the pixel filters and of all blocks. The second reads the late blocks.
    """

    posteriors: list[SharedPosterior]  # type: ignore[assignment]
    is_variance = False

    def __init__(self, posteriors: Sequence[SharedPosterior], device: torch.device) -> None:
        super().__init__(posteriors)
        blocks = [posterior.block for posterior in posteriors]
        self.storage = FitStorage(blocks, self.create_initial_fit(), device)

    def create_initial_fit(self) -> Fit:
        """Return random directions, heads that sum the log-variances, and a network that is 0."""

        def create_zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.float32, device="cpu")

        fit = []
        for posterior in self.posteriors:
            # A row for each group's log-variance, and one for the log of their sum.
            head_weight = create_zeros(count_groups(posterior.rank) + 1, 2)
            head_weight[-1] = 1
            heads = {"head_weight": head_weight, "head_bias": create_zeros(2)}
            fit.append({"directions": posterior.create_random_directions(), **heads})
        ranks = network.FILTER_COUNT, *(posterior.rank for posterior in self.posteriors)
        fit[0] |= {
            "filters": create_zeros(network.FILTER_COUNT, 3, *[network.FILTER_SIZE] * 2),
            "hidden_weight": create_zeros(2 * sum(map(count_groups, ranks)), network.HIDDEN_WIDTH),
            "hidden_bias": create_zeros(network.HIDDEN_WIDTH),
            "output_weight": create_zeros(network.HIDDEN_WIDTH, 1),
            "output_bias": create_zeros(1),
            "log_noise_threshold": create_zeros(),
            "sample_count": create_zeros(),
            "image_hashes": pack_hashes(set(), MAX_SAMPLE_COUNT),
        }
        return fit

    @property
    def sample_count(self) -> int:
        """How many images, crops and mirror images the fit has seen. 0 before refinement."""
        self.storage.synchronize()
        return round(self.storage.get_tensor("sample_count").item())

    @property
    def is_fitted(self) -> bool:
        return self.sample_count > 0

    def count_parameters(self, block_index: int) -> int:
        tensors = self.storage.initial_fit[block_index]
        return sum(x.numel() for name, x in tensors.items() if name not in _METADATA_NAMES)

    def get_tensors(self) -> list[Tensor]:
        fit = self.storage.get_fit()
        return [x for tensors in fit for name, x in tensors.items() if name not in _METADATA_NAMES]

    def get_image_hashes(self) -> set[int]:
        self.synchronize()
        return unpack_hashes(self.storage.get_tensor("image_hashes"))

    def synchronize(self) -> None:
        self.storage.synchronize()

    def remove(self) -> None:
        self.storage.remove()

    def measure_input(self, inputs: Tensor) -> Tensor:
        self.storage.synchronize(only_if_at_risk=True)
        with no_autocast(inputs):
            return network.apply_filters(self.storage.get_tensor("filters"), inputs)

    def get_variance_parts(self, record: ForwardRecord) -> dict[str, Tensor]:
        return {name: x[:, : x.shape[1] // 2] for name, x in self._pool_blocks(record).items()}

    def compute_score(self, record: ForwardRecord) -> Tensor:
        block_statistics, responses = self._pool_blocks(record), record.input_measurement
        if responses is None:
            raise StateError(
                "No input statistics were recorded: the last forward pass skipped the model's "
                "pre-hook. Call model(x), not model.forward(x)."
            )
        if self.storage.synchronize():
            raise StateError("The fit was averaged with another one. Run model(x) again.")
        with no_autocast(responses):
            weights = _get_weights(record, responses)
            pixel_statistics = pool_energies(responses, weights, network.PIXEL_ENERGY_FLOOR)
        fit, parts = self.storage.get_fit(), self.get_variance_parts(record).values()
        variances = torch.cat([x for part in parts for x in (part, part.sum(1, keepdim=True))], 1)
        head_weight = torch.cat([tensors["head_weight"] for tensors in fit])
        head_bias = torch.stack([tensors["head_bias"] for tensors in fit]).sum(0)
        heads = network.multiply_exactly(variances.log(), head_weight) + head_bias
        logs = torch.cat([pixel_statistics, *block_statistics.values()], 1).log()
        learned = heads[:, 0] + network.compute_logit(fit[0], logs)
        noise_penalty = network.compute_noise_penalty(fit[0]["log_noise_threshold"], logs[:, 0])
        return learned.maximum(heads[:, 1]) + noise_penalty

    def _pool_blocks(self, record: ForwardRecord) -> dict[str, Tensor]:
        """Pool when a value is read, since small operations are slow between large layers."""
        projections, key = super().get_variance_parts(record), torch.is_grad_enabled()
        if key not in record.statistics:
            statistics = {}
            for posterior, (name, x) in zip(self.posteriors, projections.items(), strict=True):
                with no_autocast(x):
                    pooled = pool_variances(x, posterior.spec.channels, _get_weights(record, x))
                statistics[name] = pooled.float()
            record.statistics[key] = statistics
        return record.statistics[key]


def create_scorer(posteriors: Sequence[Any], device: torch.device) -> Scorer:
    is_shared = isinstance(posteriors[0], SharedPosterior)
    return LearnedScorer(posteriors, device) if is_shared else Scorer(posteriors)


def _get_weights(record: ForwardRecord, feature: Tensor) -> Tensor | None:
    weights = record.position_weights
    return weights.get_weights(feature.shape) if weights else None
