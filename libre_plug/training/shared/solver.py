"""Fitting shared candidates and the learned score to buffered features."""

import torch
from torch import Generator, Tensor

from libre_plug.data.hashes import pack_hashes
from libre_plug.scoring import network
from libre_plug.scoring.fit_storage import Fit
from libre_plug.scoring.pooling import compute_feature_statistics, count_groups, get_group_size
from libre_plug.scoring.scorers import MAX_SAMPLE_COUNT, LearnedScorer
from libre_plug.training.shared.feature_buffer import FeatureBuffer
from libre_plug.training.shared.learning import ProjectionLearner, fit_network
from libre_plug.utils.modules import no_autocast

# The variance of a clean image, as a fraction of the feature's mean square.
_CLEAN_VARIANCE_FRACTION = 0.01
# Subtracted from the late head, so that it causes few of the false alarms.
_LATE_HEAD_OFFSET = 0.7
# A network trained on few images scores some unfamiliar ones above any attack. The early blocks'
# variance does not, so it has a weight in the learned head, which falls to 0 at this sample count.
_MAX_VARIANCE_WEIGHT, _VARIANCE_CUTOFF_SAMPLE_COUNT = 0.7, 256
# In grey levels. Noise with a std of 8 must pass, and stronger noise could mask any attack.
_MAX_NOISE_STD = 8.15


def fit_scorer(scorer: LearnedScorer, buffer: FeatureBuffer, generator: Generator) -> float:
    """Fit the directions, filters, heads and network. Return the network's final loss."""
    filters = scorer.storage.get_tensor("filters")
    with torch.no_grad(), no_autocast(filters):
        fit, loss = _compute_fit(scorer, buffer, filters.device, generator)
    scorer.storage.set_fit(fit)
    return loss


def _compute_fit(
    scorer: LearnedScorer, buffer: FeatureBuffer, device: torch.device, generator: Generator
) -> tuple[Fit, float]:
    samples, early_count = buffer.samples, buffer.extractor.early_block_count
    fit = [{key: x.to(device) for key, x in block.items()} for block in scorer.create_initial_fit()]
    ranks = [posterior.rank for posterior in scorer.posteriors[:early_count]]
    learner = ProjectionLearner(ranks, samples, device, generator)
    learner.fit_projections()
    by_sample = (learner.compute_log_statistics([sample]) for sample in samples)
    pixel_logs, *block_logs = map(torch.cat, zip(*by_sample, strict=True))
    clean = [[sample[index + 1][:1] for sample in samples] for index in range(len(fit))]
    energy = min(torch.stack([z.float().square().mean() for z in x]).median() for x in clean)

    log_variances = []
    for index, block in enumerate(fit):
        directions = block["directions"]
        if index < early_count:
            directions, gain = learner.get_directions()[index], learner.get_log_gains()[index].exp()
            parts = block_logs[index][:, 0, : len(gain)].exp()
        else:
            gain = directions.new_ones(count_groups(len(directions)))
            rows = [compute_feature_statistics(directions, z.to(gain)) for z in clean[index]]
            parts = torch.cat(rows)[:, : len(gain)]
        # All blocks get the same clean variance, so that none dominates `uncertainty`.
        gain = gain * (_CLEAN_VARIANCE_FRACTION * energy / (parts @ gain).median()).clamp_min(1e-12)
        row_gains = gain.sqrt().repeat_interleave(get_group_size(len(directions)))
        block["directions"] = directions * row_gains[:, None]
        block["head_weight"].zero_()
        log_variances.append((parts @ gain).clamp_min(1e-30).log())
        if index < early_count:
            block_logs[index] += gain.log().repeat(2)

    def set_head(column: int, blocks: slice, weight: float, offset: float) -> None:
        """Make the head the sum of these blocks' log-variances, standardized on clean images."""
        median, spread = _compute_median_and_spread(torch.stack(log_variances[blocks]).sum(0))
        for block in fit[blocks]:
            block["head_weight"][-1, column] = weight / spread
        fit[-1]["head_bias"][column] = offset - weight * median / spread

    variance_weight = _MAX_VARIANCE_WEIGHT * max(
        0, 1 - len(samples) / _VARIANCE_CUTOFF_SAMPLE_COUNT
    )
    set_head(0, slice(early_count), variance_weight, 0)
    set_head(1, slice(min(early_count, len(fit) - 1), None), 1, -_LATE_HEAD_OFFSET)

    logs = torch.cat([pixel_logs, *block_logs], 2)
    layers, loss = fit_network(logs, generator)
    median, spread = _compute_median_and_spread(network.compute_logit(layers, logs[:, 0]))
    fit[0]["hidden_weight"][: logs.shape[2]] = layers["hidden_weight"]  # Late blocks keep zeros.
    units = logs.new_tensor(buffer.extractor.grey_levels_per_unit)[:, None, None]
    clean_energy = pixel_logs[:, 0, 0].exp().quantile(0.9)
    noise_energy = get_group_size(network.FILTER_COUNT) * _MAX_NOISE_STD**2
    fit[0] |= {
        "hidden_bias": layers["hidden_bias"],
        "output_weight": layers["output_weight"] / spread * (1 - variance_weight),
        "output_bias": (layers["output_bias"] - median) / spread * (1 - variance_weight),
        "filters": learner.get_filters().view_as(fit[0]["filters"]) * units,
        "log_noise_threshold": (clean_energy + noise_energy).log(),
        "sample_count": logs.new_tensor(len(samples)),
        "image_hashes": pack_hashes(buffer.get_image_hashes(), MAX_SAMPLE_COUNT),
    }
    return fit, loss


def _compute_median_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median, and the distance from it to the 90th percentile."""
    return values.median(), (values.quantile(0.9) - values.median()).clamp_min(1e-2)
