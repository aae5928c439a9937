import json
import re

import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score

import libre_plug as libre
from libre_plug.data.corruptions import BENIGN_CORRUPTIONS
from libre_plug.data.pixels import round_to_8_bits
from libre_plug.evaluation import runner
from libre_plug.evaluation.threats import plan_threats

IMAGES = tiny.create_images(130, seed=7)


def make_sensitive(model):
    """Centre the logits, so that the classes are all in use and small attacks change them."""
    with torch.no_grad():
        model.head[2].bias -= model(IMAGES).mean(0)
        for weight in model.head.parameters():
            weight *= 100
    return model


def create_detector(rank=8):
    name = "several" if rank else "residual"
    model, selector = make_sensitive(tiny.build_model(name)), tiny.MODEL_FACTORIES[name][1]
    libre.convert(model, selector, 4, rank=rank, pixel_scale=libre.PixelScale(), example=IMAGES)
    libre.refine(model, tiny.create_images(128), **({} if rank else {"steps": 10}))
    libre.calibrate(model, tiny.create_images(99, seed=1))
    return model


@pytest.fixture(scope="module")
def model():
    return create_detector()


@pytest.fixture
def generated(monkeypatch):
    """The threat of each batch that was generated rather than loaded from the cache."""
    threats, generate = [], runner.generate_adversarial_images

    def record_and_generate(threat, *args):
        threats.append(threat)
        return generate(threat, *args)

    monkeypatch.setattr(runner, "generate_adversarial_images", record_and_generate)
    return threats


def evaluate_small(model, data=IMAGES, **options):
    defaults = {
        "attacks": ["pgd"],
        "budgets": [0.05],
        "attacked": 16,
        "harmless": 0,
        "cache": False,
    }
    return libre.evaluate(model, data, **defaults | {"baselines": []} | options)


def test_metrics_match_manual_computation(rank):
    model = create_detector(rank)
    clean = libre.predict(model, IMAGES, candidates=True)
    get_decision = (lambda r: r.output) if rank else (lambda r: r.probabilities)
    labels = get_decision(clean).argmax(1)
    labels[:13] = (labels[:13] + 1) % 5
    loss = libre.attacks.classifier_loss(model, labels[:40])
    pixels = round_to_8_bits(libre.attacks.attack("fgsm", loss, IMAGES[:40], eps=2.4 / 255))
    attacked = libre.predict(model, pixels, candidates=True)
    succeeded = (get_decision(attacked).argmax(1) != labels[:40])[13:]
    assert 0 < succeeded.sum() < 27

    report = evaluate_small(
        model, [(IMAGES, labels)], attacks=["fgsm"], budgets=[2.4 / 255], attacked=40
    )
    (result,) = report.attacks
    metrics = result.detectors["score"]

    def compute_auroc(scores):
        return roc_auc_score([0] * 130 + [1] * len(scores), torch.cat([clean.score, scores]))

    assert metrics.auroc == pytest.approx(compute_auroc(attacked.score), abs=1e-3)
    assert metrics.auroc_successful == pytest.approx(
        compute_auroc(attacked.score[13:][succeeded]), abs=1e-3
    )
    assert result.success == pytest.approx(succeeded.float().mean())
    assert metrics.evaded == pytest.approx((succeeded & ~attacked.flagged[13:]).float().mean())
    assert metrics.detected_at_1 is None
    assert metrics.detected_at_5 == libre.metrics.detection_rate(clean.score, attacked.score)
    assert report.false_alarms["clean"]["score"] == pytest.approx(clean.flagged.float().mean())
    assert report.accuracy["after"] == {"top1": 0.9, "top5": 1.0}
    assert report.accuracy.get("before") == (report.accuracy["after"] if rank else None)


def test_default_report(rank, tmp_path):
    model = create_detector(rank).train()
    state = tiny.clone_state(model)
    report = libre.evaluate(model, IMAGES, attacked=8, harmless=8, cache=tmp_path / "cache")
    assert tiny.is_same_state(model.state_dict(), state)
    assert model.training
    assert report.images == 104  # A fifth serves KD and LID as their reference.
    expected = {"score", "uncertainty", "kd", "lid", "mc-dropout", "energy", "noise-level"}
    expected |= set() if rank else {"softmax-variance", "mutual-information"}
    assert set(report.attacks[0].detectors) == expected
    assert list(report.false_alarms) == ["clean", *BENIGN_CORRUPTIONS]
    assert report.false_alarms["noise, sigma 8"]["noise-level"] == 1
    assert torch.tensor(report.similarity).diagonal().tolist() == pytest.approx([1] * 4, abs=1e-4)
    assert "An attacker who knows the detector" in str(report)
    report.save(tmp_path / "r.json")
    record = json.loads((tmp_path / "r.json").read_text())
    assert (
        record["attacks"][0]["detectors"]["lid"]["auroc"]
        == report.attacks[0].detectors["lid"].auroc
    )


def test_html_report_is_self_contained_and_escaped(tmp_path):
    model = tiny.create_refined_model(rank=4, architecture="<script>alert(1)</script>")
    libre.calibrate(model, tiny.create_images(19, seed=1))
    evaluate_small(model, budgets=[0.01, 0.05]).save(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 4


def test_adaptive_attacks_lower_the_score_that_is_thresholded(model):
    report = evaluate_small(model, attacks=["bim", "adaptive-bim", "orthogonal-pgd"])
    non_adaptive, *adaptive = (result.detectors["score"] for result in report.attacks)
    assert all(metrics.auroc < non_adaptive.auroc for metrics in adaptive)
    assert adaptive[-1].evaded > non_adaptive.evaded + 0.5
    assert report.worst_adaptive[0][1] >= max(metrics.evaded for metrics in adaptive)


def test_targeted_transfer_and_margin_attacks(model):
    surrogate = make_sensitive(tiny.build_model("several"))
    names = ["bim", "transfer-bim", "targeted-bim", "cw", "cw50"]
    direct, transferred, targeted, cw, cw50 = evaluate_small(
        model, attacks=names, surrogate=surrogate
    ).attacks
    assert transferred.scores == direct.scores
    assert 0.5 < targeted.success <= direct.success == cw50.success
    assert sum(cw.scores) < sum(cw50.scores)
    (other,) = evaluate_small(
        model, attacks=["transfer-bim"], surrogate=tiny.build_model(seed=4)
    ).attacks
    assert other.success < direct.success


def test_full_plan_contains_every_attack():
    threats = plan_threats(None, None, full=True, has_surrogate=True)
    assert {threat.attack for threat in threats} | {"eot-fgsm", "eot-pgd"} == {
        *libre.attacks.ATTACKS,
        "cw",
        "cw50",
    }
    assert len({threat.eps for threat in threats}) == 5


def test_interrupted_run_resumes_from_cache(model, generated, tmp_path):
    first = evaluate_small(model, cache=tmp_path, attacked=24)
    deleted, truncated, _ = tmp_path.iterdir()
    deleted.unlink()
    truncated.write_bytes(truncated.read_bytes()[:100])
    assert evaluate_small(model, cache=tmp_path, attacked=24) == first
    assert len(generated) == 3 + 2


@pytest.mark.parametrize(
    ("modify_model", "expected_names"),
    [
        (lambda m: None, []),
        (lambda m: libre.refine(m, tiny.create_images(16, seed=5)), ["adaptive-fgsm (weight 1)"]),
        (lambda m: m.head[2].weight.data[0].add_(1e-6), ["fgsm", "adaptive-fgsm (weight 1)"]),
        (lambda m: setattr(m, "before", torch.nn.Tanh()), ["fgsm", "adaptive-fgsm (weight 1)"]),
    ],
    ids=["nothing", "detector", "weights", "code"],
)
def test_changed_model_invalidates_cache(modify_model, expected_names, generated, tmp_path):
    model = tiny.create_refined_model(rank=4)
    attacks = ["fgsm", libre.Threat("fgsm", 0.05, weight=1)]
    for step in (lambda m: None), modify_model:
        generated.clear()
        step(model)
        libre.calibrate(model, tiny.create_images(19, seed=1))
        evaluate_small(model, attacks=attacks, attacked=8, cache=tmp_path)
    assert [threat.name for threat in generated] == expected_names


def test_cache_key_covers_seed_images_and_budget(model, generated, tmp_path):
    for options in {}, {"seed": 1}, {"data": IMAGES.flip(0)}, {"budgets": [0.04]}:
        evaluate_small(model, attacked=8, cache=tmp_path, **options)
    assert len(generated) == 4


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", BENIGN_CORRUPTIONS)
def test_benign_corruptions_are_small(name, channels):
    images = (tiny.create_images(2, side=32)[:, :channels] * 255).byte()
    changed = BENIGN_CORRUPTIONS[name](images)
    assert (changed.shape, changed.dtype) == (images.shape, torch.uint8)
    assert 0 < (changed.float() - images).abs().mean() < 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["pdg"]}, "no attack 'pdg'"),
        ({"attacks": ["transfer-pgd"]}, "Pass a surrogate"),
        ({"attacks": []}, "attacks is empty"),
        ({"budgets": [4]}, "4 / 255"),
        ({"baselines": ["kde"]}, "no baseline 'kde'"),
        ({"attacked": 0}, "attacked must be >= 1, got 0"),
        ({"harmless": -1}, "harmless must be >= 0, got -1"),
        ({"data": []}, "empty"),
        ({"data": IMAGES * 255}, "normalised once"),
        ({"data": [IMAGES, tiny.create_images(2, side=20)]}, "one size"),
        ({"data": [(IMAGES, torch.arange(130))]}, "has 5 classes"),
    ],
)
def test_evaluate_rejects_invalid_arguments(model, options, message):
    with pytest.raises(libre.InputError, match=message):
        evaluate_small(model, **options)


def test_evaluate_rejects_uncalibrated_model():
    with pytest.raises(libre.StateError, match="not calibrated"):
        evaluate_small(tiny.create_refined_model(rank=4))


@pytest.mark.parametrize("name", tiny.MODEL_FACTORIES)
def test_dropout_candidates(name, tmp_path):
    model = tiny.create_converted_model(name, posterior="dropout")
    libre.calibrate(model, tiny.create_images(19, seed=1))
    libre.save(model, tmp_path / "d")
    loaded, x = libre.load(tiny.build_model(name, seed=1), tmp_path / "d"), IMAGES[:3]
    expected = libre.predict(model, x)
    assert expected.uncertainty.min() > 0
    torch.testing.assert_close(libre.predict(loaded, x[1:]).score, expected.score[1:])
    report = evaluate_small(model, attacks=["fgsm"], attacked=5, baselines=None)
    assert len(report.attacks[0].detectors) == 9
    assert tiny.is_same_state(libre.revert(model).state_dict(), tiny.build_model(name).state_dict())
