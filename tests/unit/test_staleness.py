"""A calibration is refused once the model has changed, and checking that is rarely expensive."""

import pytest
import tiny
import torch
from format3_cases import CASES

import libre_plug as libre
from libre_plug.inference.staleness import NEW_HOOK_GRACE_IMAGES, PROBE_INTERVAL_IMAGES

IMAGES = tiny.create_images(4, seed=2)


def assert_stale(model):
    with pytest.raises(libre.StateError, match="stale"):
        _ = libre.predict(model, IMAGES).flagged


def test_write_through_data_to_any_one_weight_is_noticed_at_once(rank):
    names = [name for name, _ in tiny.build_model().named_parameters() if "head" not in name]
    for name in names:
        model = tiny.create_calibrated_model(rank=rank)
        model.get_parameter(name).data.add_(0.5)
        assert_stale(model)


@pytest.mark.parametrize("name", ["filters", "hidden_weight", "output_bias", "head_weight"])
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_one_changed_value_of_the_scorer_is_noticed(name, is_reloaded, tmp_path):
    model = tiny.create_calibrated_model(rank=4)
    model.state_dict()[f"block.libre_{name}"].data.view(-1)[0] += 1e-2
    if is_reloaded:
        libre.save(model, tmp_path / "detector")
        model = libre.load(tiny.build_model(), tmp_path / "detector")
    assert_stale(model)


def test_changed_scorer_is_noticed_in_an_earlier_format():
    model = CASES["shared_residual"].load_model("safetensors")
    assert libre.predict(model, IMAGES).flagged.shape == (4,)
    model.block.libre_output_bias.data += 5
    assert_stale(model)


@pytest.mark.parametrize("gain", [0.5, 1.5])
def test_adapter_hook_is_noticed_within_the_grace_period(rank, gain):
    model = tiny.create_calibrated_model(rank=rank)
    model.stem[0].register_forward_hook(lambda _, args, output: output * gain)
    libre.predict(model, tiny.create_images(NEW_HOOK_GRACE_IMAGES))
    assert_stale(model)


def test_adapter_hook_that_flags_every_image_is_noticed_at_once(rank):
    model = tiny.create_calibrated_model(rank=rank)
    model.stem.register_forward_hook(lambda _, args, output: output * 30)
    assert_stale(model)


def test_observing_hook_is_accepted_and_sees_the_callers_images_last(rank):
    model, features, images = tiny.create_calibrated_model(rank=rank), [], tiny.create_images(20)
    expected = libre.predict(model, images).p_value
    model.stem.register_forward_hook(lambda _, args, output: features.append(output))
    assert libre.predict(model, images).p_value.equal(expected)
    assert list(map(len, features)) == [4, 20]


def test_invisible_change_is_noticed_within_the_probe_interval():
    model, batch = tiny.create_calibrated_model(rank=4), tiny.create_images(100)
    model.stem[1].eps = 0.01  # A plain attribute.
    for _ in range(PROBE_INTERVAL_IMAGES // len(batch)):
        libre.predict(model, batch)
    assert_stale(model)


def test_invisible_change_that_flags_every_image_is_noticed_at_once():
    model = tiny.create_calibrated_model()
    model.stem[0].weight.data[:3] *= 50  # Outside the values that are sampled.
    assert_stale(model)


def test_stream_of_attacks_runs_one_early_probe():
    model, row_counts = tiny.create_refined_model(rank=4), []
    model.stem.register_forward_hook(lambda _, args, output: row_counts.append(len(output)))
    libre.calibrate(model, tiny.create_images(39, seed=1))
    row_counts.clear()
    for _ in range(5):
        assert libre.predict(model, torch.rand(5, 3, tiny.SIDE, tiny.SIDE)).flagged.all()
    assert row_counts == [5, 4, 5, 5, 5, 5]


def test_probe_adds_under_half_a_percent_of_the_images():
    model, row_counts = tiny.create_refined_model(rank=4), []
    model.stem.register_forward_hook(lambda _, args, output: row_counts.append(len(output)))
    libre.calibrate(model, tiny.create_images(39, seed=1))
    row_counts.clear()
    for _ in range(60):
        libre.predict(model, tiny.create_images(50))
    assert sum(row_counts) - 3000 == 2 * 4
