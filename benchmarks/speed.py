"""Each interface's time and peak memory relative to the plain model, in interleaved runs."""

import copy
import itertools
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import speed_hosts
import torch
from common import (
    initialize_benchmark,
    load_resnet,
    measure_median_times,
    measure_peak_memory,
    measure_python_process,
    print_table,
)
from PIL import Image
from speed_hosts import REFINEMENT_IMAGE_COUNT, create_random_inputs, fit_on_random_images
from torch import nn

import libre_plug as libre
from libre_plug.adapters import classifier

C = 20
# The baseline for the commands: classify a directory of images without this library.
PLAIN_SCAN_SCRIPT = """
import sys, timm, torch, torchvision
model = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torchvision.datasets.ImageFolder(sys.argv[1], transform)
with torch.no_grad():
    for x, _ in torch.utils.data.DataLoader(images, 16):
        print(model(x).argmax(1))
"""


class GroupedBlock(nn.Module):
    """The paper's implementation of C candidates: one block of grouped convolutions."""

    def __init__(self, block):
        super().__init__()
        self.block = copy.deepcopy(block)
        for name, layer in block.named_children():
            if isinstance(layer, nn.Conv2d):
                sizes = C * layer.in_channels, C * layer.out_channels, layer.kernel_size
                setattr(self.block, name, nn.Conv2d(*sizes, 1, layer.padding, groups=C, bias=False))
            elif isinstance(layer, nn.BatchNorm2d):
                setattr(self.block, name, nn.BatchNorm2d(C * layer.num_features))

    def forward(self, x):
        self.variance, mean = torch.var_mean(
            self.block(x.repeat(1, C, 1, 1)).unflatten(1, (C, -1)), 1
        )
        return mean


def predict_flags(model, x):
    return libre.predict(model, x).flagged


def generate_inference_cases(args):
    for name in "resnet18", "resnet50":
        plain = load_resnet(name, random_weights=args.random_weights).to(args.device)
        grouped = copy.deepcopy(plain)
        grouped.layer4[-1] = GroupedBlock(grouped.layer4[-1]).eval().to(args.device)
        shared = fit_on_random_images(classifier.attach(copy.deepcopy(plain)))
        full = classifier.attach(copy.deepcopy(plain), recipe="paper")
        for B in 1, 32:
            x, case = create_random_inputs(B, device=args.device), f"{name}, batch {B}"
            plain_call = partial(plain, x)
            yield f"`model(x)`, {case}", plain_call, partial(shared, x)
            yield f"`predict`, {case}", plain_call, partial(predict_flags, shared, x)
            yield f"Full candidates, {case}", plain_call, partial(full, x)
            yield f"Grouped convolutions, {case}", plain_call, partial(grouped, x)


def create_training_step(model, batches, *, with_penalty):
    """Return a function that runs one SGD step on the next of `batches`, which it cycles."""
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-5, 0.9, fused=True)
    batch_iterator = itertools.cycle(batches)

    @torch.enable_grad()
    def run_step():
        x = next(batch_iterator)
        loss = nn.functional.cross_entropy(model(x), torch.arange(len(x), device=x.device))
        (loss + libre.penalty(model) if with_penalty else loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def generate_training_cases(args):
    """Shared candidates are refitted at steps 1, 2, 4 and 8, so few rounds overstate their cost."""
    conversions = {
        "`attach`": classifier.attach,
        "`convert`": lambda model: libre.convert(model, model.layer4[-1], C),
        '`recipe="paper"`': partial(classifier.attach, recipe="paper"),
    }
    for name, B in ("resnet18", 8), ("resnet50", 16):
        plain = load_resnet(name, random_weights=args.random_weights).to(args.device)
        batches = create_random_inputs(REFINEMENT_IMAGE_COUNT, device=args.device).split(B)
        plain_step = create_training_step(copy.deepcopy(plain), batches, with_penalty=False)
        for title, convert in conversions.items():
            step = create_training_step(convert(copy.deepcopy(plain)), batches, with_penalty=True)
            yield f"A step with `penalty`, {title}, {name}, batch {B}", plain_step, step


def generate_onnx_cases(args):
    x, model = create_random_inputs(32), load_resnet("resnet18", random_weights=args.random_weights)
    sessions = speed_hosts.create_onnx_sessions(fit_on_random_images(classifier.attach(model)), x)
    for B in 1, 32:
        yield f"onnxruntime, resnet18, batch {B}", *speed_hosts.create_onnx_calls(sessions, x[:B])


def measure_commands():
    """Measure whole processes, once each. The baseline of `refine` classifies the same images."""
    photograph, program = speed_hosts.load_sample_photograph(), ("-m", "libre_plug")
    with TemporaryDirectory() as root:
        detector_path, plain = Path(root, "detector.safetensors"), {}
        directories = {count: Path(root, str(count)) for count in (1, 40, 400)}
        for count, directory in directories.items():
            (directory / "all").mkdir(parents=True)
            for i in range(count):
                Image.fromarray(photograph[i % 20 :, i // 20 :]).save(directory / f"all/{i}.jpg")
            plain[count] = measure_python_process("-c", PLAIN_SCAN_SCRIPT, directory)
        refine_command = *program, "refine", "resnet18.tv_in1k", "-o", detector_path, "--overwrite"
        torch_import = measure_python_process("-c", "import torch")
        yield "`import libre_plug`", torch_import, measure_python_process("-c", "import libre_plug")
        yield "`libre-plug --help`", torch_import, measure_python_process(*program, "--help")
        for count in 40, 400:
            measurement = measure_python_process(*refine_command, directories[count])
            yield f"`libre-plug refine`, {count} files", plain[count], measurement
        for count in 1, 400:
            measurement = measure_python_process(
                *program, "scan", detector_path, directories[count]
            )
            yield f"`libre-plug scan`, {count} files", plain[count], measurement


@torch.no_grad()
def measure_cases(cases, args, device):
    """Yield each case's title, then `(seconds, peak bytes)` without and with a detector."""
    for title, *calls in cases:
        peaks = [measure_peak_memory(call, device) for call in calls]
        times = measure_median_times(calls, args.seconds, args.rounds, device)
        yield title, *zip(times, peaks, strict=True)


CASE_GENERATORS = {
    "inference": generate_inference_cases,
    "training": generate_training_cases,
    "onnx": generate_onnx_cases,
    "hugging_face": speed_hosts.generate_transformers_cases,
    "ultralytics": speed_hosts.generate_ultralytics_cases,
    "classic": speed_hosts.generate_classic_yolo_cases,
    "faces": speed_hosts.generate_face_cases,
}


def benchmark_part(part, args):
    device = args.device if part in ("inference", "training") else torch.device("cpu")
    if part == "commands":
        measurements = measure_commands()
    else:
        measurements = measure_cases(CASE_GENERATORS[part](args), args, device)
    is_cuda = device.type == "cuda"
    rows = [
        [
            title,
            f"{plain_seconds * 1e3:,.{2 if is_cuda else 0}f} ms",
            f"{seconds / plain_seconds:.2f}x",
            f"{plain_bytes / 1e6:,.0f}",
            f"{peak_bytes / 1e6:,.0f}",
        ]
        for title, (plain_seconds, plain_bytes), (seconds, peak_bytes) in measurements
    ]
    label = f"{part}, {torch.cuda.get_device_name(device)}" if is_cuda else part
    print_table(
        [label, "Time, plain", "Relative time", "Peak MB, plain", "Peak MB, detector"], rows
    )


def main():
    parts = [*CASE_GENERATORS, "commands"]
    parser = initialize_benchmark(__doc__, with_data_argument=False)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--yolo", type=Path, help="unconverted ultralytics weights")
    parser.add_argument("--classic", nargs=2, type=Path, metavar=("WEIGHTS", "REPO"))
    parser.add_argument("--faces", nargs=2, type=Path, metavar=("RECOGNIZER", "FACE_DETECTOR"))
    parser.add_argument("--seconds", type=float, default=4, help="minimum duration per row")
    parser.add_argument("--rounds", type=int, default=3, help="minimum round count per row")
    parser.add_argument(
        "--device", default="cpu", help="cpu or cuda[:INDEX], for the inference and training parts"
    )
    parser.add_argument(
        "--random-weights",
        action="store_true",
        help="download no weights in the inference, training and onnx parts",
    )
    args = parser.parse_args()
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if args.device == "cuda" else args.device) not in devices:
        parser.error(
            f"--device must be an available device ({', '.join(devices)}), got {args.device}."
        )
    args.device = torch.device(args.device)
    for part in args.parts:
        benchmark_part(part, args)


if __name__ == "__main__":
    main()
