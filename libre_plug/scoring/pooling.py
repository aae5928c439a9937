"""The statistics of shared candidates: energy along groups of directions, pooled over positions."""

import math

import torch
from torch import Tensor

from libre_plug.posteriors.shared import project_features

_MIN_ENERGY = 1e-26  # Keeps logarithms finite.
# In the geometric mean, positions below this fraction of the mean energy all count alike.
_RELATIVE_ENERGY_FLOOR = 1e-3


def get_group_size(rank: int) -> int:
    return math.gcd(rank, 4)


def count_groups(rank: int) -> int:
    return rank // get_group_size(rank)


def pool_energies(
    projections: Tensor, weights: Tensor | None = None, floor: float = _MIN_ENERGY
) -> Tensor:
    """Return `[B, 2 G]` for `[B, r, ...]`: each group's mean energy, then its geometric mean.

    Edges dominate the first. Flat regions, where a faint perturbation is visible, dominate the
    second. Positions are weighted equally, or by `weights` `[B, 1, positions]`.
    """

    def average(x: Tensor) -> Tensor:
        return x.mean(2, keepdim=True) if weights is None else x @ weights.to(x).mT

    group_size = get_group_size(projections.shape[1])
    energy = projections.flatten(2).square().unflatten(1, (-1, group_size)).sum(2)
    mean = average(energy) + floor
    geometric_mean = average(energy.add_(mean, alpha=_RELATIVE_ENERGY_FLOOR).log_()).exp()
    return torch.cat([mean, geometric_mean], 1).squeeze(2)


def pool_variances(projections: Tensor, channels: int, weights: Tensor | None = None) -> Tensor:
    """Eq. 5 in closed form: return `pool_energies` of `A z`, whose first G values sum to it.

    `B_c = Q diag(s_c)`, where Q has orthonormal columns and each entry of s has mean 0 and
    variance 1 over the candidates. The variance at a position is therefore `|A z|^2 / channels`,
    whatever C is.
    """
    return pool_energies(projections, weights) / channels


def compute_feature_statistics(directions: Tensor, features: Tensor) -> Tensor:
    """Return `pool_variances` for A `[r, d]` and z `[B, d, positions]`."""
    return pool_variances(project_features(directions, features), directions.shape[1])
