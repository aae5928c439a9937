"""Adaptive attacks, which also optimise against the detector, on ResNet-18."""

from functools import partial

import torch
from common import (
    ATTACK_CACHE_DIRECTORY,
    CONSTANT_PROBE,
    TEST_HALF_SIZE,
    initialize_benchmark,
    load_or_refine_detector,
    load_splits,
    load_uint8_splits,
    print_table,
)
from detection import get_threshold, score_images
from torch.utils.data import DataLoader

import libre_plug as libre
from libre_plug.adapters.classifier import IMAGENET
from libre_plug.data.pixels import to_uint8
from libre_plug.evaluation.cache import (
    compute_fingerprint,
    create_cache_directory,
    load_or_generate,
)
from libre_plug.evaluation.runner import generate_adversarial_images
from libre_plug.evaluation.threats import WHITE_BOX_ATTACKS
from libre_plug.tasks import ClassificationTask

PUBLISHED_AUROCS = (0.9996, 0.2374, 0.0363, 0.2211, 0.1627, 0.1990, 0.9998, 0.9627, 0.2537, 0.2213)


def run_orthogonal_pgd(model, images, labels):
    threat, task = libre.Threat("orthogonal-pgd", 4 / 255), ClassificationTask(model)
    directory = create_cache_directory(ATTACK_CACHE_DIRECTORY)
    fingerprint = compute_fingerprint(model, with_detector=True)

    def generate_batch(x, y):
        return to_uint8(generate_adversarial_images(threat, task, model, IMAGENET, x / 255, y, 0))

    batches = []
    for batch in zip(images.split(8), labels.split(8), strict=True):
        generate = partial(generate_batch, *batch)
        batches.append(load_or_generate(directory, (fingerprint, batch), CONSTANT_PROBE, generate))
    return torch.cat(batches)


def compute_evasion_mask(model, images, labels):
    """Return which images are misclassified and not flagged."""
    scores, _, classes = score_images(model, images)
    return (classes != labels) & (scores <= get_threshold(model))


def benchmark_evasion(args):
    """The surrogate detector is refined on half of the same images, with another seed."""
    model = load_or_refine_detector("resnet18", args.data)
    surrogate = load_or_refine_detector("resnet18", args.data, image_count=500, seed=1)
    x, y = (tensor[:TEST_HALF_SIZE] for tensor in load_uint8_splits(args.data)[2])
    is_correct = score_images(surrogate, x)[2] == y
    x, y, count = x[is_correct][: args.images], y[is_correct][: args.images], args.white_box_count
    transferred = run_orthogonal_pgd(surrogate, x, y)
    white_box = run_orthogonal_pgd(model, x[:count], y[:count])
    masks = {
        "White-box": compute_evasion_mask(model, white_box, y[:count]),
        "Transfer from a surrogate detector": compute_evasion_mask(model, transferred, y),
        "The same images, on the surrogate": compute_evasion_mask(surrogate, transferred, y),
    }
    rows = [[title, f"{mask.sum()} of {len(mask)}"] for title, mask in masks.items()]
    print_table(["Attack", "Evaded"], rows)


def benchmark_appendix_attack(args):
    report = libre.evaluate(
        load_or_refine_detector("resnet18", args.data),
        DataLoader(load_splits(args.data)[2], 32),
        attacks=[libre.Threat(name, 16 / 255, weight=16.0) for name in WHITE_BOX_ATTACKS],
        clean=TEST_HALF_SIZE,
        attacked=args.white_box_count,
        harmless=0,
        baselines=[],
        cache=ATTACK_CACHE_DIRECTORY,
    )
    aurocs = [result.detectors["score"].auroc for result in report.attacks]
    print_table(
        ["AUROC", *WHITE_BOX_ATTACKS], [["`score`", *aurocs], ["Published", *PUBLISHED_AUROCS]]
    )


def main():
    parts = {"evasion": benchmark_evasion, "appendix": benchmark_appendix_attack}
    parser = initialize_benchmark(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--images", type=int, default=24, help="image count for the transfer attack"
    )
    parser.add_argument(
        "--inside",
        dest="white_box_count",
        type=int,
        default=8,
        help="image count per white-box attack",
    )
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
