"""The regularizers that raise the variance of perturbed images."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Generator, Tensor
from torch.nn.functional import softplus

from libre_plug.conversion.state import ConvertedModel
from libre_plug.posteriors.full import draw_per_batch
from libre_plug.training.auxiliary_forward import open_auxiliary_forward
from libre_plug.training.perturbations import sample_log_uniform, sample_recipe_noise
from libre_plug.training.weights.gradient_shaping import precompute_gradients
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.random import draw_integers, draw_permutation
from libre_plug.utils.torch_internals import BatchNorm

# The target variance, as a fraction of the feature's mean square. It must outweigh the
# candidates' drift under the task loss, yet leave each of them an accurate model.
_TARGET_VARIANCE_FRACTION = 0.02
# The default margin γ, as a fraction of the feature's mean square. A face model kept its accuracy
# at about this fraction, and lost it at twenty times the mean square.
_MARGIN_FRACTION = 0.1
_CONTRAST_IMAGE_COUNT = 2
_CONTRAST_BUDGET_RANGE = (8 / 255, 20 / 255)


def draw_distinct_pairs(C: int, count: int, generator: Generator) -> Tensor:
    """Return `[2, count]` uniform candidate indices that differ within each column (Eq. 10)."""
    first = draw_integers(C, (count,), generator)
    return torch.stack([first, (first + 1 + draw_integers(C - 1, (count,), generator)) % C])


def compute_margin_loss(pair_variance: Tensor, gamma: float | Tensor) -> Tensor:
    """Eq. 10, negated and shifted by gamma so that it is a loss whose minimum is zero.

    The mean squared distance between two features is twice their variance.
    """
    return (gamma - 2 * pair_variance).clamp_min(0).mean()


def compute_log_contrast(clean: Tensor, perturbed: Tensor) -> Tensor:
    """Return a logistic loss on log-variance that ranks perturbed images above clean ones.

    Both are `[n]` variances in units of the target, near which a weak second term keeps them.
    The floor bounds the gradient while the candidates are still nearly equal.
    """
    low, high = (clean + 0.03).log(), (perturbed + 0.03).log()
    return softplus(2 * (low[:, None] - high)).mean() + 0.3 * torch.cat([low, high]).mean() ** 2


def compute_paper_penalty(
    converted: ConvertedModel, arguments: ForwardArguments, generator: Generator
) -> Tensor:
    """Eq. 9 and 10 on half of the batch. The gradient reaches the trunk as well.

    The clean images run too and give BatchNorm its statistics, as they will at inference. That is
    the recipe's only contrast: a larger weight then gains nothing unless it amplifies the noise.
    """
    config, batch_size = converted.config, len(arguments.batch)
    rows = draw_permutation(batch_size, generator)[: (batch_size + 1) // 2]
    indices = draw_distinct_pairs(config.posterior.C, len(rows), generator).repeat(1, 2)
    with (
        use_first_half_statistics(converted.list_training_norms()),
        open_auxiliary_forward(converted, arguments.select_rows(rows), generator) as auxiliary,
        converted.context.use_options(candidate_indices=indices, keep_features=True),
    ):
        noise = sample_recipe_noise(auxiliary.pixels, config.recipe, generator)
        auxiliary.run_model(auxiliary.pixels, auxiliary.perturb_pixels(noise))
        losses = []
        for name, variances in converted.get_variance_parts().items():
            clean = converted.context.record.features[name][: len(rows)].float()
            gamma = config.recipe.gamma or _MARGIN_FRACTION * clean.square().mean()
            losses.append(compute_margin_loss(variances[len(rows) :], gamma))
        return precompute_gradients(torch.stack(losses).mean(), converted.root)


def compute_contrast_penalty(
    converted: ConvertedModel, arguments: ForwardArguments, generator: Generator
) -> Tensor:
    """Return the log-contrast between a few images and one-step attacks on them.

    Only the candidates get a gradient. All of them run, since the variance of a pair is a poor
    estimate of that of all C.
    """
    context = converted.context
    rows = draw_permutation(len(arguments.batch), generator)[:_CONTRAST_IMAGE_COUNT]
    count = len(rows)
    target_indices = draw_per_batch(converted.config.posterior.C, count, generator)
    with open_auxiliary_forward(converted, arguments.select_rows(rows), generator) as auxiliary:
        with context.use_options(candidate_indices=target_indices[None]):
            direction = auxiliary.compute_attack_gradient().sign()
        budgets = sample_log_uniform(direction, *_CONTRAST_BUDGET_RANGE, generator)
        with context.use_options(candidate_gradients=True, keep_features=True), torch.no_grad():
            auxiliary.run_model(auxiliary.pixels, auxiliary.perturb_pixels(direction * budgets))
        # One target for all blocks, so that none dominates `uncertainty`.
        energies = [z[:count].float().square().mean() for z in context.record.features.values()]
        target = (_TARGET_VARIANCE_FRACTION * torch.stack(energies).min()).clamp_min(1e-20)
        variances = [x[:, 0] / target for x in converted.get_variance_parts().values()]
    return torch.stack([compute_log_contrast(*x.split(count)) for x in variances]).mean()


@contextmanager
def use_first_half_statistics(norms: list[BatchNorm]) -> Iterator[None]:
    """Make these layers, in eval mode, normalize a batch by the statistics of its first half."""
    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(_match_running_statistics))
        yield


def _match_running_statistics(norm: BatchNorm, args: tuple[Tensor]) -> Tensor:
    """Rescale the input so that its first half has the layer's running statistics."""
    (x,) = args
    half, shape = x[: len(x) // 2], (-1,) + (1,) * (x.ndim - 2)
    if norm.running_var is None or norm.running_mean is None or half[:, 0].numel() < 2:
        return x
    variance, mean = torch.var_mean(half, (0, *range(2, x.ndim)), correction=0)
    gain = ((norm.running_var + norm.eps) / (variance + norm.eps)).sqrt()
    return torch.addcmul((norm.running_mean - mean * gain).view(shape), x, gain.view(shape))
