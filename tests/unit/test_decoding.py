"""Which files are images, and the pixels that odd ones decode to."""

import io
import random
import struct
import subprocess
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, TiffImagePlugin

import libre_plug as libre
from libre_plug.cli.demo_photographs import load_photograph
from libre_plug.data import decoding
from libre_plug.data.decoding import decode_frames, is_image_file, open_image

PHOTO = load_photograph("chelsea").resize((48, 32))
GREY = np.asarray(PHOTO.convert("L"))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_unsigned_tiff_has_right_levels(tmp_path, photometric, dtype, byteorder, compression):
    levels = 255 - GREY if photometric == "miniswhite" else GREY
    options = {"photometric": photometric, "byteorder": byteorder, "compression": compression}
    tifffile.imwrite(tmp_path / "a", levels.astype(dtype) * (np.iinfo(dtype).max // 255), **options)
    assert np.array_equal(np.asarray(open_image(tmp_path / "a"))[..., 0], GREY)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "float16", "float32"])
def test_tiff_of_unknown_range_is_refused(tmp_path, dtype, channels):
    levels, photometric = (np.asarray(PHOTO), "rgb") if channels == 3 else (GREY, "minisblack")
    tifffile.imwrite(tmp_path / "a", levels.astype(dtype), photometric=photometric)
    assert is_image_file(tmp_path / "a")
    with pytest.raises(libre.InputError, match=r"unknown range|unsupported TIFF"):
        open_image(tmp_path / "a")


@pytest.mark.parametrize("name", ["PNG", "PPM", "JPEG2000"])
def test_16_bit_grey_is_scaled(tmp_path, name):
    Image.fromarray(GREY.astype("uint16") * 257).save(tmp_path / "a", name)
    assert np.array_equal(np.asarray(open_image(tmp_path / "a"))[..., 0], GREY)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_damaged_exif_does_not_prevent_reading(tmp_path, name):
    exif, rng = Image.Exif(), random.Random(0)
    exif.update({0x011A: 72.0, 0x0128: 2, 0x010F: "camera", 0x8769: {0x9003: "2020"}})
    PHOTO.save(buffer := io.BytesIO(), name, exif=exif)
    original, expected = buffer.getvalue(), np.asarray(Image.open(buffer).convert("RGB"))
    start, length = original.index(b"MM\0*"), len(exif.tobytes()) - 6
    for _ in range(150):
        content = bytearray(original)
        for _ in range(3):
            content[start + rng.randrange(length)] = rng.choice([0, 1, 2, 5, 7, 255])
        if name == "PNG":
            checksum = zlib.crc32(content[start - 4 : start + length])
            struct.pack_into(">I", content, start + length, checksum)
        (tmp_path / "a").write_bytes(content)
        assert np.array_equal(open_image(tmp_path / "a"), expected)


@pytest.mark.parametrize("xmp", [b"<x/>", 7, "text"])
def test_tiff_is_turned_upright_once_whatever_its_xmp(tmp_path, xmp):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[0x0112], tags.tagtype[700] = 6, {bytes: 7, int: 3, str: 2}[type(xmp)]
    tags[700] = xmp
    PHOTO.rotate(90, expand=True).save(tmp_path / "a", "TIFF", tiffinfo=tags)
    assert np.array_equal(open_image(tmp_path / "a"), PHOTO)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", False),
        (b"BMW sales by year\n", False),
        (b"/* a style sheet */\n", False),
        (b"P1 is the first priority\n", False),
        (b"\x89HDF\r\n\x1a\n" + bytes(64), False),
        (b"%PDF-1.7\n", False),
        (b"\x89PNG\r\n\x1a\n\0\0", True),
        (b"\xff\xd8\xff\xe0", True),
        (b"BM\x10\x10\0\0\0\0\0\0", True),
        (b"\0\0\0\x18ftypheic\0\0\0\0", True),
        (b'<?xml version="1.0"?>\n<svg/>', True),
    ],
)
def test_signature_identifies_file_without_suffix(tmp_path, content, expected):
    (tmp_path / "a").write_bytes(content)
    assert is_image_file(tmp_path / "a") == expected


def test_eps_is_refused_without_running_a_program(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **_: calls.append(args))
    PHOTO.save(tmp_path / "a", "EPS")
    with pytest.raises(libre.InputError, match="unsupported format"):
        open_image(tmp_path / "a")
    assert calls == []


def test_frames_beyond_limit_raise(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FRAMES", 2)
    PHOTO.save(tmp_path / "a", "TIFF", save_all=True, append_images=[PHOTO, PHOTO])
    frames = decode_frames(tmp_path / "a")
    assert next(frames) == next(frames)
    with pytest.raises(libre.InputError, match="more than 2 frames"):
        next(frames)
