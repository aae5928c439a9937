"""LMFVI and MFVI, with and without the regularizer, in Tables 1 and 2, and Fig. 3's times."""

from functools import partial

import torch
from common import (
    ATTACK_CACHE_DIRECTORY,
    initialize_benchmark,
    load_resnet,
    load_splits,
    measure_median_times,
    print_table,
)
from torch.utils.data import DataLoader, Subset

import libre_plug as libre
from libre_plug.adapters import classifier
from libre_plug.evaluation.reporting.tables import format_percent
from libre_plug.evaluation.threats import TRANSFER_ATTACKS, WHITE_BOX_ATTACKS


def create_converted_model(name, method, recipe="default"):
    model = load_resnet(name).to(memory_format=torch.channels_last)
    last_block = classifier.find_layers(model)[-1]
    mean_field_options = {
        "posterior": "mean_field",
        "dataset_size": 1000,
        "rank": None,
        "recipe": recipe,
    }
    options = {
        "Shared (default)": {},
        "Full (the paper)": {"recipe": "paper"},
        "MC dropout, last block": {"layers": last_block, "posterior": "dropout", "rank": None},
        "LMFVI": {"layers": last_block, **mean_field_options},
        "MFVI": {"layers": model, **mean_field_options},
    }
    return classifier.attach(model, **options[method])


def benchmark_detection(args):
    train, tuning, test = load_splits(args.data)
    threats = [
        libre.Threat(
            name.removeprefix("transfer-"), 16 / 255, transfer=name in TRANSFER_ATTACKS, draws=1
        )
        for name in (*TRANSFER_ATTACKS, *WHITE_BOX_ATTACKS)
    ]
    surrogate, rows = load_resnet(args.surrogate).to(memory_format=torch.channels_last), []
    for method in "LMFVI", "MFVI":
        paper_recipe = libre.Recipe("paper", gamma=0.5)
        for recipe, suffix in ("default", ""), (paper_recipe, " with the regularizer"):
            model = create_converted_model(args.model, method, recipe)
            libre.refine(model, DataLoader(train, 8, True), steps=args.steps, lr=1e-4)
            libre.calibrate(model, DataLoader(Subset(tuning, range(20)), 10))
            report = libre.evaluate(
                model,
                DataLoader(test, 16),
                attacks=threats,
                clean=args.clean,
                cache=ATTACK_CACHE_DIRECTORY,
                attacked=args.images,
                harmless=0,
                baselines=[],
                surrogate=surrogate,
                original=load_resnet(args.model),
            )
            top1 = " to ".join(
                format_percent(accuracy["top1"]) for accuracy in report.accuracy.values()
            )
            rows.append(
                [
                    method + suffix,
                    top1,
                    *(result.detectors["score"].auroc for result in report.attacks),
                ]
            )
            print_table(["Method", "Top-1", *TRANSFER_ATTACKS, *WHITE_BOX_ATTACKS], rows)


def benchmark_speed(args):
    methods = "Shared (default)", "Full (the paper)", "MC dropout, last block", "LMFVI", "MFVI"
    models = [create_converted_model(args.model, method) for method in methods]
    plain, rows = load_resnet(args.model).to(memory_format=torch.channels_last), []
    for B in 1, 8:
        x = torch.rand(B, 3, 224, 224).contiguous(memory_format=torch.channels_last)
        plain_time, *times = measure_median_times(
            [partial(model, x) for model in (plain, *models)], 10, min_rounds=3
        )
        rows.append([B, f"{plain_time * 1e3:.0f} ms", *(f"{t / plain_time:.2f}x" for t in times)])
    print_table(["Batch size", "Time, plain", *methods], rows)


def main():
    parts = {"detection": benchmark_detection, "speed": benchmark_speed}
    parser = initialize_benchmark(__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--surrogate", default="resnet50")
    parser.add_argument("--steps", type=int, default=100, help="refinement steps of 8 images each")
    parser.add_argument("--clean", type=int, default=100)
    parser.add_argument("--images", type=int, default=16, help="image count per attack")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
