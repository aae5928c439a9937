"""The commands lose no file or progress, report every failure, and keep copies in one split."""

import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import timm
import tiny
import torch
import torchvision
from commands import invoke_cli, save_detector, write_images
from PIL import Image
from scipy.stats import betabinom
from toy_host import ARCHITECTURE, ToyRegressor
from toy_task import CountingTask  # noqa: F401

import libre_plug as libre
from libre_plug.inference.checkpoint import read_header
from libre_plug.inference.loader import FileLoader
from libre_plug.training.progress import ProgressFile


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    save_detector(directory / "d.safetensors")
    write_images(directory / "clean", tiny.create_images(40, seed=3, side=32))
    (directory / "clean/notes.txt").write_text("not an image")
    return directory


@pytest.fixture(autouse=True)
def _enter_workspace(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "workspace"))
    monkeypatch.setattr("libre_plug.training.shared.learning._MAX_STEP_COUNT", 20)


EVALUATE = "evaluate d.safetensors clean --attacks fgsm --budgets 8 --attacked 2 --clean 2"


@pytest.mark.parametrize(
    "line",
    [
        "calibrate d.safetensors clean -o other.safetensors",
        f"{EVALUATE} -o package.json",
        f"{EVALUATE} -o index.html",
        "demo -o photo.png",
        "demo -o libre-demo.png",
    ],
)
def test_unrelated_file_is_not_replaced(run_cli, line):
    (path := Path(line.split()[-1])).write_text('{"model": 1}')
    status, _, stderr = run_cli(*line.split())
    assert (status, "--overwrite" in stderr, path.read_text()) == (2, True, '{"model": 1}')


def test_calibrate_replaces_own_checkpoint_or_with_overwrite(run_cli):
    Path("other").write_text("unrelated")
    for output in ("d.safetensors",), ("other", "--overwrite"):
        assert run_cli("calibrate", "d.safetensors", "clean", "-o", *output)[0] == 0
        assert len(read_header(output[0]).calibration.scores) == 40


def test_evaluate_replaces_its_earlier_reports(run_cli):
    line = f"{EVALUATE} --no-cache -o r.json -o r.html"
    assert [run_cli(*line.split())[0] for _ in range(2)] == [0, 0]


def test_output_that_is_no_regular_file_is_refused(run_cli):
    os.mkfifo("fifo")
    assert run_cli("calibrate", "d.safetensors", "clean", "-o", "fifo", "--overwrite")[0] == 2
    assert Path("fifo").is_fifo()


def test_modified_architecture_is_refused(run_cli):
    model = timm.create_model("test_resnet", num_classes=5)
    model.maxpool = torch.nn.Identity()
    save_detector(path := Path("modified"), model)
    content = path.read_bytes()
    status, _, stderr = run_cli("calibrate", path, "clean")
    assert (status, "was modified" in stderr, path.read_bytes()) == (2, True, content)


def test_unnamed_architecture_is_chosen_by_its_outputs(run_cli, monkeypatch):
    def build_resnet(name, weights=None, num_classes=3):
        model = torchvision.models.ResNet(
            torchvision.models.resnet.BasicBlock, [1] * 4, num_classes
        )
        model.maxpool = torch.nn.Identity() if name == "resnet34" else model.maxpool
        return model

    save_detector("unnamed", build_resnet("resnet34"), side=32)
    monkeypatch.setattr(torchvision.models, "get_model", build_resnet)
    monkeypatch.setattr(torchvision.models, "list_models", lambda _: ["resnet18", "resnet34"])
    assert run_cli("calibrate", "unnamed", "clean")[0] == 0
    assert read_header("unnamed").config.architecture == "torchvision/resnet34"


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), EOFError("Cause")])
def test_failed_write_gives_status_2_and_keeps_checkpoint(run_cli, monkeypatch, error):
    content = Path("d.safetensors").read_bytes()
    monkeypatch.setattr(os, "fsync", Mock(side_effect=error))
    status, _, stderr = run_cli("calibrate", "d.safetensors", "clean")
    assert (status, str(error) in stderr) == (2, True)
    assert Path("d.safetensors").read_bytes() == content


@pytest.mark.parametrize("cause", ["No space left", "Broken pipe"])
def test_unwritable_stdout_gives_status_2(capsys, monkeypatch, cause):
    target = "/dev/full"
    if cause == "Broken pipe":
        reader, target = os.pipe()
        os.close(reader)
    elif not os.path.exists(target):
        pytest.skip("needs /dev/full")
    with open(target, "w") as stream, monkeypatch.context() as context:
        context.setattr(sys, "stdout", stream)
        assert invoke_cli("scan", "d.safetensors", "clean") == 2
    assert cause in capsys.readouterr().err


def test_interrupted_refine_resumes_to_same_detector(run_cli, monkeypatch, tmp_path):
    def run_refine(*options):
        torch.manual_seed(0)  # The toy host's weights are random.
        return run_cli("refine", ARCHITECTURE, "clean", *options)

    def interrupt(progress_file, _):
        progress_file.step_count += 1
        raise KeyboardInterrupt

    with monkeypatch.context() as context:
        context.setattr(ProgressFile, "complete_step", interrupt)
        context.setattr("tempfile.tempdir", str(tmp_path))
        status, _, stderr = run_refine()
    progress_path = Path(stderr.split("--resume ")[1].strip())
    assert (status, progress_path.exists()) == (130, True)
    assert run_refine("--resume", progress_path, "-o", "resumed")[0] == 0
    assert not progress_path.exists()
    assert run_refine("-o", "whole")[0] == 0
    assert read_header("resumed").calibration == read_header("whole").calibration


@pytest.mark.parametrize("line", ["calibrate d.safetensors clean", f"refine {ARCHITECTURE} clean"])
def test_allow_outliers_accepts_constant_images(run_cli, line):
    for level in range(0, 256, 12):
        Image.new("L", (32, 32), level).save(f"clean/constant{level}.png")
    status, _, stderr = run_cli(*line.split())
    assert (status, "clean/constant" in stderr) == (2, True)
    assert run_cli(*line.split(), "--allow-outliers")[0] == 0


def write_copies(directory, count, seed=4):
    """Write `count` images, each also as an exact, a re-encoded and a resized copy."""
    for path in list(write_images(directory, tiny.create_images(count, seed, side=64)).iterdir()):
        shutil.copy(path, path.with_suffix(".copy"))
        with Image.open(path) as image:
            image.save(path.with_suffix(".jpg"), quality=90)
            image.resize((80, 80)).save(path.with_suffix(".bmp"))
    return directory


def test_false_alarm_rate_holds_with_duplicates(run_cli, monkeypatch):
    for name in "refine", "calibrate":
        monkeypatch.setattr(libre, name, Mock(wraps=getattr(libre, name)))
    options = "--false-alarm-rate", 0.1, "--holdout", 0.7
    assert run_cli("refine", ARCHITECTURE, write_copies(Path("copies"), 70), *options)[0] == 0
    refined, held_out = (
        [file.stem for file in function.call_args.args[1].files]
        for function in (libre.refine, libre.calibrate)
    )
    assert (len(held_out), len({*refined, *held_out}), len(refined)) == (49, 70, 21)

    model = libre.load(ToyRegressor(), "detector.safetensors")
    # One version of each new image, in the same mixture of encodings and sizes.
    new = write_copies(Path("new"), 300, seed=9)
    files = [new / f"{i:02}.{('png', 'jpg', 'bmp')[i % 3]}" for i in range(300)]
    alarm_count = sum(libre.predict(model, x).flagged.sum() for x, _ in FileLoader(model, files))
    # The count is binomial, with a rate that is the 5th largest of 49 uniform values.
    low, high = betabinom.interval(0.99, 300, 5, 45)
    assert low <= alarm_count <= high


def test_copies_do_not_count_toward_minimum(run_cli):
    status, _, stderr = run_cli("refine", ARCHITECTURE, write_copies(Path("copies"), 12))
    assert (status, "has 12 distinct images and needs at least 35" in stderr) == (2, True)
    assert "the data has 12" in run_cli("calibrate", "d.safetensors", "copies")[2]
