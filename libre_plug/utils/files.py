"""Atomic writes, and reading plain weights."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from libre_plug.errors import InputError

type PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> Path:
    """Return the resolved path if it can be written, so that a long job can fail early."""
    path = Path(path).resolve()
    is_special = path.exists() and not path.is_file()  # Replacing a device would destroy it.
    if is_special or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(
            f"Cannot write {path}. Name a regular file in a directory that exists and is writable."
        )
    return path


@contextmanager
def atomic_write(path: PathLike, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` in one step if the body succeeds.

    A new file has mode 0600 if `private`, and else the usual one. A replaced file keeps its mode.
    """
    path = check_writable(path)
    with TemporaryDirectory(dir=path.parent, prefix=".libre-plug-") as directory:
        temporary_path = Path(directory, path.name)
        temporary_path.touch(0o600 if private else 0o666)
        mode = (path if path.exists() else temporary_path).stat().st_mode
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)  # safetensors makes its files private, whatever the umask.
        temporary_path.replace(path)


def read_weights(path: PathLike) -> dict[str, Tensor]:
    """Read a `state_dict` from safetensors or `torch.save`. No code in the file runs."""
    remedy = "Save plain weights with torch.save(model.state_dict(), path)."
    try:
        if Path(path).suffix.lower() == ".safetensors":
            state: Any = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        raise InputError(
            f"{path} is missing, damaged or more than plain weights "
            f"({type(error).__name__}). {remedy}"
        ) from error
    if isinstance(state, dict):
        state = state.get("state_dict", state.get("model", state))
    if not isinstance(state, dict) or {isinstance(x, Tensor) for x in state.values()} != {True}:
        raise InputError(f"{path} holds more than plain weights. {remedy}")
    return {key.removeprefix("module."): tensor for key, tensor in state.items()}
