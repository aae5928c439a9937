"""Training and prediction inside the `ultralytics` package, which is AGPL-licensed.

`YOLO` offers a loaded model no way to choose its predictor. Importing this module therefore wraps
`YOLO.task_map`, `predict` and `train`, so that converted models get the classes below. Plain ones
are not affected.
"""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.adapters.yolo import structure
from libre_plug.adapters.yolo.checkpoint import (
    get_calibrated_size,
    read_checkpoint,
    set_image_size,
    write_checkpoint,
)
from libre_plug.adapters.yolo.rebuilding import repeat_conversion, restore_conversion
from libre_plug.conversion.config import Recipe
from libre_plug.conversion.convert import attach
from libre_plug.conversion.state import STATE_ATTRIBUTE, get_converted_model, is_converted
from libre_plug.data.batches import Data
from libre_plug.data.images import to_pixels
from libre_plug.errors import InputError, LibreError, StateError, require_extra
from libre_plug.inference.calibration import calibrate
from libre_plug.inference.loader import FileLoader, get_preprocessing
from libre_plug.inference.prediction import create_verdict
from libre_plug.scoring.calibration import count_required_images
from libre_plug.training.penalty import penalty
from libre_plug.training.refine import refine

with require_extra("yolo"):
    from ultralytics import YOLO
    from ultralytics.data.augment import LetterBox
    from ultralytics.engine.results import Results
    from ultralytics.models.yolo.detect import DetectionPredictor, DetectionTrainer
    from ultralytics.utils import DEFAULT_CFG, LOGGER, RANK
    from ultralytics.utils.patches import imread
    from ultralytics.utils.torch_utils import unwrap_model

_MAX_REFINEMENT_IMAGES, _MAX_CALIBRATION_IMAGES = 256, 5000
_AUGMENTED_IMAGE_COUNT, _BATCH_SIZE, _DEFAULT_RATE = 32, 4, 0.05
_RATE_ATTRIBUTE = "libre_false_alarm_rate"  # A float on the model, so every checkpoint has it.
_VERDICT_ATTRIBUTES = "uncertainty", "score", "p_value", "flagged", "_verdict_error"


class LibreTrainer(DetectionTrainer):
    """`YOLO(weights).train(data=..., trainer=LibreTrainer)`. Subclass it to set the options.

    Attributes:
        recipe, C: As for `yolov5.attach`. Converted weights keep their own.
        false_alarm_rate: The rate for which best.pt is calibrated on the validation images. By
            default that of the converted weights or of the resumed run, or else 0.05.
        source_model: The converted model of the `YOLO` that is trained. Its settings also apply
            if the host starts from other weights, or from none.
    """

    recipe: str | Recipe | None = None
    C: int = 20
    false_alarm_rate: float | None = None
    source_model: nn.Module | None = None

    def __init__(self, cfg: Any = DEFAULT_CFG, overrides: Any = None, _callbacks: Any = None):
        if self.false_alarm_rate is not None:
            count_required_images(self.false_alarm_rate)  # Rejects an invalid rate before training.
        options = overrides or {}
        is_requested = {
            f"the task {options.get('task')!r}": options.get("task", "detect") != "detect",
            "distillation": options.get("distill_model") is not None,
            "quantization-aware training": str(options.get("quantize")).lower() in ("8", "int8"),
        }
        if name := next(filter(is_requested.get, is_requested), None):
            raise InputError(f"LibreTrainer does not support {name}. Train a plain detector.")
        super().__init__(cfg, overrides, _callbacks)

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        model = super().get_model(cfg, weights, verbose)
        source = weights if is_converted(weights) else self.source_model
        if source is None:
            attach(model, recipe=self.recipe or "default", C=self.C)
        elif source is weights:
            restore_conversion(model, get_converted_model(source), self.recipe)
        else:
            repeat_conversion(model, get_converted_model(source).config, self.recipe)
        vars(model)[_RATE_ATTRIBUTE] = float(self.false_alarm_rate or _get_stored_rate(source))
        return model

    def resume_training(self, ckpt: Any) -> None:
        # The last step of every set-up: the EMA has its copy, and a resumed run its new criterion.
        super().resume_training(ckpt)
        model: Any = unwrap_model(self.model)  # type: ignore[arg-type]
        criterion = getattr(model, "criterion", None) or model.init_criterion()
        model.criterion = _CriterionWithPenalty(criterion, model)

    def label_loss_items(self, loss_items: Any = None, prefix: str = "train") -> Any:
        items = super().label_loss_items(loss_items, prefix)
        names = [name for name in items if name != "val/libre"]  # Validation has no penalty.
        return {name: items[name] for name in names} if isinstance(items, dict) else names

    def final_eval(self) -> None:
        super().final_eval()
        path = self.best if self.best.exists() else self.last
        if RANK in (-1, 0) and path.exists():
            try:
                self._refit_and_calibrate(path)
            except LibreError as error:
                LOGGER.warning(f"{path} is saved, but not calibrated. {error}")

    def _refit_and_calibrate(self, path: Path) -> None:
        """Fit shared candidates to the saved weights on unaugmented images, and calibrate."""
        set_image_size(checkpoint := read_checkpoint(path), self.args.imgsz)
        model = structure.select_memory_format(checkpoint.model.to(self.device))
        train, val = self.train_loader.dataset, self.test_loader.dataset
        if get_converted_model(model).config.posterior.preserves_output:
            self._refit(model, train, set(val.im_files))
            write_checkpoint(checkpoint, path)
        loader = _create_loader(model, val, val.im_files, _MAX_CALIBRATION_IMAGES)
        calibration = calibrate(model, loader, _get_stored_rate(model))
        write_checkpoint(checkpoint, path)
        LOGGER.info(
            f"Calibrated {path} on {len(calibration.scores)} validation images of size "
            f"{self.args.imgsz}, for {calibration.false_alarm_rate:.1%} false alarms."
        )

    def _refit(self, model: nn.Module, dataset: Any, validation_files: set[str]) -> None:
        # Calibration excludes these images, so a data set with one split for both is halved.
        files = [x for x in dataset.im_files if x not in validation_files] or dataset.im_files[::2]
        with suppress(InputError):  # Raised if too few of the images are different.
            loader = _create_loader(model, dataset, files, _MAX_REFINEMENT_IMAGES)
            refine(model, loader, seed=self.args.seed)
            return
        images = [dataset[i % len(dataset)]["img"] for i in range(_AUGMENTED_IMAGE_COUNT)]
        refine(model, [image[None] / 255 for image in images], seed=self.args.seed)


def _get_stored_rate(model: nn.Module | None) -> float:
    if model is not None and (calibration := get_converted_model(model).state.calibration):
        return calibration.false_alarm_rate
    return getattr(model, _RATE_ATTRIBUTE, _DEFAULT_RATE)


def _create_loader(model: nn.Module, dataset: Any, files: list[str], max_count: int) -> Data:
    paths = list(map(Path, random.Random(0).sample(files, min(len(files), max_count))))
    if dataset.channels == 3:
        return FileLoader(model, paths)
    return _HostFileLoader(paths, get_preprocessing(model).size, dataset.cv2_flag)


@dataclass
class _HostFileLoader:
    """Yields letterboxed batches of any channel count, decoded as the host decodes them."""

    files: list[Path]
    size: int
    decoder_flag: int

    def __len__(self) -> int:
        return -(-len(self.files) // _BATCH_SIZE)

    def __iter__(self) -> Iterator[Tensor]:
        letterbox: Any = LetterBox((self.size, self.size))
        for paths in batched(self.files, _BATCH_SIZE, strict=False):
            images = [letterbox(image=imread(path, self.decoder_flag)) for path in paths]
            yield torch.stack(list(map(to_pixels, images)))


class _CriterionWithPenalty:
    """The host's criterion, with the penalty as one more term and one more logged column."""

    def __init__(self, criterion: Any, model: nn.Module) -> None:
        self.criterion, self.model = criterion, model

    def __call__(self, preds: Any, batch: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        loss, items = self.criterion(preds, batch)
        term = penalty(self.model)
        per_image = term.detach() / len(batch["img"])
        return torch.cat([loss.flatten(), term[None]]), {**items, "libre": per_image}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.criterion, name)


class LibreResults(Results):
    """`Results` with a verdict on the whole image, which slicing, `cpu()` and tracking keep.

    Attributes:
        uncertainty, score: Floats, as in `libre_plug.predict`.
        p_value, flagged: A float and a bool. They raise where no calibration applies.
    """

    def new(self) -> Results:
        result = super().new()
        result.__class__ = LibreResults
        vars(result).update({k: x for k, x in vars(self).items() if k in _VERDICT_ATTRIBUTES})
        return result

    def __getattr__(self, name: str) -> Any:
        if name in ("uncertainty", "score", "p_value", "flagged"):
            raise StateError(self._verdict_error)
        return super().__getattr__(name)


class LibrePredictor(DetectionPredictor):
    def setup_model(self, model: Any, verbose: bool = True) -> None:
        super().setup_model(model, verbose)
        self._source_model, self._detector_version = model, _get_detector_version(model)

    def setup_source(self, source: Any, stride: int | None = None) -> None:
        # The host predicts with a copy, which would keep an earlier fit or threshold.
        if _get_detector_version(self._source_model) != self._detector_version:
            self.setup_model(self._source_model, verbose=False)
        super().setup_source(source, stride)

    def postprocess(self, preds: Any, img: Tensor, orig_imgs: Any, **kwargs: Any) -> Any:
        results = super().postprocess(preds, img, orig_imgs, **kwargs)
        network = self.model.model  # type: ignore[attr-defined]
        if not is_converted(network):
            return results
        # `libre.verdict` would mark this pass as read, and then answer for an earlier one.
        verdict = create_verdict(converted := get_converted_model(network))
        columns, common = (
            {"uncertainty": converted.compute_uncertainty(), "score": verdict.score},
            {},
        )
        try:
            columns |= {"p_value": verdict.p_value, "flagged": verdict.flagged}
        except StateError as error:
            common["_verdict_error"] = str(error)
        for result, *values in zip(results, *(x.tolist() for x in columns.values()), strict=True):
            result.__class__ = LibreResults
            vars(result).update(zip(columns, values, strict=True), **common)
        return results

    def finalize_results(self, results: list[Any]) -> list[Any]:
        if self.args.tile:  # The host has merged the tiles' results into new ones.
            for result in results:
                result.__class__ = LibreResults
                result._verdict_error = (
                    "tile= gives no verdict, since the calibration is for whole images. "
                    "Call predict without tile= for the verdict."
                )
        return super().finalize_results(results)


def _get_detector_version(model: Any) -> tuple[object, ...]:
    """Return a value that changes with each refinement and calibration."""
    state = getattr(model, STATE_ATTRIBUTE, None)
    return (state.calibration, state.context.step, state.scorer.compute_digest()) if state else ()


def _get_task_map(yolo: YOLO, stock_property: Any = YOLO.task_map) -> dict[str, dict[str, Any]]:
    tasks = stock_property.fget(yolo)
    if is_converted(yolo.model):
        tasks["detect"] |= {"trainer": LibreTrainer, "predictor": LibrePredictor}
    return tasks


def _select_default_size(yolo: YOLO) -> int | None:
    """Return the calibrated size, unless the user has chosen a size in `yolo.overrides`."""
    stored_size = ((yolo.ckpt or {}).get("train_args") or {}).get("imgsz", DEFAULT_CFG.imgsz)
    is_chosen = yolo.overrides.get("imgsz", stored_size) != stored_size
    return None if is_chosen else get_calibrated_size(yolo.model)


_stock_predict, _stock_train = YOLO.predict, YOLO.train


@wraps(_stock_predict)
def _predict(yolo: YOLO, *args: Any, **options: Any) -> Any:
    # Checked here, since `attach`, `revert` and `load` may be given `yolo.model` alone.
    state = getattr(yolo.model, STATE_ATTRIBUTE, None)
    if vars(yolo).get("_libre_predictor_state") is not state:
        vars(yolo).update(predictor=None, _libre_predictor_state=state)
    if state and (size := _select_default_size(yolo)):
        options.setdefault("imgsz", size)
    return _stock_predict(yolo, *args, **options)


@wraps(_stock_train)
def _train(yolo: YOLO, trainer: Any = None, **options: Any) -> Any:
    model: Any = yolo.model
    if not is_converted(model):
        return _stock_train(yolo, trainer, **options)

    def create_trainer(**arguments: Any) -> Any:
        instance = (trainer or LibreTrainer)(**arguments)
        instance.source_model = model
        return instance

    if not yolo.ckpt:
        # Without a checkpoint the host rebuilds from the YAML's name alone, in each DDP process.
        # As for a plain model, the weights are then new, unless a detector is fitted to them.
        yolo.ckpt = {"model": model}
        is_fitted = get_converted_model(model).is_refined
        options.setdefault("pretrained", yolo.overrides.get("pretrained", is_fitted))
    return _stock_train(yolo, create_trainer, **options)


YOLO.task_map = property(_get_task_map)  # type: ignore[method-assign, assignment]
YOLO.predict, YOLO.train = _predict, _train  # type: ignore[method-assign, assignment]
