"""Which images, calibration and "before" `evaluate` uses, and what it leaves on disk."""

import json

import numpy as np
import pytest
import tiny
import torch

import libre_plug as libre
from libre_plug.data.pixels import to_uint8
from libre_plug.evaluation import runner

IMAGES, LABELS = tiny.create_images(16, seed=7), torch.arange(16) % 5
REFINEMENT_IMAGES, CALIBRATION_IMAGES = tiny.create_images(16), tiny.create_images(39, seed=1)


def evaluate_small(model, data, **options):
    defaults = {"attacks": ["fgsm"], "budgets": [0.05], "harmless": 0, "baselines": []}
    return libre.evaluate(model, data, **defaults | {"cache": False} | options)


def run_robustness(model, data, **options):
    return libre.robustness(model, data, attacks=["fgsm"], budgets=[0.05], batch_size=8, **options)


@pytest.fixture
def model():
    return tiny.create_calibrated_model(rank=4)


def test_used_images_are_left_out_with_their_labels(model):
    images = torch.cat([REFINEMENT_IMAGES[:3], IMAGES[:8], CALIBRATION_IMAGES[:4], IMAGES[8:]])
    labels = [0] * 3 + LABELS[:8].tolist() + [1] * 4 + LABELS[8:].tolist()
    data = [(images[:2], labels[:2]), (images[2:], np.array(labels[2:]))]
    report, expected = evaluate_small(model, data), evaluate_small(model, [(IMAGES, LABELS)])
    assert report.clean_scores == pytest.approx(libre.predict(model, IMAGES).score, abs=1e-4)
    assert report.robustness == expected.robustness
    (note,) = set(report.notes) - set(expected.notes)
    assert note.endswith("used them: 7.")
    with pytest.raises(libre.InputError, match="used all 39 images"):
        evaluate_small(model, CALIBRATION_IMAGES)


def test_used_faces_are_left_out_with_their_pairs():
    model = tiny.create_calibrated_model(rank=4, embedding=True)
    faces, people = to_uint8(torch.cat([CALIBRATION_IMAGES[:2], IMAGES])), torch.arange(18) // 2
    index = torch.stack([torch.arange(17), torch.arange(1, 18)], 1)
    report = evaluate_small(model, libre.Pairs(faces, people, index))
    expected = evaluate_small(model, libre.Pairs(faces[2:], people[2:], index[:15]))
    assert (report.images, report.accuracy) == (16, expected.accuracy)
    assert report.attacks == expected.attacks
    with pytest.raises(libre.InputError, match="used 18 of the 18 faces"):
        evaluate_small(model, libre.Pairs(to_uint8(CALIBRATION_IMAGES[:18]), people, index))


def test_evaluate_uses_the_calibration_for_its_image_size(model):
    options = {"attacks": [libre.Threat("pgd", 0.05, weight=1, steps=2)]}
    expected = evaluate_small(model, IMAGES, **options)
    libre.calibrate(model, tiny.create_images(19, seed=2, side=24), 0.2)
    assert evaluate_small(model, IMAGES, **options) == expected
    with pytest.raises(libre.StateError, match="inputs of shape"):
        evaluate_small(model, tiny.create_images(4, side=40))


@pytest.mark.parametrize("posterior", ["shared", "dropout"])
@pytest.mark.parametrize("is_trained", [False, True])
def test_accuracy_before_is_that_of_the_plain_model_or_absent(posterior, is_trained, tmp_path):
    model = tiny.create_refined_model(**tiny.POSTERIOR_OPTIONS[posterior])
    plain = tiny.build_model()
    if is_trained:
        tiny.run_training_step(model.train(), torch.optim.SGD(model.parameters(), 1e-3))
    libre.calibrate(model, CALIBRATION_IMAGES)
    libre.save(model, tmp_path / "detector")
    model, data = libre.load(tiny.build_model(seed=1), tmp_path / "detector"), [(IMAGES, LABELS)]
    expected = {"top1": (plain(IMAGES).argmax(1) == LABELS).double().mean().item(), "top5": 1}
    assert evaluate_small(model, data).accuracy.get("before") == (None if is_trained else expected)
    assert evaluate_small(model, data, original=plain).accuracy["before"] == expected


@pytest.mark.parametrize("run", [evaluate_small, run_robustness])
def test_default_cache_lasts_until_the_run_finishes(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path / "hub")
    calls, generate = [], runner.generate_adversarial_images

    def interrupt_second_call(*args):
        calls.append(args)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return generate(*args)

    monkeypatch.setattr(runner, "generate_adversarial_images", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        run(model, [(IMAGES, LABELS)], cache=True)
    assert [x.stat().st_mode & 0o777 for x in tmp_path.rglob("*.safetensors")] == [0o600]
    resumed = run(model, [(IMAGES, LABELS)], cache=True)
    assert len(calls) == 3
    assert not list(tmp_path.iterdir())
    assert run(model, [(IMAGES, LABELS)], cache=tmp_path) == resumed
    assert [x.stat().st_mode & 0o777 for x in tmp_path.iterdir()] == [0o600] * 2


@pytest.mark.parametrize("run", [libre.evaluate, libre.robustness])
def test_numpy_options_and_dict_batches_give_the_same_report(run, model):
    def create_report(integer, real, array, batch):
        threat = libre.Threat("pgd", real(0.03), steps=integer(2), images=integer(4))
        options = dict.fromkeys(["clean", "attacked", "batch_size", "seed"], integer(8))
        options |= {"attacks": [threat, "fgsm"], "budgets": array([real(0.01), real(0.02)])}
        options |= {"harmless": integer(1), "baselines": []} if run is libre.evaluate else {}
        return json.loads(run(model, [batch], cache=False, **options).to_json())

    batch = {"pixel_values": IMAGES, "labels": LABELS.to(torch.uint8), "path": ["a"] * 16}
    expected = create_report(int, float, list, (IMAGES, LABELS))
    assert create_report(np.int32, np.float32, np.array, batch) == expected
