"""Files that release 0.3.1 wrote open, score as they did, and can be saved again."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from format3_cases import CASES, YOLO_HOSTS
from safetensors.torch import load_file
from torch.testing import assert_close

import libre_plug as libre


@pytest.fixture
def case(request, monkeypatch):
    case = CASES[request.param]
    if case.host == "yolov5":
        monkeypatch.syspath_prepend(request.getfixturevalue("classic")[1])
    return case


def assert_expected_results(case, model):
    actual, expected = case.compute_results(model), case.read_expected_results()
    tolerance = 1e-3 if case.dtype == torch.float32 else 3e-2
    # A learned score is near 0 on clean images, and a variance is tiny but never 0.
    has_learned_score = expected["score"] != expected["uncertainty"]
    assert_close(
        actual["score"], expected["score"], rtol=tolerance, atol=tolerance * has_learned_score
    )
    for name in "uncertainty", "block_uncertainty":
        assert_close(actual[name], expected[name], rtol=tolerance, atol=0)
    for name in {"output", "candidates"} & expected.keys():
        assert_close(actual[name], expected[name], rtol=tolerance, atol=1e-4)
    assert actual["flagged"] == expected["flagged"]
    assert_close(actual["p_value"], expected["p_value"], rtol=0, atol=0.051)  # One rank.


def test_every_posterior_and_host_has_a_case():
    assert len(CASES) == 38


@pytest.mark.parametrize(
    ("case", "file_kind"),
    [(name, kind) for name, case in CASES.items() for kind in case.file_kinds],
    indirect=["case"],
)
def test_file_scores_as_it_did(case, file_kind):
    assert_expected_results(case, case.load_model(file_kind))


@pytest.mark.parametrize("case", CASES, indirect=True)
def test_upgraded_pickle_has_the_current_structure(case, tmp_path):
    model, plain = case.load_model("pickle"), case.build_model()
    assert model.state_dict().keys() == case.convert_model(case.build_model()).state_dict().keys()
    torch.save(model, buffer := io.BytesIO())
    assert_expected_results(case, torch.load(io.BytesIO(buffer.getvalue()), weights_only=False))
    libre.save(model, tmp_path / "detector")
    reloaded = libre.load(case.build_model().to(case.dtype), tmp_path / "detector")
    assert_expected_results(case, reloaded.eval())

    reverted = libre.revert(copy.deepcopy(model), keep=0)
    assert reverted.state_dict().keys() == plain.state_dict().keys()
    if case.host != "onnx":  # That architecture is itself a class of this package.
        assert [type(m) for m in reverted.modules()] == [type(m) for m in plain.modules()]
        torch.save(reverted, buffer := io.BytesIO())
        assert b"libre_plug" not in buffer.getvalue()


@pytest.mark.parametrize(
    "case", [f"{kind}_multiple_blocks" for kind in ("shared", "full", "mean_field")], indirect=True
)
def test_upgraded_pickle_trains_like_the_checkpoint(case):
    states = []
    for file_kind in "pickle", "safetensors":
        model = libre.refine(case.load_model(file_kind), case.create_clean_inputs(16, 5), steps=2)
        states.append(model.state_dict())
    assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["full_residual", "full_sequential_block"], indirect=True)
def test_full_candidates_keep_the_parameter_order_of_optimizer_states(case):
    old_state, model = torch.load(case.get_path("state_dict")), case.load_model("state_dict")
    expected = [x for key, x in old_state.items() if key.endswith(("weight", "bias"))]
    assert_close(list(model.parameters()), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case", [f"{host}_{x}" for host in YOLO_HOSTS for x in ("default", "paper")], indirect=True
)
def test_yolo_pickle_can_be_fused_before_its_first_forward_pass(case):
    model = case.load_model("pickle")
    assert case.build_model().state_dict().keys() <= model.state_dict().keys()
    scores = libre.predict(model.fuse(), case.create_test_inputs()).score
    assert_close(scores.tolist(), case.read_expected_results()["score"], rtol=1e-2, atol=1e-2)


def test_script_that_imports_only_ultralytics_gets_a_verdict():
    script = """
import sys, torch
from ultralytics import YOLO
result = YOLO(sys.argv[1]).predict(torch.full((1, 3, 416, 416), 0.25), verbose=False)[0]
print(result.p_value)
"""
    case = CASES["ultralytics_default"]
    output = subprocess.check_output([sys.executable, "-c", script, case.get_path("pickle")])
    expected = libre.predict(case.load_model("pickle"), torch.full((1, 3, 416, 416), 0.25))
    assert float(output.split()[-1]) == pytest.approx(expected.p_value.item())


@pytest.mark.parametrize(
    ("old_name", "new_name"),
    [("filters", "filters"), ("hidden", "hidden_weight"), ("ceiling", "log_noise_threshold")],
)
def test_state_dict_without_part_of_the_network_is_rejected(old_name, new_name):
    case = CASES["shared_multiple_blocks"]
    state = load_file(case.get_path("safetensors"))
    del state[f"stem.{old_name}"]
    with pytest.raises(RuntimeError, match=f"Missing key.*stem.libre_{new_name}"):
        case.convert_model(case.build_model()).load_state_dict(state)
