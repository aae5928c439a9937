"""The six models of "Robustness of Bayesian Neural Networks to White-Box Adversarial Attacks"."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchvision import models

from libre_plug.conversion.convert import convert
from libre_plug.data.batches import Data
from libre_plug.data.pixels import PixelScale
from libre_plug.posteriors import Prior
from libre_plug.training.adversarial import Adversary
from libre_plug.training.refine import refine

PRIOR, JITTER, KL_WEIGHT = Prior(0.0, 0.1), 0.2, 0.1
ADVERSARY = Adversary(pixel_scale=PixelScale())


def build_densenet121(class_count: int) -> nn.Module:
    return models.densenet121(num_classes=class_count)


def build_vgg16(class_count: int) -> nn.Module:
    """Build Adv-BNN's variant: BatchNorm, and one linear layer for the 120 M weight head."""
    with torch.device("meta"):
        features = models.vgg16_bn().features
    for layer in features.to_empty(device="cpu"):
        getattr(layer, "reset_parameters", lambda: None)()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, class_count)
    return nn.Sequential(features, *head)


@dataclass(frozen=True)
class Preset:
    """A model that starts from scratch and takes [0, 1] pixels, and how it is trained."""

    architecture: Callable[[int], nn.Module]
    bayesian: bool = False
    adversarial: bool = False
    optimizer: str = "adam"
    lr: float = 1e-3

    def build(self, classes: int, *, C: int = 20, seed: int = 0) -> nn.Module:
        """C is the number of draws that a Bayesian model's predictions average."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = self.architecture(classes)
        if self.bayesian:
            convert(
                model, model, C, posterior="mean_field", prior=PRIOR, kl_weight=KL_WEIGHT,
                jitter=JITTER, pixel_scale=PixelScale(), seed=seed,
            )  # fmt: skip
        return model

    def train(
        self, model: nn.Module, data: Data, *, adversary: Adversary = ADVERSARY, **options: Any
    ) -> None:
        """Call `refine` with `options`. Only an adversarial preset uses `adversary`."""
        options = {"optimizer": self.optimizer, "lr": self.lr, "weight_decay": 0.0, **options}
        refine(model, data, adversary=adversary if self.adversarial else None, **options)


PRESETS = {
    "DenseNet-121": Preset(build_densenet121),
    "VGG-16": Preset(build_vgg16, lr=3e-4),
    "BayesianVGG": Preset(build_vgg16, bayesian=True, optimizer="sgd", lr=1e-2),
    "BNN-DenseNet": Preset(build_densenet121, bayesian=True),
    "Adv-DenseNet": Preset(build_densenet121, adversarial=True),
    "BDAV": Preset(build_densenet121, bayesian=True, adversarial=True),
}
