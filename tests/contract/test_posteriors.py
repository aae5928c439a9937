"""The properties that every posterior has on every kind of block and on every device."""

import copy
from functools import partial

import pytest
import tiny
import torch
from candidate_loop import build_reference
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import libre_plug as libre
from libre_plug.conversion.state import get_converted_model, is_converted
from libre_plug.utils.modules import ForwardArguments

for_each_model = pytest.mark.parametrize("name", tiny.MODEL_FACTORIES)
for_each_posterior = pytest.mark.parametrize("posterior", tiny.POSTERIOR_OPTIONS)


def create_model(name, posterior, device, **options):
    """Convert a tiny model that is already on `device`."""
    options = {
        "C": 4,
        "pixel_scale": libre.PixelScale(),
        "example": tiny.create_images(1),
    } | options
    model, selector = tiny.build_model(name).to(device), tiny.MODEL_FACTORIES[name][1]
    return libre.convert(model, selector, **tiny.POSTERIOR_OPTIONS[posterior], **options)


def create_calibrated_model(name, posterior, device):
    """Refine and calibrate on `device`. On the CPU the refinement is cached."""
    # Six steps leave a mean field at its initial std, which must exceed float16 rounding.
    options = {"jitter": 0.1} if posterior == "mean_field" else {}
    if device.type == "cpu":
        return tiny.create_calibrated_model(name, **tiny.POSTERIOR_OPTIONS[posterior], **options)
    model = create_model(name, posterior, device, **options)
    if posterior != "dropout":
        libre.refine(model, tiny.create_images(16), steps=None if posterior == "shared" else 6)
    libre.calibrate(model, tiny.create_images(39, seed=1))
    return model


def assert_matches_reference(model, plain, x):
    """Compare the output, the uncertainty and all their gradients in float64."""
    x = x.double().requires_grad_()
    reference, loops = build_reference(model, plain)
    leaves = [x, *model.parameters()]
    actual = model(x), libre.uncertainty(model)
    expected = reference(x), torch.stack([loop.variance for loop in loops]).mean(0).float()
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, rtol=1e-5, atol=1e-7)
        gradients = (
            torch.autograd.grad(y.square().sum(), leaves, retain_graph=True, materialize_grads=True)
            for y in pair
        )
        assert_close(*gradients, rtol=1e-4, atol=1e-6)
    assert actual[1].min() > 0


def assert_is_plain(model, name):
    """The model has the plain one's keys, modules, attributes and hooks."""
    plain = tiny.build_model(name)
    assert not is_converted(model)
    assert list(model.state_dict()) == list(plain.state_dict())
    for actual, expected in zip(model.modules(), plain.modules(), strict=True):
        assert type(actual) is type(expected)
        assert vars(actual).keys() == vars(expected).keys()
        assert not any(value for key, value in vars(actual).items() if "_hooks" in key)


@for_each_model
@for_each_posterior
def test_conversion_without_noise_preserves_the_output(name, posterior, device):
    x = tiny.create_images(3).to(device)
    expected = tiny.build_model(name).to(device)(x)
    model = create_model(name, posterior, device, jitter=0, dropout=1e-12)
    # A mean field's std has a floor, which a zero weight does not absorb.
    assert_close(model(x), expected, rtol=0, atol=1e-6 if posterior == "mean_field" else 0)
    if posterior != "shared":
        assert libre.uncertainty(model).max() <= (1e-20 if posterior == "mean_field" else 0)


@for_each_model
def test_default_jitter_nearly_preserves_the_output(name, device):
    x = tiny.create_images(3).to(device)
    expected = tiny.build_model(name).to(device)(x)
    assert_close(create_model(name, "full", device, C=20)(x), expected, rtol=0, atol=2e-3)


@for_each_model
@for_each_posterior
def test_inference_equals_a_loop_over_the_candidates(name, posterior, device):
    model = create_model(name, posterior, device, jitter=0.3).double()
    assert_matches_reference(model, tiny.build_model(name), tiny.create_images(3).to(device))


@for_each_posterior
@given(
    groups=st.sampled_from([1, 2, 8]),
    width=st.integers(1, 3),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    bias=st.booleans(),
    mode=st.sampled_from(["zeros", "reflect", "circular"]),
    C=st.integers(2, 6),
    rank=st.integers(1, 12),
    batch=st.integers(1, 4),
)
def test_any_convolution(
    posterior, groups, width, kernel, stride, dilation, bias, mode, C, rank, batch
):
    torch.manual_seed(0)
    layer = nn.Conv2d(8, groups * width, kernel, stride, 1, dilation, groups, bias, mode)
    plain, x = tiny.Net(layer, groups * width).eval(), tiny.create_images(batch)
    options = {"rank": rank} if posterior == "shared" else tiny.POSTERIOR_OPTIONS[posterior]
    noiseless = libre.convert(copy.deepcopy(plain), "block", C, jitter=0, dropout=1e-12, **options)
    assert torch.equal(noiseless(x), plain(x))
    model = libre.convert(copy.deepcopy(plain), "block", C, jitter=0.3, **options).double()
    assert_matches_reference(model, plain, x)


@for_each_posterior
@given(inputs=st.integers(1, 9), hidden=st.integers(1, 9), rank=st.integers(1, 4))
def test_regressor_keeps_its_function(posterior, inputs, hidden, rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 1)).eval()
    x = torch.randn(4, inputs)
    expected = model(x)
    options = {"rank": rank} if posterior == "shared" else tiny.POSTERIOR_OPTIONS[posterior]
    libre.convert(model, nn.Linear, 3, jitter=0, dropout=1e-12, **options)
    assert torch.equal(model(x), expected)


@for_each_model
@for_each_posterior
def test_output_under_each_candidate(name, posterior, device):
    model, x = create_model(name, posterior, device, jitter=0.3), tiny.create_images(3).to(device)
    default, result = libre.predict(model, x), libre.predict(model, x, candidates=True)
    plain = tiny.build_model(name)
    expected = torch.stack([build_reference(model, plain, index)[0](x) for index in range(4)])
    assert_close(result.candidates, expected)
    assert_close(result.probabilities, expected.softmax(2).mean(0))
    assert_close((result.output, result.uncertainty), (default.output, default.uncertainty))


@for_each_model
@for_each_posterior
def test_inference_is_repeatable_and_independent_of_the_batch(name, posterior, device):
    model, x = create_model(name, posterior, device, jitter=0.3), tiny.create_images(4)
    first, second, single = (libre.predict(model, batch) for batch in (x, x, x[2:3]))
    assert torch.equal(first.uncertainty, second.uncertainty)
    assert_close(single.output[0], first.output[2])
    assert_close(single.uncertainty[0], first.uncertainty[2], rtol=1e-4, atol=0)


@for_each_model
@for_each_posterior
def test_training_step_updates_the_model_on_its_device(name, posterior, device):
    model = create_model(name, posterior, device).train()
    weights = dict(model.named_parameters())
    before = tiny.clone_state(model)
    loss = tiny.run_training_step(model, torch.optim.SGD(weights.values(), 0.01), batch_size=16)
    assert 0 < loss < torch.inf
    assert all(weight.grad.isfinite().all() for weight in weights.values())
    state = model.state_dict()
    assert all(tensor.device == device for tensor in state.values())
    changed = {key for key in state if not torch.equal(state[key], before[key])}
    assert any("libre_" not in key for key in changed & weights.keys())
    assert any("libre_" in key for key in changed) == (posterior != "dropout")


@for_each_model
@for_each_posterior
def test_life_cycle(name, posterior, device, tmp_path):
    model, x = create_calibrated_model(name, posterior, device), tiny.create_images(6, seed=2)
    assert libre.summary(model, example=x).refined
    expected = libre.predict(model, x)
    assert expected.score.device == expected.flagged.device == device
    libre.save(model, path := tmp_path / "detector.safetensors")
    model(x.to(device, copy=True).requires_grad_())  # Records a graph, which copies must drop.

    loaded = libre.load(tiny.build_model(name, seed=7).to(device), path)
    for clone in copy.deepcopy(model), tiny.copy_by_pickle(model), loaded:
        actual = libre.predict(clone, x)
        for field in "output", "uncertainty", "score", "p_value", "flagged":
            assert torch.equal(getattr(actual, field), getattr(expected, field))

    channels_last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    actual = libre.predict(channels_last, x.to(memory_format=torch.channels_last))
    assert_close(actual.uncertainty, expected.uncertainty, rtol=1e-3, atol=0)
    assert torch.equal(actual.flagged, expected.flagged)

    actual = libre.predict(copy.deepcopy(model).half(), x)
    assert actual.output.dtype == torch.float16
    assert_close(actual.uncertainty, expected.uncertainty, rtol=0.05, atol=0)
    assert_close(actual.p_value, expected.p_value, rtol=0, atol=0.15)

    assert libre.revert(model, keep=1) is model
    assert_is_plain(model, name)
    assert all(tensor.device == device for tensor in model.state_dict().values())


@pytest.mark.xfail(
    raises=libre.StateError, reason="float16 rounding is not negligible beside a std of 1%"
)
def test_half_keeps_the_calibration_of_a_narrow_mean_field_on_logits():
    model = tiny.create_calibrated_model("several", **tiny.POSTERIOR_OPTIONS["mean_field"])
    assert libre.predict(model.half(), tiny.create_images(2)).flagged.shape == (2,)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@for_each_model
@for_each_posterior
def test_cpu_and_cuda_give_the_same_scores(name, posterior, device):
    """A detector that is calibrated on `device` stays valid on the other one."""
    model, x = create_calibrated_model(name, posterior, device), tiny.create_images(6, seed=2)
    expected = libre.predict(model, x)
    actual = libre.predict(model.to("cuda" if device.type == "cpu" else "cpu"), x)
    assert actual.score.device != device
    compare = partial(assert_close, check_device=False)
    compare(actual.output, expected.output, rtol=1e-4, atol=1e-4)
    compare(actual.uncertainty, expected.uncertainty, rtol=1e-3, atol=0)
    compare(actual.score, expected.score, rtol=1e-3, atol=1e-2 if posterior == "shared" else 0)
    compare(actual.p_value, expected.p_value, rtol=0, atol=1.01 / 40)


@for_each_model
@for_each_posterior
def test_revert_is_exact_before_training(name, posterior, device):
    model = libre.revert(create_model(name, posterior, device))
    assert tiny.is_same_state(model.state_dict(), tiny.build_model(name).to(device).state_dict())
    assert_is_plain(model, name)


@for_each_model
def test_full_training_routes_each_image_through_one_candidate(name, device):
    model, x = create_model(name, "full", device, jitter=0.3), tiny.create_images(9).to(device)
    path = get_converted_model(model).config.blocks[0].name
    block, recorded = model.get_submodule(path), []
    block.register_forward_pre_hook(
        lambda _, *call: recorded.append(ForwardArguments(*call).map_tensors(torch.clone)),
        with_kwargs=True,
    )
    block.register_forward_hook(lambda _, __, output: recorded.append(output.clone()))
    model.train()(x)
    arguments, routed = recorded
    loop = build_reference(model, tiny.build_model(name))[1][0]
    features = loop.compute_features(*arguments.args, **arguments.kwargs)
    distances, indices = (features - routed).flatten(2).abs().amax(2).min(0)
    assert distances.max() < 1e-5
    assert len(indices.unique()) > 1
    gradients = (
        torch.autograd.grad(y.square().sum(), list(block.parameters()), materialize_grads=True)
        for y in (routed, features[indices, torch.arange(9)])
    )
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


@for_each_model
def test_identical_full_candidates_agree_in_training(name, device):
    """Batch statistics, dropout or stochastic depth would satisfy part of the margin."""
    model = create_model(name, "full", device, jitter=0, recipe=libre.Recipe("paper", gamma=0.5))
    model.train()(tiny.create_images(8).to(device))
    assert libre.penalty(model).item() == pytest.approx(0.5, abs=1e-7)


def test_trunk_gets_the_gradient_of_batch_statistics_through_a_frozen_block(device):
    """If the frozen statistics are the batch's, BatchNorm in train mode is the reference."""
    plain, x = tiny.build_model().to(device).train(), tiny.create_images(8).to(device)
    norm_inputs = {}
    handles = [
        norm.register_forward_pre_hook(lambda m, args: norm_inputs.update({m: args[0].detach()}))
        for norm in (plain.block.bn1, plain.block.bn2)
    ]
    expected = torch.autograd.grad(plain(x).square().sum(), plain.stem[0].weight)
    for handle, (norm, z) in zip(handles, norm_inputs.items(), strict=True):
        handle.remove()
        norm.running_var, norm.running_mean = torch.var_mean(z, (0, 2, 3), correction=0)
    model = libre.convert(plain, "block", 4, jitter=0)
    before = tiny.clone_state(model.block)
    actual = torch.autograd.grad(model(x).square().sum(), model.stem[0].weight)
    assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert tiny.is_same_state(model.block.state_dict(), before)
