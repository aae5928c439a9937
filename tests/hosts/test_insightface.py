import copy
import json
import pickle
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from insightface.app import FaceAnalysis
from insightface.data import get_image
from insightface.utils.face_align import arcface_dst, norm_crop
from PIL import Image
from shared_data import extract_dataset, get_shared_path
from tiny_faces import build_backbone, create_faces, export_model, write_faces
from torch import nn

import libre_plug as libre
from libre_plug.adapters import insightface
from libre_plug.cli.main import hold_out_directories
from libre_plug.conversion.state import get_converted_model

X = create_faces(3, 1)[0] * 2 - 1


@pytest.fixture(scope="module")
def onnx_path(tmp_path_factory):
    return export_model(build_backbone(), tmp_path_factory.mktemp("onnx") / "tiny.onnx")


@pytest.mark.parametrize("options", [{}, {"dynamo": True}], ids=["opset 11", "dynamo"])
def test_from_onnx_imports_batch_one_export_with_residual_blocks(options, tmp_path):
    plain_model, state = build_backbone(), torch.get_rng_state()
    model = insightface.from_onnx(export_model(plain_model, tmp_path / "model.onnx", **options))
    assert torch.get_rng_state().equal(state)
    torch.testing.assert_close(model(X), plain_model(X), atol=1e-4, rtol=1e-4)
    (last,) = libre.summary(insightface.attach(model, recipe="paper", C=2)).blocks
    assert last.added_parameters >= 2 * (8 * 8 + 8)
    libre.refine(model, [(X, torch.arange(3))], steps=2)
    libre.save(model, tmp_path / "saved")
    assert insightface.load(tmp_path / "saved")(X).equal(model(X))


@pytest.mark.parametrize(
    "options", [{"posterior": "mean_field", "kl_weight": 1}, {"posterior": "dropout"}]
)
def test_stochastic_posteriors_survive_copy_and_checkpoint(onnx_path, options, tmp_path):
    model = insightface.attach(insightface.from_onnx(onnx_path), **options)
    generic = libre.attach(insightface.from_onnx(onnx_path), **options)
    assert get_converted_model(generic).config == get_converted_model(model).config
    libre.save(copy.deepcopy(model), tmp_path / "saved")
    actual, expected = (libre.predict(x, X) for x in (insightface.load(tmp_path / "saved"), model))
    assert actual.uncertainty.equal(expected.uncertainty)
    assert actual.uncertainty.min() > 0


class ChannelShuffle(nn.Module):
    """Its export has reshapes of five and four axes with batch size 1, and a reduction."""

    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 16)

    def forward(self, x):
        x = self.convolution(x).relu()
        x = x.view(len(x), 2, 4, 28, 28).transpose(1, 2).reshape(len(x), 8, -1, 28)
        return self.linear(x.mean((2, 3)))


@pytest.mark.parametrize("opset", [11, 18, 20])
def test_from_onnx_imports_reductions_and_fixed_batch_reshapes(opset, tmp_path):
    plain_model = ChannelShuffle().eval()
    path = export_model(plain_model, tmp_path / "m.onnx", dynamo=False, opset_version=opset)
    torch.testing.assert_close(insightface.from_onnx(path)(X), plain_model(X))


def test_from_onnx_names_an_operator_that_cannot_be_imported(tmp_path):
    layers = nn.Conv2d(3, 4, 112), nn.Flatten(), nn.GELU()
    path = export_model(nn.Sequential(*layers), tmp_path / "m.onnx", dynamo=False, opset_version=20)
    with pytest.raises(libre.ConversionError, match=r"cannot be imported.*Gelu"):
        insightface.from_onnx(path)


def test_graph_names_do_not_reach_generated_code(onnx_path, tmp_path):
    proto = onnx.load(onnx_path)
    proto.graph.node[0].name = 'a") or print("b'
    onnx.save(proto, tmp_path / "named.onnx")
    model = insightface.from_onnx(tmp_path / "named.onnx")
    assert not any("print" in text for text in [*model.state_dict(), model.stages[0][0].code])


def test_from_onnx_rejects_other_models(tmp_path):
    (tmp_path / "text.onnx").write_text("no model")
    with pytest.raises(libre.CheckpointError, match="damaged or not an ONNX"):
        insightface.from_onnx(tmp_path / "text.onnx")
    pooled = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(libre.ConversionError, match=r"takes \[\[3, 192, 192\]\]"):
        insightface.from_onnx(export_model(pooled, tmp_path / "landmarks.onnx", 192))
    with pytest.raises(libre.ConversionError, match="9 outputs, as a face detector"):
        insightface.from_onnx(get_shared_path("weights/scrfd_500m_bnkps.onnx"))


def test_commands_accept_face_model(onnx_path, tmp_path, run_cli):
    train, test = write_faces(tmp_path / "a", 13, 3), write_faces(tmp_path / "b", 4, 2, 5)
    output_path = tmp_path / "detector.safetensors"
    status, stdout, _ = run_cli("refine", onnx_path, train, "-o", output_path)
    assert (status, "Calibrated on 21 images" in stdout) == (0, True)
    Image.new("RGB", (250, 250)).save(image := tmp_path / "unaligned.png")
    status, stdout, _ = run_cli("scan", output_path, test / "Zoë_0", image, "--format", "json")
    *rows, error_row = json.loads(stdout)
    assert (status, len(rows), rows[0]["prediction"]) == (1, 2, None)
    assert "aligned" in error_row["error"]
    options = "--attacks", "fgsm,impersonation-fgsm", "--budgets", "16", "--no-cache"
    status, stdout, _ = run_cli(
        "evaluate", output_path, test, "--pairs", test / "pairs.txt", *options
    )
    assert status == 0
    assert all(word in stdout for word in ("dodging-fgsm", "impersonation-fgsm", "verification"))
    assert "needs --pairs" in run_cli("evaluate", output_path, test)[2]
    assert run_cli("export", output_path)[0] == 0
    session = onnxruntime.InferenceSession(output_path.with_suffix(".onnx"))
    model = insightface.load(output_path)
    # A face of the calibration set can lie on the threshold, where rounding decides.
    unseen = create_faces(3, 1, seed=7)[0] * 2 - 1
    for x in unseen[:1], torch.cat([unseen, torch.rand(2, 3, 112, 112)]):
        actual, result = session.run(None, {"images": x.numpy()}), libre.predict(model, x)
        tensors = [result.output, result.uncertainty, result.score, result.flagged]
        torch.testing.assert_close(
            list(map(torch.from_numpy, actual)), tensors, rtol=1e-2, atol=1e-3
        )


def test_holdout_splits_no_directory(tmp_path):
    files = [tmp_path / f"{i % 7}" / f"{i}.jpg" for i in range(40)]
    count = hold_out_directories(files, 10)
    assert 10 <= count < 16
    assert not {file.parent for file in files[:count]} & {file.parent for file in files[count:]}


def test_install_adds_verdicts_to_face_analysis(onnx_path, tmp_path, tmp_path_factory):
    for name in "w600k_mbf", "scrfd_500m_bnkps":
        shutil.copy(get_shared_path(f"weights/{name}.onnx"), tmp_path)
    app = FaceAnalysis(str(tmp_path), providers=["CPUExecutionProvider"])
    app.prepare(-1, det_size=(640, 640))
    directory = extract_dataset("faces", tmp_path_factory)
    pairs = libre.Pairs.read(directory / "pairs.txt", directory / "val")
    assert (len(pairs.faces), len(pairs.index), pairs.same.sum()) == (807, 600, 300)
    x, model = pairs.faces[::14] / 127.5 - 1, insightface.from_onnx(app)
    session = onnxruntime.InferenceSession(tmp_path / "w600k_mbf.onnx")
    expected = torch.from_numpy(session.run(None, {"input.1": x[:1].numpy()})[0])
    assert torch.cosine_similarity(model(x[:1]), expected) > 0.99999
    libre.calibrate(libre.refine(insightface.attach(model), x[20:]), x[:20])

    image = get_image("t1")
    before = app.get(image)
    insightface.install(app, model)
    app.prepare(-1, det_size=(640, 640))
    after = app.get(image)
    unpickled = pickle.loads(pickle.dumps(app)).get(image)
    assert [face.score for face in unpickled] == [face.score for face in after]
    Image.fromarray(image[..., ::-1]).save(tmp_path / "image.png")
    (crops,) = insightface.aligned_faces(app, [tmp_path / "image.png"])
    result = libre.predict(model, crops * 2 - 1)
    assert len(before) == len(after) == 6
    for i, (old, new) in enumerate(zip(before, after, strict=True)):
        np.testing.assert_array_equal(old.bbox, new.bbox)
        np.testing.assert_allclose(old.embedding, new.embedding, atol=1e-4)
        assert new.score == pytest.approx(result.score[i].item(), abs=1e-2)
        assert new.uncertainty == pytest.approx(result.uncertainty[i].item(), rel=1e-3)
        assert new.flagged is result.flagged[i].item()

    loss = libre.attacks.embedding_loss(model, result.output[1:2])
    crop = libre.attacks.attack("bim", loss, crops[:1], eps=16 / 255, steps=4)
    crop = (crop[0] * 255).round().byte().permute(1, 2, 0).numpy()[..., ::-1].copy()
    after[0].kps = arcface_dst
    assert (norm_crop(crop, arcface_dst) == crop).mean() > 0.99
    app.models["recognition"].get(crop, after[0])
    assert after[0].flagged

    other = insightface.attach(insightface.from_onnx(onnx_path))
    libre.calibrate(libre.refine(other, x[20:36]), x[:20])
    with pytest.raises(libre.InputError, match="no longer match"):
        insightface.install(app, other)
    with pytest.raises(libre.InputError, match="not an exported face model"):
        insightface.install(app, onnx_path)
