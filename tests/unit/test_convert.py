import copy

import pytest
import tiny
import torch
from torch import nn

import libre_plug as libre


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (lambda m: "block.conv1", ["block.conv1"]),
        (lambda m: "block.conv*", ["block.conv1", "block.conv2"]),
        (lambda m: "bl*", ["block"]),
        (lambda m: m.block, ["block"]),
        (lambda m: nn.Conv2d, ["stem.0", "block.conv1", "block.conv2"]),
        (
            lambda m: lambda name, module: name.endswith("2"),
            ["stem.2", "block.conv2", "block.bn2", "head.2"],
        ),
        (lambda m: [nn.Linear, "stem", m.stem], ["stem", "head.2"]),
    ],
)
def test_selectors(selector, expected):
    model = tiny.build_model()
    assert libre.convert(model, selector(model), 3, rank=2) is model
    model(tiny.create_images(2))
    per_tap = libre.uncertainty(model, per_tap=True)
    assert list(per_tap) == expected
    torch.testing.assert_close(libre.uncertainty(model), sum(per_tap.values()) / len(expected))


class InvalidBlocksNet(tiny.Net):
    """Has one block for each reason to reject a selection."""

    def __init__(self):
        super().__init__(tiny.build_conv())
        self.twice, self.unused, self.tied = tiny.build_conv(), tiny.build_conv(), tiny.build_conv()
        self.tied.weight = self.block.weight
        self.alias = self.stem
        self.lstm = nn.LSTM(8, 8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.pair = nn.AdaptiveMaxPool2d(8, return_indices=True)
        self.by_time = nn.Linear(8, 8)

    def forward(self, x):
        x = self.pair(self.tied(self.block(self.twice(self.twice(self.stem(x))))))[0]
        tokens = self.by_time(self.lstm(x.flatten(2).permute(2, 0, 1))[0])
        return self.attention(tokens, tokens, tokens)[0].mean(0)


@pytest.mark.parametrize(
    ("selector", "options", "message"),
    [
        (["twice", "blok"], {}, "'blok' matches no module. Did you mean 'block'"),
        (nn.GRU, {}, "matches no module"),
        (nn.ReLU(), {}, "The given ReLU matches no module"),
        ([], {}, "empty"),
        ("", {}, "model itself"),
        (3, {}, "not a selector"),
        (["head", "head.2"], {}, "'head.2' lies inside 'head'"),
        ("lstm", {}, "'lstm' returns a tuple"),
        ("pair", {"rank": 2}, "'pair' returns a tuple"),
        ("pair", {}, "'pair' has no weights"),
        ("twice", {}, "'twice' is called 2 times"),
        ("unused", {}, "'unused' is never called"),
        ("attention.out_proj", {}, "'attention.out_proj' is never called"),
        ("tied", {}, "'tied' has weights tied"),
        ("stem", {}, "'stem' is one module under the names"),
        ("by_time", {}, "'by_time' gives shape"),
        (["twice", "unused"], {}, "(?s)'twice'.*'unused'"),
        ("tied", {"C": 1}, "at least 2 candidates"),
        ("tied", {"rank": 0}, "rank must be an integer >= 1.*got 0"),
        ("tied", {"posterior": "fading"}, "posterior must be.*got 'fading'"),
        ("tied", {"recipe": "papers"}, 'name must be "default" or "paper"'),
        ("tied", {"recipe": "paper", "rank": 2}, "Omit rank"),
    ],
)
def test_invalid_conversion_names_the_cause_and_changes_nothing(selector, options, message):
    model = InvalidBlocksNet()
    state, layout = tiny.clone_state(model), repr(model)
    with pytest.raises(libre.ConversionError, match=message):
        libre.convert(model, selector, **options)
    assert repr(model) == layout
    assert tiny.is_same_state(model.state_dict(), state)
    assert all(m.training and not m._forward_hooks for m in model.modules())
    assert not model._forward_pre_hooks


def test_second_conversion_is_rejected(rank):
    model = tiny.create_converted_model(rank=rank)
    layout = repr(model)
    for target, selector in (model, "stem"), (nn.Sequential(model), "0.stem"):
        with pytest.raises(libre.ConversionError, match=r"already converted.*revert"):
            libre.convert(target, selector)
    assert repr(model) == layout


def test_unusual_input_size_requires_an_example():
    model = nn.Sequential(nn.Flatten(), nn.Unflatten(1, (1, 5, 7)), nn.Conv2d(1, 4, 3)).eval()
    with pytest.raises(libre.ConversionError, match="example="):
        libre.convert(model, "2", rank=2)
    libre.convert(model, "2", rank=2, example=torch.rand(1, 35))
    assert libre.predict(model, torch.rand(2, 35)).uncertainty.shape == (2,)


def test_keys_modes_flags_and_attributes_are_preserved(rank):
    model = tiny.build_model().double().train()
    model.stem.eval()
    model.block.bn1.eval()
    model.block.conv1.requires_grad_(False)
    model.block.f = -1
    modes = [m.training for m in model.modules()]
    plain_keys = set(model.state_dict())
    libre.convert(model, "block", 3, rank=rank)
    assert plain_keys <= model.state_dict().keys()
    assert (model.training, model.block.training, model.stem.training) == (True, True, False)
    assert model.block.f == -1
    for name, weight in model.named_parameters():
        assert weight.dtype == torch.float64
        assert weight.requires_grad == ("conv1" not in name)
    assert [m.training for m in libre.revert(model).modules()] == modes


def test_no_global_random_stream_is_used(rank):
    model = tiny.build_model().train()
    state = torch.get_rng_state()
    libre.convert(model, "block", 3, rank=rank)
    tiny.run_training_step(model, torch.optim.SGD(model.parameters(), 1e-3))
    libre.refine(model, tiny.create_images(16), epochs=1)
    libre.calibrate(model, tiny.create_images(19, seed=1))
    libre.predict(model, tiny.create_images(2), candidates=True)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("candidates", [False, True])
def test_the_trunk_runs_once(rank, candidates):
    model, row_counts = tiny.create_calibrated_model(rank=rank), []
    model.stem.register_forward_hook(lambda _, __, output: row_counts.append(len(output)))
    assert libre.predict(model, tiny.create_images(3), candidates=candidates).flagged.shape == (3,)
    assert row_counts == [3]


def test_plain_state_dict_loads_into_every_candidate(rank):
    model, other, x = (
        tiny.create_refined_model(rank=rank),
        tiny.build_model(seed=5),
        tiny.create_images(3),
    )
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(x), other(x), rtol=0, atol=5e-3)
    assert not libre.summary(model).refined


def test_reverting_trained_candidates_requires_keep():
    model = tiny.create_refined_model()
    for keep, message in (None, "keep="), (4, "0 to 3"):
        with pytest.raises(libre.ConversionError, match=message):
            libre.revert(model, keep=keep)
    weights = torch.stack([x.conv1.weight for x in tiny.get_posterior(model).candidates])
    assert torch.equal(libre.revert(copy.deepcopy(model), keep=2).block.conv1.weight, weights[2])
    assert torch.equal(libre.revert(model, keep="mean").block.conv1.weight, weights.mean(0))


def test_untrained_batch_norm_warns():
    with pytest.warns(UserWarning, match="never trained"):
        libre.convert(tiny.MODEL_FACTORIES["residual"][0](), "block")


def test_summary_counts_parameters_and_compute():
    stem, block, head = 8 * 27 * 64, 2 * 8 * 72 * 64, 8 * 5  # Multiplications per image.
    plain = stem + block + head
    full = libre.summary(tiny.create_converted_model(C=4), example=tiny.create_images(1))
    assert full.added_parameters == 3 * sum(
        p.numel() for p in tiny.build_model().block.parameters()
    )
    assert full.compute == pytest.approx(1 + 3 * block / plain)
    assert "Refined: no. Calibrated: no." in str(full)
    shared = libre.summary(
        shared_model := tiny.create_calibrated_model(rank=4), example=tiny.create_images(1)
    )
    state = shared_model.state_dict()
    metadata_keys = {f"block.libre_{x}" for x in ("sample_count", "fit_signs", "image_hashes")}
    added_keys = state.keys() - tiny.build_model().state_dict().keys() - metadata_keys
    assert shared.added_parameters == sum(state[key].numel() for key in added_keys)
    assert shared.compute == pytest.approx(1 + (4 * 8 * 64 + 32 * 75 * 12**2) / plain)
    assert "Refined: yes, on 16 images. Calibrated: yes." in str(shared)


def test_uncertainty_errors_name_the_missing_step(rank):
    with pytest.raises(libre.StateError, match="not converted"):
        libre.uncertainty(tiny.build_model())
    model = tiny.create_converted_model(rank=rank)
    with pytest.raises(libre.StateError, match="no forward"):
        libre.uncertainty(model)
    model(tiny.create_images(2))
    assert libre.uncertainty(nn.Sequential(model)).dtype == torch.float32
    with pytest.raises(libre.StateError, match="2 converted models"):
        libre.uncertainty(nn.Sequential(model, copy.deepcopy(model)))
    model.train()(tiny.create_images(2))
    with pytest.raises(libre.StateError, match=r"model\.eval"):
        libre.uncertainty(model)
