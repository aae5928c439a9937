"""`refine`: the built-in training loop."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from libre_plug.conversion.state import get_converted_model, is_converted
from libre_plug.data.batches import Data, as_loader, count_batches, iterate_batches
from libre_plug.data.normalization import check_normalization
from libre_plug.errors import InputError, require
from libre_plug.training.adversarial import Adversary
from libre_plug.training.base import RefineOptions, Trainer
from libre_plug.training.penalty import get_strategy
from libre_plug.training.progress import ProgressFile
from libre_plug.training.weights.trainer import WeightTrainer
from libre_plug.utils.console import create_progress_bar
from libre_plug.utils.distributed import ProcessGroup, unwrap_ddp
from libre_plug.utils.files import PathLike
from libre_plug.utils.modules import move_to_model
from libre_plug.utils.random import fork_global_generators, seed_global_generators

_DEFAULT_STEP_COUNT = 500


def refine[Model: nn.Module](
    model: Model,
    data: Data,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    lr: float = 1e-3,
    trunk_lr: float = 1e-4,
    weight_decay: float = 1e-4,
    optimizer: str | None = None,
    loss: str | None = None,
    adversary: Adversary | None = None,
    seed: int = 0,
    resume: PathLike | None = None,
    save_every: float = 60.0,
    progress: bool = True,
) -> Model:
    """Train the candidates of a converted model, in place. On an error the model is unchanged.

    Given a DistributedDataParallel wrapper, every rank calls it with its part of the images.

    Args:
        data: Yields image batches as the model takes them, `(images, labels)`, or mappings
            with such entries. The default recipe of FADE candidates reads no labels. Weights that
            are trained without labels distil the model's own outputs.
        epochs, steps: The length, in passes or in batches. By default one pass for shared
            candidates, 500 steps for trained weights, and 6 passes for the paper's recipe.
        lr, trunk_lr, weight_decay: As in `param_groups`. `lr` falls to a tenth along a cosine.
            The default recipe of FADE candidates does not train the trunk.
        optimizer: "sgd" with momentum, the default, or "adam". Naming one lets a plain classifier
            be trained, at `lr`.
        loss: For a face model with labels: "arcface", the default, "cosface" or "softmax".
        adversary: Train all weights of a classifier, converted or not, on attacked images.
        seed: Fixes all draws, the loader's shuffling included. Torch's global state is restored.
        resume: A file for the progress, written every `save_every` seconds and removed at the
            end. If it exists, the run continues from there. Ctrl-C saves the progress too,
            by default in a temporary file that the exception's note names.
    """
    options = RefineOptions(
        epochs, steps, lr, trunk_lr, weight_decay, optimizer, loss, adversary, seed
    )
    data, group = as_loader(data), ProcessGroup.from_model(model)
    is_plain = bool(adversary or optimizer) and not is_converted(model)
    root = unwrap_ddp(model) if is_plain else get_converted_model(model).root
    trainer: Trainer
    if is_plain or adversary:
        trainer = WeightTrainer(root, None if is_plain else get_strategy(root), options, group)
    else:
        trainer = get_strategy(root).create_trainer(options, group)
    epochs, steps = _resolve_length(count_batches(data), options, trainer.default_epochs)
    require(not resume or group.size == 1, "resume= needs one process. Pass the unwrapped model.")
    group.broadcast_state(root)
    progress_file = ProgressFile(resume, root, (epochs, steps, options), save_every)
    scale = None if is_plain else get_converted_model(root).config.pixel_scale

    bar = create_progress_bar("Refining", steps, progress and not group.rank)
    device = move_to_model(torch.empty(0), root).device

    def seed_phase(index: int, phase: int) -> None:
        """Give each rank its own draws, for reading a batch (0) and for training on it (1)."""
        seed_global_generators(device, options.seed, index, 2 * group.rank + phase)

    with torch.inference_mode(False), torch.enable_grad(), fork_global_generators(device):
        seed_global_generators(device, options.seed)
        with bar, trainer.start(data, steps) as data, progress_file.track(trainer, group):
            for index, batch in enumerate(_read_batches(root, data, epochs, steps, seed_phase)):
                bar.update()
                if index == 0:
                    group.gather_results(partial(check_normalization, batch[0], scale))
                # Reading the completed batches restores the loader's position.
                if index >= progress_file.step_count:
                    seed_phase(index, 1)
                    trainer.step(index, move_to_model(batch[0], root), batch[1])
                    progress_file.complete_step(trainer)
            trainer.finish()
        group.broadcast_state(root)
    return model


def _resolve_length(
    batch_count: int | None, options: RefineOptions, default_epochs: int | None
) -> tuple[int | None, int | None]:
    """Return the maximum number of passes and of steps, each None where the other decides."""
    epochs, steps = options.epochs, options.steps
    if epochs is not None and steps is not None:
        raise InputError(f"Pass one of epochs and steps, got epochs={epochs} and steps={steps}.")
    for name, value in ("epochs", epochs), ("steps", steps):
        require(value is None or value >= 1, f"{name} must be >= 1, got {value}.")
    if not (epochs or steps):
        epochs, steps = default_epochs, None if default_epochs else _DEFAULT_STEP_COUNT
    return epochs, epochs * max(batch_count, 1) if epochs and batch_count is not None else steps


def _read_batches(
    model: nn.Module,
    data: Data,
    epochs: int | None,
    steps: int | None,
    seed_phase: Callable[[int, int], None],
) -> Iterator[tuple[Tensor, Any]]:
    """Yield batches, each read under its own seed, so that a resumed run reads the same ones."""

    def iterate_epochs() -> Iterator[tuple[Tensor, Any]]:
        for epoch in range(epochs) if epochs else itertools.count():
            if isinstance(sampler := getattr(data, "sampler", None), DistributedSampler):
                sampler.set_epoch(epoch)
            yield from iterate_batches(data, model)

    batches = iterate_epochs()
    for index in range(steps) if steps else itertools.count():
        seed_phase(index, 0)
        if (batch := next(batches, None)) is None:
            return
        yield batch
