"""A small face model of IResNet's structure, synthetic faces, and their files."""

import warnings

import tiny
import torch
from PIL import Image
from torch import nn

from libre_plug.data.pixels import to_uint8


class Block(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1), nn.PReLU(8), nn.Conv2d(8, 8, stride, stride)
        )
        self.shortcut = nn.Conv2d(8, 8, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.prelu = nn.Conv2d(3, 8, 1), nn.PReLU(8)
        for i in range(1, 5):
            self.add_module(f"layer{i}", nn.Sequential(Block(2), Block(1)))
        self.fc, self.features = nn.Linear(8 * 49, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.prelu(self.conv1(x))))))
        return self.features(self.fc(x.flatten(1)))


def build_backbone():
    model = Backbone()
    with torch.no_grad():
        for _ in range(30):
            model(create_faces(4, 1)[0] * 2 - 1)
    return model.eval()


def create_faces(identity_count, images_per_identity, seed=0):
    """Return pixels `[identity_count * images_per_identity, 3, 112, 112]` and identity labels."""
    labels = torch.arange(identity_count).repeat_interleave(images_per_identity)
    identity_images = tiny.create_images(identity_count, seed, 112)[labels]
    pixels = 0.9 * identity_images + 0.1 * tiny.create_images(len(labels), seed + 100, 112)
    return to_uint8(pixels) / 255, labels


def write_faces(directory, identity_count, images_per_identity, seed=0):
    """Write faces in the layout of LFW, with a pairs.txt, and return `directory`."""
    pixels, _ = create_faces(identity_count, images_per_identity, seed)
    for i, face in enumerate(to_uint8(pixels)):
        name = f"Zoë_{i // images_per_identity}"
        (directory / name).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(face.permute(1, 2, 0).numpy())
        image.save(directory / name / f"{name}_{i % images_per_identity + 1:04}.png")
    lines = [f"1\t{identity_count}", *(f"Zoë_{i}\t1\t2" for i in range(identity_count))]
    lines += [f"Zoë_{i}\t1\tZoë_{(i + 1) % identity_count}\t2" for i in range(identity_count)]
    (directory / "pairs.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return directory


def export_model(model, path, side=112, **options):
    options = options or {"dynamo": False, "opset_version": 11}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.zeros(1, 3, side, side),), path, verbose=False, **options)
    return path
