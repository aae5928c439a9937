"""Recipes, label and batch formats, default dtypes and random state in training."""

import numpy as np
import pytest
import tiny
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models.swin_transformer import SwinTransformerBlock, SwinTransformerBlockV2
from torchvision.ops import Permute

import libre_plug as libre
from libre_plug.adapters import iresnet
from libre_plug.conversion import host
from libre_plug.conversion.config import ConversionConfig
from libre_plug.conversion.state import get_converted_model
from libre_plug.utils.distributed import ProcessGroup

SCALE, IMAGES, LABELS = libre.PixelScale(), tiny.create_images(16), torch.arange(16) % 5


def get_recipe(model):
    return get_converted_model(model).config.recipe


@pytest.mark.parametrize("recipe", ["paper", libre.Recipe("paper")])
def test_paper_recipe_takes_the_values_of_the_host(recipe, monkeypatch):
    class FaceHost(libre.Host):
        def matches(self, model):
            return True

        def get_defaults(self, model):
            return host.HostDefaults(["block"], paper_recipe=iresnet.PAPER)

    generic = libre.Recipe("paper", 1, None, (8 / 255, 32 / 255), 0.03)
    assert get_recipe(tiny.create_converted_model(recipe=recipe)) == generic
    monkeypatch.setattr(host, "_HOSTS", [FaceHost()])
    expected = libre.Recipe("paper", 100, None, (16 / 255, 32 / 255), 0.03)
    assert get_recipe(libre.attach(tiny.build_model(), recipe=recipe)) == expected
    assert get_recipe(tiny.create_converted_model(recipe=recipe)) == expected
    config = get_converted_model(
        tiny.create_converted_model(recipe=libre.Recipe("paper", alpha=1, gamma=0.5))
    ).config
    stored = ConversionConfig.from_dict(config.to_dict()).recipe
    assert stored == libre.Recipe("paper", 1, 0.5, expected.noise, 0.03)


@pytest.mark.parametrize("gain", [0.01, 10])
@pytest.mark.parametrize("gamma", [None, 0.5])
def test_default_margin_follows_the_mean_square_of_the_feature(gain, gamma):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False)), IMAGES[:1].repeat(4, 1, 1, 1)
    model[0].weight.data *= gain
    expected = gamma or 0.1 * model(x).square().mean().item()
    recipe = libre.Recipe("paper", gamma=gamma)
    libre.convert(model, "0", 2, recipe=recipe, jitter=0, pixel_scale=SCALE, example=x)(x)
    assert libre.penalty(model).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "batch",
    [
        (IMAGES, LABELS.to(torch.uint8)),
        (IMAGES, LABELS.int().numpy()),
        {"img": IMAGES, "label": LABELS.int(), "mask": IMAGES[:, :1]},
        {"photo": IMAGES, "target": LABELS.tolist()},
    ],
)
def test_batch_formats_and_numpy_options_train_alike(batch):
    def train(batch, integer, real):
        adversary = libre.Adversary(real(0.03), integer(2), share=real(0.5), pixel_scale=SCALE)
        model = tiny.create_converted_model(recipe="paper")
        options = {"steps": integer(2), "seed": integer(3), "lr": real(0.01)}
        return libre.refine(model, [batch], adversary=adversary, **options).state_dict()

    assert tiny.is_same_state(
        train(batch, np.int32, np.float32), train((IMAGES, LABELS), int, float)
    )


@pytest.mark.parametrize(
    "batch", [{"a": IMAGES, "b": IMAGES}, {"image": IMAGES, "label": LABELS, "y": LABELS}, {}]
)
def test_ambiguous_dict_batch_is_rejected(batch):
    with pytest.raises(libre.InputError, match="must have one tensor of images"):
        libre.refine(tiny.create_converted_model(), [batch], steps=1)


def test_attach_with_dropout_equals_convert():
    options = {"posterior": "dropout", "C": 4, "pixel_scale": SCALE}
    attached = libre.attach(tiny.build_model(), layers="block", **options)
    expected = libre.predict(tiny.create_converted_model(**options), IMAGES).score
    assert_close(libre.predict(attached, IMAGES).score, expected)


def test_out_of_memory_error_propagates_from_refine():
    model, calls = tiny.create_converted_model(rank=4), []

    def fail_once(module, args):
        calls.append(module)
        if len(calls) == 1:
            raise torch.OutOfMemoryError

    model.block.register_forward_pre_hook(fail_once)
    with pytest.raises(torch.OutOfMemoryError):
        libre.refine(model, IMAGES)


@pytest.mark.parametrize(
    ("create_block", "axis"),
    [
        (lambda: SwinTransformerBlock(12, 2, [4, 4], [2, 2]), -1),
        (lambda: SwinTransformerBlockV2(12, 2, [4, 4], [2, 2]), -1),
        (nn.ReLU, -1),
        (lambda: nn.Sequential(nn.Linear(12, 12), Permute([0, 3, 1, 2])), 1),
        (lambda: nn.Sequential(Permute([0, 3, 1, 2]), tiny.CNBlock(12, 1e-6, 0)), 1),
        (lambda: nn.Sequential(Permute([0, 3, 1, 2]), tiny.BasicBlock(12, 12)), 1),
    ],
)
def test_channel_axis_when_all_sizes_tie(create_block, axis):
    model = nn.Sequential(nn.Conv2d(3, 12, 1), Permute([0, 2, 3, 1]), create_block())
    weights = {name: x.clone() for name, x in model.state_dict().items()}
    libre.convert(model, "2", rank=4, example=tiny.create_images(1, side=12))
    assert get_converted_model(model).config.blocks[0].axis == axis
    assert tiny.is_same_state(libre.revert(model).state_dict(), weights)


@pytest.mark.parametrize("posterior", tiny.POSTERIOR_OPTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_results_do_not_depend_on_the_default_dtype(posterior, dtype):
    x, others = IMAGES.to(dtype), tiny.create_images(23, seed=1).to(dtype)
    results = []
    for default_dtype in torch.float32, dtype:
        model = tiny.build_model().to(dtype)
        torch.set_default_dtype(default_dtype)
        try:
            libre.convert(
                model, "block", 3, pixel_scale=SCALE, example=x, **tiny.POSTERIOR_OPTIONS[posterior]
            )
            loss = nn.functional.cross_entropy(model.train()(x[:4]), LABELS[:4])
            if posterior == "shared":  # A fit takes long, so `penalty` runs without one.
                penalty = libre.penalty(model)
            else:
                (loss + (penalty := libre.penalty(model))).backward()
            if posterior != "dropout":
                libre.refine(model, [(x, LABELS)], steps=2, lr=0.1)
            threshold = libre.calibrate(model.eval(), others[:19], allow_outliers=True).threshold
            threats = [
                libre.Threat(name, 0.05, steps=1, eot=1) for name in ("pgd-l2", "eot-pgd", "tim")
            ]
            report = libre.evaluate(
                model, others[19:], attacks=threats, baselines=[], harmless=1, cache=False
            )
            results.append(
                [penalty.item(), threshold, *(s for row in report.attacks for s in row.scores)]
            )
        finally:
            torch.set_default_dtype(torch.float32)
    assert np.isfinite(results).all()
    assert results[1] == pytest.approx(results[0], rel=1e-4)


def test_refine_seeds_each_rank_differently_and_no_other_device(monkeypatch):
    def draw_from_global_generator(rank):
        model, draws = nn.Sequential(nn.Flatten(), nn.Linear(3 * tiny.SIDE**2, 5)), []
        model.register_forward_pre_hook(lambda *_: draws.append(torch.rand(()).item()))
        monkeypatch.setattr(ProcessGroup, "from_model", lambda _: ProcessGroup(rank=rank))
        state = torch.get_rng_state()
        libre.refine(model, [(IMAGES, LABELS)], steps=2, optimizer="sgd")
        assert torch.get_rng_state().equal(state)
        return draws

    cuda_calls = []
    for name in "manual_seed_all", "get_rng_state", "set_rng_state":
        monkeypatch.setattr(torch.cuda, name, lambda *args: cuda_calls.append(args))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    draws = [draw_from_global_generator(rank) for rank in (0, 1, 0)]
    assert draws[0] == draws[2]
    assert len({*draws[0], *draws[1]}) == 4
    assert not cuda_calls
