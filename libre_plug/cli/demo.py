"""`libre-plug demo`: refinement, calibration and attacks on installed sample photographs."""

import random
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

import libre_plug as libre
from libre_plug.cli import demo_photographs as photographs
from libre_plug.cli.outputs import DEMO_TITLE
from libre_plug.cli.sources import Source, move_to_device
from libre_plug.conversion.host import ReadOptions
from libre_plug.conversion.state import require_pixel_scale
from libre_plug.data.images import to_pixels
from libre_plug.data.pixels import round_to_8_bits
from libre_plug.utils.console import create_progress_bar, print_output
from libre_plug.utils.files import atomic_write
from libre_plug.utils.modules import move_to_model, set_channels_last

_ATTACKS = (("fgsm", 4), ("fgsm", 16), ("pgd", 4), ("pgd", 16))
_REFINEMENT_CROPS, _CALIBRATION_CROPS, _TEST_CROPS = 32, 16, 5  # Per photograph.


def run_demo(output_path: Path, device: str | None) -> None:
    checkpoint = Source.from_model_name("timm/resnet18.tv_in1k").read_model(ReadOptions())
    model = set_channels_last(move_to_device(checkpoint.model, device))
    scale = require_pixel_scale(libre.attach(model, **checkpoint.options))
    names: tuple[str, ...] = photographs.REFINEMENT_PHOTOGRAPHS
    print_output(f"Refining a ResNet-18 on crops of {len(names)} photographs, with no labels.")
    libre.refine(model, scale.to_input(_create_crops(names, _REFINEMENT_CROPS)))
    names = photographs.CALIBRATION_PHOTOGRAPHS
    print_output(f"Calibrating for 5% false alarms on crops of {len(names)} others.")
    libre.calibrate(model, scale.to_input(_create_crops(names, _CALIBRATION_CROPS)))

    clean = move_to_model(_create_crops(names := photographs.TEST_PHOTOGRAPHS, _TEST_CROPS), model)
    print_output(f"Attacking {len(clean)} crops of {len(names)} unseen photographs.")
    images = {"clean": clean}
    labels = libre.predict(model, scale.to_input(clean)).output.argmax(1)
    loss = libre.attacks.classifier_loss(model, labels)
    with create_progress_bar("Attacking", len(_ATTACKS), True, "attack") as bar:
        for name, budget in _ATTACKS:
            attacked = libre.attacks.attack(name, loss, clean, eps=budget / 255)
            images[f"{name.upper()} {budget}/255"] = round_to_8_bits(attacked)
            bar.update()
    results = {name: libre.predict(model, scale.to_input(x)) for name, x in images.items()}

    format_line = "{:13} {:>13} {:>8} {:>13} {:>6}".format
    print_output("\n" + format_line("images", "class changed", "flagged", "median score", "AUROC"))
    for name, result in results.items():
        changed = f"{(result.output.argmax(1) != labels).sum()}/{len(clean)}"
        flagged, median = f"{result.flagged.sum()}/{len(clean)}", f"{result.score.median():.2f}"
        auroc = f"{libre.metrics.auroc(results['clean'].score, result.score):.3f}"
        print_output(format_line(name, changed, flagged, median, "" if name == "clean" else auroc))
    _draw_figure(images, results, checkpoint.options["classes"], output_path)
    print_output(
        "\nSo few photographs only illustrate the rates; docs/results.md has measured ones."
        "\nThese attacks ignore the detector. An attacker who knows it can evade it."
        f"\nSaved {output_path}"
    )


def _create_crops(names: tuple[str, ...], count: int) -> Tensor:
    """Return `count` squares of each photograph at 224 px. The first is its largest centre crop."""
    rng, crops = random.Random(0), []
    for image in map(photographs.load_photograph, names):
        for i in range(count):
            side = rng.uniform(224, min(image.size)) if i else min(image.size)
            left, top = ((length - side) * (rng.random() if i else 0.5) for length in image.size)
            box = left, top, left + side, top + side
            crops.append(to_pixels(image.resize((224, 224), Image.Resampling.BILINEAR, box)))
    return torch.stack(crops)


def _draw_figure(
    images: dict[str, Tensor], results: dict[str, libre.Prediction], classes: list[str], path: Path
) -> None:
    row_count = len(photographs.TEST_PHOTOGRAPHS)
    figure = Figure(figsize=(2.3 * len(images), 2.85 * row_count), layout="constrained")
    grid = figure.subplots(row_count, len(images))
    for column, (name, result) in zip(grid.T, results.items(), strict=True):
        column[0].set_title(name, fontweight="bold")
        for axes, i in zip(column, range(0, len(images[name]), _TEST_CROPS), strict=True):
            verdict, colour = ("FLAGGED", "firebrick") if result.flagged[i] else ("ok", "darkgreen")
            label = classes[int(result.output[i].argmax())]
            axes.imshow(images[name][i].permute(1, 2, 0).cpu())
            axes.set(xticks=[], yticks=[])
            axes.set_xlabel(f"{label}\n{verdict}, score {result.score[i]:.1f}", color=colour)
    file_format = path.suffix[1:].lower() or "png"
    metadata = {"Title": DEMO_TITLE} if file_format in ("png", "pdf", "svg") else None
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100, format=file_format, metadata=metadata)
