"""The default recipe's detection of non-adaptive attacks, and its false-alarm rates."""

from functools import partial

import torch
from attack_sets import load_or_generate_attack_set
from common import (
    CACHE_DIRECTORY,
    CONSTANT_PROBE,
    TEST_HALF_SIZE,
    initialize_benchmark,
    load_or_refine_detector,
    load_uint8_splits,
    print_table,
)

import libre_plug as libre
from libre_plug.conversion.state import get_converted_model, require_pixel_scale
from libre_plug.data.corruptions import BENIGN_CORRUPTIONS
from libre_plug.evaluation.cache import (
    compute_fingerprint,
    create_cache_directory,
    load_or_generate,
)
from libre_plug.evaluation.reporting.tables import format_percent
from libre_plug.evaluation.threats import TRANSFER_ATTACKS, WHITE_BOX_ATTACKS
from libre_plug.inference.calibration import get_valid_calibration
from libre_plug.inference.ensemble import get_main_tensor
from libre_plug.metrics import auroc, detection_rate

ATTACK_SETS = [
    *(f"{name}-16" for name in (*WHITE_BOX_ATTACKS, *TRANSFER_ATTACKS)),
    *(f"{name}-{budget}" for budget in (4, 2, 1) for name in ("fgsm", "pgd", "mim")),
    "cw50-16",
    "spsa-16:6",
    "apgd-4",
    "patch",
    "carlini",
    "deepfool",
]
SURROGATES = {"resnet18": "resnet50"}


def score_images(model, images):
    """Return `[3, N]`: the score, the uncertainty and the predicted class of each uint8 image."""
    scale, batches = require_pixel_scale(model), []
    for batch in images.split(8):
        x = scale.to_input(batch / 255).contiguous(memory_format=torch.channels_last)
        prediction = libre.predict(model, x)
        classes = get_main_tensor(prediction.output).argmax(1)
        batches.append(torch.stack([prediction.score, prediction.uncertainty, classes]))
    return torch.cat(batches, 1)


def get_threshold(model):
    return get_valid_calibration(get_converted_model(model)).threshold


def benchmark_model(model_name, args):
    model = load_or_refine_detector(model_name, args.data, args.refine)
    images, labels = load_uint8_splits(args.data)[2]
    directory = create_cache_directory(CACHE_DIRECTORY / "scores")
    fingerprint = compute_fingerprint(model, with_detector=True)

    def load_or_score(x):
        compute_scores = partial(score_images, model, x)
        return load_or_generate(directory, (fingerprint, x), CONSTANT_PROBE, compute_scores)

    clean_scores, clean_uncertainty, clean_classes = load_or_score(images)
    is_correct, rows = clean_classes == labels, []
    print(f"{model_name}: top-1 {is_correct.double().mean():.1%}", libre.summary(model), sep="\n")
    for entry in args.sets:
        set_name, _, count_text = entry.partition(":")
        count, attack_name = int(count_text or args.images), set_name.removeprefix("transfer-")
        is_transfer = attack_name != set_name
        target_name = SURROGATES.get(model_name, "resnet18") if is_transfer else model_name
        x, y = images[:count], labels[:count]
        adversarial = load_or_generate_attack_set(target_name, attack_name, x, y)
        scores, uncertainty, classes = load_or_score(adversarial)
        # Attacks that stop at their first success do not modify misclassified images.
        is_modified = (adversarial != x).flatten(1).any(1)
        attack_succeeded = is_correct[:count] & (classes != y)
        subset_aurocs = [
            f"{auroc(clean_scores, scores[mask]):.4f}" if mask.any() else "-"
            for mask in (is_modified, attack_succeeded)
        ]
        rms = (adversarial.float() - x)[is_modified].square().mean((1, 2, 3)).sqrt().median()
        rows.append(
            [
                set_name,
                f"{is_modified.sum()} of {count}",
                f"{rms:.1f}",
                format_percent(attack_succeeded.sum() / is_correct[:count].sum()),
                auroc(clean_scores, scores),
                *subset_aurocs,
                format_percent(detection_rate(clean_scores, scores[is_modified], 0.01)),
                auroc(clean_uncertainty, uncertainty[is_modified]),
            ]
        )
    print_table(
        [model_name, "Modified images", "RMS", "Success rate", "AUROC, all", "AUROC, modified",
         "AUROC, successful", "TPR at 1% FPR", "AUROC, `uncertainty` alone"],
        rows,
    )  # fmt: skip
    if args.measure_false_alarms:
        # The second half of the test images calibrated the threshold.
        held_out, threshold = images[:TEST_HALF_SIZE], get_threshold(model)
        score_sets = [clean_scores[:TEST_HALF_SIZE]]
        score_sets += [
            load_or_score(corrupt(held_out))[0] for corrupt in BENIGN_CORRUPTIONS.values()
        ]
        rates = [format_percent((scores > threshold).double().mean()) for scores in score_sets]
        print_table(["Clean", *BENIGN_CORRUPTIONS], [rates])


def main():
    parser = initialize_benchmark(__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--sets", nargs="*", default=ATTACK_SETS, help="NAME, or NAME:IMAGES")
    parser.add_argument("--images", type=int, default=200, help="image count per attack")
    parser.add_argument("--refine", type=int, default=1000, help="image count for refinement")
    parser.add_argument(
        "--no-harmless",
        dest="measure_false_alarms",
        action="store_false",
        help="skip the false-alarm rates under benign corruptions",
    )
    args = parser.parse_args()
    for model_name in args.models:
        benchmark_model(model_name, args)


if __name__ == "__main__":
    main()
