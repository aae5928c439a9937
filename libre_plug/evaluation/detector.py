"""`evaluate`: attack a calibrated model, and measure its detector."""

import copy
from collections.abc import Sequence

from torch import Tensor, nn

from libre_plug.attacks.loop import check_minimum
from libre_plug.conversion.convert import revert
from libre_plug.conversion.state import get_converted_model, require_pixel_scale
from libre_plug.conversion.summary import summary
from libre_plug.conversion.weight_digest import compute_weight_digest
from libre_plug.data.batches import Data
from libre_plug.data.corruptions import BENIGN_CORRUPTIONS
from libre_plug.data.pairs import Pairs
from libre_plug.data.pixels import PixelScale, from_uint8
from libre_plug.evaluation.baselines import FOLD_COUNT, NEIGHBOR_COUNT, select_baselines
from libre_plug.evaluation.cache import open_cache
from libre_plug.evaluation.exclusion import UsedImageFilter
from libre_plug.evaluation.measurements import MeasurementCollector
from libre_plug.evaluation.reporting.documents import Report, Robustness
from libre_plug.evaluation.reporting.tables import format_budget
from libre_plug.evaluation.runner import AttackRunner, evaluation_mode
from libre_plug.evaluation.scoring import AttackRun, DetectionScorer, compute_classifier_metrics
from libre_plug.evaluation.threats import Threat, adapt_threats, plan_threats
from libre_plug.inference.prediction import require_calibration
from libre_plug.inference.staleness import get_valid_calibration
from libre_plug.tasks import Task, create_task
from libre_plug.utils.console import create_progress_bar
from libre_plug.utils.files import PathLike
from libre_plug.utils.records import to_python_scalar

_HELD_OUT_REFERENCE_COUNT = 100
_MAX_REFERENCE_COUNT = 10_000
_NO_REFERENCE_NOTE = (
    f"KD and LID are omitted: they need over {NEIGHBOR_COUNT} reference images, "
    f"and {FOLD_COUNT} images for each attack."
)
_NO_ADAPTIVE_NOTE = "No adaptive attack was run. These results do not apply to one."


def evaluate(
    model: nn.Module,
    data: Data | Pairs,
    *,
    attacks: Sequence[str | Threat] | None = None,
    budgets: Sequence[float] | None = None,
    full: bool = False,
    clean: int = 500,
    attacked: int | None = None,
    harmless: int | None = None,
    baselines: Sequence[str] | None = None,
    reference: Data | None = None,
    surrogate: nn.Module | None = None,
    original: nn.Module | None = None,
    pixel_scale: PixelScale | None = None,
    cache: PathLike | bool = True,
    batch_size: int = 8,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Attack a calibrated model, and measure its detector beside the baselines.

    Args:
        data: Clean images, as for `refine`. Those that refinement or calibration used are left
            out. Of the rest the first ones are used, so shuffle a sorted set. Labels add the
            accuracy. An object detector's are `[n, 5]` per image: left, top, right, bottom in
            pixels, and class. A face model takes `Pairs`.
        attacks: Names such as "pgd", "cw", "targeted-mim", "transfer-tim" or "adaptive-pgd", each
            run at every budget, or `Threat`s. By default FGSM, PGD and one adaptive attack.
        budgets: In [0, 1] pixel units. By default 4/255 and 16/255.
        full: Default to every attack, at 1, 2, 4, 8 and 16/255, on more images.
        clean, attacked, harmless: The maximum number of images to score unchanged, to attack (32,
            or 128 if `full`), and to give each benign corruption (100, or all if `full`).
        baselines: Any of `BASELINES`. By default all, except that for shared candidates the two
            softmax measures, which run most of the model C times, must be named.
        reference: Clean images for KD and LID to compare with. By default held out from `data`.
        surrogate: The model on which transfer attacks are generated, with the same classes. It
            takes the model's pixel scale unless it states its own.
        original: The model before conversion, for the accuracy "before". Needed if the
            weights have changed since.
        pixel_scale: For a model that was converted without one.
        cache: A directory that keeps the attacked images. True keeps them only until the run
            finishes, so that an interrupted one resumes. False writes nothing.
    """
    converted, task = get_converted_model(model), create_task(model)
    get_valid_calibration(converted)  # Fail before any data is read.
    root = converted.root
    scale = require_pixel_scale(root, pixel_scale)
    threats = plan_threats(attacks, budgets, full=full, has_surrogate=surrogate is not None)
    threats = adapt_threats(threats, task, are_defaults=attacks is None)
    baselines = select_baselines(baselines, task, converted.config.posterior)
    attacked = (128 if full else 32) if attacked is None else attacked
    harmless = (clean if full else 100) if harmless is None else harmless
    clean, attacked, harmless, batch_size, seed = map(
        to_python_scalar, (clean, attacked, harmless, batch_size, seed)
    )
    check_minimum(1, clean=clean, attacked=attacked, batch_size=batch_size)
    check_minimum(0, harmless=harmless)

    with evaluation_mode(root, surrogate, original):
        image_filter = UsedImageFilter(converted, scale)
        data = image_filter.filter_pairs(data) if isinstance(data, Pairs) else data
        task.prepare_evaluation(data, scale, seed)
        data = data if isinstance(data, Pairs) else image_filter.filter_batches(data)
        needs_reference = "kd" in baselines or "lid" in baselines
        min_attacked = min(threat.images or attacked for threat in threats)
        images, true_labels, references = _collect_images(
            task, data, reference, scale, clean, min_attacked if needs_reference else None
        )
        calibration = require_calibration(converted, images.shape)
        attacked = int(min(attacked, len(images), task.attackable_count))
        harmless = min(harmless, len(images))
        total = len(images) + len(references) + len(BENIGN_CORRUPTIONS) * harmless
        total += 2 * sum(threat.limit_image_count(attacked) for threat in threats)
        with (
            open_cache(cache, images, [root]) as directory,
            create_progress_bar("Clean images", total, progress, "image") as bar,
        ):
            collector = MeasurementCollector(task, converted, scale, baselines, batch_size, bar)
            measurements = collector.measure_images(images)
            labels = task.resolve_labels(measurements.predictions, true_labels)
            scorer = DetectionScorer(
                task,
                measurements,
                labels,
                calibration.false_alarm_rate,
                collector.measure_images(references) if len(references) else None,
                baselines,
            )
            false_alarms = _measure_false_alarms(collector, scorer, images[:harmless])
            runner = AttackRunner(task, scale, images, directory, batch_size, seed, bar, surrogate)
            runs = [_run_threat(x, attacked, runner, collector, scorer) for x in threats]
        accuracy = {}
        if true_labels is not None:
            config = converted.config
            is_revertible = original is None and not config.posterior.trains_weights
            if is_revertible and config.weight_digest == compute_weight_digest(root):
                original = revert(copy.deepcopy(root))
            accuracy = _measure_accuracy(scorer, runs, original, scale, images)
        similarity = collector.compute_candidate_similarity(images[:4])

    name, robustness = converted.config.architecture or type(root).__name__, None
    if true_labels is not None and task.has_class_logits:
        logits = {run.threat: run.measurements.predictions for run in runs}
        model_metrics = compute_classifier_metrics(measurements.predictions, labels, logits)
        robustness = Robustness(name, [], {"model": model_metrics})
    excluded_count = image_filter.excluded_count
    notes = {
        f"Images left out because refinement or calibration used them: {excluded_count}.": (
            excluded_count > 0
        ),
        _NO_REFERENCE_NOTE: needs_reference and not len(references),
        f"The data has no labels: {task.unlabeled_note}.": true_labels is None,
        _NO_ADAPTIVE_NOTE: not any(threat.adaptive for threat in threats),
    }
    return Report(
        model=f"{name}\n{summary(root, example=scale.to_input(from_uint8(images[:1])))}",
        notes=[note for note, applies in notes.items() if applies],
        images=len(images),
        harmless_images=harmless,
        false_alarm_rate=calibration.false_alarm_rate,
        threshold=calibration.threshold,
        accuracy=accuracy,
        false_alarms=false_alarms,
        false_alarm_interval=scorer.compute_false_alarm_interval(),
        attacks=[scorer.score_attack(run) for run in runs],
        worst_adaptive=scorer.compute_worst_adaptive(runs),
        clean_scores=measurements.scores["score"].tolist(),
        similarity=similarity.tolist(),
        robustness=robustness,
    )


def _collect_images(
    task: Task,
    data: Data | Pairs,
    reference: Data | None,
    scale: PixelScale,
    limit: int,
    min_attacked: int | None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the test images, their labels, and the reference images of KD and LID.

    `min_attacked` is the smallest image count of any attack, or None if neither is selected.
    There are no reference images unless both can be fitted.
    """
    held_out = _HELD_OUT_REFERENCE_COUNT if min_attacked and reference is None else 0
    images, labels = task.collect_images(data, scale, limit + held_out)
    held_out = min(held_out, max(len(images) - limit, len(images) // 5))
    references = images[len(images) - held_out :]
    if reference is not None:
        references, _ = task.collect_images(reference, scale, _MAX_REFERENCE_COUNT)
    if len(references) <= NEIGHBOR_COUNT or (min_attacked or 0) < FOLD_COUNT:
        return images[:limit], labels, images[:0]
    return images[: min(limit, len(images) - held_out)], labels, references


def _measure_false_alarms(
    collector: MeasurementCollector, scorer: DetectionScorer, images: Tensor
) -> dict[str, dict[str, float]]:
    rates = {"clean": scorer.compute_false_alarm_rates(scorer.clean)}
    for name, corrupt in BENIGN_CORRUPTIONS.items() if len(images) else ():
        collector.progress_bar.set_description(name)
        corrupted = scorer.task.restore_padding(corrupt(images), images)
        rates[name] = scorer.compute_false_alarm_rates(collector.measure_images(corrupted))
    return rates


def _run_threat(
    threat: Threat,
    limit: int,
    runner: AttackRunner,
    collector: MeasurementCollector,
    scorer: DetectionScorer,
) -> AttackRun:
    task, count, targets = scorer.task, threat.limit_image_count(limit), None
    collector.progress_bar.set_description(threat.name)
    if threat.targeted:
        class_count = task.count_classes(task.model, scorer.clean.predictions)
        targets = task.sample_targets(scorer.labels, class_count, runner.seed)[:count]
    images = runner.run_threat(threat, scorer.labels[:count] if targets is None else targets)
    return AttackRun(threat, collector.measure_images(images), targets)


def _measure_accuracy(
    scorer: DetectionScorer,
    runs: list[AttackRun],
    original: nn.Module | None,
    scale: PixelScale,
    images: Tensor,
) -> dict[str, dict[str, float]]:
    task, labels, rows = scorer.task, scorer.labels, {}
    if original is not None:
        rows["before"] = task.measure_accuracy(original, scale, images, labels)
    predictions = scorer.clean.predictions
    rows["after"] = task.measure_accuracy(task.model, scale, images, labels, predictions)
    for run in runs:
        threat, count = run.threat, len(predictions := run.measurements.predictions)
        if row := task.compute_attacked_accuracy(predictions, labels[:count]):
            rows[f"{threat.name} at {format_budget(threat.eps)}, {count} images"] = row
    return rows
