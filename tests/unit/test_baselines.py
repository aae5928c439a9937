import pytest
import torch
from scipy.stats import entropy
from sklearn.neighbors import KernelDensity, NearestNeighbors

from libre_plug import metrics
from libre_plug.evaluation import baselines


@pytest.mark.parametrize("class_count", [2, 50])
def test_kernel_density_matches_scikit_learn(class_count):
    reference, x, classes = torch.randn(41, 3), torch.randn(9, 3), torch.arange(41) % 2
    bandwidth = torch.tensor(
        NearestNeighbors(n_neighbors=1).fit(reference).kneighbors()[0]
    ).median()
    actual = baselines.compute_kernel_density(
        x, torch.ones(9).long(), reference, classes, class_count
    )
    members = reference[classes == 1] if class_count == 2 else reference
    offset = actual + torch.tensor(
        KernelDensity(bandwidth=bandwidth.item()).fit(members).score_samples(x)
    )
    assert offset.std() < 1e-5  # They differ by the kernel's normalising constant alone.


@pytest.mark.parametrize("dimension", [2, 5])
def test_lid_estimates_dimension_of_linear_subspace(dimension):
    points = torch.randn(3200, dimension) @ torch.linalg.qr(torch.randn(30, dimension)).Q.T
    actual = baselines.estimate_intrinsic_dimension(points[:200], points[200:])
    assert actual.median().item() == pytest.approx(dimension, rel=0.2)


def test_noise_level_estimates_std_on_linear_ramp():
    pixels = torch.linspace(0, 1, 128).expand(1, 3, 128, 128) + 0.02 * torch.randn(1, 3, 128, 128)
    assert baselines.estimate_noise_std(pixels).item() == pytest.approx(0.02, rel=0.05)


def test_mutual_information_is_the_mean_divergence_from_the_ensemble():
    logits = torch.randn(6, 4, 5)
    p = logits.softmax(2)
    expected = entropy(p, p.mean(0).expand_as(p), axis=2).mean(0)
    assert baselines.compute_mutual_information(logits).tolist() == pytest.approx(
        expected, abs=1e-6
    )


def test_trained_baselines_score_only_held_out_images():
    clean, other = torch.randn(2, 100, 300)
    assert metrics.auroc(*baselines.cross_validate_scores(clean, other)) < 0.65
    assert metrics.auroc(*baselines.cross_validate_scores(clean, other - 1)) == 1
