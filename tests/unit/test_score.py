"""The statistics of shared candidates, and the learned score."""

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import gmean

import libre_plug as libre
from libre_plug.data import corruptions
from libre_plug.data.pixels import to_uint8
from libre_plug.scoring import network
from libre_plug.scoring.pooling import compute_feature_statistics, pool_energies

SIDE = 48


@pytest.fixture(scope="module")
def model():
    model = libre.refine(
        tiny.create_converted_model("several", rank=8), tiny.create_images(96, side=SIDE)
    )
    libre.calibrate(model, tiny.create_images(99, 1, SIDE))
    return model


def get_flagged_fraction(model, pixels):
    return libre.predict(model, pixels).flagged.double().mean()


def test_statistics_are_each_groups_mean_and_geometric_mean():
    generator = torch.Generator().manual_seed(0)
    A, z = torch.randn(8, 6, generator=generator), torch.randn(3, 6, 50, generator=generator)
    energy = (np.einsum("rd,bdp->brp", A, z) ** 2).reshape(3, 2, 4, 50).sum(2) / 6
    mean = energy.mean(2, keepdims=True)
    expected = np.concatenate([mean[..., 0], gmean(energy + mean / 1000, 2)], 1)
    assert compute_feature_statistics(A, z).numpy() == pytest.approx(expected, rel=1e-4)


def test_the_first_filters_measure_noise_in_grey_levels_under_any_pixel_scale():
    scale = libre.PixelScale((0.4, 0.5, 0.6), (0.1, 0.2, 0.3))
    model = tiny.create_converted_model(rank=4, pixel_scale=scale)
    libre.refine(model, scale.to_input(tiny.create_images(16, side=SIDE)))
    noisy = 0.5 + torch.randn(4, 3, 200, 200, generator=torch.Generator().manual_seed(0)) * 6 / 255
    responses = network.apply_filters(model.block.libre_filters, scale.to_input(noisy))
    energy = pool_energies(responses, floor=network.PIXEL_ENERGY_FLOOR)[:, 0]
    assert (energy / 4).sqrt().tolist() == pytest.approx([6] * 4, rel=0.03)


@pytest.mark.parametrize(("sigma", "low", "high"), [(2, 0, 0.2), (6, 0, 0.2), (11, 1, 1)])
def test_gaussian_noise_is_flagged_only_at_a_high_std(model, sigma, low, high):
    noisy = corruptions.add_noise(to_uint8(tiny.create_images(64, 2, SIDE)), sigma) / 255
    assert low <= get_flagged_fraction(model, noisy) <= high


def test_a_step_of_two_grey_levels_is_get_flagged_fraction(model):
    x = tiny.create_images(32, 2, SIDE)
    loss = libre.attacks.classifier_loss(model, model(x).argmax(1))
    assert get_flagged_fraction(model, libre.attacks.attack("fgsm", loss, x, eps=2 / 255)) > 0.9


@pytest.mark.parametrize("shape", [(1, 16, 16), (4, 16, 16), (3, 4, 4), (12,)])
def test_inputs_other_than_rgb_images_are_scored(shape):
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(int(np.prod(shape)), 8), torch.nn.Linear(8, 3)
    x, model = torch.rand(36, *shape), torch.nn.Sequential(*layers).eval()
    libre.convert(model, "1", rank=4, pixel_scale=libre.PixelScale(), example=x)
    libre.calibrate(libre.refine(model, x[:16]), x[16:])
    assert len(libre.predict(model, x[16:]).p_value.unique()) > 10
