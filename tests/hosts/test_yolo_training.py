"""The real ultralytics trainer, on real photographs and, for YOLOv8n, its real weights."""

import csv
import shutil

import pytest
import tiny
import tiny_yolo
import torch
import yaml
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

import libre_plug as libre
from libre_plug.adapters import yolov5
from libre_plug.adapters.ultralytics import LibreTrainer
from libre_plug.adapters.yolo.data import list_split_files, read_objects
from libre_plug.conversion.state import get_converted_model, is_converted
from libre_plug.inference.loader import FileLoader
from libre_plug.tasks import create_task

SIZE = 128


def create_train_options(data, directory, **overrides):
    defaults = {"optimizer": "SGD", "lr0": 1e-4, "warmup_bias_lr": 0.0, "epochs": 1, "batch": 8}
    return {
        "data": data,
        "project": directory,
        "imgsz": 64,
        "plots": False,
        **defaults,
        **overrides,
    }


def interrupt(trainer):
    raise KeyboardInterrupt


def train_one_epoch_and_interrupt(host, **arguments):
    host.add_callback("on_model_save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        host.train(**arguments)
    return host.trainer.last


@pytest.fixture(scope="module")
def resumed_run(yolov8n, coco, tmp_path_factory):
    """The directory of a run that was interrupted and resumed."""
    # With nbs=8 every batch updates the EMA, which is when it receives the latest fit.
    directory = tmp_path_factory.mktemp("run")
    arguments = create_train_options(coco, directory, epochs=2, imgsz=SIZE, nbs=8)
    last = train_one_epoch_and_interrupt(YOLO(yolov8n), trainer=LibreTrainer, **arguments)
    shutil.copy(last, last.with_name("interrupted.pt"))
    YOLO(last).train(resume=True, trainer=LibreTrainer)
    return last.parents[1]


def test_penalty_is_logged_for_each_epoch(resumed_run):
    with (resumed_run / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["train/libre"]) > 0 for row in rows] == [True, True]
    assert all(None not in row and "val/libre" not in row for row in rows)
    assert float(rows[-1]["metrics/mAP50(B)"]) > 0.1  # The pre-trained weights were kept.


def test_fit_reaches_saved_ema_unrounded_and_survives_resume(resumed_run):
    early, late = (
        YOLO(resumed_run / f"weights/{name}.pt").model for name in ("interrupted", "last")
    )
    assert get_converted_model(early).state.scorer.sample_count >= 16
    directions = early.model[2].libre_directions
    assert not torch.equal(directions, directions.half().float())
    assert get_converted_model(late).is_refined
    assert get_converted_model(late).config == get_converted_model(early).config
    assert get_converted_model(late).context.step >= get_converted_model(early).context.step


def test_best_checkpoint_flags_attacks_through_host_predict(resumed_run, coco):
    host = YOLO(resumed_run / "weights/best.pt")
    files = list_split_files(coco, "val")[:8]
    x = torch.cat([images for images, _ in FileLoader(host.model, files)])
    objects = [read_objects(file, SIZE) for file in files]
    loss = libre.attacks.detector_loss(host.model, objects)
    attacked = libre.attacks.attack("fgsm", loss, x, eps=16 / 255)
    attacked = create_task(host.model).restore_padding(attacked, x)
    clean, adversarial = host.predict(files, imgsz=SIZE), host.predict(attacked)
    assert sum(r.flagged for r in clean) <= 2
    assert sum(r.flagged for r in adversarial) >= 6
    assert (
        libre.metrics.auroc(*([r.score for r in results] for results in (clean, adversarial)))
        > 0.95
    )


def test_candidates_survive_changed_class_count(resumed_run, coco, tmp_path):
    record = yaml.safe_load(coco.read_bytes())
    record |= {"path": str(coco.parent), "names": {**record["names"], 80: "kettle"}}
    (tmp_path / "81-classes.yaml").write_text(yaml.safe_dump(record))
    source = YOLO(resumed_run / "weights/best.pt").model
    trainer = LibreTrainer(
        overrides=create_train_options(tmp_path / "81-classes.yaml", tmp_path, model="yolov8n.yaml")
    )
    model = trainer.get_model(source.yaml, source)
    assert model.model[-1].nc == 81
    assert tiny.is_same_state(model.model[:-1].state_dict(), source.model[:-1].state_dict())
    assert get_converted_model(model).state.calibration is None


@pytest.mark.parametrize(
    "name", ["yolov5n", *(pytest.param(n, marks=pytest.mark.slow) for n in ("yolo11n", "yolo26n"))]
)
def test_training_converted_model_keeps_detector(name, coco, tmp_path):
    tiny_yolo.build_yolo(name).save(tmp_path / "start.pt")
    host = yolov5.attach(YOLO(tmp_path / "start.pt"), C=7)
    before = host.model.model[4].cv1.conv.weight.clone()
    with tiny_yolo.shorten_refinement():
        host.train(**create_train_options(coco, tmp_path, fraction=0.2))
    torch.testing.assert_close(host.model.model[4].cv1.conv.weight, before, atol=0.02, rtol=0)
    assert get_converted_model(host).config.posterior.C == 7
    assert isinstance(host.predict(torch.rand(1, 3, 64, 64))[0].flagged, bool)


def test_full_candidates_are_trained_and_resumed(yolov8n, coco, tmp_path):
    class PaperTrainer(LibreTrainer):
        recipe, C = "paper", 2

    arguments = create_train_options(
        coco, tmp_path, epochs=2, fraction=0.4, lr0=1e-2, nbs=8, warmup_epochs=0
    )
    last = train_one_epoch_and_interrupt(YOLO(yolov8n), trainer=PaperTrainer, **arguments)
    host, initial_states = YOLO(last), []
    interrupted = tiny.clone_state(host.model.model[21])
    host.add_callback(
        "on_train_start", lambda x: initial_states.append(tiny.clone_state(x.model.model[21]))
    )
    host.train(resume=True)
    assert tiny.is_same_state(initial_states[0], interrupted)
    key = "libre_candidates.1.cv1.conv.weight"
    assert not YOLO(last).model.model[21].get_parameter(key).equal(interrupted[key])
    assert get_converted_model(host).config.posterior.C == 2
    assert get_converted_model(host).is_refined
    files = list_split_files(coco, "val")
    scores = sorted(result.score for result in host.predict(files, imgsz=64))
    assert scores == pytest.approx(get_converted_model(host).state.calibration.scores, rel=0.05)


def test_stock_trainer_drops_detector_and_keeps_weights(rank, coco, tmp_path):
    tiny_yolo.build_yolo().save(tmp_path / "start.pt")
    host = YOLO(tmp_path / "start.pt")
    expected = tiny.clone_state(host.model)
    libre.convert(host.model, "model.21", C=2, rank=rank)

    host.add_callback("on_train_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        host.train(trainer=DetectionTrainer, **create_train_options(coco, tmp_path))
    assert not is_converted(host.trainer.model)
    assert tiny.is_same_state(host.trainer.model.cpu().state_dict(), expected)


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [("yolov8n-seg", {}, "'segment'"), ("yolov8n", {"quantize": 8}, "quantization")],
)
def test_trainer_rejects_unsupported_modes(name, overrides, cause):
    with pytest.raises(libre.InputError, match=cause):
        YOLO(f"{name}.yaml").train(data="unread.yaml", trainer=LibreTrainer, **overrides)
