import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.checkpoint import checkpoint
from torchvision.models import VisionTransformer

import libre_plug as libre
from libre_plug.conversion.state import get_converted_model

X, Y = tiny.create_images(6), torch.arange(6) % tiny.CLASSES


def build_convnet():
    return tiny.Net(
        nn.Sequential(tiny.build_conv(padding_mode="reflect"), nn.BatchNorm2d(8), nn.ReLU())
    )


def build_vit():
    model = VisionTransformer(tiny.SIDE, 8, 2, 2, 8, 16, num_classes=tiny.CLASSES)
    nn.init.normal_(model.heads.head.weight)
    return model


def convert_to_mean_field(model, selector="", C=4, **options):
    options = {"dataset_size": 50, "jitter": 0.2, "pixel_scale": libre.PixelScale()} | options
    return libre.convert(model, selector, C, posterior="mean_field", **options)


def get_distributions(model):
    """Return each parameter's distribution, as the checkpoint format defines it."""
    config = get_converted_model(model).config
    block = model.get_submodule(config.blocks[0].name)
    means = [block.get_parameter(name) for name in config.posterior.weights]
    spreads = block.libre_spread.split([mean.numel() for mean in means])
    return [
        Normal(mean, (start + spread.view(mean.shape)).exp())
        for mean, start, spread in zip(means, block.libre_start, spreads, strict=True)
    ]


@given(st.floats(-1, 1), st.floats(0.05, 3), st.booleans(), st.sampled_from(["", "block"]))
def test_the_kl_term_and_its_gradients_equal_torch_distributions(mean, std, by_size, selector):
    torch.manual_seed(0)
    prior = Normal(*torch.tensor([mean, std], dtype=torch.float64))
    scaling = {"dataset_size": 50} if by_size else {"dataset_size": None, "kl_weight": 0.1}
    model = convert_to_mean_field(
        build_convnet().double(), selector, prior=libre.Prior(mean, std), **scaling
    )
    nn.init.normal_(model.get_submodule(selector).libre_spread)
    model(X.double())
    terms = torch.cat([kl_divergence(q, prior).flatten() for q in get_distributions(model)])
    actual, expected = libre.penalty(model), terms.sum() / 50 if by_size else 0.1 * terms.mean()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    weights = list(model.get_submodule(selector).parameters())
    gradients = (torch.autograd.grad(3 * value, weights) for value in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("build", [build_convnet, build_vit])
@pytest.mark.parametrize("selector", ["", [nn.Conv2d, nn.BatchNorm2d, nn.Linear]])
def test_zero_std_gives_the_plain_outputs_and_statistics(build, selector):
    plain = build()
    entries = selector and [c for c in selector if any(isinstance(m, c) for m in plain.modules())]
    model = convert_to_mean_field(copy.deepcopy(plain), entries, jitter=0)
    for _ in range(2):
        torch.testing.assert_close(model(X), plain(X))
        assert libre.penalty(model).isfinite()
    torch.testing.assert_close(model.eval()(X), plain.eval()(X))
    assert libre.uncertainty(model).max() < 1e-20
    torch.testing.assert_close(libre.revert(model).state_dict(), plain.state_dict())
    assert vars(model).keys() == vars(plain).keys()


@pytest.mark.parametrize("build", [build_convnet, build_vit])
def test_task_loss_reaches_every_mean_and_std(build):
    model = convert_to_mean_field(build())
    nn.functional.cross_entropy(model(X), Y).backward()
    sizes = [q.loc.numel() for q in get_distributions(model)]
    assert sum(sizes) == sum(p.numel() for p in build().parameters())
    assert all(gradient.any() for gradient in model.libre_spread.grad.split(sizes))
    assert all(p.grad.any() for p in model.parameters())


def test_draws_are_independent_normals_with_the_reparameterised_gradient():
    model = convert_to_mean_field(
        nn.Sequential(nn.Linear(3, 4, bias=False)), C=3000, example=torch.eye(3)
    )
    nn.init.normal_(model.libre_spread, std=0.3)
    (q,) = get_distributions(model)
    drawn = libre.predict(model, torch.eye(3), candidates=True).candidates.mT
    z = ((drawn - q.loc) / q.scale).flatten(1).detach()
    assert z.mean(0).abs().max() < 0.08
    assert (z.T.cov() - torch.eye(12)).abs().max() < 0.1
    weight = model(torch.eye(3)).T
    weight.square().sum().backward()
    torch.testing.assert_close(model.libre_spread.grad, (2 * weight * (weight - q.loc)).flatten())
    torch.testing.assert_close(q.loc.grad, 2 * weight)


def test_predictions_average_fixed_draws_and_training_takes_new_ones():
    plain = build_convnet()
    model, clone, other = (
        convert_to_mean_field(copy.deepcopy(plain), seed=seed).eval() for seed in (0, 0, 1)
    )
    result = libre.predict(model, X, candidates=True)
    torch.testing.assert_close(result.output, result.candidates.mean(0))
    torch.testing.assert_close(result.uncertainty, result.candidates.var(0).mean(1))
    torch.testing.assert_close(model(X[:1]), result.output[:1])
    assert model(X).equal(clone(X))
    assert not model(X).allclose(other(X))
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: libre.predict(model, X).output.equal(clone(X)), range(16)))
    assert not model.train()(X).allclose(model(X))


@pytest.mark.parametrize(
    ("selector", "block_name", "stem_call_count"),
    [("block", "block", 1), (["block.0", "block.1"], "block", 1), (["block", "head"], "", 4)],
)
def test_only_the_smallest_enclosing_block_repeats(selector, block_name, stem_call_count):
    model, calls = convert_to_mean_field(build_convnet(), selector).eval(), []
    model.stem[0].register_forward_hook(lambda *_: calls.append(1))
    model(X)
    assert len(calls) == stem_call_count
    assert list(libre.uncertainty(model, per_tap=True)) == [block_name]
    assert not any(
        name.startswith("stem") for name in get_converted_model(model).config.posterior.weights
    )


def test_a_weight_that_its_parent_reads_directly_still_varies():
    model = convert_to_mean_field(
        build_vit(), "encoder.layers.encoder_layer_1.self_attention.out_proj"
    ).eval()
    assert libre.predict(model, X).uncertainty.min() > 0
    assert get_converted_model(model).config.blocks[0].name == "encoder.layers.encoder_layer_1"


def test_activation_checkpointing_inside_the_block_recomputes_the_same_draw():
    class CheckpointedNet(tiny.Net):
        def forward(self, x):
            return self.head(checkpoint(self.block, self.stem(x), use_reentrant=False))

    plain, recomputed = tiny.Net(tiny.build_conv()), CheckpointedNet(tiny.build_conv())
    recomputed.load_state_dict(plain.state_dict())
    for model in plain, recomputed:
        convert_to_mean_field(model)(X).square().sum().backward()
    torch.testing.assert_close(recomputed.libre_spread.grad, plain.libre_spread.grad)


@pytest.mark.parametrize("selector", ["", "block"])
def test_life_cycle(selector, tmp_path):
    plain = build_convnet()
    model = convert_to_mean_field(copy.deepcopy(plain), selector).eval()
    with pytest.raises(libre.StateError, match="not refined"):
        libre.calibrate(model, tiny.create_images(20))
    libre.refine(model, [(X, Y)], steps=3)
    libre.calibrate(model, tiny.create_images(20, 1))
    libre.save(model, tmp_path / "model.safetensors")
    expected = libre.predict(model, X)
    for restored in (
        copy.deepcopy(model).to(memory_format=torch.channels_last),
        tiny.copy_by_pickle(model),
        libre.load(build_convnet(), tmp_path / "model.safetensors"),
    ):
        actual = libre.predict(restored, X)
        torch.testing.assert_close(actual.output, expected.output)
        assert actual.flagged.equal(expected.flagged)
    half = libre.predict(copy.deepcopy(model).half(), X)
    torch.testing.assert_close(half.output.float(), expected.output, atol=1e-2, rtol=0)
    assert libre.summary(model).compute > 1.5
    model.load_state_dict(plain.state_dict())
    assert not libre.summary(model).refined
    assert model(X).equal(convert_to_mean_field(plain, selector).eval()(X))


def test_paper_regularizer_increases_the_std():
    plain, spreads = tiny.Net(tiny.build_conv()), []
    for recipe in "default", libre.Recipe("paper", alpha=50):
        model = convert_to_mean_field(
            copy.deepcopy(plain), "block", recipe=recipe, dataset_size=10**9
        )
        libre.refine(model, [(X, Y)], steps=20, lr=3e-2, optimizer="adam")
        spreads.append(model.block.libre_spread.mean())
    assert spreads[1] > spreads[0] + 0.05


def test_optimizer_built_before_conversion_raises():
    model = build_convnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    convert_to_mean_field(model)

    def run_training():
        for _ in range(8):
            (model(X).sum() + libre.penalty(model)).backward()
            optimizer.step()

    with pytest.raises(libre.StateError, match="Rebuild the optimizer"):
        run_training()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_size": None}, "needs one of dataset_size"),
        ({"kl_weight": 0.1}, "needs one of dataset_size"),
        ({"dataset_size": 0}, "needs one of dataset_size"),
        ({"rank": 4}, "rank=4 requires"),
        ({"selector": "block.2"}, "no weights"),
    ],
)
def test_invalid_options_leave_the_model_unchanged(options, message):
    model = build_convnet()
    keys = list(model.state_dict())
    with pytest.raises(libre.ConversionError, match=message):
        convert_to_mean_field(model, **options)
    assert list(model.state_dict()) == keys
    assert "forward" not in vars(model)


def test_mean_field_options_are_rejected_for_other_posteriors():
    with pytest.raises(libre.ConversionError, match='require posterior="mean_field"'):
        libre.convert(build_convnet(), "block", kl_weight=0.1)
