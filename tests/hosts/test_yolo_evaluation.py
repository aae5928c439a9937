"""The detection attack, mAP and the commands, on YOLOv8n's real weights."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from commands import invoke_cli
from torch.testing import assert_close
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.utils.ops import xyxy2xywh

import libre_plug as libre
from libre_plug.adapters.yolo.data import list_split_files, read_objects
from libre_plug.attacks import attack, detector_loss
from libre_plug.data.images import read_image
from libre_plug.tasks import ObjectDetectionTask

SIZE = 160


@pytest.fixture(scope="module")
def batch(coco):
    files = list_split_files(coco, "val")[:6]
    preprocessing = libre.Preprocessing(SIZE, SIZE, letterbox=SIZE)
    images = torch.stack([read_image(file, preprocessing) for file in files])
    return images, [read_objects(file, SIZE) for file in files]


@pytest.fixture(scope="module")
def detector(yolov8n, coco, tmp_path_factory):
    path = tmp_path_factory.mktemp("yolo") / "detector.pt"
    options = "--imgsz", SIZE, "--false-alarm-rate", 0.1, "-o", path
    assert invoke_cli("refine", yolov8n, coco, *options) == 0
    return path


def test_detector_loss_attacks_as_well_as_host_loss(yolov8n, batch):
    (x, objects), model = batch, YOLO(yolov8n).model
    task = ObjectDetectionTask(model)
    model.args, labels = get_cfg(), task.collate_labels([objects])
    rows = torch.cat(objects)
    index = torch.cat([torch.full((len(boxes),), i) for i, boxes in enumerate(objects)])
    targets = {"batch_idx": index, "cls": rows[:, 4:], "bboxes": xyxy2xywh(rows[:, :4]) / SIZE}

    def compute_map50(pixels):
        return task.compute_accuracy(task.predict_batch(model, pixels), labels)["map50"]

    def compute_host_loss(pixels):
        return model.loss({"img": pixels, **targets})[0].sum().expand(len(pixels))

    with torch.inference_mode():  # Leaves the head with grids that autograd rejects.
        clean_map = compute_map50(x)
    attacked_map, host_attacked_map = (
        compute_map50(attack("bim", loss, x, eps=4 / 255, steps=5))
        for loss in (detector_loss(model, objects), compute_host_loss)
    )
    assert attacked_map <= host_attacked_map + 0.02
    assert attacked_map < clean_map / 4


@pytest.mark.parametrize("margin", [None, 50.0])
def test_detector_loss_is_per_image_and_accepts_no_objects(yolov8n, batch, margin):
    model, x = YOLO(yolov8n).model, batch[0][:2].clone().requires_grad_()
    objects = [batch[1][0], torch.zeros(0, 5)]
    values = detector_loss(model, objects, margin=margin)(x)
    assert_close(
        values[:1],
        detector_loss(model, objects[:1], margin=margin)(x[:1]),
        atol=1e-3,
        rtol=1e-3,
    )
    gradient = torch.autograd.grad(values.sum(), x)[0].flatten(1)
    assert gradient.isfinite().all()
    assert gradient.abs().amax(1).min() > 0
    with pytest.raises(libre.InputError, match="80 classes"):
        detector_loss(model, [torch.tensor([[0, 0, 9, 9, 80.0]])])


def test_map_and_f1_match_worked_example():
    labels = torch.tensor([[[0.0, 0, 10, 10, 3], [20, 20, 30, 30, 3], [-1] * 5]])
    predictions = torch.tensor([[[0.0, 0, 10, 7.2, 0.9, 3], [50, 50, 60, 60, 0.8, 3], [-1] * 6]])
    # One of two objects is found, at five of the ten IoU thresholds. COCO samples 101 recalls.
    task = ObjectDetectionTask(torch.nn.Identity())
    assert task.compute_accuracy(predictions, labels) == pytest.approx(
        {"map50": 51 / 101, "map": 51 / 202}
    )
    assert task.compute_quality(predictions, labels).tolist() == [0.5]


def test_refine_keeps_every_weight(detector, yolov8n):
    plain, refined = YOLO(yolov8n).model.state_dict(), libre.revert(YOLO(detector).model)
    assert all(torch.equal(x, plain[key]) for key, x in refined.state_dict().items())


def test_scan_matches_host_predict(detector, coco, run_cli):
    status, stdout, _ = run_cli("scan", detector, coco, "--format", "json")
    rows, host = json.loads(stdout), YOLO(detector)
    results = [host.predict(row["path"])[0] for row in rows]
    assert (status, len(rows)) == (0, 40)
    assert [row["prediction"] for row in rows] == [len(r.boxes) for r in results]
    assert [row["score"] for row in rows] == pytest.approx([r.score for r in results], abs=1e-2)


def test_padding_has_small_effect_on_score(detector, coco):
    host, files = YOLO(detector), list_split_files(coco, "val")
    single_scores = np.array([host.predict(file, imgsz=SIZE)[0].score for file in files])
    batch_scores = np.array([r.score for r in host.predict(files, imgsz=SIZE)])
    assert abs(np.mean(single_scores - batch_scores)) < 0.1 * single_scores.std()
    assert np.corrcoef(single_scores, batch_scores)[0, 1] > 0.95


def test_evaluate_accepts_data_yaml(detector, coco, run_cli, tmp_path):
    options = "--attacks", "fgsm,cw", "--budgets", 16, "--attacked", 4, "--clean", 12
    outputs = "-o", tmp_path / "r.json", "-o", tmp_path / "r.html"
    status, stdout, _ = run_cli("evaluate", detector, coco, *options, *outputs)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (status, "mAP50-95" in stdout) == (0, True)
    assert report["accuracy"]["after"]["map50"] > 0.1
    assert report["attacks"][0]["detectors"]["score"]["auroc"] == 1
    assert report["attacks"][1]["success"] > 0


def test_export_matches_predict_at_another_batch_size(detector, batch, run_cli):
    assert run_cli("export", detector)[0] == 0
    x = batch[0][:3]
    session = onnxruntime.InferenceSession(detector.with_suffix(".onnx"))
    actual = map(torch.from_numpy, session.run(None, {"images": x.numpy()}))
    result = libre.predict(YOLO(detector).model, x)
    assert_close(
        [*actual],
        [result.output[0], result.uncertainty, result.score, result.flagged],
        atol=1e-2,
        rtol=1e-3,
    )
    assert "--overwrite" in str(run_cli("export", detector))


def test_invalid_checkpoint_error_names_cause(yolov8n, detector, coco, run_cli, tmp_path):
    (tmp_path / "partial.pt").write_bytes(detector.read_bytes()[:9999])
    torch.save({"fc.weight": torch.ones(1)}, tmp_path / "state.pt")
    for arguments, cause in [
        (("scan", yolov8n, coco), "is a plain model"),
        (("scan", tmp_path / "partial.pt", coco), "truncated"),
        (("scan", tmp_path / "missing.pt", coco), "no checkpoint file"),
        (("scan", tmp_path / "state.pt", coco), "no YOLO model"),
        (("calibrate", detector, coco, "-o", tmp_path / "d.safetensors"), "Use .pt"),
        (("calibrate", detector, coco, "--repo", tmp_path), "not a YOLOv5 checkout"),
        (("evaluate", detector, coco, "--attacks", "targeted-pgd"), "for classifiers"),
    ]:
        status, _, stderr = run_cli(*arguments)
        assert (status, cause in stderr) == (2, True), stderr
