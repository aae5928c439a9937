"""Classifiers with one logit, and those that normalize their own output."""

import copy
import pickle

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import libre_plug as libre
from libre_plug.attacks import attack, classifier_loss
from libre_plug.inference.ensemble import compute_decision_logits
from libre_plug.tasks import create_task

SCALE, IMAGES = libre.PixelScale(), tiny.create_images(32, seed=7)
# Name: (logit count, the model's last operation).
ENDINGS = {
    "Softmax": (3, nn.Softmax(1)),
    "softmax": (3, lambda z: torch.softmax(z, dim=-1).clone()),
    "LogSoftmax": (3, nn.LogSoftmax(1)),
    "exp": (3, lambda z: functional.log_softmax(z, 1).exp()),
    "column": (1, nn.Identity()),
    "vector": (1, lambda z: z.squeeze(1)),
    "Sigmoid": (1, nn.Sigmoid()),
    "sigmoid": (1, lambda z: torch.sigmoid(z)[:, 0]),
    "in place": (1, lambda z: z.clone().sigmoid_().view(-1)),
    "pair": (1, lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1)),
    "softmax column": (1, lambda z: prepend_zero(z).softmax(1)[:, 1]),
}
MAIN_ENDINGS = ["Softmax", "vector", "Sigmoid"]


def prepend_zero(logits):
    return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


class Classifier(nn.Module):
    def __init__(self, logit_count, ending):
        super().__init__()
        torch.manual_seed(0)
        self.block, self.head = nn.Conv2d(3, 8, 3, 2), nn.Linear(8, logit_count)
        with torch.no_grad():
            self.ending = nn.Identity()
            self.head.weight *= 40
            self.head.bias -= self(IMAGES).mean(0)
        del self.ending
        self.ending = ending

    def forward(self, x):
        return self.ending(self.head(self.block(x).tanh().mean((2, 3))))


def create_twins(name, **options):
    """Return the model, and one with the same weights that returns at least two plain logits."""
    count, ending = ENDINGS[name]
    models = Classifier(count, ending).eval(), Classifier(count, prepend_zero).eval()
    for model in models if options else ():
        libre.convert(model, "block", 3, pixel_scale=SCALE, example=IMAGES, **options)
    return models


@pytest.mark.parametrize("name", ENDINGS)
def test_robustness_equals_that_of_plain_logits(name):
    model, twin = create_twins(name)
    labels = twin(IMAGES).argmax(1)
    labels[:8] = 0
    options = {"attacks": ["fgsm"], "budgets": [0.01], "pixel_scale": SCALE, "cache": False}
    report = libre.robustness({"model": model, "twin": twin}, [(IMAGES, labels)], **options)
    actual, expected = report.standings.values()
    assert actual.attacked == expected.attacked
    assert actual.attacked[0].accuracy < actual.accuracy == expected.accuracy
    assert actual.ece == pytest.approx(libre.metrics.ece(twin(IMAGES).softmax(1), labels), abs=1e-5)


@pytest.mark.parametrize("name", ENDINGS)
def test_probabilities_are_normalized_once(name):
    model, twin = create_twins(name, jitter=0.3)
    expected = libre.predict(twin, IMAGES, candidates=True).candidates.softmax(2).mean(0)
    result = libre.predict(model, IMAGES, candidates=True)
    assert_close(pickle.loads(pickle.dumps(result)).probabilities, expected)


@pytest.mark.parametrize("name", MAIN_ENDINGS)
def test_mean_field_over_the_whole_model(name):
    model, twin = create_twins(name)
    for x in model, twin:
        libre.convert(x, x, 3, posterior="mean_field", kl_weight=0, example=IMAGES)
    expected = libre.predict(twin, IMAGES, candidates=True).candidates.softmax(2).mean(0)
    assert_close(libre.predict(model, IMAGES, candidates=True).probabilities, expected)


@pytest.mark.parametrize("name", ["Softmax", "Sigmoid", "softmax column"])
def test_saturated_output_is_attacked(name):
    model, twin = create_twins(name)
    for x in model, twin:
        x.head.load_state_dict({k: 1000 * value for k, value in x.head.state_dict().items()})
    labels = twin(IMAGES).argmax(1)
    losses = (classifier_loss(x, labels, pixel_scale=SCALE) for x in (model, twin))
    actual, expected = (attack("fgsm", loss, IMAGES, eps=0.1) for loss in losses)
    assert (actual == expected).float().mean() > 0.99


@pytest.mark.parametrize(
    ("logit_count", "ending"),
    [
        (1, lambda z: 0.5 + z.tanh() / 4),
        (1, lambda z: 0.4 + 0.2 * z.sigmoid()),
        (1, lambda z: z.sigmoid() @ torch.ones(1, 1)),
        (1, lambda z: z.sigmoid().mul_(z.tanh().abs())),
        (2, lambda z: 0.5 + (z - z.flip(1)).tanh() / 4),
    ],
)
def test_logits_within_the_unit_interval_stay_logits(logit_count, ending):
    model = Classifier(logit_count, ending)
    assert_close(compute_decision_logits(model, IMAGES), prepend_zero(model(IMAGES)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: torch.compile(m, backend="eager"),
        lambda m: Classifier(3, lambda z: checkpoint(m.ending, z, use_reentrant=False)),
    ],
    ids=["compiled", "checkpointed"],
)
def test_wrapped_softmax_gives_the_gradient_of_plain_logits(wrap):
    (model, twin), x = create_twins("Softmax"), IMAGES.clone().requires_grad_()
    losses = (
        classifier_loss(m, torch.arange(32) % 3, pixel_scale=SCALE) for m in (wrap(model), twin)
    )
    assert_close(*(torch.autograd.grad(loss(x).sum(), x) for loss in losses))


@pytest.mark.parametrize("name", MAIN_ENDINGS)
def test_refine_trains_as_with_plain_logits(name):
    model, twin = create_twins(name, recipe="paper")
    labels, initial = torch.arange(32) % 2, copy.deepcopy(model)
    libre.refine(twin, [(IMAGES, labels)], steps=2, trunk_lr=0.1)
    labels = labels if name == "Softmax" else labels[:, None].float()
    libre.refine(model, [(IMAGES, labels)], steps=2, trunk_lr=0.1)
    assert_close(model.state_dict(), twin.state_dict())
    assert not torch.allclose(model.head.weight, initial.head.weight, atol=1e-3)


@pytest.mark.parametrize("name", MAIN_ENDINGS)
def test_detector_equals_that_of_plain_logits(name):
    (model, twin), reports = create_twins(name, rank=4), []
    labels = twin(IMAGES).argmax(1)
    options = {"attacks": ["pgd"], "budgets": [0.02], "harmless": 0, "cache": False}
    libre.refine(model, tiny.create_images(16))
    libre.refine(twin, tiny.create_images(16))
    for x in model, twin:
        libre.calibrate(x, tiny.create_images(19, seed=1))
        reports.append(libre.evaluate(x, [(IMAGES, labels)], baselines=[], **options))
    assert reports[0].accuracy["after"]["top1"] == 1
    assert reports[0].attacks[0].success == reports[1].attacks[0].success > 0
    assert reports[0].clean_scores == pytest.approx(reports[1].clean_scores, abs=0.05)
    descriptions = create_task(model).describe_output(model(IMAGES))
    assert [index for index, _ in descriptions] == labels.tolist()
