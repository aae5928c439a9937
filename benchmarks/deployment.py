"""ResNet-18's detector as it is deployed: in onnxruntime, in half precision, and in a long scan."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
import torch
from attack_sets import load_or_generate_attack_set
from common import (
    TEST_HALF_SIZE,
    initialize_benchmark,
    load_or_refine_detector,
    load_splits,
    load_uint8_splits,
    measure_python_process,
    print_table,
)
from torch.utils.data import DataLoader

import libre_plug as libre
from libre_plug.adapters.classifier import IMAGENET
from libre_plug.evaluation.reporting.tables import format_percent


def benchmark_onnxruntime(args, model, directory):
    x = next(iter(DataLoader(load_splits(args.data)[2], 32)))[0]
    libre.export_onnx(model, directory / "detector.onnx", x)
    session, rows = onnxruntime.InferenceSession(directory / "detector.onnx"), []
    for B in 1, 32:
        *_, score, flagged = map(torch.from_numpy, session.run(None, {"images": x[:B].numpy()}))
        expected = libre.predict(model, x[:B])
        rows.append(
            [B, f"{(score - expected.score).abs().max():.1g}", flagged.equal(expected.flagged)]
        )
    print_table(["Batch size", "Maximum score error", "Identical verdicts"], rows)


def benchmark_half_precision(args, model, directory):
    """The calibration and the attacked images are not regenerated for each dtype."""
    (x, y), count = load_uint8_splits(args.data)[2], args.images
    attack_sets = [
        load_or_generate_attack_set("resnet18", name, x[:count], y[:count])
        for name in ("fgsm-4", "pgd-4", "fgsm-1")
    ]
    input_sets = [IMAGENET.to_input(images / 255) for images in (x[:TEST_HALF_SIZE], *attack_sets)]
    rows = []
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        cast_model = copy.deepcopy(model).to(dtype)
        clean, *attacked = (
            [libre.predict(cast_model, batch) for batch in x.split(16)] for x in input_sets
        )
        clean_scores, *attacked_scores = (
            torch.cat([p.score for p in predictions]) for predictions in (clean, *attacked)
        )
        false_alarm_rate = torch.cat([p.flagged for p in clean]).double().mean().item()
        aurocs = [libre.metrics.auroc(clean_scores, scores) for scores in attacked_scores]
        rows.append([dtype, format_percent(false_alarm_rate), *aurocs])
    print_table(["dtype", "False-alarm rate", "AUROC, FGSM 4/255", "PGD 4/255", "FGSM 1/255"], rows)


def benchmark_scan(args, model, directory):
    libre.save(model, directory / "detector.safetensors")
    files, rows = sorted(args.data.resolve().glob("val/*/*")), []
    for count in 1000, 10_000:
        (image_directory := directory / str(count)).mkdir()
        for i in range(count):
            (image_directory / f"{i}.jpg").symlink_to(files[i % len(files)])
        seconds, peak_bytes = measure_python_process(
            "-m", "libre_plug", "scan", directory / "detector.safetensors", image_directory
        )
        rows.append([count, f"{seconds:.0f} s", f"{peak_bytes / 1e6:.0f} MB"])
    print_table(["Images", "Time", "Peak memory"], rows)


def main():
    parts = {
        "onnx": benchmark_onnxruntime,
        "precision": benchmark_half_precision,
        "scan": benchmark_scan,
    }
    parser = initialize_benchmark(__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--images", type=int, default=48, help="image count per attack")
    args = parser.parse_args()
    model = load_or_refine_detector("resnet18", args.data)
    for part in args.parts:
        with TemporaryDirectory() as directory:
            parts[part](args, model, Path(directory))


if __name__ == "__main__":
    main()
