import copy

import pytest
import tiny
import torch
from torch.nn.utils import fuse_conv_bn_eval

import libre_plug as libre


@pytest.mark.parametrize(
    ("count", "rate", "alarm_count"), [(19, 0.05, 1), (99, 0.1, 10), (50, 0.05, 2)]
)
def test_the_threshold_is_the_split_conformal_quantile(rank, count, rate, alarm_count):
    model, held_out = tiny.create_refined_model(rank=rank), tiny.create_images(count, seed=1)
    calibration = libre.calibrate(model, [held_out], rate)
    clean = libre.predict(model, held_out).score
    assert calibration.threshold == clean.sort().values[count - alarm_count].item()
    result = libre.predict(model, tiny.create_images(300, seed=2))
    expected = (1 + (clean >= result.score[:, None]).sum(1)) / (count + 1)
    assert torch.equal(result.p_value, expected)
    assert torch.equal(result.flagged, expected <= rate)


def test_the_false_alarm_rate_holds(rank):
    model = tiny.create_refined_model(rank=rank)
    libre.calibrate(model, tiny.create_images(2000, seed=1), 0.1)
    assert (
        0.075
        < libre.predict(model, tiny.create_images(2000, seed=2)).flagged.float().mean()
        < 0.125
    )


@pytest.mark.parametrize(
    ("data", "rate", "message"),
    [
        (tiny.create_images(98, seed=1), 0.01, "at least 99 clean images, and the data has 98"),
        (tiny.create_images(40), 5, "such as 0.05"),
        ([], 0.05, "empty"),
        (tiny.create_images(40) * torch.nan, 0.05, "NaN"),
        (tiny.create_images(40) * 4 - 2, 0.05, "normalised once"),
    ],
)
def test_failed_calibration_keeps_the_previous_one(data, rate, message):
    model, x = tiny.create_calibrated_model(rank=4), tiny.create_images(8, seed=3)
    before = libre.predict(model, x).p_value
    with pytest.raises(libre.InputError, match=message):
        libre.calibrate(model, data, rate)
    assert torch.equal(libre.predict(model, x).p_value, before)


def test_unrefined_model_has_uncertainty_but_no_verdict(rank):
    model = tiny.create_converted_model(rank=rank)
    result = libre.predict(model, tiny.create_images(2))
    assert result.uncertainty.min() > 0
    for field in "flagged", "p_value":
        with pytest.raises(libre.StateError, match="not calibrated"):
            getattr(result, field)
    for clone in model, copy.deepcopy(model).half(), copy.deepcopy(model).bfloat16():
        with pytest.raises(libre.StateError, match="not refined"):
            libre.calibrate(clone, tiny.create_images(40))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: [
            tiny.run_training_step(m.train(), torch.optim.SGD(m.parameters(), 0.1))
            for _ in range(3)
        ],
        lambda m: libre.refine(m, tiny.create_images(64, seed=5), epochs=3, lr=0.01, seed=1),
        lambda m: m.stem[1].running_mean.add_(0.1),
        lambda m: [p.data.mul_(1.2) for p in m.parameters()],
    ],
    ids=["training", "refinement", "statistics", "through data"],
)
def test_stale_calibration_is_rejected(rank, change):
    model = tiny.create_calibrated_model(rank=rank)
    change(model)
    with pytest.raises(libre.StateError, match=r"stale.*calibrate"):
        _ = libre.predict(model, tiny.create_images(2)).flagged
    libre.calibrate(model, tiny.create_images(19, seed=1))
    assert libre.predict(model, tiny.create_images(2)).flagged.shape == (2,)


def test_fusing_and_a_new_head_keep_the_calibration(rank):
    model, x = tiny.create_calibrated_model(rank=rank), tiny.create_images(16, seed=3)
    expected = libre.predict(model, x).p_value
    model.stem[0], model.stem[1] = fuse_conv_bn_eval(*model.stem[:2]), torch.nn.Identity()
    model.head[2].reset_parameters()
    model.eval()(x)
    assert torch.equal(libre.verdict(model).p_value, expected)


def test_uncalibrated_image_size_has_no_verdict(rank):
    result = libre.predict(tiny.create_calibrated_model(rank=rank), tiny.create_images(2, side=24))
    with pytest.raises(libre.StateError, match=r"\(3, 16, 16\), and these are \(3, 24, 24\)"):
        _ = result.flagged
