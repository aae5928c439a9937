import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import libre_plug as libre
from libre_plug.conversion.state import get_converted_model
from libre_plug.inference import checkpoint


@pytest.fixture
def path(tmp_path, rank):
    libre.save(tiny.create_calibrated_model(rank=rank), tmp_path / "d.safetensors")
    return tmp_path / "d.safetensors"


def test_new_process_gives_the_same_results(tmp_path):
    expected = []
    variants = tiny.POSTERIOR_OPTIONS | {"paper": {"recipe": "paper"}}
    for name, options in variants.items():
        model = tiny.create_calibrated_model(**options)
        libre.save(model, tmp_path / name)
        result = libre.predict(model, tiny.create_images(4, seed=2))
        expected.append([x.tolist() for x in (result.output, result.score, result.p_value)])
    script = """
import sys, tiny, libre_plug as libre
for path in sys.argv[1:]:
    model = libre.load(tiny.build_model(seed=3), path)
    result = libre.predict(model, tiny.create_images(4, seed=2))
    print([x.tolist() for x in (result.output, result.score, result.p_value)])
"""
    command = [sys.executable, "-c", script, *(tmp_path / name for name in variants)]
    lines = subprocess.check_output(command, cwd=Path(tiny.__file__).parent, text=True).splitlines()
    assert [json.loads(line) for line in lines] == expected


def test_config_round_trips(tmp_path):
    model = tiny.create_converted_model(
        recipe=libre.Recipe("paper", gamma=0.1),
        pixel_scale=libre.PixelScale((0.1, 0.2, 0.3), 0.5),
        architecture="mine",
        preprocessing=libre.Preprocessing(16, 18),
        classes="abcdé",
    )
    libre.save(model, tmp_path / "d")
    loaded = libre.load(tiny.build_model(), tmp_path / "d")
    assert get_converted_model(loaded).config == get_converted_model(model).config


def rewrite_record(path, change, *, update_checksum=False):
    with safe_open(path, "pt") as file:
        record = json.loads(file.metadata()["libre_plug"])
    change(record)
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    if update_checksum:
        record["checksum"] = checkpoint.compute_checksum(record)
    save_file(tensors, path, {"libre_plug": json.dumps(record)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-9]), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:50]), "truncated"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.unlink(), "no checkpoint file"),
        (lambda p: torch.save({}, p), "not a safetensors file"),
        (lambda p: save_file(tiny.build_model().state_dict(), p), "plain weights"),
        (
            lambda p: rewrite_record(p, lambda r: r.update(format=5, settings=None)),
            "newer format 5.*Upgrade",
        ),
        (lambda p: rewrite_record(p, lambda r: r["settings"].pop("blocks")), "record.*damaged"),
        (
            lambda p: libre.save(tiny.create_converted_model("mlp"), p),
            "another architecture.*no module '1'",
        ),
        (
            lambda p: libre.save(tiny.create_converted_model("depthwise", rank=2), p),
            "another architecture",
        ),
    ],
)
def test_invalid_file_is_rejected_and_the_model_is_unchanged(path, damage, message):
    damage(path)
    model = tiny.build_model(seed=3).train()
    state = tiny.clone_state(model)
    with pytest.raises(libre.CheckpointError, match=message):
        libre.load(model, path)
    assert tiny.is_same_state(model.state_dict(), state)
    assert all(m.training for m in model.modules())


def test_load_rejects_converted_model(path):
    with pytest.raises(libre.ConversionError, match="already converted"):
        libre.load(tiny.create_converted_model(), path)


def test_failed_save_keeps_the_previous_file(path, monkeypatch):
    def fail_with_full_disk(tensors, temporary_path, metadata):
        temporary_path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(checkpoint, "save_file", fail_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        libre.save(tiny.create_converted_model(), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_save_uses_the_umask_or_the_replaced_files_mode(tmp_path):
    (reference := tmp_path / "reference").touch()
    libre.save(tiny.create_converted_model(), path := tmp_path / "d.safetensors")
    assert path.stat().st_mode == reference.stat().st_mode
    path.chmod(0o640)
    libre.save(tiny.create_converted_model(), path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_save_rejects_missing_directory(tmp_path):
    with pytest.raises(libre.InputError, match="directory"):
        libre.save(tiny.create_converted_model(), tmp_path / "missing" / "d.safetensors")


@pytest.mark.parametrize("name", ["this", "timm/hf-hub:this/this", "local-dir:.", "onnx"])
def test_names_in_a_checkpoint_are_never_imported(name, tmp_path, run_cli):
    libre.save(tiny.create_calibrated_model(rank=4), path := tmp_path / "detector")

    def replace_names(record):
        record["model_class"] = "this.s"
        record["settings"]["architecture"] = name

    rewrite_record(path, replace_names, update_checksum=True)
    assert libre.summary(libre.load(tiny.build_model(), path)).calibrated
    assert run_cli("scan", path, tmp_path)[0] == 2
    assert "this" not in sys.modules


def assert_checksum_mismatch(path):
    model = tiny.build_model(seed=3)
    state = tiny.clone_state(model)
    with pytest.raises(libre.CheckpointError, match="checksum"):
        libre.load(model, path)
    assert tiny.is_same_state(model.state_dict(), state)


@pytest.mark.parametrize("posterior", tiny.POSTERIOR_OPTIONS)
def test_checksum_covers_every_tensor(posterior, tmp_path):
    model = tiny.create_calibrated_model("depthwise", **tiny.POSTERIOR_OPTIONS[posterior])
    libre.save(model, path := tmp_path / "detector")
    original = path.read_bytes()
    data_start = 8 + int.from_bytes(original[:8], "little")
    entries = json.loads(original[8:data_start])
    assert json.loads(entries.pop("__metadata__")["libre_plug"])["format"] == 4
    assert entries.keys() == model.state_dict().keys()
    target = tiny.build_model("depthwise")
    for entry in entries.values():
        content = bytearray(original)
        content[data_start + entry["data_offsets"][0]] ^= 1
        path.write_bytes(content)
        with pytest.raises(libre.CheckpointError, match="checksum"):
            libre.load(target, path)
    path.write_bytes(original)
    assert tiny.is_same_state(libre.load(target, path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record["calibration"]["scores"].reverse(),
        lambda record: record["calibration"].update(false_alarm_rate=0.5),
        lambda record: record["settings"].update(seed=1),
        lambda record: record.pop("checksum"),
    ],
    ids=["scores", "rate", "seed", "no checksum"],
)
def test_checksum_covers_the_record(path, change):
    rewrite_record(path, lambda record: None)
    assert libre.summary(libre.load(tiny.build_model(), path)).calibrated
    rewrite_record(path, change)
    assert_checksum_mismatch(path)


def test_zeroed_disk_block_is_detected(path):
    content = bytearray(path.read_bytes())
    content[-4096:] = bytes(4096)
    path.write_bytes(content)
    assert_checksum_mismatch(path)
