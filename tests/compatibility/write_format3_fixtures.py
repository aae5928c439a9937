"""Write tests/data/format3. This script runs at commit 46b7ad5 (release 0.3.1), and no later.

With that commit checked out in RELEASE and classic YOLOv5 in YOLOV5:

    PYTHONPATH=RELEASE:RELEASE/tests:YOLOV5 YOLO_OFFLINE=true YOLO_AUTOINSTALL=false \
        python tests/compatibility/write_format3_fixtures.py [CASE ...]

All weights are random and all images are synthetic. The files record what that release wrote, so
a compatibility failure is never fixed by writing them again.
"""

import copy
import json
import sys
import warnings

import tiny_faces
import torch
from format3_cases import (
    CASES,
    FALSE_ALARM_RATE,
    FIXTURE_DIRECTORY,
    ONNX_SOURCE_PATH,
    YOLO_HOSTS,
    Case,
)
from torch import nn

import libre_plug as libre

_RELEASE_VERSION = "0.3.1"
_BATCH_SIZE = 8
_CLASS_COUNT = 5
_TRAINING_STEP_COUNT = 8


def initialize_batch_norms(model: nn.Module, inputs: torch.Tensor) -> nn.Module:
    """Set the running statistics to those of `inputs`, so that random weights pass a signal."""
    momenta = {
        module: module.momentum
        for module in model.modules()
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
    }
    for batch_norm in momenta:
        batch_norm.momentum = 1.0
    with torch.no_grad():
        model.train()(inputs)
    for batch_norm, momentum in momenta.items():
        batch_norm.momentum = momentum
    return model.eval()


def write_onnx_source() -> None:
    torch.manual_seed(0)
    inputs = CASES["onnx_default"].create_clean_inputs(16, seed=100)
    backbone = initialize_batch_norms(tiny_faces.Backbone(), inputs)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(backbone, (inputs[:1],), ONNX_SOURCE_PATH, dynamo=False, opset_version=11)


def train_ema_copy(case: Case, model: nn.Module) -> nn.Module:
    """Return a deep copy whose `state_dict` was averaged in place, as the YOLO trainers do."""
    ema_model = copy.deepcopy(model).eval()
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-2)
    labels = torch.arange(_BATCH_SIZE) % _CLASS_COUNT
    for step in range(_TRAINING_STEP_COUNT + 1):
        logits = model(case.create_clean_inputs(_BATCH_SIZE, seed=10 + step))
        loss = nn.functional.cross_entropy(logits, labels) + libre.penalty(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        source_state = model.state_dict()
        for key, tensor in ema_model.state_dict().items():
            if tensor.is_floating_point():
                tensor.lerp_(source_state[key], 0.1)
    return ema_model


def create_refined_model(case: Case) -> nn.Module:
    torch.manual_seed(0)
    model = case.build_model()
    if case.host != "onnx":
        initialize_batch_norms(model, case.create_clean_inputs(16, seed=100))
    if case.host in YOLO_HOSTS:
        model.half().float()
    model = case.convert_model(model)
    if case.is_ema_copy:
        return train_ema_copy(case, model)
    if case.name.startswith("dropout"):
        return model  # Dropout has no trainable state.

    batches = case.create_clean_inputs(4 * _BATCH_SIZE, seed=0).split(_BATCH_SIZE)
    if case.name.startswith("shared") or case.name.endswith("default"):
        libre.refine(model, batches, progress=False)
    elif case.host in YOLO_HOSTS:
        libre.refine(model, batches, steps=_TRAINING_STEP_COUNT, progress=False)
        # The float16 checkpoint and the float32 files then hold the same weights.
        model.half().float()
    else:
        labels = torch.arange(_BATCH_SIZE) % _CLASS_COUNT
        labelled_batches = [(batch, labels) for batch in batches]
        libre.refine(model, labelled_batches, steps=_TRAINING_STEP_COUNT, progress=False)
    return model.eval()


def create_yolo_checkpoint(case: Case, model: nn.Module) -> dict[str, object]:
    """Return the dict that the host's trainer leaves in best.pt."""
    options_key = "train_args" if case.host == "ultralytics" else "opt"
    return {
        "epoch": -1,
        "best_fitness": None,
        "model": copy.deepcopy(model).half(),
        "ema": None,
        "updates": None,
        "optimizer": None,
        options_key: {"task": "detect", "imgsz": case.image_size},
    }


def write_case(case: Case) -> None:
    model = create_refined_model(case)
    calibration = libre.calibrate(
        model, case.create_calibration_inputs(), FALSE_ALARM_RATE, progress=False
    )
    model.to(case.dtype)
    if "safetensors" in case.file_kinds:
        libre.save(model, case.get_path("safetensors"))
    if "state_dict" in case.file_kinds:
        torch.save(model.state_dict(), case.get_path("state_dict"))
    if "save_pretrained" in case.file_kinds:
        model.save_pretrained(case.get_path("save_pretrained"))
    pickled_object = create_yolo_checkpoint(case, model) if case.host in YOLO_HOSTS else model
    torch.save(pickled_object, case.get_path("pickle"))

    results = case.compute_results(model)
    results |= {"threshold": calibration.threshold, "calibration_scores": list(calibration.scores)}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
    case.get_path("expected").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def main() -> None:
    if libre.__version__ != _RELEASE_VERSION or "libre_plug.surgery" not in sys.modules:
        sys.exit(f"libre_plug must be imported from commit 46b7ad5, got {libre.__file__}.")
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    if not ONNX_SOURCE_PATH.exists():
        write_onnx_source()
    for name in sys.argv[1:] or CASES:
        write_case(CASES[name])
        print(f"Wrote {name}")


if __name__ == "__main__":
    main()
