"""An average of two fits of shared candidates is not a fit, and must never be scored."""

import copy
import pickle
from functools import cache

import pytest
import tiny
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import libre_plug as libre

IMAGES = tiny.create_images(4, seed=2)


def get_fit(model):
    """Read the buffers directly, since `state_dict` would repair them."""
    return {key: x.clone() for key, x in model.named_buffers() if "libre_" in key}


def compute_score(model):
    return libre.predict(model, IMAGES).score


@cache
def serialize_second_fit():
    model = tiny.create_converted_model("several", rank=4)
    return pickle.dumps(libre.refine(model, tiny.create_images(16, seed=5), seed=1))


def copy_by_buffers(source, target):
    for source_tensor, target_tensor in zip(source.buffers(), target.buffers(), strict=True):
        target_tensor.copy_(source_tensor)


def copy_through_data(source, target):
    for source_tensor, target_tensor in zip(source.buffers(), target.buffers(), strict=True):
        target_tensor.data.copy_(source_tensor.data)


def assign_data(source, target):
    for source_tensor, target_tensor in zip(source.buffers(), target.buffers(), strict=True):
        target_tensor.data = source_tensor.data.clone()


def copy_by_state_dict(source, target):
    target.load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    "copy_state", [copy_by_buffers, copy_through_data, assign_data, copy_by_state_dict]
)
def test_average_copied_back_into_its_source_is_not_scored(copy_state):
    model = tiny.create_converted_model("several", rank=4).train()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for seed in range(10, 15):  # The first and the last step fit.
        model(tiny.create_images(16, seed))
        libre.penalty(model)
        average.update_parameters(model)
    fit = get_fit(model)
    assert not tiny.is_same_state(get_fit(average.module), fit)
    copy_state(average.module, model)
    libre.calibrate(model.eval(), tiny.create_images(19, seed=1))
    assert tiny.is_same_state(get_fit(model), fit)
    assert torch.equal(compute_score(average.module), compute_score(model))


def write_through_data(model, state):
    for key, buffer in model.named_buffers():
        buffer.data.copy_(state[key])


@pytest.mark.parametrize("write", [write_through_data, torch.nn.Module.load_state_dict])
@pytest.mark.parametrize("weight", [0.5, 0.001])
@pytest.mark.parametrize("origin", ["refined", "copied", "unpickled", "loaded"])
def test_average_of_two_state_dicts_is_not_scored(origin, weight, write, tmp_path):
    model, other = tiny.create_calibrated_model("several", 4), pickle.loads(serialize_second_fit())
    if origin in ("refined", "copied"):
        libre.refine(model, tiny.create_images(16))
    if origin == "copied":
        model = copy.deepcopy(model)
    if origin == "loaded":
        libre.save(model, tmp_path / "detector")
        model = libre.load(tiny.build_model("several"), tmp_path / "detector")
    expected, first, second = libre.predict(model, IMAGES), model.state_dict(), other.state_dict()
    assert not torch.allclose(compute_score(other), expected.score)
    averaged = {k: x.lerp(second[k], weight) if "libre_" in k else x for k, x in first.items()}
    write(model, averaged)
    actual = libre.predict(model, IMAGES)
    assert torch.equal(actual.score, expected.score)
    assert torch.equal(actual.p_value, expected.p_value)


def test_average_loaded_into_a_new_conversion_is_not_refined():
    first = tiny.create_refined_model("several", 4).state_dict()
    second = pickle.loads(serialize_second_fit()).state_dict()
    model = tiny.create_converted_model("several", rank=4)
    model.load_state_dict({key: (first[key] + second[key]) / 2 for key in first})
    with pytest.raises(libre.StateError, match="not refined"):
        libre.calibrate(model, tiny.create_images(19))


def test_intact_fit_from_another_model_is_adopted():
    model, other = tiny.create_refined_model("several", 4), pickle.loads(serialize_second_fit())
    assert not torch.allclose(compute_score(model), compute_score(other))
    copy_through_data(other, model)
    assert torch.equal(compute_score(model), compute_score(other))
