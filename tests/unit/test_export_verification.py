"""An export replaces a file only if onnxruntime reproduces torch's results with it."""

import onnxruntime
import pytest
import tiny
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.onnx._internal.exporter import _onnx_program
from torch.testing import assert_close

import libre_plug as libre

IMAGES = tiny.create_images(5, seed=7)


def assert_matches(path, result):
    session = onnxruntime.InferenceSession(path)
    actual = session.run(["output", "score", "flagged"], {"images": IMAGES.numpy()})
    expected = [result.output, result.score, result.flagged]
    assert_close(list(map(torch.from_numpy, actual)), expected, rtol=1e-3, atol=1e-3)


def test_large_model_keeps_external_data_and_the_threshold_for_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 1000)
    model = tiny.create_calibrated_model(rank=4)
    libre.calibrate(model, tiny.create_images(19, seed=2, side=24), 0.95)
    libre.export_onnx(model, tmp_path / "m.onnx", IMAGES[:1])
    assert sorted(x.name for x in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert_matches(tmp_path / "m.onnx", libre.predict(model, IMAGES))


def test_export_after_mixed_precision_is_float32(tmp_path):
    model = tiny.create_calibrated_model(rank=4)
    expected = libre.predict(model, IMAGES)
    AcceleratorState._reset_state(
        reset_partial_state=True
    )  # A Trainer in this process leaves its own.
    try:
        model = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    libre.export_onnx(model, tmp_path / "m.onnx", IMAGES)
    assert_matches(tmp_path / "m.onnx", expected)


def test_graph_that_differs_from_torch_replaces_no_file(tmp_path):
    model, path = tiny.create_calibrated_model(rank=4), tmp_path / "m.onnx"
    model.head.register_forward_hook(lambda _, args, z: z + torch.compiler.is_exporting())
    path.write_text("previous")
    with pytest.raises(libre.CheckpointError, match="'output' differs from torch's by 1 "):
        libre.export_onnx(model, path, IMAGES)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["previous"]
