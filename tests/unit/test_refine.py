import pytest
import tiny
import torch
from torch.utils.data import DataLoader, TensorDataset

import libre_plug as libre
from libre_plug.training.shared import strategy

for_each_variant = pytest.mark.parametrize(
    "variant", [{"rank": 4}, {}, {"recipe": "paper"}], ids=str
)


def create_loader(count=32):
    return DataLoader(
        TensorDataset(tiny.create_images(count), torch.arange(count) % 5), 8, shuffle=True
    )


def test_shared_refinement_detects_and_keeps_the_logits():
    model = libre.refine(tiny.create_converted_model("several", rank=8), tiny.create_images(256))
    x = tiny.create_images(64, seed=9)
    clean = libre.predict(model, x)
    assert torch.equal(clean.output, tiny.build_model("several")(x))
    loss = libre.attacks.classifier_loss(model, clean.output.argmax(1))
    attacked = libre.predict(model, libre.attacks.attack("pgd", loss, x, eps=16 / 255))
    assert libre.metrics.auroc(clean.score, attacked.score) > 0.9
    model(x)
    medians = [u.median() for u in libre.uncertainty(model, per_tap=True).values()]
    assert max(medians) < 2 * min(medians)


class ViewNet(tiny.Net):
    def forward(self, x):
        z = self.block(self.stem(x))
        return self.head(z.view(len(z), -1).view_as(z))


@pytest.mark.parametrize(("model_type", "is_channels_last"), [(tiny.Net, True), (ViewNet, False)])
def test_refinement_uses_channels_last_if_possible_and_keeps_weight_storage(
    model_type, is_channels_last
):
    model, recorded = libre.convert(model_type(tiny.build_conv()).eval(), "block", rank=4), []
    model.stem.register_forward_hook(lambda _, args, z: recorded.append(not z.is_contiguous()))
    before = [(p.data_ptr(), p.stride()) for p in model.stem.parameters()]
    libre.refine(model, tiny.create_images(16))
    assert recorded[-1] is is_channels_last
    assert libre.summary(model).refined
    assert [(p.data_ptr(), p.stride()) for p in model.stem.parameters()] == before


def test_full_refinement_without_labels_keeps_the_trunk_and_the_outputs():
    model, plain, x = (
        tiny.create_converted_model(),
        tiny.build_model(),
        tiny.create_images(32, seed=9),
    )
    libre.refine(model, tiny.create_images(128), steps=100)
    assert tiny.is_same_state(model.stem.state_dict(), plain.stem.state_dict())
    assert (model(x) - plain(x)).norm() < 0.05 * plain(x).norm()
    assert libre.summary(model).refined


def test_the_papers_recipe_learns_from_labels():
    model, data = (
        tiny.create_converted_model(recipe="paper"),
        [(tiny.create_images(16), torch.full((16,), 3))],
    )
    libre.refine(model, data, steps=30, trunk_lr=0.1)
    assert model(tiny.create_images(8, seed=9)).argmax(1).tolist() == [3] * 8


@for_each_variant
@pytest.mark.parametrize("training", [False, True])
def test_modes_and_flags_are_restored(variant, training):
    model = tiny.create_converted_model(**variant).train(training)
    model.stem.eval().requires_grad_(False)

    def get_flags():
        return [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]

    before = get_flags()
    with torch.no_grad():
        assert libre.refine(model, create_loader(), epochs=1) is model
    assert get_flags() == before
    assert all(p.grad is None for p in model.parameters())


@for_each_variant
def test_result_depends_only_on_the_seed(variant):
    def run_refine(seed, global_seed):
        model = tiny.create_converted_model(**variant)
        torch.manual_seed(global_seed)
        return libre.refine(model, create_loader(), epochs=1, seed=seed).state_dict()

    assert tiny.is_same_state(run_refine(1, 1), run_refine(1, 2))
    assert not tiny.is_same_state(run_refine(1, 1), run_refine(2, 1))


class InterruptedLoader:
    def __init__(self, batch_count):
        self.data, self.remaining_count = create_loader(), batch_count

    def __len__(self):
        return len(self.data)

    def __iter__(self):
        for batch in self.data:
            if not self.remaining_count:
                raise KeyboardInterrupt
            self.remaining_count -= 1
            yield batch


@for_each_variant
def test_a_resumed_run_equals_an_uninterrupted_one(variant, tmp_path):
    options = {"epochs": 2, "resume": tmp_path / "progress", "save_every": 0}
    uninterrupted = libre.refine(tiny.create_converted_model(**variant), create_loader(), epochs=2)
    model = tiny.create_converted_model(**variant)
    with pytest.raises(KeyboardInterrupt):
        libre.refine(model, InterruptedLoader(batch_count=5), **options)
    assert torch.load(options["resume"])["step_count"] == 5
    with pytest.raises(libre.CheckpointError, match="not the progress of this model"):
        libre.refine(model, create_loader(), seed=1, **options)
    assert tiny.is_same_state(
        libre.refine(model, create_loader(), **options).state_dict(), uninterrupted.state_dict()
    )
    assert list(tmp_path.iterdir()) == []


def test_resume_never_overwrites_another_file(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(libre.CheckpointError, match="another file"):
        libre.refine(tiny.create_converted_model(rank=4), create_loader(), resume=notes)
    assert notes.read_text() == "mine"


@for_each_variant
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "data is empty"),
        (DataLoader(TensorDataset(torch.zeros(0, 3, 16, 16))), "data is empty"),
        ([tiny.create_images(8), tiny.create_images(8), tiny.create_images(8) * torch.nan], "NaN"),
        ([(tiny.create_images(8) * 255).byte()], "floating-point"),
        ([tiny.create_images(8) * 255], "far outside"),
        (TensorDataset(tiny.create_images(8)), "DataLoader"),
    ],
)
def test_invalid_data_is_rejected_and_the_model_is_unchanged(variant, data, message):
    model = tiny.create_converted_model(**variant)
    state = tiny.clone_state(model)
    with pytest.raises(libre.InputError, match=message):
        libre.refine(model, data)
    assert tiny.is_same_state(model.state_dict(), state)
    assert not model.training


def test_out_of_range_labels_are_rejected():
    with pytest.raises(libre.InputError, match="has 5 classes"):
        libre.refine(
            tiny.create_converted_model(recipe="paper"),
            [(tiny.create_images(2), torch.tensor([0, 5]))],
        )


@pytest.fixture
def solver_samples(monkeypatch):
    """The samples that `refine` passes to the solver."""
    recorded = []
    monkeypatch.setattr(
        strategy, "fit_scorer", lambda _, buffer, __: recorded.extend(buffer.samples)
    )
    return recorded


@pytest.mark.parametrize(("count", "expected"), [(16, 32), (27, 40), (40, 40), (43, 43)])
def test_small_data_set_is_padded_with_mirror_images(count, expected, solver_samples, monkeypatch):
    monkeypatch.setattr(strategy, "_MIN_SAMPLE_COUNT", 40)
    ramp = torch.linspace(0, 0.5, 16).expand(count, 3, 16, 16)
    ramp = ramp + torch.arange(count).view(-1, 1, 1, 1) / 255
    libre.refine(tiny.create_converted_model(rank=2), ramp.split(2))
    is_increasing = [bool(sample[0][0, 0, 0] < sample[0][0, 4, 0]) for sample in solver_samples]
    assert is_increasing == [True] * count + [False] * (expected - count)


def test_buffer_holds_a_uniform_sample_of_a_long_stream(solver_samples, monkeypatch):
    monkeypatch.setattr(strategy, "MAX_SAMPLE_COUNT", 40)
    model = libre.convert(
        tiny.Net(torch.nn.Identity()), "stem.0", rank=2, pixel_scale=libre.PixelScale()
    )
    torch.nn.init.ones_(model.stem[0].weight)
    libre.refine(model, (0.9 * (i >= 25) + 0.1 * tiny.create_images(8, i) for i in range(50)))
    assert len(solver_samples) == 40
    assert 12 <= sum(sample[1][0].mean() > 5 for sample in solver_samples) <= 28
