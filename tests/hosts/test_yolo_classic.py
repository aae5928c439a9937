"""The classic repository's own scripts, run from a copy of the checkout in YOLOV5_REPO."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

from libre_plug.adapters.yolo.data import list_split_files

DOCS = Path(__file__).parents[2] / "docs" / "yolo.md"
SIZE = 160


def run_python(directory, *arguments):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    return process.returncode, process.stdout, process.stderr


def check_python(directory, *arguments):
    status, stdout, stderr = run_python(directory, *arguments)
    assert status == 0, stderr[-3000:]
    return stdout


@pytest.fixture(scope="module")
def repo(classic, coco, tmp_path_factory):
    """A checkout with patched.py, which has the manual's diff, and a data set of 81 classes."""
    repo = tmp_path_factory.mktemp("classic") / "repo"
    shutil.copytree(classic[1], repo, ignore=shutil.ignore_patterns(".git", "runs"))
    source = (repo / "train.py").read_text("utf-8")
    diff = re.search(r"```diff\n(.*?)```", DOCS.read_text("utf-8"), re.DOTALL)[1]
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] == " ")
        assert source.count(old) == 1
        source = source.replace(old, "".join(line[1:] for line in lines))
    (repo / "patched.py").write_text(source, "utf-8")
    record = yaml.safe_load(coco.read_bytes())
    record |= {"path": str(coco.parent)}
    (repo / "80-classes.yaml").write_text(yaml.safe_dump(record))
    (repo / "81-classes.yaml").write_text(
        yaml.safe_dump(record | {"names": {**record["names"], 80: "x"}})
    )
    hyperparameters = yaml.safe_load((repo / "data/hyps/hyp.scratch-low.yaml").read_bytes())
    hyperparameters |= {"lr0": 0.001, "warmup_bias_lr": 0}  # The manual's values.
    (repo / "fine-tuning.yaml").write_text(yaml.safe_dump(hyperparameters))
    return repo


def run_training(repo, script, weights, name, data="80-classes.yaml", epochs=1):
    options = "--imgsz", SIZE, "--batch-size", 8, "--noplots", "--workers", 0, "--save-period", 1
    options += "--weights", weights, "--data", data, "--epochs", epochs, "--name", name
    return run_python(repo, script, *options, "--noautoanchor", "--hyp", "fine-tuning.yaml")


@pytest.fixture(scope="module")
def best_path(repo, classic):
    """The best.pt of a run of three epochs that is resumed after the first."""
    status, _, stderr = run_training(repo, "patched.py", classic[0], "first", epochs=3)
    assert status == 0, stderr[-3000:]
    weights = repo / "runs/train/first/weights"
    check_python(repo, "patched.py", "--resume", weights / "epoch0.pt")
    return weights / "best.pt"


def test_resumed_model_runs_in_val_and_detect(repo, best_path, coco):
    rows = (best_path.parents[1] / "results.csv").read_text().splitlines()
    assert len(rows) == 1 + 3 + 2
    assert float(rows[-1].split(",")[6]) > 0.1  # mAP50: the converted blocks are not random.
    check_python(
        repo, "val.py", "--weights", best_path, "--data", "80-classes.yaml", "--imgsz", SIZE
    )
    source = "--source", coco.parent / "images/val", "--nosave", "--save-txt", "--augment"
    check_python(repo, "detect.py", "--weights", best_path, "--imgsz", SIZE, *source)
    assert len(list(repo.glob("runs/detect/exp/labels/*.txt"))) > 10


def test_commands_accept_classic_checkpoint(repo, best_path, coco, tmp_path):
    status, _, stderr = run_python(tmp_path, "-m", "libre_plug", "calibrate", best_path, coco)
    assert (status, "--repo" in stderr) == (2, True)
    check_python(tmp_path, "-m", "libre_plug", "calibrate", best_path, coco, "--repo", repo)
    options = "--attacks", "fgsm", "--budgets", 16, "-o", "r.json", "--repo", repo
    # `evaluate` excludes the validation images, which set the threshold.
    (data := tmp_path / "unseen.yaml").write_text(f"path: {coco.parent}\ntest: images/train")
    check_python(tmp_path, "-m", "libre_plug", "evaluate", best_path, data, *options)
    (result,) = json.loads((tmp_path / "r.json").read_text())["attacks"]
    assert result["detectors"]["score"]["auroc"] > 0.8  # From a fit to few crops.
    scan = "scan", best_path, coco, "--repo", repo, "--format", "json"
    assert len(json.loads(check_python(tmp_path, "-m", "libre_plug", *scan))) == 40
    check_python(tmp_path, "-m", "libre_plug", "export", best_path, "--repo", repo)


def test_candidates_survive_changed_class_count(repo, best_path, coco):
    # A fit to more crops than the next run sees, which therefore must not replace it.
    refit = "refine", best_path, coco, "--false-alarm-rate", 0.1, "--repo", repo
    best_path = repo / "refitted.pt"
    check_python(repo, "-m", "libre_plug", *refit, "-o", best_path)
    assert run_training(repo, "patched.py", best_path, "extended", data="81-classes.yaml")[0] == 0
    # The EMA of a constant fit differs from it by float32 rounding.
    script = (
        "import sys, torch\n"
        "a, b = (torch.load(f, weights_only=False)['model'].model for f in sys.argv[1:])\n"
        "print(b[-1].nc, a[2].libre_directions.allclose(b[2].libre_directions, 1e-6, 0))\n"
        "print(bool(b[1].libre_sample_count > 36))"
    )
    trained_path = repo / "runs/train/extended/weights/best.pt"
    stdout = check_python(repo, "-c", script, best_path, trained_path)
    assert stdout.split() == ["81", "True", "True"]


def test_data_root_matches_classic_host(repo, tmp_path, monkeypatch):
    for root in repo / "pets", tmp_path / "pets":
        (root / "images").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(root / "images/a.png")
    (tmp_path / "d.yaml").write_text("path: pets\ntrain: images\nval: images\nnames: [cat]")
    script = (
        "import sys; sys.path.insert(0, sys.argv[1])\n"
        "from utils.general import check_dataset; print(check_dataset('d.yaml', False)['val'])"
    )
    expected = check_python(tmp_path, "-c", script, repo).splitlines()[-1]
    monkeypatch.chdir(tmp_path)
    assert list_split_files(tmp_path / "d.yaml", "val", repo=repo) == [Path(expected, "a.png")]


def test_refine_upgrades_layers_of_early_releases(classic, tmp_path):
    script = """
import sys, torch
sys.path.insert(0, sys.argv[2])
from models.experimental import attempt_load
from libre_plug.adapters.yolo.checkpoint import read_checkpoint
import libre_plug as libre

record = torch.load(sys.argv[1], weights_only=False)
head = record["model"].model[-1]
vars(record["model"].model[11]).pop("recompute_scale_factor", None)
del head.anchor_grid
head.register_buffer("anchor_grid", torch.ones(3, 1, 3, 1, 1, 2))
torch.save(record, "old.pt")
model, x = read_checkpoint("old.pt", sys.argv[2]).model, torch.rand(16, 3, 64, 64)
libre.refine(libre.attach(model), x)
expected = attempt_load("old.pt", fuse=False)(x)[0]
torch.testing.assert_close(libre.predict(model, x).output[0], expected)
"""
    check_python(tmp_path, "-c", script, *classic)


def test_stock_script_drops_detector_and_keeps_weights(repo, best_path):
    status, _, stderr = run_training(repo, "train.py", best_path, "stock")
    assert status == 0, stderr[-3000:]
    last_row = (repo / "runs/train/stock/results.csv").read_text().splitlines()[-1]
    assert float(last_row.split(",")[6]) > 0.1  # mAP50: the converted blocks are not random.
    assert b"libre_plug" not in (repo / "runs/train/stock/weights/best.pt").read_bytes()
