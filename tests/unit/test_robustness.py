import copy
import json

import pytest
import tiny
import torch
from commands import run_example
from PIL import Image
from torch import nn

import libre_plug as libre
from libre_plug.adapters.bdav import PRESETS
from libre_plug.attacks import attack, classifier_loss
from libre_plug.data.pixels import round_to_8_bits
from libre_plug.evaluation.threats import plan_threats

IDENTITY_SCALE = libre.PixelScale()


def create_batch(n, seed):
    """A weak feature that always predicts the label, and a strong one that does so for 80%."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (n,), generator=generator)
    strong = torch.where(torch.rand(n, generator=generator) < 0.8, y, 1 - y)
    x = torch.full((n, 3, 4, 4), 0.5)
    x += 0.02 * (2 * y - 1).view(-1, 1, 1, 1)
    x[:, 0, 0, 0] = 0.3 + 0.4 * strong
    return round_to_8_bits(x), y


def create_linear_model(kind=None):
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(48), nn.Linear(48, 2))
    options = {
        "mean_field": {"posterior": "mean_field", "kl_weight": 0.01, "jitter": 0.3},
        "dropout": {"posterior": "dropout"},
        "shared": {"rank": 2},
    }
    if kind:
        example = torch.zeros(1, 3, 4, 4)
        libre.convert(model, "2", 4, pixel_scale=IDENTITY_SCALE, example=example, **options[kind])
    return model


@pytest.mark.parametrize("kind", [None, "mean_field"])
def test_adversarial_training_improves_accuracy_under_attack(kind):
    models = {"clean": create_linear_model(kind), "adversarial": create_linear_model(kind)}
    data = [create_batch(64, seed) for seed in range(8)]
    adversaries = None, libre.Adversary(0.04, steps=2, pixel_scale=IDENTITY_SCALE)
    for model, adversary in zip(models.values(), adversaries, strict=True):
        libre.refine(model, data, steps=120, optimizer="adam", lr=3e-2, adversary=adversary)
    report = libre.robustness(
        models,
        [create_batch(100, 9)],
        attacks="pgd",
        budgets=[0.04],
        pixel_scale=IDENTITY_SCALE,
        cache=False,
    )
    clean, robust = report.standings.values()
    assert clean.accuracy > 0.95
    assert clean.attacked[0].accuracy < 0.1
    assert robust.attacked[0].accuracy > 0.5


@pytest.mark.parametrize("kind", ["shared", "dropout"])
def test_refine_trains_any_kind_adversarially(kind):
    model = create_linear_model(kind)
    control, initial_weight = copy.deepcopy(model), model[2].weight.clone()
    # Dropout has nothing to fit, so only shared candidates start unrefined.
    assert libre.summary(model).refined == (kind == "dropout")
    data = [(tiny.create_images(16, side=4), torch.arange(16) % 2)]
    libre.refine(model, data, steps=2, adversary=libre.Adversary(steps=1))
    libre.refine(control, data, steps=2, adversary=libre.Adversary(eps=0, steps=1))
    assert not model[2].weight.equal(initial_weight)
    assert not model[2].weight.equal(control[2].weight)
    assert libre.summary(model).refined


def test_adversary_has_no_side_effects_on_model():
    scale = libre.PixelScale((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
    model, (pixels, y) = create_linear_model("mean_field").train(), create_batch(8, 0)
    pixels[0, 0, 1, 1] = 1.7  # As random erasing may leave it.
    state, x = copy.deepcopy(model.state_dict()), scale.to_input(pixels)
    adversarial = libre.Adversary(pixel_scale=scale)(model, x, y)
    assert (scale.to_pixels(adversarial) - pixels).abs().max() == pytest.approx(0.03, abs=1e-6)
    torch.testing.assert_close(model.state_dict(), state)
    assert all(m.training for m in model.modules())
    assert all(p.grad is None for p in model.parameters())
    losses = [nn.functional.cross_entropy(model.eval()(inputs), y) for inputs in (x, adversarial)]
    assert losses[1] > losses[0]
    half = libre.Adversary(share=0.5, pixel_scale=scale)(model, x, y)
    assert (half != x).flatten(1).any(1).tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    ("options", "data", "error", "message"),
    [
        ({}, [create_batch(4, 0)], libre.StateError, "not converted"),
        ({"optimizer": "lion"}, [create_batch(4, 0)], libre.InputError, "sgd, adam"),
        (
            {"optimizer": "adam"},
            [create_batch(4, 0)[0]],
            libre.InputError,
            "needs labels",
        ),
        (
            {"adversary": libre.Adversary()},
            [create_batch(4, 0)],
            libre.InputError,
            "pixel scale",
        ),
    ],
)
def test_refine_of_plain_model_rejects_invalid_arguments(options, data, error, message):
    with pytest.raises(error, match=message):
        libre.refine(create_linear_model(), data, steps=1, **options)


def test_resumed_bayesian_adversarial_run_equals_uninterrupted_run(tmp_path):
    class InterruptedData(list):
        def __iter__(self):
            yield from self[:3]
            raise KeyboardInterrupt

    data, uninterrupted = (
        [create_batch(8, seed) for seed in range(5)],
        create_linear_model("mean_field"),
    )
    resumed = copy.deepcopy(uninterrupted)
    options = {"epochs": 1, "optimizer": "adam", "adversary": libre.Adversary(steps=2)}
    libre.refine(uninterrupted, data, **options)
    with pytest.raises(KeyboardInterrupt):
        libre.refine(
            resumed, InterruptedData(data), resume=tmp_path / "run", save_every=0, **options
        )
    libre.refine(resumed, data, resume=tmp_path / "run", **options)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_eot_over_weights_is_stronger_than_single_draw():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    x, y = create_batch(16, 0)
    libre.convert(model, "", 200, posterior="mean_field", kl_weight=0, jitter=1, example=x)
    single = classifier_loss(model, y, draws=1, pixel_scale=IDENTITY_SCALE)
    adversarial = (attack("fgsm", single, x, eps=0.1, eot=eot) for eot in (1, 30))
    single_draw, averaged = (
        nn.functional.cross_entropy(model.eval()(inputs), y) for inputs in adversarial
    )
    assert averaged > single_draw


def test_eot_over_transforms_evaluates_30_distinct_views():
    views = []
    x = tiny.create_images(1)
    adversarial = attack(
        "eot-fgsm", lambda view: views.append(view) or view.sum((1, 2, 3)), x, eps=0.01
    )
    assert len({view.sum().item() for view in views}) == 30
    assert all(0 < (view - x).abs().mean() < 0.15 for view in views)
    torch.testing.assert_close(adversarial, (x + 0.01).clamp(0, 1))


def test_bnn_paper_attacks_produce_complete_report(tmp_path):
    threats = plan_threats("bnn-paper", None)
    assert {t.steps for t in threats if t.attack == "pgd"} == {10, 20, 40, 70, 100}
    assert {(t.attack, t.steps) for t in threats if t.eot == 30 or "eot" in t.attack} == {
        *[("fgsm", None), ("pgd", 40), ("eot-fgsm", None), ("eot-pgd", 40)]
    }
    model, (x, y) = create_linear_model().eval(), create_batch(20, 0)
    fast_threats = [t for t in threats if t.attack != "eot-pgd"]
    report = libre.robustness(
        {"<b>$x^$": model},
        [(x, y)],
        attacks=fast_threats,
        pixel_scale=IDENTITY_SCALE,
        cache=tmp_path,
    )
    (record,) = json.loads(report.to_json())["standings"].values()
    assert record["accuracy"] == pytest.approx((model(x).argmax(1) == y).double().mean().item())
    assert record["ece"] == pytest.approx(libre.metrics.ece(model(x).softmax(1), y))
    page = report.to_html()
    assert "<b>" not in page
    assert all(word in page for word in ("against budget", "against steps", "Reliability", "MCE"))


def test_evaluate_reports_same_accuracy_as_robustness():
    model, data = create_linear_model("mean_field"), [create_batch(24, 0)]
    libre.calibrate(
        libre.refine(model, tiny.create_images(16, side=4), steps=2),
        tiny.create_images(19, 1, side=4),
    )
    options = {"attacks": [libre.Threat("fgsm", 0.03, draws=1)], "cache": False, "batch_size": 8}
    report = libre.evaluate(model, data, harmless=0, baselines=["mc-dropout"], **options)
    (standalone,) = libre.robustness(model, data, **options).standings.values()
    assert report.robustness.standings["model"].attacked == standalone.attacked
    assert "Reliability" in report.to_html()


def test_presets_match_paper():
    kinds = {name: (p.bayesian, p.adversarial, p.optimizer) for name, p in PRESETS.items()}
    assert len(kinds) == 6
    assert kinds["BDAV"] == (True, True, "adam")
    assert kinds["BayesianVGG"] == (True, False, "sgd")
    model = PRESETS["BayesianVGG"].build(30, C=2)
    assert libre.predict(model, tiny.create_images(2, side=32)).output.shape == (2, 30)


def test_bdav_example_reads_fgvc_aircraft_layout(tmp_path, capsys):
    directory = tmp_path / "fgvc-aircraft-2013b" / "data"
    (directory / "images").mkdir(parents=True)
    manufacturers = ["Airbus", "de Havilland", "Lockheed Martin"]
    (directory / "manufacturers.txt").write_text("".join(f"{name}\n" for name in manufacturers))
    for split, first in {"trainval": 0, "test": 3}.items():
        lines = [f"{first + i:07} {name}\n" for i, name in enumerate(manufacturers)]
        (directory / f"images_manufacturer_{split}.txt").write_text("".join(lines))
    for i in range(6):
        Image.effect_noise((60 + i, 40), 30).save(directory / "images" / f"{i:07}.jpg")
    options = "--dataset aircraft --size 32 --steps 2 --models Adv-DenseNet --attacked 1"
    outputs = []
    for _ in range(2):
        run_example("bdav", tmp_path, *options.split(), "--out", tmp_path / "run")
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == "Training Adv-DenseNet for 2 steps\n" + outputs[1]
    report = json.loads((tmp_path / "run" / "report.json").read_text())
    assert report["standings"]["Adv-DenseNet"]["images"] == 3
