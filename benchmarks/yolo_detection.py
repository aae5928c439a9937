"""The default recipe on a YOLO checkpoint: detection, mAP, and false alarms under padding."""

import random
import time
from functools import partial
from pathlib import Path

import torch
from common import ATTACK_CACHE_DIRECTORY, CACHE_DIRECTORY, initialize_benchmark, print_table
from scipy.stats import binom
from torch.nn.functional import pad

import libre_plug as libre
from libre_plug.adapters import yolov5
from libre_plug.adapters.yolo.checkpoint import read_checkpoint, set_image_size, write_checkpoint
from libre_plug.adapters.yolo.data import list_split_files, read_objects
from libre_plug.adapters.yolo.host import YoloHost
from libre_plug.conversion.state import is_converted
from libre_plug.data.images import LETTERBOX_FILL, read_image
from libre_plug.evaluation.reporting.tables import format_budget, format_percent
from libre_plug.inference.loader import FileLoader
from libre_plug.utils.modules import set_channels_last

parser = initialize_benchmark(__doc__, with_data_argument=False)
parser.add_argument(
    "weights", type=Path, help="a checkpoint, refined unless it is already converted"
)
parser.add_argument("data", type=Path, help="a data YAML")
parser.add_argument("--repo", type=Path)
parser.add_argument("--imgsz", type=int, default=320)
parser.add_argument("--images", type=int, default=48)
parser.add_argument("--attacks", nargs="+", default=["fgsm", "bim", "pgd", "mim"])
parser.add_argument("--budgets", nargs="+", type=int, default=[4, 16])
parser.add_argument("--skip-padding", action="store_true")
args = parser.parse_args()
image_size, host = args.imgsz, YoloHost()


def pad_to_multiple(image: torch.Tensor, multiple: int) -> torch.Tensor:
    vertical, horizontal = (-side % multiple for side in image.shape[1:])
    margins = horizontal // 2, horizontal - horizontal // 2, vertical // 2, vertical - vertical // 2
    return pad(image, margins, value=LETTERBOX_FILL / 255)[None]


def crop_to_aspect_ratio(image: torch.Tensor, ratio: int) -> torch.Tensor:
    """Crop the centre of the short axis to at most `image_size // ratio` pixels."""
    axis = 1 if image.shape[1] < image.shape[2] else 2
    length = min(image.shape[axis], image_size // ratio)
    return image.narrow(axis, (image.shape[axis] - length) // 2, length)


train, val = (list_split_files(args.data, split) for split in ("train", "val"))
random.Random(0).shuffle(val)
held_out, test = val[::2], val[1::2]
checkpoint = read_checkpoint(args.weights, args.repo)
model = set_channels_last(checkpoint.model)
if is_plain := not is_converted(model):
    plain, start_time = host.create_inference_model(model), time.perf_counter()
    yolov5.attach(model)
    set_image_size(checkpoint, image_size)
    libre.refine(model, FileLoader(model, train))
    print(f"Refined on {len(train)} images in {time.perf_counter() - start_time:.0f} s")
set_image_size(checkpoint, image_size)
libre.calibrate(model, FileLoader(model, held_out))
write_checkpoint(checkpoint, path := CACHE_DIRECTORY / f"{args.weights.stem}-{image_size}.pt")
model = host.create_inference_model(read_checkpoint(path).model)
data = FileLoader(model, test, partial(read_objects, side=image_size))
if is_plain:
    with torch.no_grad():
        print("Output identical:", all(model(x)[0].equal(plain(x)[0]) for x, _ in data))

report = libre.evaluate(
    model,
    data,
    attacks=args.attacks,
    budgets=[level / 255 for level in args.budgets],
    attacked=args.images,
    harmless=0,
    baselines=["energy", "noise-level"],
    cache=ATTACK_CACHE_DIRECTORY,
    batch_size=4,
)
report.save(path.with_suffix(".html"))
rows = [
    [
        f"{r.name} {format_budget(r.eps)}",
        *(d.auroc for d in r.detectors.values()),
        format_percent(r.success),
    ]
    for r in report.attacks
]
print_table(["Attack", *report.attacks[0].detectors, "Success rate"], rows)
print(report.create_tables()[-1], *report.create_headlines(), sep="\n")

if not args.skip_padding:
    images = [
        read_image(file, libre.Preprocessing(image_size, image_size, letterbox=1)) for file in test
    ]
    rows = []
    for ratio, label in {1: "original", 2: "2:1", 4: "4:1"}.items():
        crops = [crop_to_aspect_ratio(image, ratio) for image in images]
        flag_sets = (
            [libre.predict(model, pad_to_multiple(x, multiple)).flagged for x in crops]
            for multiple in (32, image_size)
        )
        rows.append([label, *(int(torch.cat(flags).sum()) for flags in flag_sets)])
    print_table(["Aspect ratio", "Flagged, minimal padding", "Flagged, square padding"], rows)
    print(
        "95% binomial interval at 5%: {:.0f} to {:.0f}".format(
            *binom.interval(0.95, len(test), 0.05)
        )
    )
