"""Deciding whether a file is an image, by asking Pillow's plugins."""

import io
import mimetypes
import os
import re
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

from PIL import Image
from PIL.ImageFile import ImageFile

from libre_plug.errors import InputError

# Pillow registers these, but they are data, video or documents.
_NON_IMAGE_FORMATS = {"BUFR", "GRIB", "HDF5", "MPEG", "PDF"}
# EPS runs Ghostscript, WMF plays a metafile through Windows, and IPTC calls `Image.open`.
_UNSAFE_FORMATS = {"EPS", "WMF", "IPTC"}
# Ordinary text and data also match these plugins' signatures, such as "BM" or "/*".
_WEAK_SIGNATURE_FORMATS = {"BMP", "CUR", "DIB", "FLI", "GBR", "ICO", "PCX", "PPM", "SGI", "XBM"}
# Longer signatures of BMP and PPM, and those of HEIC, JPEG XL, OpenEXR, Radiance, EPS and SVG.
_OTHER_SIGNATURES = re.compile(
    rb"BM.{4}\0{4}|P[1-7]\s+[#\d]|.{4}ftyphe[iv][cxms]|\xff\x0a|\0\0\0\x0cJXL |v/1\x01|#\?RADIANCE"
    rb"|\xc5\xd0\xd3\xc6|%!PS\S* EPSF|(<[?!][^>]*>\s*)*<svg\b",
    re.DOTALL,
)
_OTHER_SUFFIXES = {".heic", ".heif", ".hif", ".jxl", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
# The tag of a JPEG's EXIF segment, or the type of an AVIF's EXIF item.
_EXIF_TAG = re.compile(rb"(\xff\xe1..|infe\x02.{7})Exif", re.DOTALL)


class NotAnImageError(InputError):
    """Neither the content of a file nor its suffix says that it is an image."""


def open_regular_file(path: Path) -> IO[bytes]:
    """Open `path` for reading, unless it is a FIFO, device or directory, which could block."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        if os.listdir(
            path
        ):  # A directory walk yields such a path only where a link closes a cycle.
            raise NotAnImageError(f"{path} is a directory, not an image.")
        raise ValueError("it is an empty directory")
    if not stat.S_ISREG(mode):
        raise _create_error(path, "it is not a regular file")
    return path.open("rb")


def identify_image(file: IO[bytes], path: Path) -> ImageFile:
    """Return the image in `file`, not yet decoded. Only a non-image raises `NotAnImageError`.

    This replaces `Image.open`, which does not tell a damaged image from another kind of file, and
    which some libraries patch to install a decoder from the network.
    """
    Image.init()
    prefix, cause = file.read(512), None
    # Plugins without a signature come last, as they accept some files of other formats.
    for name in sorted(Image.OPEN, key=lambda name: (Image.OPEN[name][1] is None, name)):
        factory, accept = Image.OPEN[name]
        if name in _NON_IMAGE_FORMATS | _UNSAFE_FORMATS:
            continue
        is_accepted = False
        try:
            if is_accepted := not accept or bool(accept(prefix[:16])):
                file.seek(0)
                return factory(file, "")
        except Exception as error:  # A parser can fail in any way on a damaged file.
            if is_accepted and accept and name not in _WEAK_SIGNATURE_FORMATS:
                cause = f"it is a damaged or unsupported {name} file ({error})"
            if is_accepted and name in ("AVIF", "JPEG"):  # These parse EXIF while they open.
                file.seek(0)
                with suppress(Exception):
                    return factory(io.BytesIO(_EXIF_TAG.sub(rb"\1Skip", file.read())), "")
    default_cause = "it is damaged, or in an unsupported format; convert it to PNG"
    if cause or _OTHER_SIGNATURES.match(prefix):
        raise ValueError(cause or default_cause)
    raise _create_error(path, default_cause)


def _create_error(path: Path, cause: str) -> ValueError:
    if path.suffix.lower() in _get_image_suffixes():
        return ValueError(cause)
    return NotAnImageError(f"{path} is not an image.")


@cache
def _get_image_suffixes() -> set[str]:
    """Return the suffixes by which a file claims to be an image. They never select a decoder."""
    formats, (rare_types, types) = Image.registered_extensions(), mimetypes.MimeTypes().types_map
    return {
        *(suffix for suffix, name in formats.items() if name not in _NON_IMAGE_FORMATS),
        *(suffix for suffix, name in (rare_types | types).items() if name.startswith("image/")),
        *_OTHER_SUFFIXES,
    }
