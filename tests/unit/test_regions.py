import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from ultralytics.data.augment import LetterBox

from libre_plug.data.images import LETTERBOX_FILL, Preprocessing, read_image
from libre_plug.data.regions import PositionWeights, Region
from libre_plug.posteriors.base import feature_variance
from libre_plug.posteriors.shared import project_features
from libre_plug.scoring.pooling import compute_feature_statistics, pool_variances

FILL = LETTERBOX_FILL / 255
margins = st.integers(0, 9)


def add_padding(images, *sizes):
    return torch.nn.functional.pad(images, sizes, value=FILL)


@given(margins, margins, margins, margins, st.sampled_from([torch.float32, torch.float16]))
def test_only_border_is_padding(left, right, top, bottom, dtype):
    image = torch.full((1, 3, 7, 5), 115 / 255)
    image[:, :, 3] = FILL
    x = add_padding(image, left, right, top, bottom).to(dtype)
    restored = Region.from_border_value(x, FILL).restore_outside(torch.zeros_like(x), x)
    assert torch.equal(restored, add_padding(0 * image, left, right, top, bottom).to(dtype))


def test_perturbed_padding_is_inside_region():
    x = add_padding(torch.zeros(1, 3, 4, 4), 0, 0, 4, 0)
    x[0, 1, 0, 2] += 1 / 255
    assert all(mask.all() for mask in Region.from_border_value(x, FILL))


def test_sampled_and_closed_form_variances_exclude_padding():
    region = Region.from_border_value(add_padding(torch.zeros(1, 3, 32, 48), 0, 0, 8, 8), FILL)
    position_weights = PositionWeights(region)
    features, directions = torch.randn(5, 1, 6, 12, 12), torch.randn(4, 6)
    unpadded = features[..., 2:10, :]
    _, variance = feature_variance(features, position_weights)
    torch.testing.assert_close(variance[0], unpadded.var(0).mean())
    weights = position_weights.get_weights(features[0].shape)
    torch.testing.assert_close(
        pool_variances(project_features(directions, features[0].flatten(2)), 6, weights),
        compute_feature_statistics(directions, unpadded[0].flatten(2)),
    )


@pytest.mark.parametrize("size", [(200, 131), (45, 300), (96, 96), (30, 21), (500, 1)])
@pytest.mark.parametrize("multiple", [32, 96])
def test_letterbox_matches_ultralytics(size, multiple, tmp_path):
    array = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(array).save(tmp_path / "x.png")
    actual = read_image(tmp_path / "x.png", Preprocessing(96, 96, letterbox=multiple))
    expected = LetterBox(96, auto=multiple == 32)(image=array)
    assert torch.equal(actual, torch.from_numpy(expected).permute(2, 0, 1) / 255)


def test_subsampled_map_is_weighted_by_region():
    x = add_padding(torch.zeros(1, 3, 240, 480), 0, 0, 120, 120)
    position_weights = PositionWeights(Region.from_border_value(x, FILL))
    feature = torch.nn.functional.pad(torch.ones(1, 1, 60, 120), (0, 0, 30, 30), value=9)
    subsampled = position_weights.subsample(feature)
    assert subsampled.shape[2:] == (40, 40)
    weights = position_weights.get_weights(subsampled.shape)
    assert (subsampled.flatten(2) * weights).sum().item() == pytest.approx(1)
