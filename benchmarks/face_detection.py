"""The paper's Tables 3 and 4 on an insightface recognition model, with baselines."""

import time
from pathlib import Path

import torch
from common import ATTACK_CACHE_DIRECTORY, CACHE_DIRECTORY, initialize_benchmark, print_table
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import libre_plug as libre
from libre_plug.adapters import insightface
from libre_plug.evaluation.reporting.tables import format_budget, format_percent
from libre_plug.evaluation.threats import FACE_ATTACKS

STEP_COUNT = 100
# Each method's options for `attach`, and for `refine` if it has anything to fit.
METHODS = {
    "default": ({}, {}),
    "mc-dropout": ({"posterior": "dropout"}, None),
    "lmfvi": ({"posterior": "mean_field", "dataset_size": 1000}, {"steps": STEP_COUNT}),
    **{
        f"paper-{loss}": (
            {"recipe": libre.Recipe("paper", gamma=1.0)},
            {"steps": STEP_COUNT, "loss": loss},
        )
        for loss in ("arcface", "cosface", "softmax")
    },
    # The published γ of 1 is for IResNet-50. The default follows the features' mean square.
    "paper-default-margin": ({"recipe": "paper"}, {"steps": STEP_COUNT}),
}


def load_or_refine_face_detector(method, weights, data_directory):
    """Refine on the first 125 identities of train/, calibrate on the rest, and cache the result."""
    path = CACHE_DIRECTORY / f"{weights.stem}-{method}.safetensors"
    if not path.exists():
        transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
        faces = ImageFolder(data_directory / "train", transform)
        attach_options, refine_options = METHODS[method]
        split_index = faces.targets.index(125)
        model = insightface.attach(insightface.from_onnx(weights), **attach_options)
        model.to(memory_format=torch.channels_last)
        if refine_options is not None:
            start_time = time.perf_counter()
            data = DataLoader(Subset(faces, range(split_index)), 8, True)
            libre.refine(model, data, weight_decay=5e-4, **refine_options)
            duration = time.perf_counter() - start_time
            print(f"{method}: refined on {split_index} faces in {duration:.0f} s")
        libre.calibrate(model, DataLoader(Subset(faces, range(split_index, len(faces))), 16))
        libre.save(model, path)
    return insightface.load(path).to(memory_format=torch.channels_last)


def main():
    parser = initialize_benchmark(__doc__, with_data_argument=False)
    parser.add_argument("weights", type=Path, help="such as w600k_mbf.onnx")
    parser.add_argument("data", type=Path, help="contains train/, val/ and pairs.txt")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument(
        "--images", type=int, default=32, help="image count per attack on the default method"
    )
    parser.add_argument("--baseline-images", type=int, default=16)
    args = parser.parse_args()
    pairs = libre.Pairs.read(args.data / "pairs.txt", args.data / "val")
    for method in args.methods:
        is_default = method == "default"
        objectives = ["dodging", "impersonation"] if is_default else ["dodging"]
        report = libre.evaluate(
            load_or_refine_face_detector(method, args.weights, args.data),
            pairs,
            attacks=[f"{objective}-{name}" for objective in objectives for name in FACE_ATTACKS],
            budgets=[16 / 255, 4 / 255] if is_default else [16 / 255],
            clean=500 if is_default else 200,
            attacked=args.images if is_default else args.baseline_images,
            harmless=200 if is_default else 0,
            baselines=[],
            original=insightface.from_onnx(args.weights) if is_default else None,
            cache=ATTACK_CACHE_DIRECTORY,
        )
        rows = {}
        for result in report.attacks:
            cells = rows.setdefault(
                f"{method}, {result.name.split('-')[0]}, {format_budget(result.eps)}", []
            )
            cells.append(
                f"{result.detectors['score'].auroc:.4f} ({format_percent(result.success)})"
            )
        print_table(
            ["AUROC (success rate)", *FACE_ATTACKS], [[name, *row] for name, row in rows.items()]
        )
        print(*report.create_tables()[2:], *report.create_headlines(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
