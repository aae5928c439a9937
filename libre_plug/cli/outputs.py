"""Which existing files a command may replace."""

import json
from collections.abc import Callable
from dataclasses import fields
from html import escape
from pathlib import Path

from libre_plug.errors import InputError
from libre_plug.evaluation import Report
from libre_plug.utils.files import check_writable

DEMO_PATH, DEMO_TITLE = Path("libre-demo.png"), "libre-plug demo"


def check_overwrite(
    path: Path, overwrite: bool, is_replaceable: Callable[[Path], bool] = lambda _: False
) -> None:
    if check_writable(path).exists() and not (overwrite or is_replaceable(path)):
        raise InputError(f"{path} exists. Pass --overwrite, or another --out.")


def is_report(path: Path) -> bool:
    """Return whether `evaluate` wrote this JSON or HTML file."""
    content = path.read_bytes()
    try:
        record = json.loads(content)
    except ValueError, RecursionError:
        return f"<title>{escape(Report.title)}</title><style>".encode() in content[:512]
    names = {field.name for field in fields(Report)}
    return isinstance(record, dict) and {"model", "attacks", "notes"} <= record.keys() <= names


def is_demo_figure(path: Path) -> bool:
    """Return whether `demo` wrote this file. The figures of earlier releases have no title."""
    markers = [DEMO_TITLE, "Matplotlib"] if path.name != DEMO_PATH.name else ["Matplotlib"]
    content = path.read_bytes()
    return all(marker.encode() in content for marker in markers)
