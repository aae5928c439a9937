"""A host and a task that are registered from outside the package."""

import json
from unittest.mock import patch

import pytest
import tiny
import torch
from commands import write_images
from toy_host import ARCHITECTURE, ToyRegressor
from toy_task import CountingTask

import libre_plug as libre

CLEAN = tiny.create_images(40)


def add_noise(images):
    return (images + torch.randn_like(images).sign() * 24 / 255).clamp(0, 1)


def test_python_api_uses_external_host_and_task(tmp_path):
    model, x = ToyRegressor().eval(), tiny.create_images(8, seed=1)
    expected = model(x)
    libre.attach(model)
    assert [block.name for block in libre.summary(model).blocks] == ["early", "late"]
    name = "compute_unlabeled_attack_loss"
    original = getattr(CountingTask, name)
    with patch.object(CountingTask, name, autospec=True, side_effect=original) as attack_loss:
        libre.refine(model, CLEAN[:20])
    assert attack_loss.called
    libre.calibrate(model, CLEAN[20:])
    libre.save(model, tmp_path / "detector")
    loaded = libre.load(ToyRegressor(), tmp_path / "detector")
    assert libre.predict(loaded, x).output.equal(expected)
    assert libre.predict(loaded, x).flagged.sum() <= 2
    assert libre.predict(loaded, add_noise(x)).flagged.all()


@pytest.mark.parametrize(
    ("source", "path"), [(ARCHITECTURE, "detector.safetensors"), ("plain.toy", "detector.toy")]
)
def test_commands_use_external_host_and_task(source, path, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"model": ToyRegressor(), "epoch": 7}, "plain.toy")
    x = tiny.create_images(4, seed=2)
    x = torch.cat([x, add_noise(x)])
    assert run_cli("refine", source, write_images(tmp_path / "train", CLEAN))[0] == 0
    clean_directory = write_images(tmp_path / "clean", tiny.create_images(30, seed=1))
    status, stdout, _ = run_cli("calibrate", path, clean_directory)
    assert (status, "Calibrated on 30 images" in stdout) == (0, True)
    status, stdout, _ = run_cli(
        "scan", path, write_images(tmp_path / "test", x), "--format", "json"
    )
    rows = json.loads(stdout)

    if source == ARCHITECTURE:
        model = libre.load(ToyRegressor(), path)
    else:
        record = torch.load(path, weights_only=False)
        model = record["model"]
        assert record["epoch"] == 7
    expected = libre.predict(model, x)
    assert status == 0
    assert [row["label"] for row in rows] == [f"{n:.0f} objects" for n in expected.output.tolist()]
    assert [row["score"] for row in rows] == pytest.approx(expected.score.tolist(), abs=1e-2)
    assert [row["flagged"] for row in rows] == expected.flagged.tolist()
    assert all(row["flagged"] for row in rows[4:])
