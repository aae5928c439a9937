"""The `libre-plug` commands. Slow imports are local, so that `--help` stays fast."""

import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from typer import Argument, Option

import libre_plug as libre
from libre_plug.cli.exits import exit_on_error
from libre_plug.cli.outputs import DEMO_PATH, check_overwrite, is_demo_figure, is_report
from libre_plug.cli.scan import scan_files
from libre_plug.cli.sources import (
    Source,
    list_split_files,
    move_to_device,
    open_for_inference,
    select_distinct_files,
    set_resizing,
)
from libre_plug.conversion.host import HostCheckpoint, ReadOptions
from libre_plug.conversion.state import get_converted_model, is_converted, require_pixel_scale
from libre_plug.data.images import list_images
from libre_plug.errors import require
from libre_plug.evaluation import check_report_path
from libre_plug.inference.loader import FileLoader, get_preprocessing
from libre_plug.scoring.calibration import count_required_images
from libre_plug.tasks import EmbeddingTask, create_task
from libre_plug.training.shared.feature_buffer import MIN_IMAGE_COUNT
from libre_plug.utils.console import print_output

_MAX_HOLDOUT_COUNT = 5000

app = typer.Typer(
    help="Let a classifier, YOLO detector or face model say that its input has been tampered with.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

# Assignments, since typer does not resolve `type` aliases.
Checkpoint = Annotated[Path, Argument(help="From `refine`, save() or a YOLO trainer.")]
Data = Annotated[Path, Argument(help="A directory of clean images, or a YOLO data YAML.")]
Repo = Annotated[Path | None, Option(help="Your YOLOv5 checkout, for classic weights.")]
ImageSize = Annotated[int | None, Option(help="A YOLO model's image size. By default the file's.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output.")]
Device = Annotated[str | None, Option(help="By default cuda if available, else cpu.")]
AllowOutliers = Annotated[
    bool, Option("--allow-outliers", help="Calibrate on constant or attack-like images too.")
]
Resize = Annotated[int | None, Option(min=1, help="A classifier's side before the centre crop.")]
Interpolation = Annotated[str | None, Option(help="Of --resize: bilinear, bicubic, ...")]
CropMode = Annotated[str | None, Option(help="Of --resize: center, squash or border.")]


def _register_command(function: Callable[..., None]) -> Callable[..., None]:
    """Handle errors inside typer, which would hide Ctrl-C's notes and exit with 1 for a pipe."""
    return app.command()(exit_on_error()(function))


@_register_command
def refine(
    model: Annotated[str, Argument(help="resnet18.tv_in1k, best.pt, w600k_r50.onnx")],
    data: Data,
    out: Annotated[Path | None, Option("--out", "-o", help="detector.safetensors or .pt")] = None,
    weights: Annotated[Path | None, Option(help="Replaces the published weights.")] = None,
    false_alarm_rate: Annotated[float, Option(help="Fraction of clean images flagged.")] = 0.05,
    holdout: Annotated[float, Option(min=0, max=1, help="Fraction kept for calibration.")] = 0.2,
    mean: Annotated[str | None, Option(help="Your normalisation: 0.5,0.5,0.5")] = None,
    std: Annotated[str | None, Option(help="Required with --mean.")] = None,
    input_size: Annotated[int | None, Option(min=1, help="A classifier's input side.")] = None,
    resize: Resize = None,
    interpolation: Interpolation = None,
    crop_mode: CropMode = None,
    allow_outliers: AllowOutliers = False,
    resume: Annotated[Path | None, Option(help="The progress file to write or continue.")] = None,
    overwrite: Overwrite = False,
    imgsz: ImageSize = None,
    repo: Repo = None,
    seed: int = 0,
    device: Device = None,
) -> None:
    """Fit a detector to a model, calibrate it on held-out images, and save it."""
    source = Source.from_model_name(model)
    source.check_options(
        weights=weights, mean=mean, std=std, imgsz=imgsz, input_size=input_size, repo=repo
    )
    check_overwrite(out := source.resolve_output_path(out), overwrite)
    scale = _parse_pixel_scale(mean, std) if mean or std else None
    files = list_split_files(data, "train", repo=repo) or list_images(data)
    required_count = count_required_images(false_alarm_rate)
    _check_holdout(data, len(files), required_count)
    checkpoint = source.read_model(ReadOptions(weights, repo, imgsz or input_size, scale))
    if not is_converted(network := checkpoint.model):
        checkpoint.options.update({"pixel_scale": scale} if scale else {})
        libre.attach(network, seed=seed, **checkpoint.options)
    set_resizing(move_to_device(network, device), resize, interpolation, crop_mode)
    files = select_distinct_files(network, files)
    random.Random(seed).shuffle(files)
    holdout_count = max(min(round(holdout * len(files)), _MAX_HOLDOUT_COUNT), required_count)
    if create_task(network).uses_identity_labels and len(files) > holdout_count:
        holdout_count = hold_out_directories(files, holdout_count)
    _check_holdout(data, len(files), holdout_count)
    libre.refine(network, FileLoader(network, files[holdout_count:]), seed=seed, resume=resume)
    print_output(f"Refined on {len(files) - holdout_count} files.")
    held_out = files[:holdout_count]
    _calibrate_and_save(source, checkpoint, held_out, false_alarm_rate, allow_outliers, out)


@_register_command
def calibrate(
    checkpoint: Checkpoint,
    data: Data,
    false_alarm_rate: Annotated[float | None, Option(help="By default unchanged.")] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="By default in place.")] = None,
    overwrite: Overwrite = False,
    allow_outliers: AllowOutliers = False,
    resize: Resize = None,
    interpolation: Interpolation = None,
    crop_mode: CropMode = None,
    imgsz: ImageSize = None,
    repo: Repo = None,
    device: Device = None,
) -> None:
    """Set the threshold again, from clean images that refinement has not seen."""
    source = Source.from_detector_path(checkpoint)
    out = source.resolve_output_path(out or checkpoint)
    check_overwrite(out, overwrite, lambda path: path.resolve() == checkpoint.resolve())
    source.check_options(imgsz=imgsz)
    detector = source.read_detector(ReadOptions(repo=repo, image_size=imgsz), device)
    if false_alarm_rate is None:
        previous = get_converted_model(detector.model).state.calibration
        false_alarm_rate = previous.false_alarm_rate if previous else 0.05
    files = list_split_files(data, "val", repo=repo) or list_images(data)
    set_resizing(detector.model, resize, interpolation, crop_mode)
    files = select_distinct_files(detector.model, files)
    require(bool(files), f"{data} has no readable image. Check the files.")
    _calibrate_and_save(source, detector, files, false_alarm_rate, allow_outliers, out)


@_register_command
def scan(
    checkpoint: Checkpoint,
    paths: Annotated[list[Path], Argument(help="Image files, or directories of them.")],
    output_format: Annotated[Literal["table", "csv", "json"], Option("--format")] = "table",
    resize: Resize = None,
    interpolation: Interpolation = None,
    crop_mode: CropMode = None,
    repo: Repo = None,
    device: Device = None,
) -> None:
    """Print prediction, score and verdict for each image. Exits with 1 if one is not scored."""
    model = open_for_inference(checkpoint, repo, device)
    set_resizing(model, resize, interpolation, crop_mode)
    groups = [list_split_files(path, "test", "val", repo=repo) or [path] for path in paths]
    if not scan_files(model, [path for group in groups for path in group], output_format):
        sys.exit(1)


@_register_command
def evaluate(
    checkpoint: Checkpoint,
    data: Annotated[Path, Argument(help="Unseen images, ideally in class directories, or a YAML.")],
    out: Annotated[list[Path] | None, Option("--out", "-o", help=".html, .json, or both.")] = None,
    pairs: Annotated[Path | None, Option(help="LFW-format pairs, for faces.")] = None,
    attacks: Annotated[str | None, Option(help="fgsm,pgd,adaptive-pgd, ...")] = None,
    budgets: Annotated[str | None, Option(help="In grey levels: 4,16 or 4/255,16/255")] = None,
    full: Annotated[bool, Option("--full", help="Every attack and budget. Slow.")] = False,
    clean: Annotated[int, Option(help="The maximum number of clean images.")] = 500,
    attacked: Annotated[int | None, Option(help="The number of images per attack.")] = None,
    surrogate: Annotated[str | None, Option(help="A model for transfer attacks.")] = None,
    cache: Annotated[Path | None, Option(help="Keep attacked images in this directory.")] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Store no attacked images.")] = False,
    overwrite: Overwrite = False,
    resize: Resize = None,
    interpolation: Interpolation = None,
    crop_mode: CropMode = None,
    repo: Repo = None,
    seed: int = 0,
    device: Device = None,
) -> None:
    """Attack the detector and report its detection metrics. An interrupted run resumes."""
    from libre_plug.cli.labels import create_label_reader

    report_paths = [check_report_path(path) for path in out or ()]
    for path in report_paths:
        check_overwrite(path, overwrite, is_report)
    eps = None if budgets is None else _parse_budgets(budgets)
    files = list_split_files(data, "test", "val", repo=repo) or list_images(data)
    random.Random(seed).shuffle(files)
    model, surrogate_model = open_for_inference(checkpoint, repo, device), None
    set_resizing(model, resize, interpolation, crop_mode)
    needs_pairs = isinstance(create_task(model), EmbeddingTask)
    require(bool(pairs) == needs_pairs, "A face model needs --pairs FILE, and no other takes it.")
    if surrogate:
        surrogate_file = Source.from_model_name(surrogate).read_model(ReadOptions(repo=repo))
        surrogate_model = move_to_device(surrogate_file.model, device)
    report = libre.evaluate(
        model,
        libre.Pairs.read(pairs, data, get_preprocessing(model).size)
        if pairs
        else FileLoader(model, files, create_label_reader(model, data, files)),
        attacks=[name.strip() for name in attacks.split(",")] if attacks else None,
        budgets=eps,
        full=full,
        clean=clean,
        attacked=attacked,
        surrogate=surrogate_model,
        cache=not no_cache and (cache or True),
        seed=seed,
    )
    print_output(str(report))
    for path in report_paths:
        report.save(path)
        print_output(f"Saved {path}")


@_register_command
def export(
    checkpoint: Checkpoint,
    out: Annotated[Path | None, Option("--out", "-o", help="By default CHECKPOINT.onnx")] = None,
    overwrite: Overwrite = False,
    repo: Repo = None,
) -> None:
    """Write an ONNX graph with the model's output, `uncertainty`, `score` and `flagged`."""
    check_overwrite(out := out or checkpoint.with_suffix(".onnx"), overwrite)
    model = open_for_inference(checkpoint, repo, "cpu")
    pixels = torch.zeros(1, *get_preprocessing(model).shape)
    libre.export_onnx(model, out, require_pixel_scale(model).to_input(pixels))
    print_output(f"Saved {out}")


@_register_command
def demo(
    out: Annotated[Path, Option("--out", "-o", help="The figure.")] = DEMO_PATH,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Refine a ResNet-18 on a few sample photographs, attack others, and show the verdicts."""
    from libre_plug.cli.demo import run_demo

    check_overwrite(out, overwrite, is_demo_figure)
    run_demo(out, device)


def main() -> None:
    # By default ultralytics logs to standard output, uses the network and installs packages.
    for key, value in {"VERBOSE": "false", "OFFLINE": "true", "AUTOINSTALL": "false"}.items():
        os.environ.setdefault(f"YOLO_{key}", value)
    with exit_on_error():
        app()


def hold_out_directories(files: list[Path], min_count: int) -> int:
    """Group `files` by directory, in place. Return a count >= `min_count` that splits no group."""
    indices = {parent: i for i, parent in enumerate(dict.fromkeys(file.parent for file in files))}
    if len(indices) == 1:
        return min_count
    files.sort(key=lambda file: indices[file.parent])
    return sum(indices[file.parent] <= indices[files[min_count - 1].parent] for file in files)


def _check_holdout(data: Path, file_count: int, holdout_count: int) -> None:
    if file_count < (required_count := holdout_count + MIN_IMAGE_COUNT):
        raise libre.InputError(
            f"{data} has {file_count} distinct images and needs at least {required_count}: "
            f"calibration alone takes {holdout_count}, and refinement {MIN_IMAGE_COUNT}. "
            "Add images (a few hundred work well), or raise --false-alarm-rate or lower --holdout."
        )


def _parse_pixel_scale(mean: str | None, std: str | None) -> libre.PixelScale:
    try:
        return libre.PixelScale(*(tuple(map(float, (x or "").split(","))) for x in (mean, std)))
    except ValueError as error:
        message = f"--mean and --std must both be given, like 0.5,0.5,0.5, got {mean} and {std}."
        raise libre.InputError(message) from error


def _parse_budgets(text: str) -> list[float]:
    try:
        levels = [float(part.strip().removesuffix("/255")) for part in text.split(",")]
    except ValueError:
        levels = [0.0]
    if not all(1 <= level <= 255 for level in levels):
        raise libre.InputError(f"--budgets must be grey levels from 1 to 255, got {text!r}.")
    return [level / 255 for level in levels]


def _calibrate_and_save(
    source: Source,
    detector: HostCheckpoint,
    files: list[Path],
    rate: float,
    allow_outliers: bool,
    path: Path,
) -> None:
    loader = FileLoader(detector.model, files)
    calibration = libre.calibrate(detector.model, loader, rate, allow_outliers=allow_outliers)
    source.write_detector(detector, path)
    print_output(
        f"Calibrated on {len(calibration.scores)} images: a score above "
        f"{calibration.threshold:.4g} is flagged, for {rate:.1%} false alarms.\nSaved {path}"
    )
