"""A conversion leaves the keys, modules, containers and hooks that other code relies on."""

import copy
import io

import pytest
import tiny
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.testing import assert_close

import libre_plug as libre

for_each_model = pytest.mark.parametrize("name", tiny.MODEL_FACTORIES)
pytestmark = pytest.mark.parametrize("posterior", tiny.POSTERIOR_OPTIONS)


def convert_model(model, selector, posterior, **options):
    options |= tiny.POSTERIOR_OPTIONS[posterior] | {"example": tiny.create_images(1)}
    return libre.convert(model, selector, 4, pixel_scale=libre.PixelScale(), **options)


def convert_without_noise(model, selector, posterior):
    return convert_model(model, selector, posterior, jitter=0, dropout=1e-12)


def create_refined_model(name, posterior):
    return tiny.create_refined_model(name, **tiny.POSTERIOR_OPTIONS[posterior])


@for_each_model
def test_plain_keys_modules_and_tensors_are_the_same_objects(name, posterior):
    model = tiny.build_model(name)
    modules = {path: (module, type(module)) for path, module in model.named_modules()}
    tensors, values = model.state_dict(keep_vars=True), tiny.clone_state(model)
    convert_model(model, tiny.MODEL_FACTORIES[name][1], posterior)
    for path, (module, module_type) in modules.items():
        assert model.get_submodule(path) is module
        assert type(module) is module_type
    state = model.state_dict(keep_vars=True)
    assert [key for key in state if "libre_" not in key] == list(tensors)
    assert all(state[key] is tensor for key, tensor in tensors.items())
    assert all(torch.equal(state[key], value) for key, value in values.items())


@for_each_model
def test_plain_model_loads_a_converted_state_dict(name, posterior):
    source, target = create_refined_model(name, posterior), tiny.build_model(name, seed=7)
    result, x = target.load_state_dict(source.state_dict(), strict=False), tiny.create_images(3)
    assert result.missing_keys == []
    assert all("libre_" in key for key in result.unexpected_keys)
    assert torch.equal(target(x), libre.revert(source, keep=0)(x))


@for_each_model
@pytest.mark.parametrize("strict", [True, False])
def test_plain_keys_alone_reset_the_candidates(name, posterior, strict):
    model, plain = create_refined_model(name, posterior), tiny.build_model(name, seed=7)
    assert tuple(model.load_state_dict(plain.state_dict(), strict=strict)) == ([], [])
    expected, x = (
        convert_model(plain, tiny.MODEL_FACTORIES[name][1], posterior),
        tiny.create_images(3),
    )
    assert tiny.is_same_state(model.state_dict(), expected.state_dict())
    assert torch.equal(libre.predict(model, x).score, libre.predict(expected, x).score)
    assert libre.summary(model, example=x).refined == (posterior == "dropout")


class DictBlock(nn.ModuleDict):
    def forward(self, x):
        for layer in self.values():
            x = layer(x)
        return x


def build_layers():
    return [tiny.build_conv(), nn.ReLU(), tiny.build_conv()]


def build_sequential_root():
    stem, pooling = nn.Conv2d(3, 8, 3), (nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(stem, nn.Sequential(*build_layers()), *pooling, nn.Linear(8, 5))


@pytest.mark.parametrize(
    ("build", "selector"),
    [
        (lambda: tiny.Net(nn.Sequential(*build_layers())), "block"),
        (lambda: tiny.Net(nn.Sequential(*(nn.Sequential(x) for x in build_layers()))), "block"),
        (lambda: tiny.Net(DictBlock(dict(zip("abc", build_layers(), strict=True)))), "block"),
        (build_sequential_root, "1"),
        (build_sequential_root, ["0", "1", "4"]),
    ],
    ids=["sequential", "nested sequential", "module dict", "root", "root with several blocks"],
)
def test_containers_keep_length_indexing_and_iteration(posterior, build, selector):
    model, x = build().eval(), tiny.create_images(3)
    containers = [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleDict)]

    def describe_containers():
        for container in containers:
            keys = container if isinstance(container, nn.ModuleDict) else range(-1, len(container))
            members = [container[key] for key in keys]
            yield len(container), list(container), members, list(container.children())

    expected, expected_output = list(describe_containers()), model(x)
    convert_without_noise(model, selector, posterior)
    assert list(describe_containers()) == expected
    assert_close(model(x), expected_output)
    assert libre.uncertainty(model).shape == (3,)
    if isinstance(model, nn.Sequential):
        assert_close(model[2:](model[:2](x)), expected_output)


@pytest.mark.parametrize("name", ["residual", "several"])
def test_update_bn_gives_the_plain_models_statistics(name, posterior):
    plain, x = tiny.build_model(name), tiny.create_images(64, seed=3) * 0.5
    model = convert_without_noise(copy.deepcopy(plain), tiny.MODEL_FACTORIES[name][1], posterior)
    stale_output, averages = plain(x), [AveragedModel(network) for network in (plain, model)]
    for average, network in zip(averages, (plain, model), strict=True):
        average.update_parameters(network)
        update_bn(x.split(16), average)
    expected, actual = (average.eval() for average in averages)
    assert not torch.allclose(expected(x), stale_output, atol=1e-2)
    assert_close(actual(x), expected(x))
    state = actual.state_dict()
    assert_close({key: state[key] for key in expected.state_dict()}, dict(expected.state_dict()))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("is_registered_first", [False, True])
def test_hooks_on_the_block_fire_once_per_forward(posterior, is_registered_first, is_training):
    model, calls = tiny.build_model(), []
    if not is_registered_first:
        convert_model(model, "block", posterior)
    model.block.register_forward_pre_hook(lambda module, args: calls.append((module, args[0])))
    model.block.register_forward_hook(lambda module, _, output: calls.append((module, output)))
    if is_registered_first:
        convert_model(model, "block", posterior)
    calls.clear()
    logits = model.train(is_training)(tiny.create_images(3))
    assert [(module, len(tensor)) for module, tensor in calls] == [(model.block, 3)] * 2
    assert torch.equal(model.head(calls[1][1]), logits)


def list_pickled_devices(model):
    """Return the device of every storage in a pickle of `model`."""
    devices = []
    torch.save(model, buffer := io.BytesIO())
    buffer.seek(0)
    torch.load(buffer, lambda storage, name: devices.append(name) or storage, weights_only=False)
    return devices


def test_all_state_follows_to(posterior, device):
    model = convert_model(tiny.build_model("several").to(device), ["stem", "block"], posterior)
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.01)
    for seed in 10, 11:
        tiny.run_training_step(model.train(), optimizer, seed)
    average.load_state_dict(model.state_dict())
    libre.calibrate(model.eval(), tiny.create_images(19, seed=1))
    x = tiny.create_images(3, seed=2)
    expected = libre.predict(model, x)
    for network in model, average:
        assert set(list_pickled_devices(network.cpu())) == {"cpu"}
    for dtype in torch.float32, torch.float64:
        actual = libre.predict(model.to(device, dtype), x)
        assert_close(actual.score, expected.score, rtol=1e-3, atol=1e-3, check_dtype=False)
        assert torch.equal(actual.flagged, expected.flagged)
        assert {tensor.device for tensor in model.state_dict().values()} == {device}
    assert all(tensor.is_meta for tensor in model.to("meta").state_dict().values())
