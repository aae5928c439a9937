"""LiBRe's Tables 1 and 2 on ResNet-50 at 16/255, with the baselines and the published values."""

import torch
from common import (
    ATTACK_CACHE_DIRECTORY,
    CACHE_DIRECTORY,
    initialize_benchmark,
    load_or_refine_detector,
    load_resnet,
    load_splits,
    print_table,
)
from torch.utils.data import DataLoader

import libre_plug as libre
from libre_plug.evaluation.reporting.tables import format_percent
from libre_plug.evaluation.threats import TRANSFER_ATTACKS, WHITE_BOX_ATTACKS

PUBLISHED_AUROCS = {
    TRANSFER_ATTACKS: {"LiBRe": (1.0, 1.0, 0.982, 1.0), "MC dropout": (0.660, 0.723, 0.695, 0.605)},
    (*WHITE_BOX_ATTACKS, "cw50"): {
        "LiBRe": (1.0, 0.984, 0.985, 0.994, 0.996, 0.994, 1.0, 0.995, 0.983, 0.993, "-"),
        "KD": (0.639, 1.0, 0.999, 1.0, 1.0, 0.999, 0.624, 0.633, 1.0, 1.0, "-"),
        "LID": (0.846, 0.999, 0.999, 0.999, 0.997, 0.999, 0.762, 0.846, 0.999, 0.999, "-"),
        "MC dropout": (0.607, 1.0, 0.980, 1.0, 1.0, 0.999, 0.628, 0.577, 0.999, 0.999, "-"),
    },
}

parser = initialize_benchmark(__doc__)
parser.add_argument("--images", type=int, default=128)
args = parser.parse_args()
train, _, test = load_splits(args.data)

report = libre.evaluate(
    load_or_refine_detector("resnet50", args.data),
    DataLoader(test, 32),
    attacks=[*TRANSFER_ATTACKS, *WHITE_BOX_ATTACKS, libre.Threat("cw50", 16 / 255, images=32)],
    budgets=[16 / 255],
    attacked=args.images,
    harmless=0,
    reference=DataLoader(train, 32),
    surrogate=load_resnet("resnet18").to(memory_format=torch.channels_last),
    cache=ATTACK_CACHE_DIRECTORY,
)
report.save(CACHE_DIRECTORY / "paper-tables.json")
report.save(CACHE_DIRECTORY / "paper-tables.html")

results = {result.name: result for result in report.attacks}
for names, published in PUBLISHED_AUROCS.items():
    columns = [results[name] for name in names]
    rows = [
        [f"`{key}`", *(r.detectors[key].auroc for r in columns)] for key in columns[0].detectors
    ]
    rows += [[f"Published {key}", *values] for key, values in published.items()]
    rows += [
        ["`score`, lower 95% bound", *(r.detectors["score"].interval[0] for r in columns)],
        [
            "`score`, TPR at 1% FPR",
            *(format_percent(r.detectors["score"].detected_at_1) for r in columns),
        ],
        ["Attack success rate", *(format_percent(r.success) for r in columns)],
    ]
    print_table(["", *names], rows)
print(report.create_tables()[-1])
