"""`libre-plug scan`: a verdict for each image file, streamed to standard output."""

import csv
import io
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from torch import Tensor, nn

from libre_plug.conversion.state import get_converted_model
from libre_plug.data.decoding import decode_frames
from libre_plug.data.formats import NotAnImageError
from libre_plug.data.images import Preprocessing, preprocess_image, walk_files
from libre_plug.errors import InputError, StateError
from libre_plug.inference import loader
from libre_plug.inference.prediction import predict
from libre_plug.inference.staleness import get_valid_calibration
from libre_plug.tasks.base import Task, create_task
from libre_plug.utils.console import create_progress_bar, escape_text, print_error, print_output


@dataclass
class Row:
    """One frame's result. If it could not be scored, it has only its location and the error."""

    path: str
    prediction: int | None = None
    label: str | None = None
    score: float | None = None
    p_value: float | None = None
    flagged: bool | None = None
    error: str | None = None
    frame: int | None = None


@dataclass
class _Frame:
    """A row, with the pixels that will fill it in. `file_index` tells a repeated path apart."""

    file_index: int
    row: Row
    pixels: Tensor | None = None


def scan_files(model: nn.Module, paths: list[Path], output_format: str) -> bool:
    """Print the results as "table", "csv" or "json". Return whether the scan is complete."""
    get_valid_calibration(get_converted_model(model))  # Raises before anything is printed.
    task, counts = create_task(model), Counter[str]()
    preprocessing = loader.get_preprocessing(model)
    # Letterboxed images run one at a time, so that their padding does not depend on the batch.
    batch_size = 1 if preprocessing.letterbox else loader.get_batch_size(preprocessing)
    frames = _score_frames(task, _read_frames(paths, preprocessing, counts), batch_size)

    def count_rows() -> Iterator[Row]:
        with create_progress_bar("Scanning", None, True, "image") as bar:
            for _, file_frames in itertools.groupby(frames, lambda frame: frame.file_index):
                has_error = is_flagged = False
                for row in (frame.row for frame in file_frames):
                    if row.error:
                        print_error(row.error)
                    has_error |= bool(row.error)
                    is_flagged |= bool(row.flagged)
                    counts["frames"] += not row.error
                    bar.update()
                    yield row
                counts["unreadable" if has_error else "scanned"] += 1
                counts["flagged"] += is_flagged

    formatters = {"table": _format_table, "csv": _format_csv, "json": _format_json}
    for line in formatters[output_format](count_rows()):
        print_output(line)
    totals = (f"{counts[key]} {key}" for key in ("scanned", "flagged", "unreadable", "skipped"))
    if not counts["frames"]:
        print_error("No image was scored.")
    print_error(
        f"{', '.join(totals)}, of {counts['files']} files ({counts['frames']} frames scored)"
    )
    return bool(counts["frames"]) and not counts["unreadable"]


def _read_frames(
    paths: list[Path], preprocessing: Preprocessing, counts: Counter[str]
) -> Iterator[_Frame]:
    """Yield every frame and every read error. Count the "files", and those that are "skipped"."""
    files = ((file, file == path) for path in paths for file in walk_files(path))
    for file_index, (file, is_argument) in enumerate(files):
        counts["files"] += 1
        index = 0
        try:
            for image in decode_frames(file):
                frame = _Frame(file_index, Row(str(file), frame=index))
                try:
                    frame.pixels = preprocess_image(image, preprocessing, file)
                except InputError as error:
                    frame.row.error = str(error)
                yield frame
                index += 1
        except InputError as error:
            if isinstance(error, NotAnImageError) and not is_argument:
                print_error(f"Skipped: {error}")
                counts["skipped"] += 1
            else:
                yield _Frame(file_index, Row(str(file), error=str(error), frame=index or None))


def _score_frames(task: Task, frames: Iterable[_Frame], batch_size: int) -> Iterator[_Frame]:
    for batch in itertools.batched(frames, batch_size, strict=False):
        if images := [frame.pixels for frame in batch if frame.pixels is not None]:
            rows = [frame.row for frame in batch if frame.pixels is not None]
            try:
                _fill_rows(task, rows, images)
            except StateError as error:
                for row in rows:
                    row.error = f"{row.path} cannot be scored. {error}"
        yield from batch


def _fill_rows(task: Task, rows: list[Row], images: list[Tensor]) -> None:
    result = predict(task.model, loader.to_model_input(task.model, images))
    columns = [column.tolist() for column in (result.score, result.p_value, result.flagged)]
    descriptions = task.describe_output(result.output)
    for row, description, score, p_value, flagged in zip(rows, descriptions, *columns, strict=True):
        row.prediction, row.label = description
        row.score = float(f"{score:.6g}") if math.isfinite(score) else None
        row.p_value, row.flagged = round(p_value, 6), flagged


def _format_table(rows: Iterable[Row]) -> Iterator[str]:
    format_line = "{:10} {:>9} {:>8}  {:28} {}".format
    yield format_line("verdict", "score", "p-value", "prediction", "path")
    for row in rows:
        location = escape_text(row.path) + (f" (frame {row.frame})" if row.frame else "")
        if row.error:
            yield format_line("unreadable", "", "", "", location)
            continue
        yield format_line(
            "FLAGGED" if row.flagged else "ok",
            "nan" if row.score is None else f"{row.score:.4g}",
            f"{row.p_value:.3f}",
            "" if row.prediction is None else escape_text(f"{row.prediction} {row.label or ''}"),
            location,
        )


def _format_csv(rows: Iterable[Row]) -> Iterator[str]:
    yield ",".join(field.name for field in fields(Row))
    for row in rows:
        line = io.StringIO()
        csv.writer(line).writerow(_escape_cell(name, value) for name, value in asdict(row).items())
        yield line.getvalue().removesuffix("\r\n")


def _escape_cell(column: str, value: object) -> object:
    """Keep a spreadsheet from reading text as a formula. A path stays valid."""
    if not isinstance(value, str):
        return value
    text, prefix = escape_text(value), "./" if column == "path" else "'"
    return prefix + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _format_json(rows: Iterable[Row]) -> Iterator[str]:
    """Yield one array, with one row per line."""
    line = "["
    for i, row in enumerate(rows):
        yield line + ("," if i else "")
        line = "  " + json.dumps(asdict(row))
    yield line + "\n]"
