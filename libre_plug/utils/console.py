"""Terminal output. File names are escaped, so that they cannot inject control sequences."""

import sys
from typing import TextIO

from tqdm.auto import tqdm


def escape_text(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def print_output(text: str) -> None:
    """Write to standard output, above any progress bar."""
    _write_line(text, sys.stdout)


def print_error(text: object) -> None:
    _write_line("\n".join(map(escape_text, str(text).split("\n"))), sys.stderr)


def _write_line(text: str, stream: TextIO) -> None:
    """Escape what the stream cannot encode. The flush makes a failed write raise here."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
    stream.flush()


def create_progress_bar(label: str, total: int | None, shown: bool, unit: str = "batch") -> tqdm:
    """Return a bar on standard error, which is visible only in a terminal or notebook."""
    return tqdm(desc=label, total=total, unit=unit, leave=False, disable=None if shown else True)
