"""`calibrate`."""

import math
from contextlib import suppress

import torch
from torch import nn

from libre_plug.conversion.state import ConvertedModel, get_converted_model
from libre_plug.data.batches import Data, as_loader, count_batches, iterate_batches
from libre_plug.data.normalization import check_normalization
from libre_plug.errors import InputError, StateError
from libre_plug.inference.loader import FileLoader
from libre_plug.inference.probe import run_probe
from libre_plug.inference.screening import ScoredImage, check_clean_images
from libre_plug.inference.staleness import get_valid_calibration
from libre_plug.scoring.calibration import Calibration, count_required_images
from libre_plug.utils.console import create_progress_bar
from libre_plug.utils.distributed import ProcessGroup
from libre_plug.utils.modules import eval_mode, move_to_model
from libre_plug.utils.records import to_python_scalar


def calibrate(
    model: nn.Module,
    data: Data,
    false_alarm_rate: float = 0.05,
    *,
    allow_outliers: bool = False,
    progress: bool = True,
) -> Calibration:
    """Set the threshold so that at most `false_alarm_rate` of clean images are flagged.

    The bound is split-conformal: it holds on average, for images like those in `data`. They must
    be clean and unaugmented. Images that refinement used are excluded, duplicates count once, and
    at least `1 / rate - 1` must remain. Valid calibrations for other input sizes are kept.

    Given a DistributedDataParallel wrapper, every rank calls it with its part of the images.

    Args:
        allow_outliers: Accept constant images, and images that score like attacked ones.
    """
    converted, group = get_converted_model(model), ProcessGroup.from_model(model)
    state, rate = converted.state, to_python_scalar(false_alarm_rate)
    required_count = count_required_images(rate)
    group.broadcast_state(converted.root)
    if not converted.is_refined:
        raise StateError(
            "The model is not refined, so its score is meaningless. Call refine(), or train it "
            "in train mode with penalty() in the loss, on at least 16 different images."
        )
    results = group.gather_results(lambda: _score_data(converted, as_loader(data), group, progress))
    distinct = {key: image for by_hash, _ in results for key, image in by_hash.items()}
    used = set().union(*group.gather_results(converted.get_refinement_hashes))
    hashes = sorted(distinct.keys() - used)
    images, total = [distinct[key] for key in hashes], sum(count for _, count in results)
    if len(images) < required_count:
        excluded = (
            f", after excluding {len(distinct) - len(images)} that refinement used and "
            f"{total - len(distinct)} duplicates"
        )
        raise InputError(
            f"A false-alarm rate of {rate:g} needs at least {required_count} clean images, and "
            f"the data has {len(images)}{excluded * (total > len(images))}. "
            "Pass more images, or a higher rate."
        )
    if not all(math.isfinite(image.score) for image in images):
        raise InputError("Some clean images have a NaN or infinite score. Check the weights.")
    sides = list(zip(*(image.shape for image in images), strict=True))
    shapes = [list(map(min, sides)), list(map(max, sides))]
    calibration = Calibration(
        rate,
        sorted(image.score for image in images),
        shapes,
        run_probe(converted, shapes[1])[0].tolist(),
        state.scorer.compute_digest(),
        hashes,
        min((x.content_side for x in images if x.content_side), default=None),
    )
    if not allow_outliers:
        check_clean_images(images, calibration.allowed_alarms, use_log=state.scorer.is_variance)
    state.other_calibrations = _select_other_calibrations(converted, calibration)
    state.calibration, state.training.strategy = calibration, None  # That frees the feature buffer.
    return get_valid_calibration(converted)


def _score_data(
    converted: ConvertedModel, data: Data, group: ProcessGroup, progress: bool
) -> tuple[dict[int, ScoredImage], int]:
    """Return this rank's distinct images by hash, and its total image count."""
    root, scale, host = converted.root, converted.config.pixel_scale, converted.state.host
    by_hash: dict[int, ScoredImage] = {}
    bar = create_progress_bar("Calibrating", count_batches(data), progress and not group.rank)
    count, suffix = 0, f" of rank {group.rank}" * (group.size > 1)
    with bar, converted.context.preserve_record(), eval_mode(root), torch.no_grad():
        for images, _ in iterate_batches(data, root, scale):
            check_normalization(images, scale)
            root(move_to_model(images, root))
            shape, region = (
                host.get_calibration_shape(images.shape[1:]),
                converted.context.record.region,
            )
            sides = region.get_long_sides() if region else [None] * len(images)
            scores, hashes = converted.compute_score().tolist(), converted.hash_images(images)
            for image, score, side, key in zip(images, scores, sides, hashes, strict=True):
                name = str(data.loaded_files[count]) if isinstance(data, FileLoader) else None
                is_constant = image.ndim == 3 and bool((image == image[:, :1, :1]).all())
                name = name or f"index {count}{suffix}"
                by_hash.setdefault(key, ScoredImage(name, score, is_constant, shape, side))
                count += 1
            bar.update()
    return by_hash, count


def _select_other_calibrations(
    converted: ConvertedModel, new: Calibration
) -> tuple[Calibration, ...]:
    """Return the stored calibrations that are still valid and cover other sizes than `new`."""
    kept = []
    for old in converted.state.get_calibrations():
        if not all(map(new.covers_shape, old.shapes)):
            with suppress(StateError):
                kept.append(get_valid_calibration(converted, old))
    return tuple(kept)
