"""Fine-tune a torchvision classifier on image files. Two marked lines add the detector.

    python examples/torchvision_finetune.py DATA [--weights FILE]

DATA holds train/ and val/, each with a directory per class.
"""

import argparse
import itertools
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

import libre_plug as libre


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--weights", type=Path, help="a ResNet-18 state_dict; default: ImageNet's")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--out", type=Path, default=Path("finetuned.safetensors"))
    return parser.parse_args()


def load_split(directory: Path, size: int, *augmentation: nn.Module) -> ImageFolder:
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    crop = transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)
    steps = [*crop, *augmentation, transforms.ToTensor(), normalise]
    return ImageFolder(directory, transforms.Compose(steps))


def build_model(weights: Path | None, class_count: int) -> nn.Module:
    if weights:
        state = torch.load(weights, map_location="cpu")
    else:
        state = timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict()
    model = torchvision.models.resnet18(num_classes=len(state["fc.bias"]))
    model.load_state_dict(state)
    if model.fc.out_features != class_count:
        model.fc = nn.Linear(model.fc.in_features, class_count)
    return model


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train = load_split(args.data / "train", args.size, transforms.RandomHorizontalFlip())
    held_out, test = random_split(load_split(args.data / "val", args.size), [0.5, 0.5])
    model = build_model(args.weights, len(train.classes)).to(device)

    libre.attach(model, classes=train.classes)  # <-- added line 1, before the optimizer

    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    criterion = nn.CrossEntropyLoss()
    loader = DataLoader(train, args.batch_size, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    model.train()
    for step, (images, labels) in enumerate(itertools.islice(batches, args.steps)):
        loss = criterion(model(images.to(device)), labels.to(device))
        loss = loss + libre.penalty(model)  # <-- added line 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # Training is over. The rest uses the detector that it produced.
    libre.calibrate(model, DataLoader(held_out, args.batch_size), false_alarm_rate=0.05)
    libre.save(model, args.out)
    model.eval()
    correct_count = flagged_count = 0
    with torch.no_grad():
        for images, labels in DataLoader(test, args.batch_size):
            correct_count += int((model(images.to(device)).argmax(1).cpu() == labels).sum())
            flagged_count += int(libre.verdict(model).flagged.sum())
    print(f"top-1 {correct_count / len(test):.1%}, false alarms {flagged_count / len(test):.1%}")
    print(f"Saved {args.out}. Try: libre-plug scan {args.out} IMAGE...")


if __name__ == "__main__":
    main()
