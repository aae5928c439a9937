"""Decoding the frames of an image file to upright 8-bit RGB."""

import warnings
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from libre_plug.data.formats import NotAnImageError, identify_image, open_regular_file
from libre_plug.errors import InputError

MAX_PIXELS = 80_000_000
MAX_FRAMES = 10_000
_UNSIGNED_16_BIT_FORMATS = {"PNG", "PPM", "JPEG2000"}
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(path: Path) -> Image.Image:
    """Decode the first frame of an image file."""
    with closing(decode_frames(path)) as frames:
        return next(frames)


def decode_frames(path: Path) -> Generator[Image.Image]:
    """Yield each frame, or raise `InputError` at the first one that cannot be decoded."""
    index = 0
    try:
        with open_regular_file(path) as file:
            with _ignore_warnings():
                image = identify_image(file, path)
            while True:
                with _ignore_warnings():
                    # A PSD's further frames are the layers of the first one.
                    if index and (image.format == "PSD" or index >= getattr(image, "n_frames", 1)):
                        return
                    frame = _decode_frame(image, index)
                yield frame
                index += 1
    except NotAnImageError:
        raise
    except Exception as error:  # A decoder can fail in any way on a damaged file.
        subject = f"Frame {index} of {path}" if index else path
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{subject} cannot be read as an image: {cause}") from error


def is_image_file(path: Path) -> bool:
    """Return whether `path` is an image, claims to be one, or cannot be inspected."""
    try:
        with open_regular_file(path) as file, _ignore_warnings():
            identify_image(file, path)
    except (OSError, ValueError) as error:
        return not isinstance(error, NotAnImageError)
    return True


def _ignore_warnings() -> warnings.catch_warnings:
    """Pillow warns about damaged metadata, which does not affect the pixels."""
    return warnings.catch_warnings(action="ignore")


def _decode_frame(image: Image.Image, index: int) -> Image.Image:
    if index >= MAX_FRAMES:
        raise ValueError(f"the file has more than {MAX_FRAMES:,} frames; split it")
    if index:
        image.seek(index)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels; downscale it")
    if not (image.width and image.height):
        raise ValueError("it has no pixels")
    if isinstance(image, TiffImageFile):
        _load_tiff(image)
    image.load()
    frame = _convert_to_8_bits(image).convert("RGB")
    # `ImageOps.exif_transpose` also rewrites the EXIF data, which fails for many odd values.
    with suppress(Exception):
        orientation = image.getexif()[ExifTags.Base.Orientation]
        return frame.transpose(_TRANSPOSES_BY_ORIENTATION[orientation])
    return frame


def _load_tiff(image: TiffImageFile) -> None:
    """Decode the pixels, whether or not Pillow's last step, which applies EXIF and XMP, fails."""
    vars(image)["load_end"] = lambda: None
    image.load()
    with suppress(Exception):
        TiffImageFile.load_end(image)


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which Pillow would clip. Refuse those of unknown range."""
    bit_count, is_inverted = 16, False
    is_deep = image.mode.startswith(("I", "F"))
    is_known = not is_deep or (image.mode != "F" and image.format in _UNSIGNED_16_BIT_FORMATS)
    if isinstance(image, TiffImageFile):
        tags = image.tag_v2
        bit_count = tags.get(ExifTags.Base.BitsPerSample, (1,))[0]
        is_known = bit_count <= 16 and set(tags.get(ExifTags.Base.SampleFormat, ())) <= {1}
        # Pillow inverts min-is-white images of up to 8 bits only.
        is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if not is_known:
        raise ValueError(
            "it has signed, 32-bit or floating-point pixels of unknown range; save it in 8 bits"
        )
    if not is_deep:
        return image
    levels = np.asarray(image, np.float32) * (255 / (2**bit_count - 1))
    return Image.fromarray((255 - levels if is_inverted else levels).round().astype("uint8"))
