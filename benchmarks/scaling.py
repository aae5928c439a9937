"""The time and peak memory of `refine` by image count, on random crops and ResNet-18."""

import time

import torch
from common import (
    initialize_benchmark,
    load_resnet,
    load_uint8_splits,
    measure_peak_heap,
    print_table,
)
from torchvision.transforms import RandomCrop

import libre_plug as libre
from libre_plug.adapters import classifier

parser = initialize_benchmark(__doc__)
parser.add_argument("--counts", nargs="+", type=int, default=[100, 1000, 10_000])
parser.add_argument("--side", type=int, default=96)
args = parser.parse_args()
images, crop = load_uint8_splits(args.data)[0][0], RandomCrop(args.side)
torch.manual_seed(0)


def generate_crops(count):
    for _ in range(count // 20):
        yield classifier.IMAGENET.to_input(crop(images[torch.randint(len(images), (20,))]) / 255)


rows = []
for count in args.counts:
    model = classifier.attach(load_resnet("resnet18"))
    start_time = time.perf_counter()
    peak_bytes = measure_peak_heap(lambda: libre.refine(model, generate_crops(count)), 0.05)  # noqa: B023
    rows.append(
        [f"{count:,}", f"{time.perf_counter() - start_time:.0f} s", f"{peak_bytes / 1e6:,.0f} MB"]
    )
print_table(["Images", "Time", "Peak added memory"], rows)
