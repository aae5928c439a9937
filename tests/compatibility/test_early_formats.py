"""The files of the tiny networks that releases 0.1.0, 0.2.0 and 0.3.0 wrote."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from format3_cases import CASES
from safetensors.torch import load_file
from torch.testing import assert_close

import libre_plug as libre

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
FILE_NAMES = [
    "format1-full.safetensors",
    *(f"format{n}-shared.{suffix}" for n in (1, 2, 3) for suffix in ("safetensors", "pt")),
]


def build_architecture(file_name):
    is_first_format = file_name.startswith("format1")
    return (
        CASES["shared_leaf" if is_first_format else "shared_multiple_blocks"].build_model().eval()
    )


def read_model(file_name):
    if file_name.endswith(".pt"):
        return torch.load(DATA_DIRECTORY / file_name, weights_only=False)
    return libre.load(build_architecture(file_name), DATA_DIRECTORY / file_name)


def assert_expected_scores(model, file_name):
    version, posterior = Path(file_name).stem.split("-")
    expected = json.loads((DATA_DIRECTORY / f"{version}-scores.json").read_text())[posterior]
    actual = libre.predict(model, tiny.create_images(4, 2)).score.tolist()
    assert_close(actual, expected, rtol=1e-3, atol=1e-3 if posterior == "shared" else 0)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_file_scores_as_it_did_and_keeps_its_calibration(file_name, tmp_path):
    model = read_model(file_name)
    libre.save(model, tmp_path / "detector")
    for loaded in model, libre.load(build_architecture(file_name), tmp_path / "detector"):
        assert_expected_scores(loaded, file_name)
        # These are the calibration images, so each has its own rank.
        count = 20 if file_name.startswith("format1") else 39
        p_values = libre.predict(loaded, tiny.create_images(count, 1)).p_value.sort().values
        assert_close(p_values * (count + 1), torch.arange(2.0, count + 2), rtol=0, atol=1.01)


def test_format2_state_dict_replaces_the_whole_of_a_newer_fit():
    model = read_model("format3-shared.safetensors")
    model.load_state_dict(load_file(DATA_DIRECTORY / "format2-shared.safetensors"))
    assert_expected_scores(model, "format2-shared")


def test_format2_pickle_refines_like_the_checkpoint():
    models = map(read_model, ["format2-shared.pt", "format2-shared.safetensors"])
    states = [libre.refine(model, tiny.create_images(16)).state_dict() for model in models]
    assert_close(*states, rtol=0, atol=0)
