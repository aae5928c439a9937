"""The progress file from which an interrupted `refine` resumes."""

import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from libre_plug.conversion.state import get_converted_model, is_converted
from libre_plug.errors import CheckpointError
from libre_plug.training.base import Trainer
from libre_plug.utils.distributed import ProcessGroup
from libre_plug.utils.files import PathLike, atomic_write, check_writable
from libre_plug.utils.hashing import compute_digest


class ProgressFile:
    """Without a `path`, only Ctrl-C writes a file. It is private, as it holds image patches.

    Attributes:
        run_id: A hash of the initial model and the options.
        step_count: The number of completed steps.
    """

    def __init__(
        self, path: PathLike | None, root: nn.Module, options: object, save_interval: float
    ) -> None:
        config = get_converted_model(root).config if is_converted(root) else None
        self.path = check_writable(path) if path else None
        self.run_id = compute_digest(config, options, root.state_dict())
        self.step_count, self.save_interval, self.save_time = 0, save_interval, time.monotonic()

    @contextmanager
    def track(self, trainer: Trainer, group: ProcessGroup) -> Iterator[None]:
        """Restore saved progress, save it on Ctrl-C, and delete it on success."""
        if self.path and self.path.exists():
            self._restore(self.path, trainer)
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if self.step_count and group.size == 1:
                path = self.path or Path(tempfile.mkdtemp(prefix="libre-plug-"), "progress.pt")
                self._save(path, trainer)
                interrupt.add_note(
                    f"The progress of {self.step_count} steps is saved. To continue, repeat the "
                    f"call with resume={str(path)!r}, or the command with --resume {path}"
                )
            raise
        if self.path:
            self.path.unlink(missing_ok=True)

    def complete_step(self, trainer: Trainer) -> None:
        self.step_count += 1
        if self.path and time.monotonic() - self.save_time >= self.save_interval:
            self._save(self.path, trainer)

    def _save(self, path: Path, trainer: Trainer) -> None:
        record = {"run_id": self.run_id, "step_count": self.step_count}
        with atomic_write(path, private=True) as temporary_path:
            torch.save(record | {"state": trainer.state_dict()}, temporary_path)
        self.save_time = time.monotonic()

    def _restore(self, path: Path, trainer: Trainer) -> None:
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError, RuntimeError, EOFError, OSError:
            saved = None
        if not isinstance(saved, dict) or saved.get("run_id") != self.run_id:
            raise CheckpointError(
                f"{path} is not the progress of this model with these options. "
                "Repeat the interrupted call, or pass another file as resume=."
            )
        trainer.load_state_dict(saved["state"])
        self.step_count = saved["step_count"]
