"""Real ultralytics architectures with random weights that respond to their input."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import yaml
from PIL import Image
from tiny import create_images
from ultralytics import YOLO

import libre_plug as libre
from libre_plug.adapters import yolov5
from libre_plug.training.shared import learning, strategy

SIDE = 64
# A detector of a few thousand weights, for tests of the host's logic.
_SMALL_CONFIG = {
    "nc": 2,
    "backbone": [[-1, 1, "Conv", [8, 3, stride]] for stride in (2, 2, 1, 2, 2, 2)],
    "head": [[[4, 5], 1, "Detect", ["nc"]]],
}


@contextmanager
def shorten_refinement():
    """Fit in a few steps and without mirror images, for tests that measure no detection rate."""
    with (
        patch.object(learning, "_MAX_STEP_COUNT", 8),
        patch.object(strategy, "_MIN_SAMPLE_COUNT", 16),
    ):
        yield


def build_yolo(name="yolov8n"):
    host = YOLO(f"{name}.yaml")
    for module in host.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        host.model.train()(create_images(8, side=2 * SIDE)[:, : host.model.yaml["channels"]])
    host.model.eval().half().float()
    return host


def create_calibrated_yolo(name="yolov8n"):
    host = yolov5.attach(build_yolo(name))
    libre.refine(host, create_images(16, side=SIDE))
    libre.calibrate(host, create_images(19, 1, SIDE))
    return host


def write_small_config(directory):
    """Write small.yaml, and return its path without the suffix, as `build_yolo` takes it."""
    (directory / "small.yaml").write_text(yaml.safe_dump(_SMALL_CONFIG))
    return directory / "small"


def write_dataset(directory, train_count=20, val_count=20, suffix="png", **entries):
    """Write different images with one box each, and return the path of their data YAML."""
    for seed, (split, count) in enumerate({"train": train_count, "val": val_count}.items()):
        for kind in "images", "labels":
            (directory / kind / split).mkdir(parents=True)
        for index, image in enumerate(create_images(count, seed, SIDE)):
            path = directory / f"images/{split}/{index}.{suffix}"
            Image.fromarray(to_bgr_array(image.flip(0))).save(path)
            (directory / f"labels/{split}/{index}.txt").write_text("1 0.5 0.5 0.4 0.4")
    record = {"train": "images/train", "val": "images/val", "names": ["cat", "dog"], **entries}
    (directory / "data.yaml").write_text(yaml.safe_dump(record))
    return directory / "data.yaml"


def to_bgr_array(pixels):
    """Convert [0, 1] RGB pixels `[3, H, W]` to a uint8 BGR array `[H, W, 3]`."""
    return (pixels * 255).round().byte().permute(1, 2, 0).flip(2).numpy()
