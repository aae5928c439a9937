"""The published recipe on a small CIFAR-10 ResNet, with the ablations of the paper's Table 6."""

import copy
from dataclasses import replace

import torch
from common import (
    ATTACK_CACHE_DIRECTORY,
    CACHE_DIRECTORY,
    create_normalization,
    initialize_benchmark,
    load_splits,
    print_table,
)
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.models.resnet import BasicBlock

import libre_plug as libre
from libre_plug.adapters.classifier import IMAGENET
from libre_plug.evaluation.reporting.tables import format_percent

BASELINES = ["softmax-variance", "mutual-information"]
PAPER_RECIPE = libre.Recipe("paper", gamma=0.5)
VARIANTS = {
    "paper": PAPER_RECIPE,
    "per-batch": replace(PAPER_RECIPE, draw="batch"),
    "no-regularizer": replace(PAPER_RECIPE, alpha=0.0),
}

parser = initialize_benchmark(__doc__)
parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
parser.add_argument("--pretrain-epochs", type=int, default=6)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--jitter", type=float, default=0.11)
parser.add_argument("--trunk-lr", type=float, default=3e-2)
parser.add_argument("--images", type=int, default=200)
parser.add_argument("--attacks", nargs="+", default=["fgsm", "cw", "pgd", "dim"])
parser.add_argument("--tuning", action="store_true", help="measure on the calibration half")
args = parser.parse_args()


def create_downsampling_block(in_channels: int, out_channels: int) -> BasicBlock:
    shortcut = nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, 2, bias=False), nn.BatchNorm2d(out_channels)
    )
    return BasicBlock(in_channels, out_channels, 2, shortcut)


def create_small_resnet() -> nn.Module:
    stem = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    blocks = (
        create_downsampling_block(16, 32),
        create_downsampling_block(32, 64),
        create_downsampling_block(64, 64),
        BasicBlock(64, 64),
    )
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    layers = {"stem": stem, "blocks": blocks, "head": head}
    model = nn.Sequential()
    for name, modules in layers.items():
        model.add_module(name, nn.Sequential(*modules))
    return model.to(memory_format=torch.channels_last)


class AugmentedLoader:
    """Shuffled batches from memory, each shifted by up to 2 px, half of the images mirrored."""

    def __init__(self, data: ImageFolder) -> None:
        x, self.y = next(iter(DataLoader(data, len(data))))
        self.x = nn.functional.pad(x, (2, 2, 2, 2), "reflect")

    def __len__(self) -> int:
        return len(self.y) // 128

    def __iter__(self):
        for indices in torch.randperm(len(self.y)).split(128)[: len(self)]:
            top, left = torch.randint(5, (2,)).tolist()
            x = self.x[indices, :, top : top + 32, left : left + 32]
            yield torch.cat([x[:64], x[64:].flip(3)]), self.y[indices]


def load_or_pretrain(loader: AugmentedLoader) -> nn.Module:
    torch.manual_seed(0)
    model, path = create_small_resnet(), CACHE_DIRECTORY / f"cifar-{args.pretrain_epochs}.pt"
    if not path.exists():
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
        steps = args.pretrain_epochs * len(loader)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps, final_div_factor=100)
        for _ in range(args.pretrain_epochs):
            for x, y in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                schedule.step()
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval()


def load_or_refine(plain: nn.Module, variant: str, loader: AugmentedLoader) -> nn.Module:
    """Return a refined copy of `plain`, cached in `CACHE_DIRECTORY`.

    With a large jitter and a low candidate learning rate, the trunk satisfies the margin by
    learning the noise. At a high rate the candidates satisfy it by disagreeing on every image.
    A final epoch at a tenth of `trunk_lr` lets the trunk converge.
    """
    options = variant, args.pretrain_epochs, args.epochs, args.jitter, args.trunk_lr
    model = copy.deepcopy(plain)
    path = CACHE_DIRECTORY / f"cifar-{'-'.join(map(str, options))}.safetensors"
    if path.exists():
        return libre.load(model, path)
    libre.convert(
        model, "blocks.3", recipe=VARIANTS[variant], jitter=args.jitter, pixel_scale=IMAGENET
    )
    libre.refine(model, loader, epochs=args.epochs, lr=1e-4, trunk_lr=args.trunk_lr)
    libre.refine(model, loader, epochs=1, lr=1e-4, trunk_lr=args.trunk_lr / 10, seed=1)
    libre.save(model, path)
    return model


train, calibration, test = load_splits(args.data, create_normalization())
test, loader = calibration if args.tuning else test, AugmentedLoader(train)
plain = load_or_pretrain(loader)
rows = []
for variant in args.variants:
    model = load_or_refine(plain, variant, loader)
    libre.calibrate(model, DataLoader(calibration, 250))
    report = libre.evaluate(
        model,
        DataLoader(test, 250),
        attacks=args.attacks,
        budgets=[16 / 255],
        clean=len(test),
        attacked=args.images,
        harmless=0,
        baselines=BASELINES,
        original=plain,
        cache=ATTACK_CACHE_DIRECTORY,
        batch_size=100,
    )
    report.save(CACHE_DIRECTORY / f"cifar-{variant}.html")
    top1 = " to ".join(format_percent(report.accuracy[key]["top1"]) for key in ("before", "after"))
    detector_names = ["score", *BASELINES] if variant == "paper" else ["score"]
    rows += [
        [variant, name, top1, *(r.detectors[name].auroc for r in report.attacks)]
        for name in detector_names
    ]
print_table(["Variant", "Detector", "Top-1", *args.attacks], rows)
