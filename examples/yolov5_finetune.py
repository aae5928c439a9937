"""Fine-tune a YOLO detector with libre_plug, calibrate it, attack it, and show the verdicts.

    python examples/yolov5_finetune.py --weights yolov8n.pt --data coco.yaml
    python examples/yolov5_finetune.py --weights yolov5n.pt --data coco.yaml --repo ~/yolov5

Half of the validation images set the threshold, and the other half are measured.
"""

import argparse
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import yaml
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import libre_plug as libre
from libre_plug.adapters.yolo.data import list_split_files, read_objects
from libre_plug.adapters.yolo.host import YoloHost
from libre_plug.conversion.host import ReadOptions
from libre_plug.data.pixels import round_to_8_bits
from libre_plug.evaluation.reporting.tables import Table, format_decimal
from libre_plug.inference.loader import FileLoader, get_preprocessing

ATTACKS, EPS = ("fgsm", "bim", "pgd", "mim"), 16 / 255
# The hosts' defaults are for training from scratch.
FINE_TUNING_RATES = {"lr0": 1e-3, "warmup_bias_lr": 0.0}
HOST = YoloHost()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="a YOLO data YAML")
    parser.add_argument("--repo", type=Path, help="your YOLOv5 checkout, for classic weights")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--recipe", choices=["default", "paper"], default="default")
    parser.add_argument("--attacked", type=int, default=32, help="images for each attack")
    parser.add_argument("--out", type=Path, default=Path("runs/libre"))
    return parser.parse_args()


def train_with_ultralytics(args: argparse.Namespace, run_directory: Path) -> None:
    from ultralytics import YOLO

    from libre_plug.adapters.ultralytics import LibreTrainer

    class Trainer(LibreTrainer):
        recipe = args.recipe

    YOLO(args.weights).train(
        trainer=Trainer, data=args.data, epochs=args.epochs, imgsz=args.imgsz,
        batch=args.batch_size, optimizer="SGD", plots=False, project=run_directory.parent,
        name=run_directory.name, exist_ok=True, **FINE_TUNING_RATES,
    )  # fmt: skip


def train_with_classic(args: argparse.Namespace, run_directory: Path) -> None:
    """Run the checkout's own train.py with the two lines added. The file is not modified."""
    script = (args.repo / "train.py").resolve()
    source = script.read_text("utf-8")
    attach = (
        f"yolov5.attach(model, checkpoint=ckpt if pretrained else None, recipe={args.recipe!r})"
    )
    for anchor, added_line in {
        "    amp = check_amp(": f"    {attach}\n",
        "                if RANK != -1:\n                    loss *= ": (
            "                loss += libre.penalty(model)\n"
        ),
    }.items():
        if source.count("\n" + anchor) != 1:
            sys.exit(f"{script} is not as expected. Add the two lines of docs/yolo.md by hand.")
        source = source.replace("\n" + anchor, "\n" + added_line + anchor)
    imports = "import libre_plug as libre; from libre_plug.adapters import yolov5"
    namespace = {"__name__": "train", "__file__": str(script)}
    exec(imports, namespace)
    exec(compile(source, script, "exec"), namespace)

    settings = yaml.safe_load((args.repo / "data/hyps/hyp.scratch-low.yaml").read_bytes())
    (run_directory / "hyperparameters.yaml").write_text(
        yaml.safe_dump(settings | FINE_TUNING_RATES)
    )
    sys.argv = sys.argv[:1]  # train.py reads it.
    namespace["run"](
        weights=str(args.weights), data=str(write_classic_data_yaml(args, run_directory)),
        hyp=str(run_directory / "hyperparameters.yaml"), epochs=args.epochs, imgsz=args.imgsz,
        batch_size=args.batch_size, noplots=True, noautoanchor=True,
        project=run_directory.parent, name=run_directory.name, exist_ok=True,
    )  # fmt: skip


def write_classic_data_yaml(args: argparse.Namespace, run_directory: Path) -> Path:
    """Write absolute paths, since train.py resolves relative ones against its checkout."""
    record = yaml.safe_load(args.data.read_bytes())
    for split in "train", "val":
        files = list_split_files(args.data, split, repo=args.repo)
        (run_directory / f"{split}.txt").write_text(
            "\n".join(str(file.absolute()) for file in files)
        )
    entries = {
        "path": str(run_directory),
        "train": "train.txt",
        "val": "val.txt",
        "names": record["names"],
    }
    (run_directory / "data.yaml").write_text(yaml.safe_dump(entries))
    return run_directory / "data.yaml"


def create_map_table(report: libre.Report) -> Table:
    aurocs = [format_decimal(result.detectors["score"].auroc) for result in report.attacks]
    rows = [
        [name, *map(format_decimal, report.accuracy[when].values()), *detection]
        for name, when, detection in [
            ("Starting weights", "before", ["-"] * len(ATTACKS)),
            ("With libre_plug", "after", aurocs),
        ]
        if when in report.accuracy
    ]
    rows += [
        ["Paper, YOLOv5s", "0.559", "0.357", *["-"] * len(ATTACKS)],
        ["Paper, LiBRe", "0.545", "0.344", "0.957", "0.936", "0.972", "0.966"],
    ]
    title = f"Table 5: mAP on {report.images} images, and AUROC at 16/255"
    return Table(title, ["", "mAP@.5", "mAP@.5:.95", *map(str.upper, ATTACKS)], rows)


def draw_detections(
    model: torch.nn.Module, clean: torch.Tensor, objects: list[torch.Tensor]
) -> Figure:
    loss = libre.attacks.detector_loss(model, objects)
    restore_padding = partial(HOST.get_valid_region(clean).restore_outside, original=clean)
    attacked = libre.attacks.attack("pgd", lambda x: loss(restore_padding(x)), clean, eps=EPS)
    versions = {"clean": clean, "PGD": round_to_8_bits(restore_padding(attacked))}
    figure = Figure(figsize=(3.2 * len(clean), 6.8), layout="constrained")
    rows = figure.subplots(2, len(clean), squeeze=False)
    for row, (name, images) in zip(rows, versions.items(), strict=True):
        result = libre.predict(model, images)
        for i, boxes in enumerate(
            HOST.decode_output(model, result.output).get_detections(limit=20)
        ):
            verdict, colour = ("FLAGGED", "crimson") if result.flagged[i] else ("ok", "darkgreen")
            row[i].imshow(images[i].permute(1, 2, 0).cpu())
            row[i].set_title(f"{name}: {verdict}, score {result.score[i]:.3g}", color=colour)
            row[i].axis("off")
            for left, top, right, bottom, _, class_index in boxes.tolist():
                box = Rectangle((left, top), right - left, bottom - top, fill=False, color="yellow")
                row[i].add_patch(box)
                style = {"fontsize": 7, "color": "yellow", "parse_math": False, "clip_on": True}
                row[i].text(left, top, model.names[int(class_index)], va="bottom", **style)
    return figure


def main() -> None:
    args = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original = HOST.read_checkpoint(str(args.weights), ReadOptions(repo=args.repo)).model
    files = list_split_files(args.data, "val", repo=args.repo)
    random.Random(0).shuffle(files)
    held_out, test = files[::2][:1000], files[1::2]
    if len(held_out) < 19:
        sys.exit(f"{args.data} has {len(files)} validation images, and this needs at least 37.")

    args.out.mkdir(parents=True, exist_ok=True)
    run_directory = Path(tempfile.mkdtemp(prefix="run-", dir=args.out)).resolve()
    (train_with_classic if args.repo else train_with_ultralytics)(args, run_directory)

    best_path = run_directory / "weights/best.pt"
    checkpoint = HOST.read_checkpoint(str(best_path), ReadOptions(image_size=args.imgsz))
    model = checkpoint.model.to(device)
    if args.repo and args.recipe == "default":  # LibreTrainer does this by itself.
        train = list_split_files(args.data, "train", repo=args.repo)
        libre.refine(model, FileLoader(model, random.Random(0).sample(train, min(256, len(train)))))
    libre.calibrate(model, FileLoader(model, held_out))
    HOST.write_checkpoint(checkpoint, best_path)

    data = FileLoader(model, test, partial(read_objects, side=get_preprocessing(model).size))
    has_same_classes = original.model[-1].nc == model.model[-1].nc
    report = libre.evaluate(
        HOST.create_inference_model(model), data, attacks=ATTACKS, budgets=[EPS],
        attacked=args.attacked, harmless=0, baselines=[], cache=False, batch_size=4,
        original=original.to(device) if has_same_classes else None,
    )  # fmt: skip
    if not has_same_classes:
        report.accuracy.pop("before", None)
    print(create_map_table(report), *report.create_headlines(), sep="\n")
    images, objects = next(iter(data))
    draw_detections(model, images.to(device), objects).savefig(run_directory / "detections.png")
    print(f"Saved {best_path} and {run_directory / 'detections.png'}")


if __name__ == "__main__":
    try:
        main()
    except libre.LibreError as error:
        sys.exit(f"Error: {error}")
