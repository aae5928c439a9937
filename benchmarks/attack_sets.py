"""ImageNet images under non-adaptive attacks, generated once and cached on disk.

As a script, it generates the named sets ahead of the benchmarks that score them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import foolbox
import torch
import torchattacks
from common import (
    CACHE_DIRECTORY,
    CONSTANT_PROBE,
    initialize_benchmark,
    load_classifier,
    load_uint8_splits,
)
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torchvision.models import ResNet

from libre_plug import PixelScale, Threat
from libre_plug.attacks import attack, classifier_loss
from libre_plug.data.pixels import to_uint8
from libre_plug.evaluation.cache import create_cache_directory, load_or_generate
from libre_plug.evaluation.runner import generate_adversarial_images
from libre_plug.evaluation.threats import WHITE_BOX_ATTACKS
from libre_plug.inference.ensemble import get_main_tensor
from libre_plug.tasks import ClassificationTask

PATCH_SIZE = 40
_BATCH_SIZE, _SPSA_BATCH_SIZE = 8, 2
_IDENTITY_SCALE = PixelScale()


class TargetModel(nn.Module):
    """A classifier on [0, 1] pixels. `use_bfloat16` makes it 2 to 3 times as fast."""

    def __init__(self, name: str, *, use_bfloat16: bool) -> None:
        super().__init__()
        model, scale = load_classifier(name)
        is_fused = use_bfloat16 and isinstance(model, ResNet)
        self.scale, self.use_autocast = scale, use_bfloat16 and not is_fused
        self.model = fuse(model) if is_fused else model
        self.eval().requires_grad_(False).to(memory_format=torch.channels_last)
        if is_fused:
            get_submodule = self.model.get_submodule
            for stage in range(1, 5):
                get_submodule(f"layer{stage}").bfloat16()
            get_submodule("maxpool").register_forward_pre_hook(lambda _, args: args[0].bfloat16())
            get_submodule("fc").register_forward_pre_hook(lambda _, args: args[0].float())

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.scale.to_input(pixels).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", enabled=self.use_autocast):
            return get_main_tensor(self.model(x)).float()


get_target_model = cache(TargetModel)
# Maps a model, [0, 1] pixels, labels and a seed to adversarial pixels.
type AttackFunction = Callable[[TargetModel, Tensor, Tensor, int], Tensor]


def run_threat(threat: Threat, model: TargetModel, x: Tensor, y: Tensor, seed: int) -> Tensor:
    arguments = ClassificationTask(model), model, _IDENTITY_SCALE, x, y, seed
    if threat.attack == "cw":
        # Its gradient is 0 after the first success, so further steps would change nothing.
        short_threat = replace(threat, steps=4, step_size=1 / 255)
        adversarial = generate_adversarial_images(short_threat, *arguments)
        if (model(adversarial).argmax(1) != y).all():
            return adversarial
    return generate_adversarial_images(threat, *arguments)


def run_apgd(model: TargetModel, x: Tensor, y: Tensor, seed: int) -> Tensor:
    return torchattacks.APGD(model, eps=4 / 255, steps=20, seed=seed)(x, y)


def run_carlini_wagner(model: TargetModel, x: Tensor, y: Tensor, seed: int) -> Tensor:
    return torchattacks.CW(model)(x, y)


def run_deepfool(model: TargetModel, x: Tensor, y: Tensor, seed: int) -> Tensor:
    foolbox_model = foolbox.PyTorchModel(model, bounds=(0, 1))
    return foolbox.attacks.L2DeepFoolAttack().run(foolbox_model, x, y)


def run_patch_attack(model: TargetModel, x: Tensor, y: Tensor, seed: int) -> Tensor:
    """Optimise a square of `PATCH_SIZE` pixels at a random position, with an unbounded budget."""
    masks, generator = torch.zeros_like(x, dtype=torch.bool), torch.Generator().manual_seed(seed)
    corners = torch.randint(x.shape[-1] - PATCH_SIZE, (len(x), 2), generator=generator)
    for mask, (top, left) in zip(masks, corners, strict=True):
        mask[:, top : top + PATCH_SIZE, left : left + PATCH_SIZE] = True
    loss = classifier_loss(model, y, pixel_scale=_IDENTITY_SCALE)
    adversarial = attack(
        "mim", lambda pixels: loss(pixels.where(masks, x)), x, eps=1.0, step_size=24 / 255
    )
    return adversarial.where(masks, x)


ATTACK_FUNCTIONS: dict[str, AttackFunction] = {
    **{
        f"{name}-{budget}": partial(run_threat, Threat(name, budget / 255))
        for name in (*WHITE_BOX_ATTACKS, "cw50", "spsa")
        for budget in (1, 2, 4, 16)
    },
    "apgd-4": run_apgd,
    "carlini": run_carlini_wagner,
    "deepfool": run_deepfool,
    "patch": run_patch_attack,
}
# These attacks depend on a single gradient, or on small differences between logits.
_FLOAT32_ATTACK_PREFIXES = "fgsm", "cw-", "spsa", "deepfool"
# Other processors emulate bfloat16, which is far slower than float32.
_HAS_BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)


def load_or_generate_attack_set(
    model_name: str, attack_name: str, images: Tensor, labels: Tensor
) -> Tensor:
    """Return the attacked uint8 `images`. The suffix "-fp32" on `attack_name` disables bfloat16."""
    needs_float32 = attack_name.startswith(_FLOAT32_ATTACK_PREFIXES) or attack_name.endswith(
        "-fp32"
    )
    model = get_target_model(model_name, use_bfloat16=_HAS_BFLOAT16 and not needs_float32)
    run_attack = ATTACK_FUNCTIONS[attack_name.removesuffix("-fp32")]
    batch_size = _SPSA_BATCH_SIZE if "spsa" in attack_name else _BATCH_SIZE
    directory = create_cache_directory(CACHE_DIRECTORY / "sets")

    def generate_batch(x: Tensor, y: Tensor, seed: int) -> Tensor:
        return to_uint8(run_attack(model, x / 255, y, seed))

    batches = []
    for seed, (x, y) in enumerate(
        zip(images.split(batch_size), labels.split(batch_size), strict=True)
    ):
        key, generate = (model_name, attack_name, (x, y, seed)), partial(generate_batch, x, y, seed)
        batches.append(load_or_generate(directory, key, CONSTANT_PROBE, generate))
    return torch.cat(batches)


def main() -> None:
    parser = initialize_benchmark(__doc__)
    parser.add_argument("model")
    parser.add_argument("sets", nargs="+", help=f"any of {', '.join(ATTACK_FUNCTIONS)}")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--tuning", action="store_true", help="attack the tuning images")
    args = parser.parse_args()
    images, labels = load_uint8_splits(args.data)[1 if args.tuning else 2]
    for name in args.sets:
        load_or_generate_attack_set(args.model, name, images[: args.images], labels[: args.images])
        print(args.model, name, flush=True)


if __name__ == "__main__":
    main()
