"""The two optimizations behind a fit: first the projections, then the score's network."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from libre_plug.scoring import network
from libre_plug.scoring.pooling import (
    compute_feature_statistics,
    count_groups,
    get_group_size,
    pool_energies,
)
from libre_plug.training.shared.augmentations import BENIGN_VERSION_COUNT
from libre_plug.training.shared.extraction import Sample
from libre_plug.utils.random import draw_normal, draw_permutation, draw_uniform

_MAX_STEP_COUNT, _LEARNING_RATE, _WEIGHT_DECAY = 600, 2e-2, 0.3
_PROJECTION_BATCH_SIZE, _NETWORK_BATCH_SIZE = 16, 64
# The weight and the margin of the hinge loss that keeps a benign version below its clean image.
_BENIGN_HINGE_WEIGHT, _BENIGN_MARGIN = 0.2, 1.0
_CLEAN_WEIGHT = 3.0
# Gaussian input noise limits overfitting. Its std falls linearly to 0 at this sample count.
_NOISE_CUTOFF_SAMPLE_COUNT, _INPUT_NOISE_STD = 400, 0.3


class ProjectionLearner:
    """Learns the pixel filters and the early blocks' directions, in whitened coordinates."""

    def __init__(
        self, ranks: Sequence[int], samples: Sequence[Sample], device: torch.device, rng: Generator
    ) -> None:
        self.device, self.samples, self.generator = device, samples, rng
        patches, *features = (
            torch.cat([sample[index][0] for sample in samples[-256:]], 1).float()
            for index in range(1 + len(ranks))
        )
        # The filters sum to zero in each colour, so the input's mean does not matter.
        constant = patches.new_ones(1, network.FILTER_SIZE**2)
        basis = torch.block_diag(*[torch.linalg.svd(constant).Vh[1:]] * 3)
        whiteners = [_compute_whitener(basis @ patches, 1e-6) @ basis]
        whiteners += [_compute_whitener(columns, 1e-3) for columns in features]
        self._whiteners = [whitener.to(device) for whitener in whiteners]
        # The first group of filters is fixed, along the lowest-variance axes of clean patches.
        self._noise_filters = self._whiteners[0][: get_group_size(network.FILTER_COUNT)]
        row_counts = network.FILTER_COUNT - len(self._noise_filters), *ranks
        self._coefficients = [
            _create_parameter((count, len(whitener)), len(whitener) ** -0.5, device, rng)
            for count, whitener in zip(row_counts, whiteners, strict=True)
        ]
        self._gains = [_create_parameter((count_groups(rank),), 0, device, rng) for rank in ranks]

    def get_filters(self) -> Tensor:
        """Return filters of length 1, so that their energies are in squared grey levels."""
        learned = self._coefficients[0] @ self._whiteners[0]
        return normalize(torch.cat([self._noise_filters, learned]))

    def get_directions(self) -> list[Tensor]:
        """Return each block's directions. A group's energy on clean images starts at about 1."""
        return [
            rows @ whitener * (len(whitener) / get_group_size(len(rows))) ** 0.5
            for rows, whitener in zip(self._coefficients[1:], self._whiteners[1:], strict=True)
        ]

    def get_log_gains(self) -> list[Tensor]:
        """Return, for each block, the log of each group's weight in its variance."""
        return [3 * gain for gain in self._gains]  # The factor triples their learning rate.

    def compute_log_statistics(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Return `[images, versions, 2 G]` for the filters and for each early block."""
        patches, *features = (
            _concatenate([sample[index] for sample in samples]).to(self.device, torch.float32)
            for index in range(len(self._coefficients))
        )
        responses = self.get_filters().expand(len(patches), -1, -1) @ patches
        statistics = [pool_energies(responses, floor=network.PIXEL_ENERGY_FLOOR)]
        statistics += map(compute_feature_statistics, self.get_directions(), features, strict=True)
        return [x.log().unflatten(0, (len(samples), -1)) for x in statistics]

    def fit_projections(self) -> None:
        samples, generator = self.samples, self.generator
        input_count = sum(x.shape[2] for x in self.compute_log_statistics(samples[:1]))
        layers = _create_layers(input_count, self.device, generator)

        def compute_loss() -> Tensor:
            indices = draw_permutation(len(samples), generator)[:_PROJECTION_BATCH_SIZE]
            parts = self.compute_log_statistics([_crop(samples[i], generator) for i in indices])
            logs = torch.cat(parts, 2)
            # The network may weight the variances freely, but their sum must detect attacks too.
            log_variances = [
                2 * (part[..., : len(gain)] + gain).logsumexp(2) - 4
                for part, gain in zip(parts[1:], self.get_log_gains(), strict=True)
            ]
            variance_loss = _compute_logistic_loss(torch.cat(log_variances))
            return _compute_network_loss(layers, logs - logs.mean((0, 1))) + 0.25 * variance_loss

        _minimize(compute_loss, layers, [*self._coefficients, *self._gains], 50 + 2 * len(samples))


def fit_network(logs: Tensor, generator: Generator) -> tuple[dict[str, Tensor], float]:
    """Return the network's layers for `[images, versions, inputs]`, and its final loss."""
    mean = logs.mean((0, 1))
    whitener = _compute_whitener((logs - mean).flatten(0, 1).T.cpu(), 1e-2).T.to(logs)
    whitened, layers = (logs - mean) @ whitener, _create_layers(len(mean), logs.device, generator)
    noise_std = _INPUT_NOISE_STD * (1 - len(logs) / _NOISE_CUTOFF_SAMPLE_COUNT)

    def compute_loss() -> Tensor:
        batch = whitened[draw_permutation(len(logs), generator)[:_NETWORK_BATCH_SIZE]]
        if noise_std > 0:
            noise = draw_normal((len(batch), 1, len(mean)), generator).to(batch)
            batch = batch + noise_std * noise @ whitener
        return _compute_network_loss(layers, batch)

    loss = _minimize(compute_loss, layers, [], 50 + 10 * len(logs))
    layers = {name: tensor.detach() for name, tensor in layers.items()}
    layers["hidden_weight"] = whitener @ layers["hidden_weight"]
    layers["hidden_bias"] -= mean @ layers["hidden_weight"]
    return layers, loss


def _create_layers(input_count: int, device: torch.device, rng: Generator) -> dict[str, Tensor]:
    layers: dict[str, Tensor] = {}
    width = network.HIDDEN_WIDTH
    for name, shape, std in (
        ("hidden", (input_count + 1, width), (3 * input_count) ** -0.5),
        ("output", (width + 1, 1), 0.1),
    ):
        values = _create_parameter(shape, std, device, rng).detach()
        layers |= {f"{name}_weight": values[:-1], f"{name}_bias": values[-1]}
    return {name: tensor.clone().requires_grad_() for name, tensor in layers.items()}


def _compute_network_loss(layers: dict[str, Tensor], logs: Tensor) -> Tensor:
    logits = 3 * network.compute_logit(layers, logs.flatten(0, 1), torch.matmul).view(len(logs), -1)
    # The threshold comes from clean images alone, so benign versions must not score higher.
    hinge = (logits[:, 1:BENIGN_VERSION_COUNT] - logits[:, :1] + _BENIGN_MARGIN).relu().mean()
    return _compute_logistic_loss(logits, _CLEAN_WEIGHT) + _BENIGN_HINGE_WEIGHT * hinge


def _compute_logistic_loss(logits: Tensor, clean_weight: float = 1) -> Tensor:
    """`logits` is `[images, versions]`."""
    version = torch.arange(logits.shape[1], device=logits.device)
    targets = (version >= BENIGN_VERSION_COUNT).to(logits).expand_as(logits)
    weights = torch.where(version == 0, clean_weight, 1.0).to(logits)
    return binary_cross_entropy_with_logits(logits, targets, weights)


def _minimize(
    compute_loss: Callable[[], Tensor], layers: dict[str, Tensor], others: list[Tensor], steps: int
) -> float:
    steps = min(_MAX_STEP_COUNT, steps)
    decayed: dict[str, Any] = {"params": list(layers.values()), "weight_decay": _WEIGHT_DECAY}
    groups = [decayed, {"params": others}]
    optimizer = torch.optim.AdamW(groups, _LEARNING_RATE, weight_decay=0, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.enable_grad():
            (loss := compute_loss()).backward()
        optimizer.step()
        schedule.step()
    return loss.item()


def _crop(sample: Sample, generator: Generator) -> Sample:
    """Keep a random band of half the positions, which varies more than whole images do."""
    offset = draw_uniform((), generator).item()
    counts = [-(-tensor.shape[2] // 2) for tensor in sample]
    return [
        tensor.narrow(2, round(offset * (tensor.shape[2] - count)), count)
        for tensor, count in zip(sample, counts, strict=True)
    ]


def _create_parameter(
    shape: tuple[int, ...], std: float, device: torch.device, generator: Generator
) -> Tensor:
    return (draw_normal(shape, generator) * std).to(device).requires_grad_()


def _concatenate(features: list[Tensor]) -> Tensor:
    """Join samples along axis 0, keeping as many positions as the smallest one has."""
    position_count = min(tensor.shape[-1] for tensor in features)
    return torch.cat([tensor[..., :position_count] for tensor in features])


def _compute_whitener(columns: Tensor, floor: float) -> Tensor:
    """Return `[d, d]` that gives the columns unit second moments, lowest-variance axes first."""
    values, vectors = torch.linalg.eigh((columns @ columns.T / columns.shape[1]).double())
    return (vectors / (values.clamp_min(0) + floor * values.mean() + 1e-12).sqrt()).T.float()
