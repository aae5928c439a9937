"""Published weights and real photographs, at a size that suits a test run."""

import subprocess
import sys

import pytest
import timm
import torch
import torchvision
from commands import EXAMPLES_DIRECTORY
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import libre_plug as libre
from libre_plug.adapters import classifier
from libre_plug.data.images import read_image


def test_default_recipe_detects_attacks_and_keeps_logits(imagenet):
    model = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def create_loader(split, start, step):
        data = ImageFolder(imagenet / split, transform)
        return DataLoader(Subset(data, range(start, len(data), step)), 16)

    x, _ = next(iter(create_loader("val", 1, 20)))
    with torch.no_grad():
        expected = model(x)
    libre.refine(classifier.attach(model), create_loader("train", 0, 24))
    libre.calibrate(model, create_loader("val", 0, 20))
    assert torch.equal(libre.predict(model, x).output, expected)
    model.to(memory_format=torch.channels_last)  # Speeds up the attacks.
    options = {"attacked": 8, "harmless": 0, "baselines": ["energy"], "cache": False}
    report = libre.evaluate(
        model, create_loader("val", 1, 20), attacks=["fgsm", "pgd"], budgets=[4 / 255], **options
    )
    assert all(result.success > 0.8 for result in report.attacks)
    assert all(result.detectors["score"].auroc > 0.95 for result in report.attacks)
    assert report.attacks[0].detectors["energy"].auroc < 0.7  # FGSM needs the fit.


@pytest.mark.slow
def test_torchvision_example_saves_working_detector(imagenet, tmp_path):
    script = EXAMPLES_DIRECTORY / "torchvision_finetune.py"
    options = "--steps", "3", "--size", "64", "--out", tmp_path / "d.safetensors"
    stdout = subprocess.check_output([sys.executable, script, imagenet, *options], text=True)
    assert 2 < float(stdout.split("false alarms ")[1].split("%")[0]) < 10
    # Calibration alone gives any score that rate, so check the saved detector on attacks too.
    model = libre.load(torchvision.models.resnet18(), tmp_path / "d.safetensors")
    files = sorted(imagenet.glob("val/*/*"))[::20]
    pixels = torch.stack([read_image(file, libre.Preprocessing(64, 73)) for file in files])
    clean = libre.predict(model, classifier.IMAGENET.to_input(pixels))
    loss = libre.attacks.classifier_loss(model, clean.output.argmax(1))
    attacked = libre.attacks.attack("fgsm", loss, pixels, eps=16 / 255)
    scores = libre.predict(model, classifier.IMAGENET.to_input(attacked)).score
    assert libre.metrics.auroc(clean.score, scores) > 0.9
    assert script.read_text().count("# <-- added line") == 2
