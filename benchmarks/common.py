"""The datasets, models, measurements and table output that the benchmarks share."""

import argparse
import ctypes
import os
import platform
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import psutil
import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.utils.data import Subset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder

import libre_plug as libre
from libre_plug.adapters import classifier

CACHE_DIRECTORY = Path(__file__).parents[1] / ".cache"
ATTACK_CACHE_DIRECTORY = CACHE_DIRECTORY / "attacks"
TEST_HALF_SIZE = 250
# `load_or_generate` compares a probe output. The benchmarks' keys already identify the model.
CONSTANT_PROBE = torch.ones(1)
_MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
}


def initialize_benchmark(
    description: str | None, *, with_data_argument: bool = True
) -> argparse.ArgumentParser:
    """Re-execute the process so that glibc retains freed memory, and return an argument parser.

    Without that setting, page faults dominate the timings in a sandbox.
    """
    if not _MALLOC_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _MALLOC_ENVIRONMENT)
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads")
    parser = argparse.ArgumentParser(description=description)
    if with_data_argument:
        parser.add_argument("data", type=Path, help="contains train/CLASS/ and val/CLASS/")
    return parser


def load_splits(
    data_directory: Path, transform: Callable | None = None
) -> tuple[ImageFolder, Subset, Subset]:
    """Return the training set, then val/'s even (tuning) and odd (test) images, shuffled."""
    crop = [transforms.Resize(256), transforms.CenterCrop(224)]
    transform = transform or transforms.Compose([*crop, create_normalization()])
    train, val = (ImageFolder(data_directory / name, transform) for name in ("train", "val"))
    order = torch.randperm(len(val), generator=torch.Generator().manual_seed(0)).tolist()
    tuning, test = (Subset(val, [i for i in order if i % 2 == parity]) for parity in (0, 1))
    return train, tuning, test


def create_normalization() -> transforms.Compose:
    """Return the transform from a PIL image to a tensor with ImageNet normalisation."""
    scale = classifier.IMAGENET
    return transforms.Compose([transforms.ToTensor(), transforms.Normalize(scale.mean, scale.std)])


@cache
def load_uint8_splits(data_directory: Path) -> list[tuple[Tensor, Tensor]]:
    """Return each of `load_splits` as uint8 images and their labels."""
    crop = [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
    splits = load_splits(data_directory, transforms.Compose(crop))
    return [tuple(default_collate([split[i] for i in range(len(split))])) for split in splits]


def load_classifier(name: str) -> tuple[nn.Module, libre.PixelScale]:
    """Return "vit", a torchvision ResNet or a tagged timm model in eval mode, and its scale."""
    if name == "vit":
        from transformers import ViTForImageClassification

        vit = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
        return vit.eval(), classifier.SYMMETRIC_SCALE
    model = timm.create_model(name, pretrained=True).eval() if "." in name else load_resnet(name)
    return model, classifier.IMAGENET


def load_resnet(name: str, *, random_weights: bool = False) -> nn.Module:
    """Return torchvision's model in eval mode, with its V1 weights unless `random_weights`."""
    with torch.random.fork_rng([], enabled=random_weights):
        if random_weights:
            torch.default_generator.manual_seed(0)
        model = torchvision.models.get_model(name)
    if random_weights:
        # Without BatchNorm statistics, the activations grow exponentially with depth.
        inputs = classifier.IMAGENET.to_input(torch.rand(8, 3, 64, 64))
        torch.optim.swa_utils.update_bn([inputs], model)
    else:
        model.load_state_dict(timm.create_model(f"{name}.tv_in1k", pretrained=True).state_dict())
    return model.eval()


def load_or_refine_detector(
    name: str, data_directory: Path, image_count: int = 1000, seed: int = 0
) -> nn.Module:
    """Return a classifier with the default recipe, refined once and cached in `CACHE_DIRECTORY`.

    The tuning and test images come from different sources, so the last `TEST_HALF_SIZE` test
    images calibrate the threshold. Metrics that depend on it must use only the first half.
    """
    path = CACHE_DIRECTORY / f"{name}-{image_count}-{seed}.safetensors"
    model, scale = load_classifier(name)
    model.requires_grad_(False)
    if path.exists():
        return libre.load(model.to(memory_format=torch.channels_last), path)
    (train, _), _, (test, _) = load_uint8_splits(data_directory)
    train = train[torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))]
    start_time, batches = time.perf_counter(), train[:image_count].split(32)
    classifier.attach(model)
    libre.refine(model, (scale.to_input(x / 255) for x in batches), seed=seed)
    duration = time.perf_counter() - start_time
    print(f"{name}: refined on {image_count} images in {duration:.0f} s", flush=True)
    model.to(memory_format=torch.channels_last)
    libre.calibrate(model, (scale.to_input(x / 255) for x in test[-TEST_HALF_SIZE:].split(8)))
    libre.save(model, path)
    return model


@torch.no_grad()
def measure_median_times(
    calls: Sequence[Callable[[], object]],
    min_seconds: float,
    min_rounds: int = 5,
    device: torch.device | None = None,
) -> list[float]:
    """Return each call's median seconds over interleaved rounds, after one warm-up round.

    A CUDA `device` is synchronised before and after each call.
    """

    def read_clock() -> float:
        if device and device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    durations: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + min_seconds
    while len(durations[0]) <= min_rounds or time.perf_counter() < deadline:
        for call, call_durations in zip(calls, durations, strict=True):
            start_time = read_clock()
            call()
            call_durations.append(read_clock() - start_time)
    return [statistics.median(call_durations[1:]) for call_durations in durations]


class _Mallinfo2(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def measure_peak_heap(call: Callable[[], object], sampling_interval: float = 1e-4) -> int:
    """Return the peak bytes that `call` adds to glibc's heap. Resident memory never shrinks."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo2

    def get_allocated_bytes() -> int:
        counts = mallinfo().counts
        return counts[4] + counts[7]  # `hblkhd` and `uordblks`.

    def poll_peak() -> int:
        peak_bytes = initial_bytes
        while not finished.wait(sampling_interval):
            peak_bytes = max(peak_bytes, get_allocated_bytes())
        return peak_bytes - initial_bytes

    initial_bytes, finished = get_allocated_bytes(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(poll_peak)
        try:
            call()
        finally:
            finished.set()
    return future.result()


def measure_peak_memory(call: Callable[[], object], device: torch.device) -> int:
    """Return the peak bytes that `call` allocates: tensors on a CUDA `device`, or else the heap."""
    if device.type != "cuda":
        return measure_peak_heap(call)
    torch.cuda.reset_peak_memory_stats(device)
    initial_bytes = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - initial_bytes


def measure_python_process(*arguments: object) -> tuple[float, int]:
    """Run this interpreter with `arguments`, and return its seconds and peak resident bytes."""
    start_time, peak_bytes = time.perf_counter(), 0
    child = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    # Polled, because a child's `ru_maxrss` starts at its parent's.
    while child.poll() is None:
        peak_bytes = max(peak_bytes, child.memory_info().rss)
        time.sleep(0.02)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return time.perf_counter() - start_time, peak_bytes


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, with floats to three decimals."""
    print()
    for cells in header, ["---"] * len(header), *rows:
        print("|", " | ".join(f"{x:.3f}" if isinstance(x, float) else str(x) for x in cells), "|")
    print(flush=True)
