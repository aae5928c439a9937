"""Fine-tune ResNet-18 in a user's training loop, with and without `convert` and `penalty`."""

import itertools
import statistics
import time

import torch
from common import initialize_benchmark, load_resnet, load_splits, print_table
from torch.utils.data import DataLoader

import libre_plug as libre
from libre_plug.adapters import classifier
from libre_plug.data.pixels import round_to_8_bits

CONVERSIONS = {
    "none": None,
    "convert": lambda model: libre.convert(model, "layer4.1", C=20),
    "attach": classifier.attach,
}
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 1e-3, momentum=0.9, weight_decay=1e-4, fused=True),
    "adamw": lambda p: torch.optim.AdamW(p, 1e-4, fused=True),
}

parser = initialize_benchmark(__doc__)
parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
parser.add_argument("--patches", nargs="+", choices=CONVERSIONS, default=list(CONVERSIONS))
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--attacked", type=int, default=200)
parser.add_argument("--tuning", action="store_true", help="measure on the tuning images")
args = parser.parse_args()
train, tuning, test = load_splits(args.data)
test = tuning if args.tuning else test
scale = classifier.IMAGENET


def fine_tune_model(optimizer_name: str, conversion: str) -> tuple[torch.nn.Module, list[float]]:
    """Return the trained model and the duration of each step in seconds."""
    model = load_resnet("resnet18").train().to(memory_format=torch.channels_last)
    if convert := CONVERSIONS[conversion]:
        convert(model)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    torch.manual_seed(0)
    loader = DataLoader(train, args.batch_size, shuffle=True)
    batches, times = itertools.chain.from_iterable(itertools.repeat(loader)), []
    for x, y in itertools.islice(batches, args.steps):
        start_time = time.perf_counter()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        if convert:
            loss = loss + libre.penalty(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter() - start_time)
    return model.eval().requires_grad_(False), times


def evaluate_model(model: torch.nn.Module, is_converted: bool) -> list[object]:
    """Return top-1 and the FGSM AUROCs of `uncertainty` at 16/255 and `score` at 4/255."""
    correct_count = 0
    results: dict[int, list[libre.Prediction]] = {budget: [] for budget in (0, 16, 4)}
    for i, (x, y) in enumerate(DataLoader(test, 20)):
        correct_count += int((model(x).argmax(1) == y).sum())
        loss = libre.attacks.classifier_loss(model, y, pixel_scale=scale)
        for budget, predictions in results.items():
            if is_converted and (not budget or 20 * i < args.attacked):
                pixels = libre.attacks.attack("fgsm", loss, scale.to_pixels(x), eps=budget / 255)
                predictions.append(libre.predict(model, scale.to_input(round_to_8_bits(pixels))))

    def compute_auroc(field: str, budget: int) -> float:
        score_sets = (torch.cat([getattr(p, field) for p in results[key]]) for key in (0, budget))
        return libre.metrics.auroc(*score_sets)

    aurocs = (
        [compute_auroc("uncertainty", 16), compute_auroc("score", 4)]
        if is_converted
        else ["-", "-"]
    )
    return [f"{correct_count / len(test):.1%}", *aurocs]


rows = []
for optimizer_name, conversion in itertools.product(args.optimizers, args.patches):
    model, step_times = fine_tune_model(optimizer_name, conversion)
    times = [f"{statistics.mean(window):.2f} s" for window in (step_times[:256], step_times[-256:])]
    rows.append([optimizer_name, conversion, *evaluate_model(model, conversion != "none"), *times])
    print(*rows[-1], flush=True)
print_table(
    ["Optimizer", "Conversion", "Top-1", "`uncertainty`, 16/255", "`score`, 4/255",
     "Mean time, first 256 steps", "Mean time, last 256 steps"],
    rows,
)  # fmt: skip
