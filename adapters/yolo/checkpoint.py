"""The `.pt` files of classic YOLOv5 and of ultralytics. They are pickles: reading one runs code."""

import copy
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from libre_plug.adapters.yolo import structure
from libre_plug.conversion.host import HostCheckpoint
from libre_plug.conversion.state import get_converted_model, is_converted
from libre_plug.data.images import Preprocessing
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import CheckpointError, InputError, require, require_extra
from libre_plug.utils.files import PathLike, atomic_write


def read_checkpoint(path: PathLike, repo: PathLike | None = None) -> HostCheckpoint:
    """Return the model that the host predicts with, in float32.

    Nothing is downloaded or installed. A classic file needs `repo`, its checkout.
    """
    if not Path(path).is_file():
        raise CheckpointError(f"There is no checkpoint file {path}. Check the path.")
    with require_extra("yolo"):
        from ultralytics.nn.tasks import temporary_modules, torch_safe_load
    if repo is not None:
        if not Path(repo, "models", "yolo.py").is_file():
            raise InputError(f"{repo} is not a YOLOv5 checkout: it has no models/yolo.py.")
        sys.path.insert(0, os.path.abspath(repo))
    local_path_type = f"pathlib.{type(Path()).__name__}"
    replacements = {
        # The host's loader would rename and download files, and install missing modules.
        "ultralytics.utils.downloads.attempt_download_asset": "builtins.str",
        "ultralytics.nn.tasks.torch_load": f"{__name__}._load_record",
        # It maps another system's paths, but not under the module name of Python 3.13.
        "pathlib._local.PosixPath": local_path_type,
        "pathlib._local.WindowsPath": local_path_type,
    }
    with temporary_modules(attributes=replacements):
        record, _ = torch_safe_load(os.fspath(path))
    model = record.get(_get_model_key(record))
    if not isinstance(model, nn.Module) or not structure.get_layers(model):
        raise CheckpointError(
            f"{path} holds no YOLO model. For a classifier, give its name and --weights."
        )
    _upgrade_modules(model)
    return HostCheckpoint(model.float().eval(), record=record)


def _load_record(path: str, weights_only: bool = False, **options: Any) -> dict[str, Any]:
    """Call `torch.load`, and raise only errors that the host's loader does not handle."""
    try:
        record = torch.load(path, weights_only=weights_only, **options)
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"{path} is a classic YOLOv5 checkpoint. Pass its checkout with --repo."
            if (error.name or "").partition(".")[0] == "models"
            else f"{path} needs the module {error.name}. Install it, or load and save the "
            "file with the host's current release."
        ) from error
    except Exception as error:  # Unpickling can fail in any way.
        raise CheckpointError(
            f"ULTRALYTICS_SAFE_LOAD refuses {path}. Unset it if you trust the file."
            if weights_only and isinstance(error, pickle.UnpicklingError)
            else f"{path} is truncated, damaged or not a YOLO checkpoint ({error}). Copy it again."
        ) from error
    return record if isinstance(record, dict) else {}


def _upgrade_modules(model: nn.Module) -> None:
    """Update the layers of earlier releases, as both hosts do after unpickling."""
    head = structure.get_layers(model)[-1]
    if hasattr(head, "anchor_grid"):  # Once a buffer. Cached grids may follow an earlier formula.
        del head.anchor_grid
        head.grid, head.anchor_grid = [torch.empty(0)] * head.nl, [torch.empty(0)] * head.nl
    for module in model.modules():
        if isinstance(module, nn.Upsample):
            vars(module).setdefault("recompute_scale_factor", None)
        elif isinstance(module, nn.Hardswish):
            vars(module).setdefault("inplace", True)


def write_checkpoint(checkpoint: HostCheckpoint, path: PathLike) -> None:
    """Store the model in half precision, as the hosts do, unless that would change a weight."""
    model: Any = copy.deepcopy(checkpoint.model)
    model.to("cpu", memory_format=torch.contiguous_format)
    if all(weight.half().float().equal(weight) for weight in model.parameters()):
        model.half()
    record = checkpoint.record | {_get_model_key(checkpoint.record): model}
    if structure.is_ultralytics_instance(model) and (size := get_calibrated_size(model)):
        record["train_args"] = {**(record.get("train_args") or {}), "imgsz": size}
    with atomic_write(path) as temporary_path:
        torch.save(record, temporary_path)


def get_calibrated_size(model: nn.Module) -> int | None:
    """Return the long side of the latest calibration, if there is one."""
    calibration = get_converted_model(model).state.calibration if is_converted(model) else None
    return calibration.shapes[1][-1] if calibration else None


def create_preprocessing(model: nn.Module, size: int) -> Preprocessing:
    """Return the letterbox of the hosts' predictors, with `size` rounded up to the stride."""
    require(0 < size <= 8192, f"The image size must be from 1 to 8192, got {size}.")
    stride = structure.get_stride(model)
    size = -(-size // stride) * stride
    channels = 1 if structure.get_channel_count(model) == 1 else 3
    return Preprocessing(size, size, letterbox=stride, channels=channels)


def set_image_size(checkpoint: HostCheckpoint, size: int | None) -> None:
    """Record the preprocessing for `size`: by default the calibrated size, or the trained one."""
    model, record = checkpoint.model, checkpoint.record
    if size is None and (size := get_calibrated_size(model)) is None:
        sides = (record.get("train_args") or record.get("opt") or {}).get("imgsz", 640)
        size = max(sides) if isinstance(sides, list | tuple) else sides
    checkpoint.options["preprocessing"] = create_preprocessing(model, size)
    if is_converted(model):
        get_converted_model(model).update_config(pixel_scale=PixelScale(), **checkpoint.options)


def _get_model_key(record: dict[str, Any]) -> str:
    return "ema" if record.get("ema") else "model"
