"""The commands, on a torchvision ResNet with random weights and crops of a photograph."""

import csv
import io
import json
import shutil
from unittest.mock import patch

import pytest
import torch
import torchvision
from commands import invoke_cli
from PIL import Image

import libre_plug as libre
from libre_plug.adapters import classifier
from libre_plug.cli.demo_photographs import load_photograph
from libre_plug.cli.labels import infer_directory_labels
from libre_plug.cli.outputs import is_demo_figure
from libre_plug.data.images import read_image
from libre_plug.inference.checkpoint import read_header

PREPROCESSING = libre.Preprocessing(48, 55)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("cli")
    (workspace / "photos").mkdir()
    photograph = load_photograph("astronaut").resize((512, 512))
    for i in range(25):
        box = 8 * i, 10 * i, 8 * i + 300, 10 * i + 260
        photograph.crop(box).save(workspace / f"photos/{i}.png")
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18(num_classes=7).state_dict(), workspace / "weights.pt")
    options = "--weights", workspace / "weights.pt", "-o", workspace / "d.safetensors"
    flags = ["--false-alarm-rate=0.1", "--input-size=48", "--resize=55", "--interpolation=bilinear"]
    with patch("libre_plug.training.shared.learning._MAX_STEP_COUNT", 20):
        status = invoke_cli(
            "refine", "torchvision/resnet18", workspace / "photos", *options, *flags
        )
    assert status == 0
    return workspace


def test_refine_calibrates_on_held_out_images(workspace):
    model = libre.load(torchvision.models.resnet18(num_classes=7), workspace / "d.safetensors")
    assert len(read_header(workspace / "d.safetensors").calibration.scores) == 9
    assert model.layer1[1].libre_sample_count == 2 * 16  # With their mirror images.


def test_scan_matches_predict_in_every_format(workspace, run_cli):
    files = sorted((workspace / "photos").iterdir())
    model = libre.load(torchvision.models.resnet18(num_classes=7), workspace / "d.safetensors")
    pixels = torch.stack([read_image(file, PREPROCESSING) for file in files])
    expected = libre.predict(model, classifier.IMAGENET.to_input(pixels))

    command = "scan", workspace / "d.safetensors", workspace / "photos"
    status, stdout, _ = run_cli(*command, "--format", "json")
    rows = json.loads(stdout)
    assert status == 0
    assert [row["path"] for row in rows] == list(map(str, files))
    assert [row["prediction"] for row in rows] == expected.output.argmax(1).tolist()
    assert [row["score"] for row in rows] == pytest.approx(expected.score.tolist(), abs=1e-2)
    csv_rows = list(csv.DictReader(io.StringIO(run_cli(*command, "--format", "csv")[1])))
    assert [row["flagged"] == "True" for row in csv_rows] == [row["flagged"] for row in rows]
    assert run_cli(*command)[1].count("FLAGGED") == sum(row["flagged"] for row in rows)


def test_scan_reports_unreadable_files_and_continues(workspace, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "truncated.png").write_bytes((workspace / "photos/0.png").read_bytes()[:999])
    shutil.copy(workspace / "photos/0.png", "=1+1,\x1b.png")
    paths = "truncated.png", "missing.jpg", "empty", "=1+1,\x1b.png"
    status, stdout, stderr = run_cli("scan", workspace / "d.safetensors", *paths, "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(stdout)))
    assert status == 1
    assert [bool(row["error"]) for row in rows] == [True, True, True, False]
    assert rows[3]["path"] == "./=1+1,\\x1b.png"
    assert "truncated.png cannot be read" in stderr
    assert "1 scanned" in stderr


def test_calibrate_excludes_refinement_images_and_keeps_rate(workspace, run_cli, tmp_path):
    path = shutil.copy(workspace / "d.safetensors", tmp_path)
    photos = shutil.copytree(workspace / "photos", tmp_path / "photos")
    load_photograph("coffee").save(photos / "new.png")
    assert run_cli("calibrate", path, photos, "--allow-outliers")[0] == 0
    calibration = read_header(path).calibration
    assert (len(calibration.scores), calibration.false_alarm_rate) == (10, 0.1)


def test_scan_opens_torchvision_model_saved_from_python(workspace, run_cli, tmp_path):
    classes = ["ant", "bee", "cat"]
    model = classifier.attach(torchvision.models.resnet34(num_classes=3), classes=classes)
    model.fc.bias.data = torch.tensor([0.0, 1e6, 0.0])
    x = classifier.IMAGENET.to_input(torch.rand(35, 3, 32, 32))
    with patch("libre_plug.training.shared.learning._MAX_STEP_COUNT", 20):
        libre.calibrate(libre.refine(model, x[:16]), x[16:])
    libre.save(model, tmp_path / "d")
    options = "--format", "json", "--resize", 36, "--interpolation", "bilinear"
    status, stdout, _ = run_cli("scan", tmp_path / "d", workspace / "photos/0.png", *options)
    assert status == 0
    (row,) = json.loads(stdout)
    pixels = read_image(workspace / "photos/0.png", libre.Preprocessing(32, 36))
    expected = libre.predict(model, classifier.IMAGENET.to_input(pixels[None]))
    assert (row["prediction"], row["label"]) == (1, "bee")
    assert row["score"] == pytest.approx(expected.score.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("refine resnet81 photos --false-alarm-rate 0.1", "Did you mean resnet18"),
        ("refine hf-hub:timm/resnet18 photos --false-alarm-rate 0.1", "not a timm or torchvision"),
        ("refine resnet50 photos --false-alarm-rate 0.1 --weights weights.pt", "does not fit"),
        ("refine resnet18 photos --false-alarm-rate 0.1 --weights photos/0.png", "state_dict"),
        ("refine resnet18 photos", "needs at least 35: calibration alone takes 19"),
        ("refine resnet18 photos --false-alarm-rate 0.1 --weights weights.pt", "resnet18.tv_in1k"),
        ("refine resnet18.none photos --false-alarm-rate 0.1", "Check the name"),
        ("refine resnet18 missing", "not a directory that contains images"),
        ("refine resnet18 photos --mean 0.5", "must both be given"),
        ("refine resnet18 photos -o d.safetensors", "--overwrite"),
        ("refine resnet18 photos -o missing/d.safetensors", "Cannot write"),
        ("refine resnet18 photos -o new.pt", "Use .safetensors"),
        ("refine resnet18 photos --imgsz 64", "--imgsz does not apply"),
        ("refine face.onnx photos --weights weights.pt", "--weights does not apply"),
        ("calibrate d.safetensors photos --imgsz 64", "--imgsz does not apply"),
        ("calibrate d.safetensors photos --false-alarm-rate 0.01", "at least 99"),
        ("evaluate d.safetensors photos --budgets 0.03", "grey levels"),
        ("evaluate d.safetensors photos -o report.pdf", ".json or .html"),
        ("scan weights.pt photos", "holds no YOLO model"),
        ("scan d.safetensors photos --device gpu", "not usable"),
    ],
)
def test_invalid_input_prints_error_and_changes_no_file(
    workspace, run_cli, monkeypatch, line, message
):
    monkeypatch.chdir(workspace)
    before = {path: path.stat().st_mtime_ns for path in workspace.rglob("*")}
    status, stdout, stderr = run_cli(*line.split())
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert {path: path.stat().st_mtime_ns for path in workspace.rglob("*")} == before


def test_demo_detects_attacks_and_saves_figure(run_cli, tmp_path, monkeypatch):
    for split, crops in {"REFINEMENT": 8, "CALIBRATION": 4, "TEST": 2}.items():
        monkeypatch.setattr(f"libre_plug.cli.demo._{split}_CROPS", crops)
    status, stdout, _ = run_cli("demo", "-o", tmp_path / "demo.png")
    aurocs = [float(line.split()[-1]) for line in stdout.splitlines() if "/255" in line]
    assert status == 0
    assert len(aurocs) == 4
    assert min(aurocs) > 0.9
    assert "only illustrate" in stdout
    with Image.open(tmp_path / "demo.png") as figure:
        assert min(figure.size) > 800
    assert is_demo_figure(tmp_path / "demo.png")


def test_evaluate_reports_accuracy_on_directory_labels(workspace, run_cli, tmp_path):
    files = [tmp_path / f"{i}.png" for i in range(4)]
    for file, name in zip(files, ("coffee", "chelsea", "rocket", "china"), strict=True):
        load_photograph(name).save(file)
    model = libre.load(torchvision.models.resnet18(num_classes=7), workspace / "d.safetensors")
    pixels = torch.stack([read_image(file, PREPROCESSING) for file in files])
    labels = libre.predict(model, classifier.IMAGENET.to_input(pixels)).output.argmax(1)
    labels[0] = (labels[0] + 1) % 7  # The model gets three of the four labels right.
    for file, label in zip(files, labels.tolist(), strict=True):
        (directory := tmp_path / f"val/{label}").mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory)
    outputs = "-o", tmp_path / "r.json", "-o", tmp_path / "r.html", "--cache", tmp_path / "cache"
    options = "--attacks", "fgsm, fgsm-l2", "--budgets", "8/255", *outputs
    status, stdout, _ = run_cli("evaluate", workspace / "d.safetensors", tmp_path / "val", *options)
    record = json.loads((tmp_path / "r.json").read_text())
    assert status == 0
    assert [(r["name"], r["eps"]) for r in record["attacks"]] == [
        ("fgsm", 8 / 255),
        ("fgsm-l2", 8 / 255),
    ]
    assert record["accuracy"]["before"]["top1"] == record["accuracy"]["after"]["top1"] == 0.75
    assert "KD and LID are omitted" in stdout
    assert "ROC curves" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("directories", "class_count", "classes", "expected"),
    [
        (["n01443537", "n15075141"], 1000, None, [1, 999]),
        (["10", "2"], 11, None, [10, 2]),
        (["10", "2"], 2, ["10", "2"], [0, 1]),
        (["1", "2"], 2, None, None),
        (["dog"], 2, ["cat", "dog"], [1]),
        (["dog", "cat"], 2, None, [1, 0]),
        (["dog", "cat"], 3, None, None),
        (["."], 1, None, None),
    ],
)
def test_class_directories_never_shift_labels(
    tmp_path, directories, class_count, classes, expected
):
    labels = infer_directory_labels(
        tmp_path, [tmp_path / name / "a.png" for name in directories], class_count, classes
    )
    assert (labels and list(labels.values())) == expected
