"""`attach` on the real torchvision and timm classes."""

import copy
from unittest.mock import Mock

import pytest
import timm
import tiny
import torch
import torchvision

import libre_plug as libre
from libre_plug.adapters import classifier
from libre_plug.conversion.state import get_converted_model

# Model: the last block, and the channels of the three converted blocks.
TORCHVISION = {
    "resnet18": ("layer4.1", [64, 128, 512]),
    "resnext50_32x4d": ("layer4.2", [256, 512, 2048]),
    "regnet_y_400mf": ("trunk_output.block4.block4-5", [48, 104, 440]),
    "densenet121": ("features.denseblock4", [256, 512, 1024]),
    "mobilenet_v2": ("features.18", [24, 32, 1280]),
    "mobilenet_v3_large": ("features.16", [24, 40, 960]),
    "efficientnet_b0": ("features.8", [24, 40, 1280]),
    "mnasnet0_5": ("layers.14", [16, 24, 1280]),
    "shufflenet_v2_x0_5": ("conv5", [48, 96, 1024]),
    "convnext_tiny": ("features.7.2", [96, 192, 768]),
    "vgg11": ("features.18", [256, 512, 512]),
    "vit_b_32": ("encoder.layers.encoder_layer_11", [768] * 3),
    "swin_t": ("features.7.1", [96, 192, 768]),
}
TIMM = {
    "resnet18": ("layer4.1", [64, 128, 512]),
    "resnetv2_18": ("stages.3.blocks.1", [64, 128, 512]),
    "regnety_002": ("s4.b7", [24, 56, 368]),
    "densenet121": ("features.denseblock4", [256, 512, 1024]),
    "mobilenetv2_050": ("blocks.6", [16, 16, 160]),
    "mobilenetv3_small_100": ("blocks.5", [16, 24, 576]),
    "efficientnet_b0": ("blocks.6", [24, 40, 320]),
    "convnext_atto": ("stages.3.blocks.1", [40, 80, 320]),
    "vgg11": ("features.18", [256, 512, 512]),
    "vit_tiny_patch16_224": ("blocks.11", [192] * 3),
    "deit_tiny_distilled_patch16_224": ("blocks.11", [192] * 3),
    "eva02_tiny_patch14_224": ("blocks.11", [192] * 3),
    "beit_base_patch16_224": ("blocks.11", [768] * 3),
    "swin_tiny_patch4_window7_224": ("layers.3.blocks.1", [96, 192, 768]),
    "swinv2_tiny_window8_256": ("layers.3.blocks.1", [96, 192, 768]),
}
SLOW_PREFIXES = ("vgg", "vit_b", "beit", "swin_t", "convnext_tiny", "resnext")


def create_cases(build, models, prefix=""):
    for name, expected in models.items():
        marks = pytest.mark.slow if name.startswith(SLOW_PREFIXES) else ()
        yield pytest.param(build, name, *expected, id=prefix + name, marks=marks)


@pytest.mark.parametrize(
    ("build", "name", "last", "channels"),
    [
        *create_cases(torchvision.models.get_model, TORCHVISION),
        *create_cases(timm.create_model, TIMM, "timm-"),
    ],
)
def test_attach_selects_blocks_of_each_family(build, name, last, channels):
    model = build(name).eval()
    config = getattr(model, "pretrained_cfg", {})
    scale = libre.PixelScale(config["mean"], config["std"]) if config else classifier.IMAGENET
    x = scale.to_input(tiny.create_images(2, side=config.get("input_size", [224])[-1]))
    with torch.no_grad():
        expected = model(x)

    conversion = get_converted_model(libre.attach(model)).config
    assert conversion.pixel_scale == scale
    assert conversion.blocks[-1].name == last
    assert [block.channels for block in conversion.blocks] == channels
    result = libre.predict(model, x)
    assert torch.equal(result.output, expected)
    assert result.score.isfinite().all()

    classifier.attach(libre.revert(model), recipe=libre.Recipe("paper", gamma=0.5), C=2, jitter=0)
    assert list(get_converted_model(model).state.posteriors) == [last]
    torch.testing.assert_close(libre.predict(model, x).output, expected)
    model.train()(x)
    assert libre.penalty(model).item() == pytest.approx(0.5, abs=1e-6)


@pytest.mark.parametrize("name", ["efficientnet_v2_l", "efficientnet_v2_m", "efficientnet_b7"])
def test_pixel_scale_matches_published_weights(name):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    published = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    actual = get_converted_model(classifier.attach(model)).config.pixel_scale
    x = tiny.create_images(1)
    assert torch.equal(
        actual.to_input(x), libre.PixelScale(published.mean, published.std).to_input(x)
    )


def test_attach_requires_layers_for_unknown_model():
    with pytest.raises(libre.ConversionError, match=r"layers=\[early.*'stem', 'before', 'block'"):
        classifier.attach(tiny.build_model())
    model = classifier.attach(tiny.build_model(), layers=["stem", "block"])
    assert len(libre.summary(model).blocks) == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["layer1.1", "layer2.1", "layer4.1"]),
        ({"rank": None}, ["layer1.1", "layer2.1", "layer4.1"]),
        ({"rank": None, "posterior": "dropout"}, ["layer1.1", "layer2.1", "layer4.1"]),
        ({"rank": None, "recipe": "paper"}, ["layer4.1"]),
    ],
)
def test_attach_selects_blocks_for_each_posterior(options, expected):
    model = classifier.attach(torchvision.models.resnet18(), C=2, **options)
    assert list(get_converted_model(model).state.posteriors) == expected


def test_pretrained_cfg_of_any_class_gives_scale_and_input_shape():
    model = tiny.build_model()
    model.pretrained_cfg = {"mean": (0.4,), "std": (0.2,), "input_size": (3, 20, 20)}
    shapes = []
    model.stem.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[1:]))
    config = get_converted_model(libre.convert(model, "block", rank=4)).config
    assert config.pixel_scale == libre.PixelScale((0.4,), (0.2,))
    assert shapes == [(3, 20, 20)]


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_100"])
def test_timm_gradient_checkpointing_keeps_gradients_and_scores(name, recipe):
    plain, x = timm.create_model(name, num_classes=5), tiny.create_images(4, side=64)
    torch.optim.swa_utils.update_bn([x], plain)
    models = [libre.attach(copy.deepcopy(plain), recipe=recipe, C=3) for _ in range(2)]
    models[1].set_grad_checkpointing()
    models[1] = tiny.copy_by_pickle(models[1])
    gradients, scores, call_counts = [], [], []
    for model in models:
        # Before training, in which recomputation updates the running statistics a second time.
        scores.append(libre.predict(model, x).score)
        loss = model.train()(x).square().mean() + libre.penalty(model)
        model.blocks[1][0].register_forward_pre_hook(hook := Mock(return_value=None))
        loss.backward()
        call_counts.append(hook.call_count)
        gradients.append({key: weight.grad for key, weight in model.named_parameters()})
    assert call_counts == [0, 1]  # Only checkpointing recomputes a block in the backward pass.
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert len(models[1].blocks[-1]) == len(plain.blocks[-1])
