"""Train the six models of the BDAV paper, attack them, and write one report.

    python examples/bdav.py DATA --dataset cifar10 --schedule short

Repeating the command resumes an interrupted run.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from torch.utils.data import DataLoader, Subset
from torchvision import datasets
from torchvision.transforms import v2

import libre_plug as libre
from libre_plug.adapters.bdav import ADVERSARY, PRESETS
from libre_plug.utils.files import atomic_write

BATCH_SIZE, EPS = 64, 8 / 255
SHORT_STEPS, FULL_EPOCHS = 600, 100
# With whole batches attacked, so short a run stays below 35% clean accuracy.
SHORT_ADVERSARY = replace(ADVERSARY, warmup=2 / 3, share=0.5)
# The naive attack follows one weight draw at each step, and EOT the mean gradient of 30.
SHORT_ATTACKS = [
    libre.Threat("pgd", EPS, steps=40, step_size=EPS / 4, draws=1),
    libre.Threat("pgd", EPS, steps=40, step_size=EPS / 4, draws=1, eot=30),
]


def load_data(root, dataset, size, download):
    """Return the training set, the test set and the number of classes."""
    resize = [v2.Resize(size), v2.CenterCrop(size)]
    augment = [v2.RandomCrop(size, size // 8, padding_mode="reflect"), v2.RandomHorizontalFlip()]
    to_tensor = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    augmented, plain = (v2.Compose([*resize, *x, *to_tensor]) for x in (augment, []))
    if dataset == "cifar10":
        train = datasets.CIFAR10(root, True, augmented, download=download)
        test = datasets.CIFAR10(root, False, plain, download=download)
    elif dataset == "aircraft":
        train = datasets.FGVCAircraft(
            root, "trainval", "manufacturer", augmented, download=download
        )
        test = datasets.FGVCAircraft(root, "test", "manufacturer", plain, download=download)
    else:
        train = datasets.ImageFolder(root / "train", augmented)
        test = datasets.ImageFolder(root / "val", plain)
        if train.classes != test.classes:
            raise SystemExit(f"train/ and val/ in {root} must have the same class directories.")
    return train, test, len(train.classes)


def train_or_load(name, train, class_count, args):
    """Return the trained preset, from its file if an earlier run finished it."""
    preset, is_short = PRESETS[name], args.schedule == "short"
    data = DataLoader(train, BATCH_SIZE, shuffle=True, drop_last=len(train) >= BATCH_SIZE)
    steps = args.steps or (SHORT_STEPS if is_short else FULL_EPOCHS * len(data))
    stem = f"{name}-{args.data.resolve().name}-{args.dataset}-{args.size}px-{args.schedule}{steps}"
    path, model = args.out / f"{stem}.safetensors", preset.build(class_count)
    if path.exists():
        load_model(model, path)
    model.to(args.device, memory_format=torch.channels_last)
    if not path.exists():
        print(f"Training {name} for {steps} steps", flush=True)
        # The cache would keep the first step's weights for the whole run.
        with torch.autocast(args.device, torch.bfloat16, args.bfloat16, cache_enabled=False):
            adversary = SHORT_ADVERSARY if is_short else ADVERSARY
            progress_path = path.with_suffix(".part")
            preset.train(model, data, steps=steps, adversary=adversary, resume=progress_path)
        with atomic_write(path) as temporary_path:
            save_model(model, temporary_path)
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="torchvision's root, or parent of train/, val/")
    parser.add_argument("--dataset", choices=["folder", "cifar10", "aircraft"], default="folder")
    parser.add_argument("--download", action="store_true", help="let torchvision fetch the data")
    parser.add_argument("--size", type=int, help="by default 32, or 224 for aircraft")
    parser.add_argument("--schedule", choices=["short", "full"], default="short")
    parser.add_argument("--steps", type=int, help="in place of the schedule's length")
    parser.add_argument("--models", nargs="+", choices=list(PRESETS), default=list(PRESETS))
    parser.add_argument("--all-attacks", action="store_true", help="as the full schedule does")
    parser.add_argument("--clean", type=int, default=2000, help="test images to score")
    parser.add_argument("--attacked", type=int, default=64, help="test images for each attack")
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/bdav"))
    args = parser.parse_args()
    args.size = args.size or (224 if args.dataset == "aircraft" else 32)
    args.out.mkdir(parents=True, exist_ok=True)

    train, test, class_count = load_data(args.data, args.dataset, args.size, args.download)
    models = {name: train_or_load(name, train, class_count, args) for name in args.models}
    order = torch.randperm(len(test), generator=torch.Generator().manual_seed(0)).tolist()
    report = libre.robustness(
        models,
        DataLoader(Subset(test, order), BATCH_SIZE),
        attacks=None if args.all_attacks or args.schedule == "full" else SHORT_ATTACKS,
        clean=args.clean,
        attacked=args.attacked,
        pixel_scale=libre.PixelScale(),
        cache=args.out / "attacks",
    )
    print(report)
    for suffix in "html", "json":
        report.save(args.out / f"report.{suffix}")
    print(f"Saved {args.out / 'report.html'}")


if __name__ == "__main__":
    main()
