import pytest
import tiny
import torch

import libre_plug as libre
from libre_plug.tasks import ClassificationTask, Task, base, create_task, register_task


class MinimalTask(Task):
    name = "minimal"

    def compute_unlabeled_attack_loss(self, output, generator):
        return super().compute_unlabeled_attack_loss(output, generator)


class RegressionTask(MinimalTask):
    name = "regression"

    def compute_quality(self, predictions, labels):
        return ((predictions - labels).abs().amax(1) < 1e-4).float()

    def create_attack_loss(self, model, objective, scale, clean):
        return lambda x: (model(scale.to_input(x)) - objective.labels).square().sum(1)


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    monkeypatch.setattr(base, "_TASKS", dict(base._TASKS))


def create_detector(task_type):
    model = libre.refine(
        tiny.create_converted_model(rank=4, task=register_task(task_type).name),
        tiny.create_images(16),
    )
    libre.calibrate(model, tiny.create_images(19, seed=1))
    return model


def test_plain_model_has_classification_task():
    assert type(create_task(tiny.build_model())) is ClassificationTask


def test_create_task_rejects_unregistered_name():
    model = tiny.create_converted_model(rank=4, task=register_task(MinimalTask).name)
    del base._TASKS["minimal"]
    with pytest.raises(libre.StateError, match="'minimal' is not registered"):
        create_task(model)


def test_register_task_rejects_class_without_name():
    with pytest.raises(libre.InputError, match=r"Task\.name must be a string"):
        register_task(Task)


def test_evaluate_names_missing_task_method():
    model = create_detector(MinimalTask)
    assert create_task(model).describe_output(model(tiny.create_images(2))) == [(None, None)] * 2
    with pytest.raises(libre.InputError, match=r"Implement MinimalTask\.create_attack_loss"):
        libre.evaluate(model, tiny.create_images(8, seed=2), harmless=0, cache=False)


def test_evaluate_supports_external_task():
    model, x = create_detector(RegressionTask), tiny.create_images(16, seed=2)
    with torch.no_grad():
        data = [(x, model(x))]
    report = libre.evaluate(model, data, attacks=["pgd"], budgets=[0.1], harmless=2, cache=False)
    assert report.accuracy == {"before": {"quality": 1}, "after": {"quality": 1}}
    assert report.attacks[0].success == 1
    assert "quality" in str(report)
