"""Against the real arcface_torch, in the directory that ARCFACE_REPO names."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from commands import run_example
from tiny_faces import create_faces, export_model, write_faces
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import libre_plug as libre
from libre_plug.adapters import insightface, iresnet
from libre_plug.conversion.state import get_converted_model

if "ARCFACE_REPO" not in os.environ:
    pytest.skip(
        "set ARCFACE_REPO to insightface's arcface_torch directory", allow_module_level=True
    )
REPO = Path(os.environ["ARCFACE_REPO"])
NETWORKS = runpy.run_path(str(REPO / "backbones" / "iresnet.py"))
LOSSES = runpy.run_path(str(REPO / "losses.py"))
PIXELS, IDENTITIES = create_faces(2, 8)
X = PIXELS * 2 - 1


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A file of random weights, with BatchNorm statistics estimated from faces."""
    model = NETWORKS["iresnet18"]()
    torch.optim.swa_utils.update_bn([create_faces(8, 1)[0] * 2 - 1], model)
    torch.save(model.state_dict(), path := tmp_path_factory.mktemp("arcface") / "model.pt")
    return path


@pytest.mark.parametrize(("depth", "last"), [(34, 2), (50, 2), (100, 2), (200, 5)])
def test_attach_converts_every_depth(depth, last):
    model = iresnet.attach(NETWORKS[f"iresnet{depth}"]())
    assert libre.summary(model).blocks[-1].name == f"layer4.{last}"


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("margins", [(1.0, 0.0, 0.0), (1.0, 0.0, 0.4), (1.0, 0.5, 0.0)])
def test_penalty_trains_with_host_margin_losses(weights, recipe, margins, tmp_path):
    backbone = iresnet.attach(NETWORKS["iresnet18"](), weights=weights, recipe=recipe, C=3)
    centres, margin = nn.Parameter(torch.randn(2, 512)), LOSSES["CombinedMarginLoss"](64, *margins)
    optimizer, losses = torch.optim.SGD([*backbone.parameters(), centres], 0.02, 0.9), []
    for _ in range(3):
        logits = (normalize(backbone(X)) @ normalize(centres).T).clamp(-1, 1)
        losses.append(cross_entropy(margin(logits, IDENTITIES), IDENTITIES))
        (losses[-1] + libre.penalty(backbone)).backward()
        nn.utils.clip_grad_norm_(backbone.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    libre.calibrate(backbone, create_faces(4, 1, 1)[0] * 2 - 1, 0.2)
    libre.save(backbone, tmp_path / "detector")
    torch.save(backbone.state_dict(), tmp_path / "model.pt")
    expected = libre.predict(backbone, X)
    for loaded in (
        libre.load(NETWORKS["iresnet18"](), tmp_path / "detector"),
        iresnet.attach(NETWORKS["iresnet18"](), weights=tmp_path / "model.pt", recipe=recipe, C=3),
    ):
        actual = libre.predict(loaded, X)
        assert actual.output.equal(expected.output)
        assert actual.score.equal(expected.score)


@pytest.mark.parametrize("options", [{}, {"dynamo": True}], ids=["opset 11", "dynamo"])
def test_onnx_export_imports_and_refines(weights, options, tmp_path):
    plain_model = NETWORKS["iresnet18"]().eval()
    plain_model.load_state_dict(torch.load(weights))
    model = insightface.from_onnx(export_model(plain_model, tmp_path / "model.onnx", **options))
    libre.refine(insightface.attach(model), X)
    assert torch.cosine_similarity(model(X), plain_model(X)).min() > 0.9999
    widths = [block.channels for block in get_converted_model(model).config.blocks]
    assert widths == [64, 128, 256, 512]


def test_iresnet_example_reports_and_saves(weights, tmp_path, monkeypatch, capsys):
    train, test = write_faces(tmp_path / "a", 5, 10), write_faces(tmp_path / "b", 2, 2, 3)
    arguments = [weights, train, "--pairs", test / "pairs.txt", "--faces", test, "--repo", REPO]
    arguments += ["--network", "r18", "--steps", 1, "--attacked", 1, "--out", tmp_path / "out"]
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    run_example("iresnet_finetune", *arguments)
    assert "impersonation-pgd" in capsys.readouterr().out
    assert (tmp_path / "out" / "detector.safetensors").exists()
