"""`robustness`: the accuracy under attack and the calibration of classifiers, converted or not."""

from collections.abc import Mapping, Sequence

from torch import nn

from libre_plug.attacks.loop import check_minimum
from libre_plug.conversion.state import require_pixel_scale
from libre_plug.data.batches import Data
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import InputError
from libre_plug.evaluation.cache import open_cache
from libre_plug.evaluation.reporting.documents import Robustness
from libre_plug.evaluation.runner import AttackRunner, evaluation_mode
from libre_plug.evaluation.scoring import compute_classifier_metrics
from libre_plug.evaluation.threats import Threat, plan_threats
from libre_plug.tasks import ClassificationTask
from libre_plug.utils.console import create_progress_bar
from libre_plug.utils.files import PathLike
from libre_plug.utils.records import to_python_scalar


def robustness(
    models: nn.Module | Mapping[str, nn.Module],
    data: Data,
    *,
    attacks: Sequence[str | Threat] | None = None,
    budgets: Sequence[float] | None = None,
    clean: int = 2000,
    attacked: int = 128,
    pixel_scale: PixelScale | None = None,
    cache: PathLike | bool = True,
    batch_size: int = 64,
    seed: int = 0,
    progress: bool = True,
) -> Robustness:
    """Compare classifiers, plain or converted, on the same images. No calibration is needed.

    The options are those of `evaluate`. The default attacks are "bnn-paper": the BDAV paper's
    sweeps over budget and steps, and EOT over image transforms and over weight draws.

    Args:
        models: One model, or several by name. All must take the same pixel scale.
        data: Yields `(images, labels)`.
    """
    by_name = models if isinstance(models, Mapping) else {type(models).__name__: models}
    tasks = {name: ClassificationTask(model) for name, model in by_name.items()}
    scales = {require_pixel_scale(model, pixel_scale) for model in by_name.values()}
    if len(scales) != 1:
        raise InputError(f"models must be non-empty and share one pixel scale, got {list(scales)}.")
    clean, attacked, batch_size, seed = map(to_python_scalar, (clean, attacked, batch_size, seed))
    check_minimum(1, clean=clean, attacked=attacked, batch_size=batch_size)
    scale, threats = (
        scales.pop(),
        plan_threats("bnn-paper" if attacks is None or not len(attacks) else attacks, budgets),
    )
    if unsupported := [threat.name for threat in threats if threat.adaptive or threat.targeted]:
        raise InputError(f"Adaptive and targeted attacks need evaluate(), got {unsupported[0]!r}.")
    images, true_labels = next(iter(tasks.values())).collect_images(data, scale, clean)
    if true_labels is None:
        raise InputError("Accuracy needs labels. Pass batches of (images, labels).")
    counts = {threat: threat.limit_image_count(min(attacked, len(images))) for threat in threats}
    standings = {}
    with (
        open_cache(cache, images, by_name.values()) as directory,
        create_progress_bar("", len(tasks) * sum(counts.values()), progress, "image") as bar,
    ):
        for name, task in tasks.items():
            bar.set_description(name)
            runner = AttackRunner(task, scale, images, directory, batch_size, seed, bar)
            with evaluation_mode(model := task.model):
                logits = task.predict_images(model, scale, images, batch_size)
                labels, by_threat = task.resolve_labels(logits, true_labels), {}
                for threat, count in counts.items():
                    adversarial = runner.run_threat(threat, labels[:count])
                    by_threat[threat] = task.predict_images(model, scale, adversarial, batch_size)
            standings[name] = compute_classifier_metrics(logits, labels, by_threat)
    return Robustness(", ".join(tasks), [], standings)
