"""Other detectors, for comparison. Each returns one score per image; higher is more suspicious."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from libre_plug.data.pixels import to_cpu_float64
from libre_plug.errors import InputError
from libre_plug.posteriors import Posterior, PosteriorConfig
from libre_plug.posteriors.base import feature_variance
from libre_plug.posteriors.context import ForwardContext
from libre_plug.posteriors.dropout import DropoutConfig, DropoutPosterior
from libre_plug.tasks import Task
from libre_plug.utils.modules import ForwardArguments

TRAINED_BASELINES = ("kd", "lid")
TASK_INDEPENDENT_BASELINES = ("mc-dropout", "energy", "noise-level")
SOFTMAX_BASELINES = ("softmax-variance", "mutual-information")
BASELINES = (*TRAINED_BASELINES, *TASK_INDEPENDENT_BASELINES, *SOFTMAX_BASELINES)
NEIGHBOR_COUNT = 20
FOLD_COUNT = 5


def select_baselines(
    names: Sequence[str] | None, task: Task, posterior: PosteriorConfig
) -> tuple[str, ...]:
    """Validate `names`. The default omits baselines that alone would need C forward passes."""
    known = BASELINES if task.has_class_logits else TASK_INDEPENDENT_BASELINES
    if names is None:
        omitted = SOFTMAX_BASELINES if posterior.preserves_output else ()
        return tuple(name for name in known if name not in omitted)
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"There is no baseline {unknown[0]!r} for this model. Choose from {', '.join(known)}."
        )
    return tuple(names)


def compute_energy(feature: Tensor) -> Tensor:
    """Return the mean square of a block's output, which iterative attacks inflate."""
    return feature.float().square().flatten(1).mean(1)


def estimate_noise_std(pixels: Tensor) -> Tensor:
    """Return Immerkær's estimate of the noise's standard deviation. It needs no model."""
    residual = pixels.float().diff(n=2, dim=2).diff(n=2, dim=3)
    return residual.abs().mean((1, 2, 3)) * (torch.pi / 2) ** 0.5 / 6


def compute_dropout_variance(posterior: Posterior[Any], arguments: ForwardArguments) -> Tensor:
    """Return the feature variance of 20 runs of the plain block, with 20% of its input dropped."""
    block, config = posterior.block, DropoutConfig(20, rate=0.2)
    dropout = DropoutPosterior(config, block, posterior.spec, ForwardContext(), 0, block.forward)
    with posterior.context.use_options(plain_blocks=True):
        return feature_variance(dropout.iterate_candidates(arguments))[1]


def compute_softmax_variance(logits: Tensor) -> Tensor:
    """Return Eq. 5 on the candidates' probabilities, from their logits `[C, B, K]`."""
    return to_cpu_float64(logits).softmax(2).var(0).sum(1)


def compute_mutual_information(logits: Tensor) -> Tensor:
    """Return the entropy of Eq. 4 minus the candidates' mean entropy."""
    p = to_cpu_float64(logits).softmax(2)
    return torch.special.entr(p.mean(0)).sum(1) - torch.special.entr(p).sum(2).mean(0)


def compute_kernel_density(
    features: Tensor,
    classes: Tensor,
    reference: Tensor,
    reference_classes: Tensor,
    class_count: int,
) -> Tensor:
    """KD (Feinman et al. 2017): return minus the log of a Gaussian density of clean features.

    The density is that of the predicted class if every class has five reference images, and that
    of all reference images otherwise. The bandwidth is their median nearest-neighbour distance.
    """
    bandwidth = _compute_distances(reference, reference).kthvalue(2).values.median()
    log_kernels = -((_compute_distances(features, reference) / bandwidth.clamp_min(1e-12)) ** 2) / 2
    is_member = torch.ones_like(log_kernels, dtype=torch.bool)
    if reference_classes.bincount(minlength=class_count).min() >= 5:
        is_member = classes[:, None] == reference_classes
    return is_member.sum(1).double().log() - log_kernels.masked_fill(
        ~is_member, -torch.inf
    ).logsumexp(1)


def estimate_intrinsic_dimension(features: Tensor, reference: Tensor) -> Tensor:
    """LID (Ma et al. 2018): the maximum-likelihood estimate from the nearest clean features."""
    nearest = _compute_distances(features, reference).topk(NEIGHBOR_COUNT, largest=False).values
    nearest = nearest.clamp_min(1e-12)
    return -1 / (nearest / nearest[:, -1:]).log().mean(1).clamp_max(-1e-6)


def cross_validate_scores(clean: Tensor, attacked: Tensor) -> tuple[Tensor, Tensor]:
    """Score `[n, features]` by logistic regression, as the paper does for KD and LID.

    Row i of both is the same image, and is scored by a fit that has seen neither version.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    counts = len(clean), len(attacked)
    scores = cross_val_predict(
        make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000)),
        torch.cat([clean, attacked]).nan_to_num(1e30, 1e30, -1e30).numpy(),
        np.repeat([0, 1], counts),
        cv=PredefinedSplit(np.concatenate([np.arange(n) % FOLD_COUNT for n in counts])),
        method="decision_function",
    )
    return torch.from_numpy(scores[: len(clean)]), torch.from_numpy(scores[len(clean) :])


def _compute_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(to_cpu_float64(a), to_cpu_float64(b))
