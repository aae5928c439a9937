"""`scan` accounts for every file, and no input ends in a traceback."""

import io
import json
import os
import random
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import tiny
from commands import invoke_cli, save_detector
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import to_pil_image

import libre_plug as libre
from libre_plug.cli import scan
from libre_plug.inference.checkpoint import compute_checksum

FRAMES = [to_pil_image(x) for x in tiny.create_images(3, seed=5, side=32)]
FORMAT_MODES = {
    **dict.fromkeys(("AVIF", "BMP", "DDS", "DIB", "GIF", "ICO", "JPEG", "JPEG2000"), "RGB"),
    **dict.fromkeys(("MPO", "PCX", "PNG", "PPM", "QOI", "SGI", "TGA", "TIFF", "WEBP"), "RGB"),
    **{"BLP": "P", "MSP": "1", "XBM": "1"},
}
ANIMATED_FORMATS = ("AVIF", "GIF", "MPO", "PNG", "TIFF", "WEBP")


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    save_detector(path := tmp_path_factory.mktemp("scan") / "detector.safetensors")
    return path


@pytest.fixture
def run_scan(detector, run_cli):
    """A function that returns the status, the rows and the counts of a scan."""

    def run(*paths):
        status, stdout, stderr = run_cli("scan", detector, *paths, "--format", "json")
        counts = {name: int(n) for n, name in re.findall(r"(\d+) (\w+)", stderr.splitlines()[-1])}
        assert counts["scanned"] + counts["unreadable"] + counts["skipped"] == counts["files"]
        return status, json.loads(stdout), counts

    return run


@pytest.fixture(params=["pillow", "ultralytics"])
def _image_library(request, monkeypatch):
    """Run with Pillow's `Image.open` and with that of ultralytics, which must install nothing."""
    patches = sys.modules.get("ultralytics.utils.patches")
    if request.param == "ultralytics":
        patches = pytest.importorskip("ultralytics.utils.patches")
        monkeypatch.setattr(Image, "open", patches.image_open)
        monkeypatch.setattr("ultralytics.utils.checks.check_requirements", pytest.fail)
    elif patches:
        monkeypatch.setattr(Image, "open", patches._image_open)


def encode_image(name):
    first, *others = (frame.convert(FORMAT_MODES[name]) for frame in FRAMES)
    options = {"save_all": True, "append_images": others} if name in ANIMATED_FORMATS else {}
    first.save(buffer := io.BytesIO(), name, lossless=True, **options)
    return buffer.getvalue()


@pytest.mark.usefixtures("_image_library")
def test_every_file_is_scored_skipped_or_unreadable(run_scan, tmp_path, monkeypatch):
    images = ["3f9a1c7e", ".hidden/.avatar.png", "photo.png.part", "wrong.txt"]
    for name in ".hidden", "locked":
        (tmp_path / name).mkdir()
    for name in images:
        FRAMES[0].save(tmp_path / name, "PNG")
    for name in "notes.txt", "photo.png.json", "junk.png", "phone.HEIC":
        (tmp_path / name).write_text("not an image")
    (tmp_path / "truncated").write_bytes((tmp_path / images[0]).read_bytes()[:200])
    for name in "fifo", "fifo.jpg":
        os.mkfifo(tmp_path / name)
    for name, target in {"dead": "missing", "cycle": ".", "device": os.devnull}.items():
        (tmp_path / name).symlink_to(target)

    def deny_locked(function):  # Permission bits would not stop root.
        denied = Mock(side_effect=PermissionError(13, "Permission denied"))
        return lambda path=".": (denied if str(path).endswith("locked") else function)(path)

    monkeypatch.setattr(Path, "iterdir", deny_locked(Path.iterdir))
    monkeypatch.setattr(os, "listdir", deny_locked(os.listdir))
    status, rows, counts = run_scan(tmp_path)
    errors = {os.path.relpath(row["path"], tmp_path): row["error"] for row in rows}
    unreadable = {"junk.png", "phone.HEIC", "truncated", "fifo.jpg", "dead", "locked"}
    assert {name for name in errors if not errors[name]} == set(images)
    assert {name for name in errors if errors[name]} == unreadable
    assert "Permission denied" in errors["locked"]
    assert (status, counts["skipped"], counts["files"]) == (1, 5, 15)


def test_status_is_0_only_if_an_image_was_scored(run_scan, tmp_path):
    assert run_scan(tmp_path)[0] == 1
    (tmp_path / "notes.txt").write_text("not an image")
    assert run_scan(tmp_path)[:2] == (1, [])
    FRAMES[0].save(tmp_path / "a.png")
    assert run_scan(tmp_path)[0] == 0


def test_every_format_is_scored_without_suffix(run_scan, tmp_path):
    for name in FORMAT_MODES:
        (tmp_path / name).write_bytes(encode_image(name))
    status, rows, _ = run_scan(tmp_path)
    expected = [
        (x, i) for x in sorted(FORMAT_MODES) for i in range(1 + 2 * (x in ANIMATED_FORMATS))
    ]
    assert (status, [(Path(row["path"]).name, row["frame"]) for row in rows]) == (0, expected)
    assert list(rows[0])[-2:] == ["error", "frame"]


@pytest.mark.parametrize("name", ["TIFF", "PNG", "WEBP"])
def test_frames_score_as_separate_files(run_scan, tmp_path, name):
    for i, frame in enumerate(FRAMES):
        frame.save(tmp_path / f"{i}.png")
    (tmp_path / "all").write_bytes(encode_image(name))
    _, rows, counts = run_scan(tmp_path)
    scores = [row["score"] for row in rows]
    assert len(set(scores[:3])) == 3
    assert scores[3:] == pytest.approx(scores[:3], abs=1e-4)
    assert (counts["scanned"], counts["frames"]) == (4, 6)


def test_state_error_is_an_error_row(run_scan, tmp_path, monkeypatch):
    for i in range(2):
        FRAMES[i].save(tmp_path / f"{i}.png")
    predictors = iter([Mock(side_effect=libre.StateError("Too small.")), libre.predict])
    monkeypatch.setattr(scan, "predict", lambda *args: next(predictors)(*args))
    monkeypatch.setattr(scan.loader, "get_batch_size", lambda _: 1)
    status, (first, second), _ = run_scan(tmp_path)
    assert (status, first["flagged"], second["error"]) == (1, None, None)
    assert first["error"].endswith("Too small.")


@pytest.mark.parametrize("output_format", ["table", "csv", "json"])
def test_cp1252_stdout_gets_escaped_names(detector, tmp_path, monkeypatch, output_format):
    FRAMES[0].save(tmp_path / "图.png")
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert invoke_cli("scan", detector, tmp_path, "--format", output_format) == 0
    assert rb"\u56fe.png" in stream.buffer.getvalue()


@pytest.mark.usefixtures("_image_library")
def test_each_damaged_image_gets_a_row(run_scan, tmp_path):
    rng = random.Random(0)
    for name in FORMAT_MODES:
        original = encode_image(name)
        for i in range(12):
            content = bytearray(original if i % 2 else original[: rng.randrange(len(original))])
            for _ in range(3 * (i % 2)):
                index = rng.randrange(len(content) if i % 4 == 1 else min(200, len(content)))
                content[index] ^= 1 << rng.randrange(8)
            (tmp_path / f"{name}-{i}.png").write_bytes(content)
    status, rows, counts = run_scan(tmp_path)
    assert (status, counts["skipped"]) == (1, 0)
    assert {Path(row["path"]) for row in rows} == set(tmp_path.iterdir())
    assert all((row["flagged"] is None) == bool(row["error"]) for row in rows)


def list_fields(record):
    """Yield `(container, key)` for every field, and for the first item of every list."""
    for key in list(record) if isinstance(record, dict) else range(min(1, len(record))):
        yield record, key
        if isinstance(record[key], dict | list):
            yield from list_fields(record[key])


@pytest.mark.usefixtures("_image_library")
def test_edited_header_is_scanned_or_refused(detector, run_cli, tmp_path, request):
    FRAMES[0].resize((40, 50)).save(image := tmp_path / "a.png")
    rng, tensors = random.Random(request.node.name), load_file(detector)
    with safe_open(detector, "pt") as file:
        text = file.metadata()["libre_plug"]
    for _ in range(30):
        container, key = rng.choice(list(list_fields(record := json.loads(text))))
        container[key] = rng.choice([None, -1, 0, 1.5, 10**12, float("nan"), "x", [], {}, True])
        record["checksum"] = compute_checksum(record)
        save_file(tensors, tmp_path / "edited", {"libre_plug": json.dumps(record)})
        status, _, stderr = run_cli("scan", tmp_path / "edited", image)
        assert status in (0, 1, 2)
        assert "unexpected" not in stderr, (key, container[key])
