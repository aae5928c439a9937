"""Attacked images on disk, one file per batch, so that an interrupted evaluation resumes."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from libre_plug.conversion.state import get_converted_model, is_converted
from libre_plug.errors import InputError, LibreError
from libre_plug.scoring.fit_storage import BUFFER_PREFIX
from libre_plug.utils.files import PathLike, atomic_write
from libre_plug.utils.hashing import compute_digest
from libre_plug.utils.records import to_python_scalar

_CACHE_VERSION = 2  # Increment this when an attack's output or the file layout changes.
_MAX_INTERRUPTION_SECONDS = 7 * 24 * 3600


@contextmanager
def open_cache(
    cache: PathLike | bool, images: Tensor, models: Iterable[nn.Module]
) -> Iterator[Path | None]:
    """Yield the directory for one run. Only a named one outlasts the run, unless it is interrupted.

    The files are near copies of the user's images.
    """
    cache = to_python_scalar(cache)
    if (parent := create_cache_directory(cache)) is None or cache is not True:
        yield parent
        return
    fingerprints = [compute_fingerprint(model, with_detector=False) for model in models]
    directory = parent / f"run-{compute_digest(images, fingerprints)[:32]}"
    try:
        yield create_cache_directory(directory)
    except LibreError:  # Repeating the call would fail again.
        _remove_run_directory(directory)
        raise
    _remove_run_directory(directory)


def _remove_run_directory(directory: Path) -> None:
    """Also remove those of abandoned runs, and the parent if that leaves it empty."""
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        for other in directory.parent.glob("run-*"):
            if time.time() - other.stat().st_mtime > _MAX_INTERRUPTION_SECONDS:
                shutil.rmtree(other)
        directory.parent.rmdir()


def create_cache_directory(cache: PathLike | bool) -> Path | None:
    """True selects a directory beside torch's cache. A new one is readable by its owner only."""
    if cache is False:
        return None
    directory = Path(torch.hub.get_dir()).parent / "libre_plug" if cache is True else Path(cache)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot cache in {directory} ({error}). Pass another path.") from error
    return directory


def compute_fingerprint(model: nn.Module, *, with_detector: bool) -> str:
    """Hash the weights. Without the detector's, the hash survives a refit of shared candidates."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    config = get_converted_model(model).config if is_converted(model) else None
    if config and config.posterior.preserves_output and not with_detector:
        tensors = {key: x for key, x in tensors.items() if f".{BUFFER_PREFIX}" not in f".{key}"}
    draws = (config.posterior, config.seed) if config and config.posterior.is_stochastic else ()
    return compute_digest(*tensors.values(), *draws)


def load_or_generate(
    directory: Path | None, key: Any, probe_output: Tensor, generate: Callable[[], Tensor]
) -> Tensor:
    """Return the uint8 images stored under `key`, generating and storing them on a miss.

    `probe_output` is the model's output on fixed images. It distinguishes models with the same
    weights but different code, and has a tolerance because rounding varies between runs.
    """
    if directory is None:
        return generate()
    path = directory / f"{compute_digest(_CACHE_VERSION, key)}.safetensors"
    with suppress(FileNotFoundError, SafetensorError):
        entry = load_file(path)
        stored, tolerance = entry["probe_output"], 1e-4 * probe_output.norm()
        if stored.shape == probe_output.shape and (stored - probe_output).norm() <= tolerance:
            return entry["images"].clone()
    images = generate()
    entry = {"images": images.contiguous(), "probe_output": probe_output.contiguous()}
    create_cache_directory(directory)  # An identical run may have finished and removed it.
    with atomic_write(path, private=True) as temporary_path:
        save_file(entry, temporary_path)
    return images
