"""Give a face model a detector, attack it, and print the paper's Tables 3 and 4.

    python examples/iresnet_finetune.py w600k_r50.onnx PEOPLE --pairs pairs.txt --faces LFW
    python examples/iresnet_finetune.py model.pt PEOPLE --pairs pairs.txt --faces LFW \\
        --repo insightface/recognition/arcface_torch --network r50 --recipe paper --loss cosface

PEOPLE and LFW hold a directory for each person, with aligned crops of 112 x 112.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import libre_plug as libre
from libre_plug.adapters import iresnet
from libre_plug.evaluation.threats import FACE_ATTACKS


def build_converted_model(args):
    if args.weights.suffix.lower() == ".onnx":
        from libre_plug.adapters import insightface

        return insightface.attach(insightface.from_onnx(args.weights), recipe=args.recipe)
    if not args.repo:
        raise SystemExit("A model.pt needs --repo, the arcface_torch directory that defines it.")
    sys.path.insert(0, str(args.repo))
    from backbones import iresnet as backbones

    backbone = getattr(backbones, f"iresnet{args.network[1:]}")()
    return iresnet.attach(backbone, weights=args.weights, recipe=args.recipe)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("weights", type=Path, help="a pack's .onnx, or arcface_torch's model.pt")
    parser.add_argument("people", type=Path, help="a quarter are held out for calibration")
    parser.add_argument("--pairs", type=Path, required=True, help="of other people")
    parser.add_argument("--faces", type=Path, required=True, help="the pairs' images")
    parser.add_argument("--repo", type=Path)
    parser.add_argument("--network", choices=["r18", "r34", "r50", "r100", "r200"], default="r50")
    parser.add_argument("--recipe", choices=["default", "paper"], default="default")
    parser.add_argument("--loss", choices=["softmax", "cosface", "arcface"], help="paper's recipe")
    parser.add_argument("--steps", type=int, help="in place of the recipe's own length")
    parser.add_argument("--attacked", type=int, default=16, help="images for each attack")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/faces"))
    args = parser.parse_args()
    pairs = libre.Pairs.read(args.pairs, args.faces)
    args.out.mkdir(parents=True, exist_ok=True)

    model = build_converted_model(args).to(args.device).eval()
    original = libre.revert(build_converted_model(args)).to(args.device)
    scale = getattr(model, "pixel_scale", iresnet.SCALE)  # An imported ONNX model states its own.
    transform = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize(scale.mean, scale.std)]
    )
    faces = ImageFolder(args.people, transform)
    is_held_out = torch.tensor(faces.targets) % 4 == 0  # Calibration needs unseen identities.
    train, calibration = (
        Subset(faces, mask.nonzero()[:, 0].tolist()) for mask in (~is_held_out, is_held_out)
    )

    batches = DataLoader(train, 16, shuffle=True, drop_last=len(train) % 16 == 1)
    libre.refine(model, batches, steps=args.steps, loss=args.loss, weight_decay=5e-4)
    libre.calibrate(model, DataLoader(calibration, 32))
    libre.save(model, args.out / "detector.safetensors")

    report = libre.evaluate(
        model,
        pairs,
        attacks=[*FACE_ATTACKS, "impersonation-pgd"],
        budgets=[16 / 255],
        attacked=args.attacked,
        original=original,
    )
    print(report)
    report.save(args.out / "report.html")
    print(f"Saved detector.safetensors and report.html in {args.out}")


if __name__ == "__main__":
    main()
