"""The images and labels that a YOLO data YAML names. Its `download` script is never run."""

import os
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from libre_plug.data.images import compute_letterbox_placement, list_images, open_image
from libre_plug.errors import InputError, require, require_extra
from libre_plug.utils.console import print_error


def list_split_files(path: Path, *splits: str, repo: Path | None = None) -> list[Path]:
    """Return the image files of the first of `splits` that the YAML has.

    With `repo`, `path:` is resolved as by classic YOLOv5, and otherwise as by ultralytics.
    """
    try:
        record = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as a data YAML: {error}") from error
    record = {"val": record.get("validation"), **record} if isinstance(record, dict) else {}
    split = next(filter(record.get, splits), None)
    if split is None:
        raise InputError(f"{path} has no '{splits[-1]}:' entry. Add the image directory to it.")
    root = _resolve_root(path, record, repo)
    sources = _resolve_entries(root, record[split])
    if missing := [str(source) for source in sources if not source.exists()]:
        raise InputError(f"{path} names images that are not at {missing[0]}. Fix its 'path:'.")
    print_error(f"Reading the '{split}' images of {path} from {root}")
    groups = (_read_file_list(x) if x.is_file() else list_images(x) for x in sources)
    files = list(dict.fromkeys(file for files in groups for file in files))
    require(bool(files), f"The '{split}:' entry of {path} lists no images. Add some.")
    return files


def get_label_path(image: Path) -> Path:
    """As in the hosts, the last `images` directory becomes `labels`, and the suffix `.txt`."""
    parts = os.path.abspath(image).rsplit(f"{os.sep}images{os.sep}", 1)
    return Path(f"{os.sep}labels{os.sep}".join(parts)).with_suffix(".txt")


def read_objects(image: Path, side: int) -> Tensor:
    """Return `[n, 5]`, each object's box and class, in pixels of a letterboxed square of `side`.

    An image without a label file has no objects. A polygon counts as its bounding box.
    """
    path, rows = get_label_path(image), []
    for number, line in enumerate(_read_lines(path) if path.exists() else (), 1):
        try:
            rows += [_parse_label(*map(float, line.split()))] if line else []
        except ValueError as error:
            raise InputError(
                f"{path}, line {number}: {line[:80]!r} is not a label. "
                "Write a class, then centre and size as fractions of the image: 0 0.5 0.5 0.2 0.3"
            ) from error
    left, top, width, height = compute_letterbox_placement(open_image(image).size, side)
    gain, offset = torch.tensor([[width, height, width, height, 1], [left, top, left, top, 0]])
    return torch.tensor(list(dict.fromkeys(rows))).reshape(-1, 5) * gain + offset


def _parse_label(class_index: float, *values: float) -> tuple[float, ...]:
    is_valid = len(values) >= 4 and len(values) % 2 == 0 and all(-0.01 <= x <= 1.01 for x in values)
    if not (is_valid and class_index >= 0 and class_index.is_integer()):
        raise ValueError
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys), class_index
    x, y, w, h = values
    return x - w / 2, y - h / 2, x + w / 2, y + h / 2, class_index


def _resolve_root(path: Path, record: dict[str, Any], repo: Path | None) -> Path:
    """Return the host's root directory. If no split is there, try the YAML's directory."""
    stated = Path(_to_posix(record.get("path") or ""))
    if repo:
        root = Path(repo, stated)
    elif not record.get("path"):
        root = path.parent
    elif stated.is_absolute() or stated.exists():
        root = stated
    else:
        with require_extra("yolo"):
            from ultralytics.utils import SETTINGS
        root = Path(SETTINGS["datasets_dir"], stated)
    splits = list(filter(None, map(record.get, ("train", "val", "test"))))
    for directory in root, path.parent / stated:
        if any(x.exists() for entries in splits for x in _resolve_entries(directory, entries)):
            return directory.resolve()
    return root.resolve()


def _resolve_entries(root: Path, entries: Any) -> list[Path]:
    sources = []
    for entry in map(_to_posix, entries if isinstance(entries, list) else [entries]):
        # Roboflow writes "../train/images" for a directory beside the YAML, and the hosts allow it.
        exists = (root / entry).resolve().exists()
        sources.append((root / (entry if exists else entry.removeprefix("../"))).resolve())
    return sources


def _read_file_list(path: Path) -> list[Path]:
    """As in the hosts, "./" means the directory of the list."""
    names = [_to_posix(line) for line in _read_lines(path) if line]
    return [path.parent / name if name.startswith("./") else Path(name) for name in names]


def _read_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 ({error}). Save it as UTF-8.") from error


def _to_posix(text: Any) -> str:
    return str(text).replace("\\", "/")
