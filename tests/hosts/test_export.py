import onnxruntime
import pytest
import tiny
import torch
from torch.testing import assert_close

import libre_plug as libre


def test_onnxruntime_matches_predict_at_another_batch_size(rank, tmp_path):
    model = tiny.create_calibrated_model("several", rank)
    libre.export_onnx(model, tmp_path / "m.onnx", tiny.create_images(1))
    x = torch.cat([tiny.create_images(4, 5), torch.rand(3, 3, tiny.SIDE, tiny.SIDE)])
    session, result = onnxruntime.InferenceSession(tmp_path / "m.onnx"), libre.predict(model, x)
    actual = session.run(["output", "uncertainty", "score", "flagged"], {"images": x.numpy()})
    expected = [result.output, result.uncertainty, result.score, result.flagged]
    assert_close(list(map(torch.from_numpy, actual)), expected, rtol=1e-3, atol=1e-4)
    assert session.run(["flagged"], {"images": (x * torch.nan).numpy()})[0].all()


def test_export_requires_calibration_for_example_size(tmp_path):
    with pytest.raises(libre.StateError, match="not calibrated"):
        libre.export_onnx(tiny.create_converted_model(), tmp_path / "m.onnx", tiny.create_images(1))
    with pytest.raises(libre.StateError, match="inputs of shape"):
        libre.export_onnx(
            tiny.create_calibrated_model(rank=4),
            tmp_path / "m.onnx",
            tiny.create_images(1, side=32),
        )
    assert not list(tmp_path.iterdir())
