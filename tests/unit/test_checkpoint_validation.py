"""Damaged and edited checkpoints are refused, and unusual but valid arguments are stored."""

import json
import math
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from format3_cases import CASES
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import libre_plug as libre
from libre_plug.inference.checkpoint import check_rebuilt_model, compute_checksum

IMAGES = tiny.create_images(4, seed=2)
BAD_VALUES = [None, True, -1, 0, 10**12, 0.5, math.nan, "", "x", [], [[]], [1.5], {}, {"a": 1}]


@pytest.fixture(scope="module")
def source_paths(tmp_path_factory):
    """Checkpoints of one architecture, in the current format and in one without a checksum."""
    path = tmp_path_factory.mktemp("checkpoints") / "detector"
    libre.save(tiny.create_calibrated_model(rank=4), path)
    return [path, CASES["shared_residual"].get_path("safetensors")]


def read_record(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["libre_plug"])


def write_record(source, record, target):
    """The checksum is made valid, so that the validation behind it is reached."""
    if isinstance(record, dict) and "checksum" in record:
        record["checksum"] = compute_checksum(record)
    save_file(load_file(source), target, {"libre_plug": json.dumps(record)})


def list_fields(value):
    """Return (container, key) for every field of a JSON value, with two items of each list."""
    keys = list(value) if isinstance(value, dict) else range(min(len(value), 2))
    fields = [(value, key) for key in keys]
    for key in keys:
        fields += list_fields(value[key]) if isinstance(value[key], dict | list) else []
    return fields


@settings(max_examples=300)
@given(data=st.data())
def test_edited_header_gives_a_checkpoint_error_or_a_working_detector(source_paths, data):
    source = data.draw(st.sampled_from(source_paths))
    record, target = read_record(source), source_paths[0].with_name("edited")
    container, key = (fields := list_fields(record))[data.draw(st.integers(0, len(fields) - 1))]
    container[key] = data.draw(st.sampled_from(BAD_VALUES))
    write_record(source, record, target)
    model = CASES["shared_residual"].build_model().eval()
    try:
        result = libre.predict(libre.load(model, target), IMAGES)
        assert result.flagged.equal(result.p_value <= record["calibration"]["false_alarm_rate"])
    except libre.CheckpointError:
        assert not any("libre" in key for key in model.state_dict())
    except libre.LibreError:
        assert libre.summary(model, example=IMAGES).refined


@pytest.mark.parametrize(
    "scores", [[math.nan] * 39, [math.inf] * 39, list(range(39, 0, -1)), [0.0], ["a"] * 39]
)
def test_invalid_calibration_scores_are_refused(source_paths, scores, tmp_path):
    for source in source_paths:
        record = read_record(source)
        record["calibration"]["scores"] = scores
        write_record(source, record, tmp_path / "edited")
        with pytest.raises(libre.CheckpointError, match="damaged"):
            libre.load(tiny.build_model(), tmp_path / "edited")


@given(position=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_any_flipped_bit_is_refused(source_paths, position, bit):
    content, target = bytearray(source_paths[0].read_bytes()), source_paths[0].with_name("flipped")
    content[int(position * len(content))] ^= 1 << bit
    target.write_bytes(content)
    with pytest.raises(libre.CheckpointError):
        libre.load(tiny.build_model(), target)


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("path", ["stem.2", "head.0"])
def test_rebuilt_model_must_give_the_saved_outputs(is_calibrated, path, tmp_path):
    def build_modified_model():
        model = tiny.build_model()
        model.set_submodule(path, nn.Tanh() if path == "stem.2" else nn.AdaptiveMaxPool2d(1))
        return model

    model = libre.convert(build_modified_model(), "block", 3, posterior="dropout")
    if is_calibrated:
        libre.calibrate(model, tiny.create_images(19))
    libre.save(model, file := tmp_path / "detector")
    check_rebuilt_model(libre.load(build_modified_model(), file), file)
    with pytest.raises(libre.CheckpointError, match="gives other outputs"):
        check_rebuilt_model(libre.load(tiny.build_model(), file), file)


def test_numpy_scalars_are_stored_as_numbers(tmp_path):
    recipe = libre.Recipe(alpha=np.float32(0.1), noise=np.array([0.1, 0.2], np.float32))
    model = tiny.create_converted_model(
        C=np.int32(3), posterior="dropout", dropout=np.float32(0.3), seed=np.int64(1),
        recipe=recipe, classes=np.array(list("abcde")),
    )  # fmt: skip
    calibration = libre.calibrate(model, tiny.create_images(99), np.float32(0.01))
    assert calibration.false_alarm_rate == 0.01
    libre.save(model, tmp_path / "detector")
    loaded = libre.load(tiny.build_model(), tmp_path / "detector")
    assert libre.predict(loaded, IMAGES).p_value.equal(libre.predict(model, IMAGES).p_value)


def test_pruned_model_loads(tmp_path):
    source, target = tiny.build_model(), tiny.build_model(seed=1)
    for model in source, target:
        prune.l1_unstructured(model.block.conv1, "weight", 0.5)
    libre.save(libre.convert(source, "block", rank=4), tmp_path / "detector")
    libre.load(target, tmp_path / "detector")
    assert libre.predict(target, IMAGES).score.equal(libre.predict(source, IMAGES).score)


@pytest.mark.parametrize("options", tiny.POSTERIOR_OPTIONS.values(), ids=tiny.POSTERIOR_OPTIONS)
def test_empty_batch_gives_empty_results(options):
    model = tiny.create_calibrated_model(**options)
    result = libre.predict(model, IMAGES[:0])
    assert result.output.shape == (0, tiny.CLASSES)
    assert result.flagged.shape == result.p_value.shape == (0,)


class InterruptedBatches(list):
    def __iter__(self):
        yield from self[:3]
        raise KeyboardInterrupt


@pytest.mark.parametrize("names_file", [False, True])
def test_interrupted_refine_saves_its_progress_and_resumes(rank, names_file, tmp_path):
    batches, model = tiny.create_images(20).split(4), tiny.create_converted_model(rank=rank)
    expected = libre.refine(tiny.create_converted_model(rank=rank), list(batches), epochs=1)
    resume = tmp_path / "progress" if names_file else None
    with pytest.raises(KeyboardInterrupt) as interrupt:
        libre.refine(model, InterruptedBatches(batches), epochs=1, resume=resume)
    path = Path(re.search(r"3 steps .* resume='(.*)'", interrupt.value.__notes__[0])[1])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    # Only saved progress can give the expected result if the first batches differ now.
    libre.refine(model, [x.flip(2) for x in batches[:3]] + [*batches[3:]], epochs=1, resume=path)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert not path.exists()
    shutil.rmtree(path.parent)
